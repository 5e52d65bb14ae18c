"""Nesterov's momentum in its look-ahead form, as in mpiT."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._transformation import as_transformation
from optim_jax._trees import Scalar
from optim_jax.optimizers._common import (
    first_rate,
    per_leaf,
    rate_at,
    zero_count,
    zeros,
)
from optim_jax.optimizers.evaluation import map_weights


class MSGDState(NamedTuple):
    """State of :func:`msgd`. ``lookahead`` is ``momentum * v``, or None without momentum."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    lookahead: optax.Updates | None

    def eval_params(self, params: optax.Params) -> optax.Params:
        """The weights without the look-ahead."""
        return map_weights(jnp.subtract, params, self.lookahead)


def msgd(
    learning_rate: optax.ScalarOrSchedule, momentum: Scalar = 0.0, lr_decay: Scalar = 0.0
) -> optax.GradientTransformation:
    """Momentum with the gradient taken at the look-ahead point (Sutskever et al., 2013).

    After ``t`` steps::

        v  = momentum * v - learning_rate / (1 + t * lr_decay) * gradient(w + momentum * v)
        w += v

    A transformation is given the gradient at the parameters that its caller holds, so the caller
    holds ``w + momentum * v``. Evaluate and save ``eval_params(state, params)``, which is ``w``.

    >>> import optim_jax as oj
    >>> tx, w = msgd(0.25, momentum=0.5), jnp.array(1.0)
    >>> update, state = tx.update(2 * w, tx.init(w))
    >>> float(w + update), float(oj.eval_params(state, w + update))
    (0.25, 0.5)
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.non_negative(momentum=momentum, lr_decay=lr_decay)

    def init(params: optax.Params) -> MSGDState:
        lookahead = None if _checks.is_off(momentum) else zeros(params)
        return MSGDState(zero_count(), first_rate(learning_rate), lookahead)

    def rule(
        g: jax.Array, lookahead: jax.Array | None, *, lr: jax.Array, mu: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        if lookahead is None:
            return -lr * g, None
        lookahead = mu * lookahead - (mu * lr) * g  # a shared lr * g would be stored
        return lookahead - lr * g, lookahead

    def update(
        grads: optax.Updates, state: MSGDState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, MSGDState]:
        lr = rate_at(learning_rate, state.count, lr_decay)
        updates, lookahead = per_leaf(rule, grads, state.lookahead, lr=lr, mu=momentum)
        count = optax.safe_increment(state.count)
        return updates, MSGDState(count, lr.astype(jnp.float32), lookahead)

    return as_transformation(init, update)
