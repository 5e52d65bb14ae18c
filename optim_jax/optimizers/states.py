"""Operations on an optimizer's state, through any chain or wrapper.

A state takes part by its shape alone, so that rules need no common base class:

- One with a ``last_rate`` field is a rule's. It reports that rate, and everything in it but
  ``count`` and ``last_rate`` is history.
- One with an ``eval_params(params)`` or ``clear_history()`` method answers for itself.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from optim_jax._sharding import zeros_like
from optim_jax._trees import PyTree, find, is_masked, variable_name, widen
from optim_jax.errors import OptionError


def eval_params(state: optax.OptState, params: optax.Params) -> optax.Params:
    """Find the weights to evaluate or save, given the ones that the training loop holds.

    For most optimizers these are ``params``. They are the weights without the look-ahead under
    :func:`msgd`, the centre under many workers, the average under Optax's ``schedule_free``, the
    point before the ascent under its ``sam``, and the slow weights under its ``lookahead``.

    Args:
        state: The optimizer's state, which may be that of a chain or a wrapper.
        params: The weights that the loop holds.

    Returns:
        Weights with the structure of ``params``.

    Raises:
        OptionError: If a chain goes on after such an optimizer. Its state then no longer tells.

    >>> import optim_jax as oj
    >>> w = jnp.array(1.0)
    >>> float(eval_params(oj.adam().init(w), w))
    1.0
    """
    require_last(state, names_are_in_order=False)
    foreign = optax.contrib.ScheduleFreeState, optax.contrib.SAMState, optax.LookaheadState
    for part in find(state, lambda node: _answers(node) or isinstance(node, foreign)):
        params = part.eval_params(params) if _answers(part) else _foreign(part, params)
    return params


def require_last(state: optax.OptState, *, names_are_in_order: bool) -> None:
    """Refuse a chain that changes the updates of an optimizer which keeps track of the weights.

    The state of ``optax.named_chain`` is a dict, whose order only holds until JAX has mapped it.
    """
    if isinstance(state, optax.PartitionState):  # its parts lie side by side
        parts = list(state.inner_states.values())
        is_chain = False
    elif isinstance(state, dict):
        parts = list(state.values())
        is_chain = names_are_in_order
    elif isinstance(state, tuple):
        parts = list(state)
        is_chain = type(state) is tuple
    else:
        return
    if is_chain and (found := find(parts[:-1], _tracks_weights)):
        raise OptionError(
            f"the weights to evaluate cannot be found: {type(found[0]).__name__} keeps track of "
            "them, but the chain goes on after that optimizer and may change its updates. Make it "
            "the last in the chain, and put any factor or schedule into its learning_rate"
        )
    for part in parts:
        require_last(part, names_are_in_order=names_are_in_order)


def without_lookahead(state: optax.OptState, params: optax.Params) -> optax.Params:
    """As :func:`eval_params`, but only for our own rules, which shift the weights by an offset."""
    require_last(state, names_are_in_order=False)
    for part in find(state, _answers):
        params = part.eval_params(params)
    return params


def map_weights(
    fn: Callable[[jax.Array, jax.Array], jax.Array], params: optax.Params, slot: PyTree
) -> optax.Params:
    """Replace each weight ``w`` by ``fn(w, x)``, where ``x`` is its entry in an optimizer's slot.

    Frozen and masked weights have no entry, and stay as they are. The slot may be the one vector
    of ``optax.flatten``, and either tree may hold Flax's variables in place of arrays.
    """
    entries = {variable_name(path): x for path, x in jax.tree.leaves_with_path(slot)}
    shapes = {variable_name(path): jnp.shape(w) for path, w in jax.tree.leaves_with_path(params)}
    if all(shapes.get(name) == jnp.shape(x) for name, x in entries.items()):

        def leaf(path: Any, w: jax.Array) -> jax.Array:
            x = entries.get(variable_name(path))
            if x is None:
                return w
            return fn(widen(w), x).astype(jnp.result_type(w))

        return jax.tree.map_with_path(leaf, params)
    size = sum(map(math.prod, shapes.values()))
    if list(entries) != [""] or jnp.shape(entries[""]) != (size,):
        raise ValueError(
            "the optimizer's state was not made for these weights. Under optax.flatten, give "
            "exactly those that it was given, and put no mask or group around it"
        )
    flat, unravel = ravel_pytree(params)
    return unravel(fn(widen(flat), entries[""]).astype(flat.dtype))


def _answers(node: Any) -> bool:
    return callable(getattr(node, "eval_params", None))


def _tracks_weights(node: Any) -> bool:
    is_ours = _answers(node) and getattr(node, "lookahead", True) is not None
    return is_ours or isinstance(node, optax.contrib.ScheduleFreeState)


def _foreign(state: Any, params: optax.Params) -> optax.Params:
    if isinstance(state, optax.LookaheadState):
        if isinstance(params, optax.LookaheadParams):
            return params.slow
        return eval_params(state.fast_state, params)
    if isinstance(state, optax.contrib.SAMState):
        ascending = _array(state.steps_since_sync) > 0
        params = map_weights(lambda w, before: jnp.where(ascending, before, w), params, state.cache)
        return eval_params(state.opt_state, params)

    def average(w: jax.Array, z: jax.Array) -> jax.Array:
        own = state._replace(b1=_array(state.b1), z=z)
        return optax.contrib.schedule_free_eval_params(own, w)

    return map_weights(average, params, state.z)


def _array(variable: Any) -> jax.Array:
    return jax.tree.leaves(variable)[0]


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
        averages = map(_is_average, jax.tree.leaves(node, is_leaf=is_masked))
        counts = "count" in node._fields and (_holds_rate(node) or not any(averages))
        return visit(node, "count") if counts else node

    return jax.tree.map(descend, state, is_leaf=lambda node: hasattr(node, "_fields"))


def _is_average(leaf: Any) -> bool:
    """A masked node stands for the average of a weight that belongs to another group."""
    return is_masked(leaf) or jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def _holds_rate(node: Any) -> bool:
    return is_rule(node) or hasattr(node, "hyperparams")


def is_rule(node: Any) -> bool:
    """Whether ``node`` is the state of one of our own rules."""
    return isinstance(node, tuple) and hasattr(node, "last_rate")
