"""Adagrad, as in Torch7 and mpiT."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._transformation import as_transformation
from optim_jax._trees import Scalar, squared
from optim_jax.optimizers._common import (
    first_rate,
    never_zero,
    per_leaf,
    rate_at,
    zero_count,
    zeros,
)


class AdagradState(NamedTuple):
    """State of :func:`adagrad`."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    sum_of_squares: optax.Updates


def adagrad(
    learning_rate: optax.ScalarOrSchedule = 1e-3, lr_decay: Scalar = 0.0, eps: Scalar = 1e-10
) -> optax.GradientTransformation:
    """Divide each gradient by the root of its summed squares (Duchi, Hazan and Singer, 2011).

    After ``t`` steps::

        s += g**2
        w -= learning_rate / (1 + t * lr_decay) * g / (sqrt(s) + eps)

    >>> tx, g = adagrad(0.1), jnp.array(8.0)
    >>> round(float(tx.update(g, tx.init(g))[0]), 6)
    -0.1
    """
    return adagrad_from(0.0, learning_rate, lr_decay, eps)


def adagrad_from(
    initial: Scalar, learning_rate: optax.ScalarOrSchedule, lr_decay: Scalar, eps: Scalar
) -> optax.GradientTransformation:
    """Adagrad with sums that start at ``initial``.

    The state leaves ``initial`` out, so that zeroing the history brings back the start.
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.non_negative(lr_decay=lr_decay, eps=eps)

    def init(params: optax.Params) -> AdagradState:
        return AdagradState(zero_count(), first_rate(learning_rate), zeros(params))

    def rule(
        g: jax.Array, s: jax.Array, *, lr: jax.Array, initial: jax.Array, eps: jax.Array
    ) -> tuple[jax.Array, ...]:
        s = s + squared(g)
        return -lr * g / (jnp.sqrt(s + initial) + eps), s

    def update(
        grads: optax.Updates, state: AdagradState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, AdagradState]:
        lr = rate_at(learning_rate, state.count, lr_decay)
        updates, squares = per_leaf(
            rule, grads, state.sum_of_squares, lr=lr, initial=initial, eps=never_zero(eps)
        )
        count = optax.safe_increment(state.count)
        return updates, AdagradState(count, lr.astype(jnp.float32), squares)

    return as_transformation(init, update)
