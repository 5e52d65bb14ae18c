"""Keeping a step that is not finite from changing anything, and telling what made it so."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from optim_jax import _branches
from optim_jax._trees import PyTree, are_finite, find, leaf_names, rough_norm
from optim_jax.distributed.exchange import ExchangeState
from optim_jax.distributed.workers import gather
from optim_jax.errors import DivergenceError
from optim_jax.quasi_newton.state import LBFGSStatus, QuasiNewtonState
from optim_jax.specs import HIGHEST_RATE, Bound
from optim_jax.step.state import Fault, TrainState
from optim_jax.transforms.clipping import Norm

# A fault's cause is a place in the list that `describe` builds. This is added to it if the fault
# has halted the run, and was not merely skipped.
_HALTED = 2**30
_HIGHEST_FACTOR = 10  # on the rate, for which an optimizer's bound leaves room
_COSTLY = frozenset(["conv_general_dilated", "dot_general", "scan", "sort", "while"])


class NonFiniteError(DivergenceError):
    """A step's loss, gradient, new weights or new model state were NaN or infinite.

    Attributes:
        step: That step, counted from 1.
        state: The training state with the weights from before it, ready to go on from.
    """

    def __init__(self, message: str, step: int, state: TrainState) -> None:
        super().__init__(message)
        self.step = step
        self.state = state


def has_halted(cause: Any) -> Any:
    """Whether the fault with this cause stops the run."""
    return cause >= _HALTED


def record(state: TrainState, failed: Any, cause: Any, halts: bool) -> TrainState:
    """Count the step as skipped if it ``failed``.

    The first fault is kept, except that one which halts the run replaces one which did not.
    """
    is_first = ~has_halted(state.fault.cause) if halts else state.fault.step == 0
    fault = Fault(state.step + 1, jnp.asarray(cause + _HALTED * halts, jnp.int32))
    return state._replace(
        skipped=state.skipped + failed,
        fault=optax.tree.where(failed & is_first, fault, state.fault),
    )


def diagnose(params: optax.Params, grads: optax.Updates, loss: jax.Array) -> jax.Array:
    """The cause: the first non-finite weight, or else gradient, or else the loss or the rate.

    ``grads`` has the structure of the parameters, with None for the frozen ones.
    """
    weights, shape = jax.tree.flatten(params)
    suspects = [*weights, *shape.flatten_up_to(grads), loss]  # type: ignore[attr-defined]
    finite = are_finite([0.0 if x is None else x for x in suspects])
    return jnp.argmin(jnp.append(finite, False)).astype(jnp.int32)


def diagnose_model_state(params: optax.Params, flags: jax.Array) -> jax.Array:
    """The cause: the first array of the model state that ``flags`` marks as not finite."""
    return (3 * len(jax.tree.leaves(params)) + 4 + jnp.argmax(flags)).astype(jnp.int32)


def newly_nonfinite(old: PyTree, new: PyTree) -> jax.Array:
    """For each array, whether an element is NaN or has become infinite."""

    def changes(old: jax.Array, new: jax.Array) -> Any:
        is_inexact = jnp.issubdtype(new.dtype, jnp.inexact)
        return jnp.where(old == new, 0, new) if is_inexact else 0.0

    return ~are_finite(list(map(changes, jax.tree.leaves(old), jax.tree.leaves(new))))


def next_rate(optimizer: optax.GradientTransformation, state: TrainState) -> jax.Array | None:
    """The next update's rate, if that alone decides whether the weights can overflow."""
    rate = getattr(optimizer, "next_rate", None)
    narrow = (w.dtype == jnp.float16 or jnp.iscomplexobj(w) for w in jax.tree.leaves(state.params))
    return None if rate is None or any(narrow) else rate(state.opt_state)


