"""Adam, as in Torch7 and mpiT."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._transformation import as_transformation
from optim_jax._trees import Scalar
from optim_jax.optimizers._common import (
    average,
    average_square,
    bias_correction,
    first_rate,
    never_zero,
    per_leaf,
    rate_at,
    zero_count,
    zeros,
)


class AdamState(NamedTuple):
    """State of :func:`adam`. ``history_steps`` counts the gradients in the averages."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    mean: optax.Updates
    mean_square: optax.Updates


def adam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    step_divisor: int | None = None,
) -> optax.GradientTransformation:
    """Adam (Kingma and Ba, arXiv:1412.6980), with ``eps`` added before the bias correction.

    On step ``k``, counted from 1::

        m  = b1 * m + (1 - b1) * g
        v  = b2 * v + (1 - b2) * g**2
        w -= learning_rate * sqrt(1 - b2**j) / (1 - b1**j) * m / (sqrt(v) + eps)

    ``j`` is ``k``, or ``k // step_divisor + 1``, which slows the bias correction on a server that
    takes steps for many workers. PyTorch and Optax add ``eps`` after the correction.

    >>> tx, g = adam(0.1), jnp.array(8.0)
    >>> round(float(tx.update(g, tx.init(g))[0]), 6)
    -0.1
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.below_one(b1=b1, b2=b2)
    _checks.non_negative(eps=eps)
    if step_divisor is not None:
        _checks.counting(step_divisor=step_divisor)

    def init(params: optax.Params) -> AdamState:
        return AdamState(
            zero_count(), first_rate(learning_rate), zero_count(), zeros(params), zeros(params)
        )

    def update(
        grads: optax.Updates, state: AdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, AdamState]:
        lr = rate_at(learning_rate, state.count)
        k = optax.safe_increment(state.history_steps)
        j = k if step_divisor is None else k // jnp.asarray(step_divisor, jnp.int32) + 1
        updates, mean, mean_square = per_leaf(
            adam_rule,
            grads,
            state.mean,
            state.mean_square,
            size=lr * jnp.sqrt(bias_correction(b2, j)) / bias_correction(b1, j),
            gain1=1 - b1,
            gain2=1 - b2,
            eps=never_zero(eps),
        )
        count = optax.safe_increment(state.count)
        return updates, AdamState(count, lr.astype(jnp.float32), k, mean, mean_square)

    if not _is_bounded(b1, b2, eps):
        return as_transformation(init, update)
    return as_transformation(init, update, lambda state: rate_at(learning_rate, state.count))


def _is_bounded(b1: Any, b2: Any, eps: Any) -> bool:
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
    v = average_square(v, g, gain2)
    return jnp.where(jnp.isinf(v), 0, -size * m / (jnp.sqrt(v) + eps)), m, v
