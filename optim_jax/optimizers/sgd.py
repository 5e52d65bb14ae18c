"""Stochastic gradient descent, as in Torch7's ``optim.sgd``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar, rough_norm
from optim_jax.errors import OptionError
from optim_jax.optimizers.arithmetic import as_rule, per_leaf, zero_count, zeros
from optim_jax.specs import optimizer


class SGDState(NamedTuple):
    """State of :func:`sgd`. ``velocity`` is None without momentum."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    velocity: optax.Updates | None


@optimizer(
    command_names=["optim.sgd"],
    defaults={"learning_rate": 1.0},
    presets={"original": {"learning_rate": 1e-2, "lr_decay": 1e-6}},
    examples=[
        {},
        {"momentum": 0.9, "dampening": 0.1, "lr_decay": 0.1, "weight_decay": 0.1},
        {"momentum": 0.9, "nesterov": True},
    ],
)
def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Scalar = 0.0,
    dampening: Scalar = 0.0,
    nesterov: bool = False,
    lr_decay: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
) -> optax.GradientTransformation:
    """Step against the gradient, with optional momentum.

    After ``t`` steps::

        g += weight_decay * w
        b  = g on the first step, later momentum * b + (1 - dampening) * g
        w -= learning_rate / (1 + t * lr_decay) * (g + momentum * b if nesterov else b)

    Torch7 defaults ``dampening`` to ``momentum``: pass both to get its numbers.

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        momentum: The share of the velocity that is kept from step to step.
        dampening: The share of each gradient, after the first, that the velocity leaves out.
        nesterov: Whether to use Nesterov's momentum.
        lr_decay: How fast the rate falls: it is divided by ``1 + steps * lr_decay``.
        weight_decay: The multiple of the weights that is added to the gradient.

    >>> tx = sgd(0.5)
    >>> w = jnp.array([1.0, -2.0])
    >>> updates, state = tx.update(2 * w, tx.init(w), w)
    >>> updates.tolist()
    [-1.0, 2.0]
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.non_negative(momentum=momentum, lr_decay=lr_decay, weight_decay=weight_decay)
    _checks.up_to_one(dampening=dampening)
    if nesterov:
        _check_nesterov(momentum, dampening)
    decays = not _checks.is_off(weight_decay)

    def rule(
        g: jax.Array,
        b: jax.Array | None,
        w: jax.Array | None,
        *,
        lr: jax.Array,
        mu: jax.Array,
        gain: jax.Array,
        decay: jax.Array,
    ) -> tuple[jax.Array | None, ...]:
        if w is not None:
            g = g + decay * w
        if b is not None:
            b = mu * b + gain * g
            g = g + mu * b if nesterov else b
        return -lr * g, b, w

    def step(grads: PyTree, state: SGDState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        if decays and params is None and _checks.known(weight_decay) != 0:
            raise ValueError("weight_decay needs the parameters: call update(grads, state, params)")
        gain = jnp.where((state.history_steps == 0) | (momentum == 0), 1, 1 - dampening)
        weights = params if decays else None
        updates, velocity, _ = per_leaf(
            rule, grads, state.velocity, weights, lr=lr, mu=momentum, gain=gain, decay=weight_decay
        )
        return updates, optax.safe_increment(state.history_steps), velocity

    def first(params: PyTree) -> tuple[PyTree, ...]:
        return zero_count(), None if _checks.is_off(momentum) else zeros(params)

    def largest_step(state: SGDState, gradient: jax.Array, weights: jax.Array) -> jax.Array:
        velocity = momentum * rough_norm(state.velocity)
        return (1 + momentum) * (gradient + weight_decay * weights + velocity)

    return as_rule(SGDState, first, step, learning_rate, lr_decay, largest_step=largest_step)


def _check_nesterov(momentum: Scalar, dampening: Scalar) -> None:
    value = _checks.known(momentum)
    if value is not None and not value.all():
        raise OptionError("nesterov needs a momentum above 0")
    value = _checks.known(dampening)
    if value is not None and value.any():
        raise OptionError(f"nesterov needs a dampening of 0, got {dampening!r}")
