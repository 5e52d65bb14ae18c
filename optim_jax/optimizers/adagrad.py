"""Adagrad, as in Torch7 and mpiT."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar, squared
from optim_jax.optimizers.arithmetic import as_rule, never_zero, per_leaf, zeros
from optim_jax.specs import optimizer


class AdagradState(NamedTuple):
    """State of :func:`adagrad`."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    sum_of_squares: optax.Updates


@optimizer(
    adaptive=True,
    when_stale={},
    defaults={"learning_rate": 2e-2},
    presets={"original": {"lr_decay": 1e-6}},
)
def adagrad(
    learning_rate: optax.ScalarOrSchedule = 1e-3, lr_decay: Scalar = 0.0, eps: Scalar = 1e-10
) -> optax.GradientTransformation:
    """Divide each gradient by the root of its summed squares (Duchi, Hazan and Singer, 2011).

    After ``t`` steps::

        s += g**2
        w -= learning_rate / (1 + t * lr_decay) * g / (sqrt(s) + eps)

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        lr_decay: How fast the rate falls: it is divided by ``1 + steps * lr_decay``.
        eps: A small number that keeps the denominator above zero.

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

    def rule(
        g: jax.Array, s: jax.Array, *, lr: jax.Array, initial: jax.Array, eps: jax.Array
    ) -> tuple[jax.Array, ...]:
        s = s + squared(g)
        return -lr * g / (jnp.sqrt(s + initial) + eps), s

    def step(
        grads: PyTree, state: AdagradState, params: PyTree, lr: jax.Array
    ) -> tuple[PyTree, ...]:
        squares = state.sum_of_squares
        return per_leaf(rule, grads, squares, lr=lr, initial=initial, eps=never_zero(eps))

    return as_rule(AdagradState, lambda w: (zeros(w),), step, learning_rate, lr_decay)
