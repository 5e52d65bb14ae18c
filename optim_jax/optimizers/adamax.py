"""Adamax, as in Torch7 and mpiT."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._transformation import as_transformation
from optim_jax._trees import Scalar
from optim_jax.optimizers._common import (
    average,
    bias_correction,
    first_rate,
    never_zero,
    per_leaf,
    rate_at,
    zero_count,
    zeros,
)


class AdamaxState(NamedTuple):
    """State of :func:`adamax`. ``history_steps`` counts the gradients in the average."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    mean: optax.Updates
    peak: optax.Updates


def adamax(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
) -> optax.GradientTransformation:
    """Adam with the infinity norm (Kingma and Ba, arXiv:1412.6980).

    On step ``k``, counted from 1::

        m  = b1 * m + (1 - b1) * g
        u  = max(b2 * u, abs(g) + eps)
        w -= learning_rate / (1 - b1**k) * m / u

    >>> tx, g = adamax(0.1), jnp.array(8.0)
    >>> round(float(tx.update(g, tx.init(g))[0]), 6)
    -0.1
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.below_one(b1=b1, b2=b2)
    _checks.non_negative(eps=eps)

    def init(params: optax.Params) -> AdamaxState:
        return AdamaxState(
            zero_count(), first_rate(learning_rate), zero_count(), zeros(params), zeros(params)
        )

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

    def update(
        grads: optax.Updates, state: AdamaxState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, AdamaxState]:
        lr = rate_at(learning_rate, state.count)
        k = optax.safe_increment(state.history_steps)
        size = lr / bias_correction(b1, k)
        updates, mean, peak = per_leaf(
            rule, grads, state.mean, state.peak, size=size, gain=1 - b1, b2=b2, eps=never_zero(eps)
        )
        count = optax.safe_increment(state.count)
        return updates, AdamaxState(count, lr.astype(jnp.float32), k, mean, peak)

    return as_transformation(init, update)