def cannot_overflow(
    bound: Bound, params: optax.Params, opt_state: optax.OptState, gradient: jax.Array, factor: Any
) -> jax.Array:
    """Whether an update is sure to leave the weights finite, given its gradient's norm.

    ``bound`` is the optimizer's ``largest_update``, and ``factor`` multiplies its rate.
    """
    weights = rough_norm(params)
    largest = weights + bound(opt_state, gradient, weights) * _HIGHEST_FACTOR
    limits = (float(jnp.finfo(w.dtype).max) for w in jax.tree.leaves(params))
    limit = min([*limits, float(jnp.finfo(jnp.float32).max)])
    return (largest < limit / 2) & (factor <= _HIGHEST_FACTOR)


def is_usable(loss: jax.Array, norm: Norm, rate: jax.Array | None) -> jax.Array:
    """Whether a step may go on to its update. ``rate`` is from :func:`next_rate`."""
    return jnp.isfinite(loss) & norm.is_finite & (rate is None or abs(rate) <= HIGHEST_RATE)


def record_update(state: TrainState, updated: Any, nonfinite: jax.Array, halts: bool) -> TrainState:
    """Count the step as skipped if its update was undone, given the flags from ``apply_if_finite``.

    A quasi-Newton update that met a non-finite loss on its way, which it does not step to, stands
    but counts as skipped too.
    """
    failed = nonfinite.any()
    weights = len(nonfinite) - 1
    causes = jnp.append(nonfinite[:-1], jnp.array([~failed, True]))  # in the order of `describe`
    cause = 2 * weights + 2 + jnp.argmax(causes)
    for part in find(state.opt_state, lambda node: isinstance(node, QuasiNewtonState)):
        failed |= updated & (part.status == LBFGSStatus.NON_FINITE)
    return record(state, failed, cause, halts)


def raise_if_halted(state: TrainState) -> None:
    """Raise the ``NonFiniteError`` of the earliest fault that has halted a worker, if any has."""
    steps, causes = (np.ravel(x) for x in gather(state.fault))
    steps = np.where(has_halted(causes), steps, 0)
    if not steps.any():
        return
    worker = int(np.where(steps > 0, steps, np.inf).argmin())
    step = int(steps[worker])
    message = describe(state, step, causes[worker])
    if not (steps == step).all():
        message += f" on worker {worker}"
    raise NonFiniteError(message, step, state._replace(fault=optax.tree.scale(0, state.fault)))


def describe(state: TrainState, step: int, cause: int) -> str:
    """The message for a recorded fault."""
    names = [name or "the parameters" for name in leaf_names(state.params)]
    others = leaf_names({"model_state": state.model_state})
    causes = [
        *(f"the value of {name} is not finite" for name in names),
        *(f"the gradient of {name} is not finite" for name in names),
        "the loss is not finite",
        f"the learning rate is not finite, or is over {HIGHEST_RATE:g}",
        *(f"the value of {name} is not finite after the update" for name in names),
        "the loss where the optimizer tried to go is not finite",
        "the gradient is so large that its square is not finite in the optimizer's state",
        *(f"the new value of {name} is not finite" for name in others),
    ]
    return f"step {step}: {causes[cause % _HALTED]}"


class Weights(NamedTuple):
    """What an update changes: the trainable weights and the optimizer's state."""

    params: optax.Params
    opt_state: optax.OptState


Update: TypeAlias = Callable[[Weights, optax.Updates], Weights]


