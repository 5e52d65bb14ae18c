"""Finding out, on the device, what made a step non-finite, and saying so on the host."""

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import find, leaf_names
from optim_jax.lbfgs.state import LBFGSState
from optim_jax.lbfgs.status import LBFGSStatus
from optim_jax.training.state import Fault, TrainState


class NonFiniteError(FloatingPointError):
    """A step's loss or gradient was NaN or infinite.

    Attributes:
        step: That step, counted from 1.
        state: The training state with the weights from before it, ready to go on from.
    """

    def __init__(self, message: str, step: int, state: TrainState) -> None:
        super().__init__(message)
        self.step = step
        self.state = state


def no_fault() -> Fault:
    return Fault(jnp.zeros([], jnp.int32), jnp.zeros([], jnp.int32))


def diagnose(state: TrainState, grads: optax.Updates) -> Fault:
    """Record the first non-finite weight, or else gradient, or else the loss. Keep an older fault.

    ``grads`` has the structure of the parameters, with None for the frozen ones.
    """
    weights, shape = jax.tree.flatten(state.params)
    suspects = [*weights, *shape.flatten_up_to(grads)]  # type: ignore[attr-defined]
    finite = [x is None or jnp.isfinite(x).all() for x in suspects]
    culprit = jnp.argmin(jnp.array([*finite, False])).astype(jnp.int32)
    return optax.tree.where(state.fault.step > 0, state.fault, Fault(state.step + 1, culprit))


def after_closure(state: TrainState) -> tuple[TrainState, jax.Array | bool]:
    """Count an L-BFGS update that met a non-finite loss on its way, which it does not step to."""
    inner = find(state.opt_state, lambda node: isinstance(node, LBFGSState))
    if not inner:
        return state, True
    failed = jnp.stack([part.status == LBFGSStatus.NON_FINITE for part in inner]).any()
    first = failed & (state.fault.step == 0)
    fault = optax.tree.where(first, Fault(state.step + 1, jnp.int32(-1)), state.fault)
    return state._replace(skipped=state.skipped + failed, fault=fault), ~failed


def describe(params: optax.Params, step: int, culprit: int) -> str:
    """The message for a fault that :func:`diagnose` recorded."""
    names = [name or "the parameters" for name in leaf_names(params)]
    suspects = [
        *(f"the value of {name}" for name in names),
        *(f"the gradient of {name}" for name in names),
        "the loss",
        "the loss where L-BFGS tried to go",
    ]
    return f"step {step}: {suspects[culprit]} is not finite"
