"""Centred RMSprop with momentum, as in mpiT."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.arithmetic import as_rule, average, never_zero, per_leaf, variance, zeros
from optim_jax.specs import optimizer


class RMSpropState(NamedTuple):
    """State of :func:`rmsprop`."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    mean: optax.Updates
    mean_square: optax.Updates
    velocity: optax.Updates


@optimizer(
    adaptive=True,
    when_stale={"learning_rate": 2e-3, "momentum": 0.0, "decay": 0.99, "eps": 1e-8},
    defaults={"learning_rate": 3e-3},
)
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

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        decay: The decay of the running mean and mean square.
        momentum: The share of the velocity that is kept from step to step.
        eps: A small number that keeps the denominator above zero.

    >>> tx, g = rmsprop(0.1, decay=0.5, eps=0.0), jnp.array(8.0)
    >>> round(float(tx.update(g, tx.init(g))[0]), 6)
    -0.2
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.below_one(decay=decay)
    _checks.non_negative(momentum=momentum, eps=eps)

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
        s = average(s, g, gain, times=jnp.conj(g))
        u = mu * u - lr * (g / jnp.sqrt(variance(s, m) + eps))
        return u, m, s, u

    def step(
        grads: PyTree, state: RMSpropState, params: PyTree, lr: jax.Array
    ) -> tuple[PyTree, ...]:
        scalars = {"lr": lr, "gain": 1 - decay, "mu": momentum, "eps": never_zero(eps)}
        return per_leaf(rule, grads, state.mean, state.mean_square, state.velocity, **scalars)

    return as_rule(RMSpropState, lambda w: (zeros(w), zeros(w), zeros(w)), step, learning_rate)
