"""Adadelta, as in BigDL and Torch7."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._transformation import as_transformation
from optim_jax._trees import Scalar
from optim_jax.optimizers._common import (
    average_square,
    first_rate,
    never_zero,
    per_leaf,
    rate_at,
    zero_count,
    zeros,
)


class AdadeltaState(NamedTuple):
    """State of :func:`adadelta`."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    mean_square: optax.Updates
    mean_square_step: optax.Updates


def adadelta(
    learning_rate: optax.ScalarOrSchedule = 1.0, rho: Scalar = 0.9, eps: Scalar = 1e-10
) -> optax.GradientTransformation:
    """Scale each gradient by recent steps over recent gradients (Zeiler, arXiv:1212.5701).

    ::

        s  = rho * s + (1 - rho) * g**2
        d  = sqrt(a + eps) / sqrt(s + eps) * g
        w -= learning_rate * d
        a  = rho * a + (1 - rho) * d**2

    The defaults are BigDL's. ``eps`` also sets the size of the first steps; mpiT and PyTorch use
    1e-6.

    >>> tx, g = adadelta(rho=0.75, eps=1e-6), jnp.array(8.0)
    >>> round(float(tx.update(g, tx.init(g))[0]), 6)
    -0.002
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.up_to_one(rho=rho)
    _checks.non_negative(eps=eps)

    def init(params: optax.Params) -> AdadeltaState:
        return AdadeltaState(zero_count(), first_rate(learning_rate), zeros(params), zeros(params))

    def rule(
        g: jax.Array, s: jax.Array, a: jax.Array, *, lr: jax.Array, gain: jax.Array, eps: jax.Array
    ) -> tuple[jax.Array, ...]:
        s = average_square(s, g, gain)
        a = a + ((a + eps) * (gain * g / (s + eps) * jnp.conj(g)) - gain * a)
        # The same d, solved for from the new a. Otherwise XLA would keep a copy of the old one,
        # which makes the update four times slower.
        rho = 1 - gain
        below = rho * (s + eps) + (gain * g) * jnp.conj(g)
        d = g * (jnp.sqrt(a + rho * eps) / jnp.sqrt(jnp.where(below == 0, 1, below)))
        d = jnp.where(jnp.isinf(s), 0, d)
        return -lr * d, s, a

    def update(
        grads: optax.Updates, state: AdadeltaState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, AdadeltaState]:
        lr = rate_at(learning_rate, state.count)
        history = state.mean_square, state.mean_square_step
        updates, *slots = per_leaf(rule, grads, *history, lr=lr, gain=1 - rho, eps=never_zero(eps))
        count = optax.safe_increment(state.count)
        return updates, AdadeltaState(count, lr.astype(jnp.float32), *slots)

    return as_transformation(init, update)
