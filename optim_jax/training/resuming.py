"""Fitting a saved training state to the step of the run that goes on from it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._sharding import sharding_of
from optim_jax._trees import PyTree, leaf_names
from optim_jax.distributed.exchange import exchanges
from optim_jax.errors import CheckpointError, log
from optim_jax.optimizers.states import at_step
from optim_jax.training.extras import extras_of
from optim_jax.training.rates import RateFactor
from optim_jax.training.snapshot import Snapshot
from optim_jax.training.state import TrainState
from optim_jax.training.step import TrainStep

_OPT_STATE = "state/opt_state"


def described(tree: PyTree) -> PyTree:
    """The shapes, dtypes and shardings of ``tree``, which hold no memory."""

    def leaf(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype, sharding=sharding_of(x))

    return jax.tree.map(leaf, tree)


def template_for(saved: Snapshot, step: TrainStep, state: TrainState) -> TrainState:
    """Describe ``state`` with the options that the saved run had. The others will start afresh."""
    if saved.part("state/accumulated", ""):
        state = step.accumulating(state)
    else:
        state = state._replace(accumulated=None)
    state = described(state)
    if saved.part(f"{_OPT_STATE}/rate_factor", ""):  # a rate that has been lowered stays so
        state = _with_rate_factor(state)
    extras = extras_of(state)
    stored = [name for name in extras.options() if saved.part(f"{_OPT_STATE}/{name}", name)]
    return state._replace(opt_state=extras.only(stored).packed())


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


def with_hyperparameters(saved: Snapshot, values: dict[str, Any]) -> Snapshot:
    """Put ``values``, by their paths in the optimizer's state, in the place of the saved ones."""
    arrays = dict(saved.arrays)
    for path, old in saved.arrays.items():
        # On Ray, each shard holds its part of what is the server's state on a mesh.
        own = f"/server/{path.partition('/')[2]}" if path.startswith("shard") else path
        for value in (value for name, value in values.items() if own.endswith(f"/{name}")):
            arrays[path] = np.full(old.shape, value, old.dtype)
    return saved._replace(arrays=arrays)


def restored_state(
    saved: Snapshot, step: TrainStep, like: TrainState, allow_changes: bool
) -> TrainState:
    """Read the state. If changes are allowed, an optimizer that it does not fit starts afresh."""
    saved = _with_schedules(_with_options(saved, like), like)
    wanted = set(leaf_names({"state": {"opt_state": like.opt_state}}))
    if wanted == saved.part(_OPT_STATE, _OPT_STATE).keys() or not allow_changes:
        return step.adopt(saved.fill("state", like))
    if like.step.shape:
        raise CheckpointError(
            "the saved optimizer's state does not fit this one's, and the workers cannot start it "
            "afresh: start a new run from the result of load_model"
        )
    log.warning("the saved optimizer's state does not fit this one's, which starts afresh")
    rest = _without(saved, saved.part(_OPT_STATE, _OPT_STATE))
    state = rest.fill("state", like._replace(opt_state=None))
    fresh = step.init(state.params, model_state=state.model_state).opt_state
    counted = at_step(fresh, saved.data["step"], schedules_only=True)
    placed = jax.tree.map(lambda x, y: jax.device_put(x, y.sharding), counted, fresh)
    return step.adopt(state._replace(opt_state=placed))


def _with_rate_factor(state: TrainState) -> TrainState:
    scalar = jax.ShapeDtypeStruct(
        state.step.shape, jnp.result_type(float), sharding=state.step.sharding
    )
    extras = extras_of(state)._replace(rate_factor=RateFactor(scalar, scalar))
    return state._replace(opt_state=extras)


def _with_options(saved: Snapshot, like: TrainState) -> Snapshot:
    """Leave out what was kept for an option that is now off, as ``TrainStep.adopt`` does."""
    extras = extras_of(like)
    for name in set(extras._fields[1:]) - extras.options():
        if unused := saved.part(f"{_OPT_STATE}/{name}", f"{_OPT_STATE}/{name}"):
            log.warning("the checkpoint's %s is left out, as this run has none", name)
            saved = _without(saved, unused)
    if extras.options():
        return saved
    packed = f"{_OPT_STATE}/optimizer_state"
    unpacked = _without(saved, saved.part(packed, packed))
    return saved._replace(arrays=unpacked.arrays | saved.part(packed, _OPT_STATE))


def _with_schedules(saved: Snapshot, like: TrainState) -> Snapshot:
    """Optax counts steps only for a rate that is a schedule. Add or drop such a count."""
    wanted = set(leaf_names({"state": {"opt_state": like.opt_state}}))
    stored = set(saved.part(_OPT_STATE, _OPT_STATE))
    if not all(path.endswith("/count") for path in wanted ^ stored):
        return saved
    count = np.full(like.step.shape, saved.data["step"], np.int32)
    saved = _without(saved, stored - wanted)
    return saved._replace(arrays=saved.arrays | dict.fromkeys(wanted - stored, count))


def _without(saved: Snapshot, paths: Any) -> Snapshot:
    return saved._replace(arrays={x: saved.arrays[x] for x in saved.arrays if x not in paths})
