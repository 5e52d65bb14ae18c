"""Operations on an optimizer's state, through any chain or wrapper.

A state takes part by its shape alone, so that rules need no common base class:

- One with a ``last_rate`` field is a rule's. It reports that rate, and everything in it but
  ``count`` and ``last_rate`` is history.
- One with an ``eval_params(params)`` or ``clear_history()`` method answers for itself.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import find


def clear_history(state: optax.OptState) -> optax.OptState:
    """Forget past gradients, but keep the step count that schedules and ``lr_decay`` read.

    Momentum and Adam's bias correction start afresh. States of other libraries' transformations
    are left alone. Under :func:`msgd`, take ``params = eval_params(state, params)`` first.

    >>> import optim_jax as oj
    >>> tx, g = oj.adadelta(), jnp.array(8.0)
    >>> state = clear_history(tx.update(g, tx.init(g))[1])
    >>> int(state.count), float(state.mean_square)
    (1, 0.0)
    """

    def is_ours(node: Any) -> bool:
        return hasattr(node, "clear_history") or _is_rule(node)

    def clear(node: Any) -> Any:
        if hasattr(node, "clear_history"):
            return node.clear_history()
        if _is_rule(node):
            cleared = jax.tree.map(jnp.zeros_like, node)
            return cleared._replace(count=node.count, last_rate=node.last_rate)
        return node

    return jax.tree.map(clear, state, is_leaf=is_ours)


def last_rate(state: optax.OptState) -> jax.Array | None:
    """The rate of the latest update, or before any of the first. None if it is not recorded.

    With several rules, as in parameter groups, it is the first one's. It includes the factor of
    Optax's ``reduce_on_plateau``.
    """

    def is_injected(node: Any) -> bool:
        return "learning_rate" in getattr(node, "hyperparams", ())

    for part in find(state, lambda node: _is_rule(node) or is_injected(node)):
        rate = part.last_rate if _is_rule(part) else part.hyperparams["learning_rate"]
        for plateau in find(state, lambda x: isinstance(x, optax.contrib.ReduceLROnPlateauState)):
            rate = rate * plateau.scale
        return jnp.asarray(rate, jnp.float32)
    return None


def with_schedule_at(state: optax.OptState, count: jax.Array) -> optax.OptState:
    """Set the step count that schedules read, ours and Optax's. Bias corrections keep their own."""

    def has_schedule(node: Any) -> bool:
        # An Optax schedule's state is its count and nothing else.
        return _is_rule(node) or getattr(node, "_fields", None) == ("count",)

    def move(node: Any) -> Any:
        return node._replace(count=count.astype(node.count.dtype)) if has_schedule(node) else node

    return jax.tree.map(move, state, is_leaf=has_schedule)


def _is_rule(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "last_rate")
