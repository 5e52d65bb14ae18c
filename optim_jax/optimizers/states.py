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

from optim_jax._trees import PyTree, find, widen


def eval_params(state: optax.OptState, params: optax.Params) -> optax.Params:
    """The weights to evaluate or save, given the ones that the training loop holds.

    For most optimizers these are ``params``. Under :func:`msgd` the loop holds a look-ahead point,
    which this undoes.

    >>> import optim_jax as oj
    >>> w = jnp.array(1.0)
    >>> float(eval_params(oj.adam().init(w), w))
    1.0
    """
    for part in find(state, lambda node: callable(getattr(node, "eval_params", None))):
        params = part.eval_params(params)
    return params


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
    """The learning rate of the latest update, or None if the state does not record it.

    With several rules, as in parameter groups, it is the first one's.
    """

    def is_injected(node: Any) -> bool:
        return "learning_rate" in getattr(node, "hyperparams", ())

    for part in find(state, lambda node: _is_rule(node) or is_injected(node)):
        rate = part.last_rate if _is_rule(part) else part.hyperparams["learning_rate"]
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


def subtract(params: optax.Params, offset: PyTree) -> optax.Params:
    """``params - offset``, where ``offset`` has holes for frozen and masked parameters."""

    def is_hole(node: Any) -> bool:
        return node is None or isinstance(node, optax.MaskedNode)

    def leaf(delta: Any, w: Any) -> Any:
        return w if is_hole(delta) else (widen(w) - delta).astype(jnp.result_type(w))

    return jax.tree.map(leaf, offset, params, is_leaf=is_hole)


def _is_rule(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "last_rate")
