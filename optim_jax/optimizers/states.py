"""Operations on an optimizer's state, through any chain or wrapper.

A state takes part by its shape alone, so that rules need no common base class:

- One with a ``last_rate`` field is a rule's. It reports that rate, and everything in it but
  ``count`` and ``last_rate`` is history.
- One with an ``eval_params(params)`` or ``clear_history()`` method answers for itself.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax._sharding import zeros_like
from optim_jax._trees import find, is_hole


def clear_history(state: optax.OptState) -> optax.OptState:
    """Forget past gradients, but keep the step count that schedules and ``lr_decay`` read.

    Momentum and Adam's bias correction start afresh. States of other libraries' transformations
    are left alone. Under :func:`msgd`, take ``params = eval_params(state, params)`` first.

    Args:
        state: The optimizer's state, which may be that of a chain or a wrapper.

    Returns:
        The state without its history.

    >>> import optim_jax as oj
    >>> tx, g = oj.adadelta(), jnp.array(8.0)
    >>> state = clear_history(tx.update(g, tx.init(g))[1])
    >>> int(state.count), float(state.mean_square)
    (1, 0.0)
    """

    def is_ours(node: Any) -> bool:
        return hasattr(node, "clear_history") or is_rule(node)

    def clear(node: Any) -> Any:
        if hasattr(node, "clear_history"):
            return node.clear_history()
        if is_rule(node):
            cleared = jax.tree.map(zeros_like, node)
            return cleared._replace(count=node.count, last_rate=node.last_rate)
        return node

    return jax.tree.map(clear, state, is_leaf=is_ours)


def last_rates(state: optax.OptState) -> list[jax.Array]:
    """Each rate that ``state`` records."""

    def is_injected(node: Any) -> bool:
        return "learning_rate" in getattr(node, "hyperparams", ())

    rates = []
    for part in find(state, lambda node: is_rule(node) or is_injected(node)):
        rate = part.last_rate if is_rule(part) else part.hyperparams["learning_rate"]
        rates.append(jnp.asarray(rate, jnp.float32))
    return rates


def at_step(state: optax.OptState, step: Any, *, schedules_only: bool = False) -> optax.OptState:
    """Set the step counts of the rules, schedules and wrappers in ``state``.

    A count that corrects an average, as in ``optax.ema``, stays. With ``schedules_only``, so does
    each count that no schedule reads, such as the one from which noise is drawn.
    """

    def move(node: Any, field: str) -> Any:
        if schedules_only and not (is_rule(node) or node._fields == ("count",)):
            return node
        return node._replace(**{field: jnp.full_like(getattr(node, field), step)})

    return _map_counts(move, state)


def has_schedule(state: optax.OptState) -> bool:
    """Whether something in ``state`` acts on its step count, other than a rule or an injection."""
    found = []
    _map_counts(lambda node, field: found.append((node, field)) or node, state)  # type: ignore[func-returns-value]
    return any(field == "count" and not _holds_rate(node) for node, field in found)


def _map_counts(visit: Callable[[Any, str], Any], state: optax.OptState) -> optax.OptState:
    """Replace each named tuple that counts steps by ``visit(node, the count's field)``."""

    def descend(node: Any) -> Any:
        if not hasattr(node, "_fields"):
            return node
        node = type(node)(*(_map_counts(visit, child) for child in node))
        if isinstance(node, optax.MultiStepsState):
            return visit(node, "gradient_step")
        averages = map(_is_average, jax.tree.leaves(node, is_leaf=is_hole))
        counts = "count" in node._fields and (_holds_rate(node) or not any(averages))
        return visit(node, "count") if counts else node

    return jax.tree.map(descend, state, is_leaf=lambda node: hasattr(node, "_fields"))


def _is_average(leaf: Any) -> bool:
    """A hole stands for the average of a weight that belongs to another group."""
    return is_hole(leaf) or jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def _holds_rate(node: Any) -> bool:
    return is_rule(node) or hasattr(node, "hyperparams")


def is_rule(node: Any) -> bool:
    """Whether ``node`` is the state of one of our own rules."""
    return isinstance(node, tuple) and hasattr(node, "last_rate")