def apply_if_finite(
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
    """Return ``update(old, grads)`` if it is ``due`` and leaves all finite, and otherwise ``old``.

    The second result has a flag for each array of weights that the update would have left not
    finite, and a last one for the optimizer's state, which only a gradient that ``is_huge`` can
    overflow. Without ``checks`` no weight can overflow, and such a gradient is taken to overflow
    the state. ``seldom`` says that most steps are not due. Where ``is_safe()`` holds, a CPU need
    not check the update.

    A CPU branches around the update. An accelerator would have to wait for the host, so it computes
    a cheap update in any case and then selects. It first does so without storing the result, to
    check it, which needs less memory and traffic than holding both states.
    """
    update = jax.jit(update)  # traced once for all the forms
    all_finite = jnp.zeros(len(jax.tree.leaves(old.params)) + 1, bool)

    def check(old: Weights, new: Weights) -> jax.Array:
        overflows = _branches.rarely(is_huge, partial(_overflows, old, new), jnp.bool_(False))
        return jnp.append(_nonfinite_weights(old.params, new.params), overflows)

    def attempt(old: Weights, due: Any, twice: bool) -> tuple[Weights, jax.Array]:
        new = update(old, grads)
        if not checks:
            return _select(due, new, old), all_finite
        nonfinite = due & check(old, new)
        is_taken = due & ~nonfinite.any()
        if twice:  # the gradients depend on the check, so the compiler cannot merge the two
            new = update(old, jax.tree.map(lambda g: jnp.where(is_taken, g, 0), grads))
        return _select(is_taken, new, old), nonfinite

    def branch(twice: bool) -> tuple[Weights, jax.Array]:
        return _branches.when(due, lambda x: attempt(x[0], True, twice), (old, all_finite))

    def on_cpu() -> tuple[Weights, jax.Array]:
        if is_safe is None:
            return branch(False)
        is_sure = _branches.rarely(due, is_safe, jnp.bool_(True)) if seldom else is_safe()
        is_in_doubt = due & (is_huge | ~is_sure)
        nonfinite = _branches.rarely(
            is_in_doubt, lambda: check(old, update(old, grads)), all_finite
        )
        return _branches.when(
            due & ~nonfinite.any(), lambda old: update(old, grads), old
        ), nonfinite

    def on_accelerator() -> tuple[Weights, jax.Array]:
        is_cheap = _is_cheap(jax.make_jaxpr(update)(old, grads).jaxpr)
        return attempt(old, due, True) if is_cheap and not seldom else branch(is_cheap)

    if checks:
        return _branches.by_platform(on_cpu, on_accelerator)
    nonfinite = all_finite.at[-1].set(due & is_huge)
    due &= ~is_huge
    return _branches.by_platform(partial(branch, False), on_accelerator)[0], nonfinite


def _is_cheap(program: core.Jaxpr) -> bool:
    """Whether on an accelerator a program is a few passes over its arrays, with no collective."""

    def inner(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
        programs = list(core.jaxprs_in_params(eqn.params))
        platforms = eqn.params.get("branches_platforms") or [None] * len(programs)
        return [x for x, own in zip(programs, platforms, strict=True) if own != ("cpu",)]

    return not program.effects and all(
        eqn.primitive.name not in _COSTLY and all(map(_is_cheap, inner(eqn)))
        for eqn in program.eqns
    )


def _nonfinite_weights(old: optax.Params, new: optax.Params) -> jax.Array:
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
        nodes = jax.tree.leaves(
            state, is_leaf=lambda x: isinstance(x, ExchangeState | QuasiNewtonState)
        )
        own = (node for node in nodes if not isinstance(node, QuasiNewtonState))
        return [kept(node.worker) if isinstance(node, ExchangeState) else node for node in own]

    return newly_nonfinite(kept(old.opt_state), kept(new.opt_state)).any()


def _select(is_taken: Any, new: PyTree, old: PyTree) -> PyTree:
    def node(new: Any, old: Any) -> Any:
        if isinstance(new, ExchangeState):  # a worker must stay in step with the others
            return dataclasses.replace(new, worker=_select(is_taken, new.worker, old.worker))
        if isinstance(new, QuasiNewtonState):  # it is too large to hold twice, and stays finite
            return new
        return jnp.where(is_taken, new, old)

    if is_taken is True:
        return new
    return jax.tree.map(
        node, new, old, is_leaf=lambda x: isinstance(x, ExchangeState | QuasiNewtonState)
    )
