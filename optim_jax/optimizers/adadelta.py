"""Adadelta, as in BigDL and Torch7."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar, squared
from optim_jax.optimizers.arithmetic import as_rule, never_zero, per_leaf, zeros
from optim_jax.specs import optimizer


class AdadeltaState(NamedTuple):
    """State of :func:`adadelta`."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    mean_square: optax.Updates
    mean_square_step: optax.Updates


@optimizer(
    adaptive=True,
    when_stale={"learning_rate": 1.0, "embedding_scale": 0.3},
    defaults={"eps": 1e-6},
    presets={"original": {"eps": 1e-6}},
    examples=[{"eps": 1e-3}],
)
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

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        rho: The decay of both running averages.
        eps: A small number that keeps the denominator above zero.

    >>> tx, g = adadelta(rho=0.75, eps=1e-6), jnp.array(8.0)
    >>> round(float(tx.update(g, tx.init(g))[0]), 6)
    -0.002
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.up_to_one(rho=rho)
    _checks.non_negative(eps=eps)

    def rule(
        g: jax.Array, s: jax.Array, a: jax.Array, *, lr: jax.Array, gain: jax.Array, eps: jax.Array
    ) -> tuple[jax.Array, ...]:
        # This overflows no sooner than PyTorch's s. With `average`, XLA would store s twice.
        s = (1 - gain) * s + squared(jnp.sqrt(gain) * g)
        a = a + ((a + eps) * (gain * g / (s + eps) * jnp.conj(g)) - gain * a)
        # The same d, solved for from the new a. Otherwise XLA would keep a copy of the old one,
        # which makes the update four times slower.
        rho = 1 - gain
        below = rho * (s + eps) + (gain * g) * jnp.conj(g)
        d = g * (jnp.sqrt(a + rho * eps) / jnp.sqrt(jnp.where(below == 0, 1, below)))
        d = jnp.where(jnp.isinf(s), 0, d)
        return -lr * d, s, a

    def step(
        grads: PyTree, state: AdadeltaState, params: PyTree, lr: jax.Array
    ) -> tuple[PyTree, ...]:
        history = state.mean_square, state.mean_square_step
        return per_leaf(rule, grads, *history, lr=lr, gain=1 - rho, eps=never_zero(eps))

    return as_rule(AdadeltaState, lambda w: (zeros(w), zeros(w)), step, learning_rate)
