"""Nesterov's momentum in its look-ahead form, as in mpiT."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.arithmetic import as_rule, per_leaf, zeros
from optim_jax.optimizers.states import map_weights
from optim_jax.specs import optimizer


class MSGDState(NamedTuple):
    """State of :func:`msgd`. ``lookahead`` is ``momentum * v``, or None without momentum."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    lookahead: optax.Updates | None

    def eval_params(self, params: optax.Params) -> optax.Params:
        """The weights without the look-ahead."""
        return map_weights(jnp.subtract, params, self.lookahead)


@optimizer(
    command_names=["sgd", "msgd"],  # the first is its name in cnn.lua
    defaults={"learning_rate": 0.1, "momentum": 0.9},
    presets={"original": {"learning_rate": 1e-2, "lr_decay": 1e-6}},
    examples=[{}, {"momentum": 0.9}],
)
def msgd(
    learning_rate: optax.ScalarOrSchedule, momentum: Scalar = 0.0, lr_decay: Scalar = 0.0
) -> optax.GradientTransformation:
    """Use momentum, with the gradient taken at the look-ahead point (Sutskever et al., 2013).

    After ``t`` steps::

        v  = momentum * v - learning_rate / (1 + t * lr_decay) * gradient(w + momentum * v)
        w += v

    A transformation is given the gradient at the parameters that its caller holds, so the caller
    holds ``w + momentum * v``. Evaluate and save ``eval_params(state, params)``, which is ``w``.

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        momentum: The share of the velocity that is kept from step to step.
        lr_decay: How fast the rate falls: it is divided by ``1 + steps * lr_decay``.

    >>> import optim_jax as oj
    >>> tx, w = msgd(0.25, momentum=0.5), jnp.array(1.0)
    >>> update, state = tx.update(2 * w, tx.init(w))
    >>> float(w + update), float(oj.eval_params(state, w + update))
    (0.25, 0.5)
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.non_negative(momentum=momentum, lr_decay=lr_decay)

    def rule(
        g: jax.Array, lookahead: jax.Array | None, *, lr: jax.Array, mu: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        if lookahead is None:
            return -lr * g, None
        lookahead = mu * lookahead - (mu * lr) * g  # a shared lr * g would be stored
        return lookahead - lr * g, lookahead

    def step(grads: PyTree, state: MSGDState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        return per_leaf(rule, grads, state.lookahead, lr=lr, mu=momentum)

    def first(params: PyTree) -> tuple[PyTree, ...]:
        return (None if _checks.is_off(momentum) else zeros(params),)

    return as_rule(MSGDState, first, step, learning_rate, lr_decay)
