"""Centred RMSprop with momentum, as in mpiT."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._transformation import as_transformation
from optim_jax._trees import Scalar
from optim_jax.optimizers._common import (
    average,
    average_square,
    first_rate,
    never_zero,
    per_leaf,
    rate_at,
    variance,
    zero_count,
    zeros,
)


class RMSpropState(NamedTuple):
    """State of :func:`rmsprop`."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    mean: optax.Updates
    mean_square: optax.Updates
    velocity: optax.Updates


def rmsprop(
    learning_rate: optax.ScalarOrSchedule = 1e-4,
    decay: Scalar = 0.95,
    momentum: Scalar = 0.9,
    eps: Scalar = 1e-4,
) -> optax.GradientTransformation:
    """Divide each gradient by its running standard deviation (Graves, arXiv:1308.0850).

    ::

        m  = decay * m + (1 - decay) * g
        s  = decay * s + (1 - decay) * g**2
        u  = momentum * u - learning_rate * g / sqrt(s - m**2 + eps)
        w += u

    >>> tx, g = rmsprop(0.1, decay=0.5, eps=0.0), jnp.array(8.0)
    >>> round(float(tx.update(g, tx.init(g))[0]), 6)
    -0.2
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.below_one(decay=decay)
    _checks.non_negative(momentum=momentum, eps=eps)

    def init(params: optax.Params) -> RMSpropState:
        return RMSpropState(
            zero_count(), first_rate(learning_rate), zeros(params), zeros(params), zeros(params)
        )

    def rule(
        g: jax.Array,
        m: jax.Array,
        s: jax.Array,
        u: jax.Array,
        *,
        lr: jax.Array,
        gain: jax.Array,
        mu: jax.Array,
        eps: jax.Array,
    ) -> tuple[jax.Array, ...]:
        m = average(m, g, gain)
        s = average_square(s, g, gain)
        u = mu * u - lr * (g / jnp.sqrt(variance(s, m) + eps))
        return u, m, s, u

    def update(
        grads: optax.Updates, state: RMSpropState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, RMSpropState]:
        lr = rate_at(learning_rate, state.count)
        history = state.mean, state.mean_square, state.velocity
        updates, *slots = per_leaf(
            rule, grads, *history, lr=lr, gain=1 - decay, mu=momentum, eps=never_zero(eps)
        )
        count = optax.safe_increment(state.count)
        return updates, RMSpropState(count, lr.astype(jnp.float32), *slots)

    return as_transformation(init, update)
