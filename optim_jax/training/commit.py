"""Applying an update only if it is due and leaves the weights finite, with no copy of the state."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from optim_jax import _branches
from optim_jax._trees import PyTree, rough_norm
from optim_jax.distributed.exchange import ExchangeState
from optim_jax.lbfgs.state import LBFGSState
from optim_jax.training.guard import newly_nonfinite

_COSTLY = frozenset(["conv_general_dilated", "dot_general", "scan", "sort", "while"])


class Weights(NamedTuple):
    """What an update changes: the trainable weights and the optimizer's state."""

    params: optax.Params
    opt_state: optax.OptState


Update: TypeAlias = Callable[[Weights, optax.Updates], Weights]


def commit(
    update: Update,
    old: Weights,
    grads: optax.Updates,
    due: Any,
    *,
    is_huge: jax.Array,
    checks: bool,
    seldom: bool,
    is_safe: Callable[[], jax.Array] | None,
) -> tuple[Weights, jax.Array]:
    """Return ``update(old, grads)`` if it is ``due`` and spoils nothing, and otherwise ``old``.

    The second result has a flag for each array of weights that the update would have spoilt, and a
    last one for the optimizer's state, which only a gradient that ``is_huge`` can overflow. Without
    ``checks`` no weight can be spoilt, and such a gradient is taken to spoil the state. ``seldom``
    says that most steps are not due. Where ``is_safe()`` holds, a CPU need not check the update.

    A CPU branches around the update. An accelerator would have to wait for the host, so it computes
    a cheap update in any case and then selects. It first does so without storing the result, to
    check it, which needs less memory and traffic than holding both states.
    """
    update = jax.jit(update)  # traced once for all the forms
    none_spoilt = jnp.zeros(len(jax.tree.leaves(old.params)) + 1, bool)

    def check(old: Weights, new: Weights) -> jax.Array:
        overflows = _branches.rarely(is_huge, partial(_overflows, old, new), jnp.bool_(False))
        return jnp.append(_spoilt(old.params, new.params), overflows)

    def attempt(old: Weights, due: Any, twice: bool) -> tuple[Weights, jax.Array]:
        new = update(old, grads)
        if not checks:
            return _select(due, new, old), none_spoilt
        spoilt = due & check(old, new)
        is_taken = due & ~spoilt.any()
        if twice:  # the gradients depend on the check, so the compiler cannot merge the two
            new = update(old, jax.tree.map(lambda g: jnp.where(is_taken, g, 0), grads))
        return _select(is_taken, new, old), spoilt

    def branch(twice: bool) -> tuple[Weights, jax.Array]:
        return _branches.when(due, lambda x: attempt(x[0], True, twice), (old, none_spoilt))

    def on_cpu() -> tuple[Weights, jax.Array]:
        if is_safe is None:
            return branch(False)
        is_sure = _branches.rarely(due, is_safe, jnp.bool_(True)) if seldom else is_safe()
        is_in_doubt = due & (is_huge | ~is_sure)
        spoilt = _branches.rarely(is_in_doubt, lambda: check(old, update(old, grads)), none_spoilt)
        return _branches.when(due & ~spoilt.any(), lambda old: update(old, grads), old), spoilt

    def on_accelerator() -> tuple[Weights, jax.Array]:
        is_cheap = _is_cheap(jax.make_jaxpr(update)(old, grads).jaxpr)
        return attempt(old, due, True) if is_cheap and not seldom else branch(is_cheap)

    if checks:
        return _branches.by_platform(on_cpu, on_accelerator)
    spoilt = none_spoilt.at[-1].set(due & is_huge)
    due &= ~is_huge
    return _branches.by_platform(partial(branch, False), on_accelerator)[0], spoilt


def _is_cheap(program: core.Jaxpr) -> bool:
    """Whether a program is a few passes over its arrays, with no effect such as a collective."""
    return not program.effects and all(
        eqn.primitive.name not in _COSTLY and all(map(_is_cheap, core.jaxprs_in_params(eqn.params)))
        for eqn in program.eqns
    )


def _spoilt(old: optax.Params, new: optax.Params) -> jax.Array:
    """For each array of weights, whether one is NaN or has become infinite."""
    weights = jax.tree.leaves(new)
    look_closely = partial(newly_nonfinite, old, new)

    def glance() -> jax.Array:
        # On a CPU this norm is by far the quickest way to see that all is well.
        total = rough_norm(weights)
        return _branches.rarely(~jnp.isfinite(total), look_closely, jnp.zeros(len(weights), bool))

    return _branches.by_platform(glance, look_closely)


def _overflows(old: Weights, new: Weights) -> jax.Array:
    """Whether the part of the optimizer's state that :func:`_select` can undo has overflowed."""

    def kept(state: optax.OptState) -> list[Any]:
        nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, ExchangeState | LBFGSState))
        own = (node for node in nodes if not isinstance(node, LBFGSState))
        return [kept(node.worker) if isinstance(node, ExchangeState) else node for node in own]

    return newly_nonfinite(kept(old.opt_state), kept(new.opt_state)).any()


def _select(is_taken: Any, new: PyTree, old: PyTree) -> PyTree:
    def node(new: Any, old: Any) -> Any:
        if isinstance(new, ExchangeState):  # a worker must stay in step with the others
            return dataclasses.replace(new, worker=_select(is_taken, new.worker, old.worker))
        if isinstance(new, LBFGSState):  # it is too large to hold twice, and stays finite
            return new
        return jnp.where(is_taken, new, old)

    if is_taken is True:
        return new
    return jax.tree.map(node, new, old, is_leaf=lambda x: isinstance(x, ExchangeState | LBFGSState))
