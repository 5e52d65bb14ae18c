"""Fitting a saved training state to the step of the run that goes on from it."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._sharding import sharding_of
from optim_jax._trees import PyTree, leaf_names
from optim_jax.distributed.exchange import exchanges
from optim_jax.errors import CheckpointError, log
from optim_jax.optimizers.states import at_step
from optim_jax.training.rates import RateFactor
from optim_jax.training.snapshot import Snapshot
from optim_jax.training.state import TrainState
from optim_jax.training.step import TrainStep

_OPT_STATE = "state/opt_state"
_OPTIONAL = ("accumulated", "rate_factor", "average", "loss_scale")


def described(tree: PyTree) -> PyTree:
    """The shapes, dtypes and shardings of ``tree``, which hold no memory."""

    def leaf(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype, sharding=sharding_of(x))

    return jax.tree.map(leaf, tree)


def template_for(saved: Snapshot, step: TrainStep, state: TrainState) -> TrainState:
    """Describe ``state`` with the options that the saved run had. The others will start afresh."""
    if saved.part("state/accumulated", ""):
        state = step.accumulating(state)
    state = described(state)
    dtype = jnp.result_type(float)
    scalar = jax.ShapeDtypeStruct(state.step.shape, dtype, sharding=state.step.sharding)
    state = state._replace(rate_factor=RateFactor(scalar, scalar))  # a lowered rate stays so
    unsaved = [name for name in _OPTIONAL if not saved.part(f"state/{name}", name)]
    return state._replace(**dict.fromkeys(unsaved))


def for_workers(saved: Snapshot, like: TrainState) -> Snapshot:
    """The saved state for the number of workers that ``like`` has."""
    if saved.workers == like.step.shape:
        return saved
    if exchanges(like.opt_state):
        raise CheckpointError(
            f"the checkpoint is of {math.prod(saved.workers)} worker(s), and this run has "
            f"{math.prod(like.step.shape)}. Under this optimizer each has weights of its own, so "
            "keep their number, or start a new run from the result of load_model"
        )
    return saved.for_workers(like.step.shape)


def restored_state(
    saved: Snapshot, step: TrainStep, like: TrainState, allow_changes: bool
) -> TrainState:
    """Read the state. If changes are allowed, an optimizer that it does not fit starts afresh."""
    for name in _OPTIONAL:
        if getattr(like, name) is None and saved.part(f"state/{name}", name):
            log.warning("the checkpoint's %s is left out, as this run has none", name)
            saved = saved.without(f"state/{name}")
    saved = _with_schedules(saved, like)
    wanted = set(leaf_names({"state": {"opt_state": like.opt_state}}))
    if wanted == saved.part(_OPT_STATE, _OPT_STATE).keys() or not allow_changes:
        return step.adopt(saved.fill("state", like))
    if like.step.shape:
        raise CheckpointError(
            "the saved optimizer's state does not fit this one's, and the workers cannot start it "
            "afresh: start a new run from the result of load_model"
        )
    log.warning("the saved optimizer's state does not fit this one's, which starts afresh")
    state = saved.without(_OPT_STATE).fill("state", like._replace(opt_state=None))
    fresh = step.init(state.params, model_state=state.model_state).opt_state
    counted = at_step(fresh, saved.data["step"], schedules_only=True)
    placed = jax.tree.map(lambda x, y: jax.device_put(x, y.sharding), counted, fresh)
    return step.adopt(state._replace(opt_state=placed))


def _with_schedules(saved: Snapshot, like: TrainState) -> Snapshot:
    """Optax counts steps only for a rate that is a schedule. Add or drop such a count."""
    wanted = set(leaf_names({"state": {"opt_state": like.opt_state}}))
    stored = set(saved.part(_OPT_STATE, _OPT_STATE))
    if not all(path.endswith("/count") for path in wanted ^ stored):
        return saved
    count = np.full(like.step.shape, saved.data["step"], np.int32)
    dropped = stored - wanted
    kept = {path: x for path, x in saved.arrays.items() if path not in dropped}
    return saved._replace(arrays=kept | dict.fromkeys(wanted - stored, count))
