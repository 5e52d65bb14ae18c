"""Adam, as in Torch7 and mpiT."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.arithmetic import (
    as_rule,
    average,
    bias_correction,
    never_zero,
    per_leaf,
    zero_count,
    zeros,
)
from optim_jax.specs import optimizer


class AdamState(NamedTuple):
    """State of :func:`adam`. ``history_steps`` counts the gradients in the averages."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    mean: optax.Updates
    mean_square: optax.Updates


@optimizer(
    adaptive=True,
    when_stale={"learning_rate": 2e-3, "b1": 0.0},
    defaults={"learning_rate": 2e-3},
    presets={"best": {"learning_rate": 4e-3}, "encoder": {"learning_rate": 1.5e-3}},
    examples=[{}, {"step_divisor": 2}],
)
def adam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    step_divisor: int | None = None,
) -> optax.GradientTransformation:
    """Divide the gradients' mean by their root mean square (Kingma and Ba, arXiv:1412.6980).

    On step ``k``, counted from 1::

        m  = b1 * m + (1 - b1) * g
        v  = b2 * v + (1 - b2) * g**2
        w -= learning_rate * sqrt(1 - b2**j) / (1 - b1**j) * m / (sqrt(v) + eps)

    ``j`` is ``k``, or ``k // step_divisor + 1``, which slows the bias correction on a server that
    takes steps for many workers. PyTorch and Optax add ``eps`` after the correction.

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        b1: The decay of the gradients' running mean.
        b2: The decay of their running mean square.
        eps: A small number that is added to the denominator before the bias correction.
        step_divisor: How many steps count as one in the bias correction.

    >>> tx, g = adam(0.1), jnp.array(8.0)
    >>> round(float(tx.update(g, tx.init(g))[0]), 6)
    -0.1
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.below_one(b1=b1, b2=b2)
    _checks.non_negative(eps=eps)
    if step_divisor is not None:
        _checks.counting(step_divisor=step_divisor)

    def step(grads: PyTree, state: AdamState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        k = optax.safe_increment(state.history_steps)
        j = k if step_divisor is None else k // jnp.asarray(step_divisor, jnp.int32) + 1
        size = lr * jnp.sqrt(bias_correction(b2, j)) / bias_correction(b1, j)
        scalars = {"size": size, "gain1": 1 - b1, "gain2": 1 - b2, "eps": never_zero(eps)}
        updates, *averages = per_leaf(adam_rule, grads, state.mean, state.mean_square, **scalars)
        return updates, k, *averages

    def first(params: PyTree) -> tuple[PyTree, ...]:
        return zero_count(), zeros(params), zeros(params)

    return as_rule(AdamState, first, step, learning_rate, is_bounded=is_bounded(b1, b2, eps))


def is_bounded(b1: Any, b2: Any, eps: Any) -> bool:
    """Whether no update is over 1e4 times the rate, even where ``v`` underflows."""
    if not all(isinstance(x, int | float) for x in (b1, b2, eps)) or b1**2 >= b2 or eps < 1e-15:
        return False
    # By Cauchy and Schwarz, m**2 / v is at most (1 - b1)**2 over this.
    return (1 - b2) * (1 - b1**2 / b2) >= 1e-8


def adam_rule(
    g: jax.Array,
    m: jax.Array,
    v: jax.Array,
    *,
    size: jax.Array,
    gain1: jax.Array,
    gain2: jax.Array,
    eps: jax.Array,
) -> tuple[jax.Array, ...]:
    """One leaf's update and new averages. ``size`` includes the bias corrections."""
    m = average(m, g, gain1)
    v = average(v, g, gain2, times=jnp.conj(g))
    return adam_step(m, v, size, eps), m, v


def adam_step(m: jax.Array, v: jax.Array, size: jax.Array, eps: jax.Array) -> jax.Array:
    """The update, from the new averages."""
    return jnp.where(jnp.isinf(v), 0, -size * m / (jnp.sqrt(v) + eps))
