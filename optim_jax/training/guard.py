"""Finding out, on the device, what made a step non-finite, and saying so on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._transformation import HIGHEST_RATE, Bound
from optim_jax._trees import PyTree, are_finite, find, leaf_names, rough_norm
from optim_jax.distributed.workers import gather
from optim_jax.errors import DivergenceError
from optim_jax.lbfgs.state import LBFGSState
from optim_jax.lbfgs.status import LBFGSStatus
from optim_jax.training.state import Fault, TrainState
from optim_jax.transforms.clipping import Norm

# A fault's cause is a place in the list that `describe` builds. This is added to it if the fault
# has halted the run, and was not merely skipped.
_HALTED = 2**30
_HIGHEST_FACTOR = 10  # on the rate, for which an optimizer's bound leaves room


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


def record_update(state: TrainState, updated: Any, spoilt: jax.Array, halts: bool) -> TrainState:
    """Count the step as skipped if its update was undone, given the flags from ``commit``.

    An L-BFGS update that met a non-finite loss on its way, which it does not step to, stands but
    counts as skipped too.
    """
    failed, weights = spoilt.any(), len(spoilt) - 1
    causes = jnp.append(spoilt[:-1], jnp.array([~failed, True]))  # in the order of `describe`
    cause = 2 * weights + 2 + jnp.argmax(causes)
    for part in find(state.opt_state, lambda node: isinstance(node, LBFGSState)):
        failed |= updated & (part.status == LBFGSStatus.NON_FINITE)
    return record(state, failed, cause, halts)


def raise_if_halted(state: TrainState) -> None:
    """Raise the ``NonFiniteError`` of the earliest fault that has halted a worker, if any has."""
    steps, causes = (np.ravel(x) for x in gather(state.fault))
    if not (steps := np.where(has_halted(causes), steps, 0)).any():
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
        "the loss where L-BFGS tried to go is not finite",
        "the gradient is so large that its square is not finite in the optimizer's state",
        *(f"the new value of {name} is not finite" for name in others),
    ]
    return f"step {step}: {causes[cause % _HALTED]}"
