"""Adamax, as in Torch7 and mpiT."""

from typing import NamedTuple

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


class AdamaxState(NamedTuple):
    """State of :func:`adamax`. ``history_steps`` counts the gradients in the average."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    mean: optax.Updates
    peak: optax.Updates


@optimizer(
    adaptive=True, when_stale={"learning_rate": 5e-3, "b1": 0.0}, defaults={"learning_rate": 1.5e-2}
)
def adamax(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
) -> optax.GradientTransformation:
    """Divide the gradients' mean by their decaying peak (Kingma and Ba, arXiv:1412.6980).

    On step ``k``, counted from 1::

        m  = b1 * m + (1 - b1) * g
        u  = max(b2 * u, abs(g) + eps)
        w -= learning_rate / (1 - b1**k) * m / u

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        b1: The decay of the gradients' running mean.
        b2: The decay of the peak.
        eps: A small number that keeps the denominator above zero.

    >>> tx, g = adamax(0.1), jnp.array(8.0)
    >>> round(float(tx.update(g, tx.init(g))[0]), 6)
    -0.1
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.below_one(b1=b1, b2=b2)
    _checks.non_negative(eps=eps)

    def rule(
        g: jax.Array,
        m: jax.Array,
        u: jax.Array,
        *,
        size: jax.Array,
        gain: jax.Array,
        b2: jax.Array,
        eps: jax.Array,
    ) -> tuple[jax.Array, ...]:
        m = average(m, g, gain)
        u = jnp.maximum(b2 * u, jnp.abs(g).astype(g.dtype) + eps)
        return -size * m / u, m, u

    def step(
        grads: PyTree, state: AdamaxState, params: PyTree, lr: jax.Array
    ) -> tuple[PyTree, ...]:
        k = optax.safe_increment(state.history_steps)
        size = lr / bias_correction(b1, k)
        updates, mean, peak = per_leaf(
            rule, grads, state.mean, state.peak, size=size, gain=1 - b1, b2=b2, eps=never_zero(eps)
        )
        return updates, k, mean, peak

    return as_rule(AdamaxState, lambda w: (zero_count(), zeros(w), zeros(w)), step, learning_rate)
