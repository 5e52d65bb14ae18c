"""The hook that saves a run and resumes it."""

import json
import math
import os
import signal
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._json import outline
from optim_jax._sharding import sharding_of
from optim_jax._signals import on_signals
from optim_jax._trees import PyTree, are_finite, leaf_names
from optim_jax.checkpoint import settings
from optim_jax.checkpoint.store import Saver, Snapshot, Store, locked
from optim_jax.distributed.exchange import exchanges
from optim_jax.distributed.processes import failing_together, highest, is_first
from optim_jax.engine.engine import Engine
from optim_jax.engine.records import report_signal
from optim_jax.engine.run import Order, Run
from optim_jax.errors import CheckpointError, Interrupted, log
from optim_jax.hooks.reports import is_new
from optim_jax.optimizers.states import at_step
from optim_jax.step.rates import RateFactor
from optim_jax.step.state import TrainState
from optim_jax.step.train_step import TrainStep

_AGREE_EVERY = 16  # batches between the votes of several processes
_OPT_STATE = "state/opt_state"
_OPTIONAL = ("accumulated", "rate_factor", "average", "loss_scale")


class Checkpoint:
    """Save the run from time to time and at its end.

    Ctrl-C, SIGTERM and SIGHUP save the run, and then have their usual effect: ``train`` raises
    ``KeyboardInterrupt``, or ``SystemExit`` with the signal's status. No ``end`` hook is called.

    A resumed run takes the same steps as an unbroken one, or says how it differs. A new rate,
    length or option applies and is logged; another rule or model is refused. It may have another
    mesh or number of devices. Weights that are not finite are never saved. Each process writes its
    own shards while the training goes on, and ``train`` returns only when the last save is on disk.

    Args:
        directory: Holds a numbered folder for each save. One run at a time can use it.
        resume: True to carry on from the last checkpoint, if there is one, or a checkpoint's
            number. Without it, a folder that has checkpoints is refused.
        every_seconds: The time between saves.
        every_steps: The steps between saves, instead of the time.
        keep: How many checkpoints to keep.
        metadata: JSON data to store in each one.
        allow_changes: Go on from a checkpoint of another rule or another model of the same shapes.
            An optimizer that the saved state does not fit then starts afresh.
    """

    # A subclass that checks its run's settings in a way of its own need not trace them.
    compares_settings = True

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        resume: bool | int = False,
        every_seconds: float = 60.0,
        every_steps: int | None = None,
        keep: int = 3,
        metadata: dict[str, Any] | None = None,
        allow_changes: bool = False,
    ) -> None:
        _checks.counting(keep=keep, every_steps=_checks.optional(every_steps))
        _checks.positive(every_seconds=every_seconds)
        self._store = Store(directory, keep)
        self._resume = resume
        self._every_seconds = every_seconds
        self._every_steps = every_steps
        self._saver = Saver(self._store, together=jax.process_count() > 1)
        self._metadata = json.loads(json.dumps(metadata or {}))
        self._allow_changes = allow_changes
        self._settings: settings.Settings | None = None
        self._copy: TrainState | None = None
        self._is_training = False

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you."""
        self._engine = engine
        # Restore before any other hook looks, and save after all have had their say.
        engine.on("start", self._start, training=True, order=Order.RESTORE)
        engine.on("update", self._save_if_due, order=Order.SAVE, exact=False)
        if self._every_steps is not None:
            engine.on(
                "update", self._save_unless_stopped, every=self._every_steps, order=Order.SAVE
            )
        # After a signal, every checkpoint hook saves before the first of them ends the run.
        engine.on("end", self._save_if_signalled, training=True, order=Order.SAVE_ON_SIGNAL)
        engine.on("end", self._interrupt, training=True, order=Order.INTERRUPT)
        engine.on("end", self._end, training=True, order=Order.SAVE)

    def _start(self, run: Run) -> None:
        together = jax.process_count() > 1
        self._saver = Saver(self._store, self._every_seconds, self._every_steps, together)
        self._signal = 0
        self._settings = None
        run.cleanup.enter_context(on_signals(partial(self._note_signal, run)))
        if is_first():
            run.cleanup.enter_context(locked(self._store.directory))
        run.cleanup.callback(self._leave)
        self._is_training = True
        with failing_together(CheckpointError("another process could not read the checkpoint")):
            number = self._store.to_resume(self._resume)
            if number is not None:
                self._store.load_with(partial(self._restore, run), number)
            elif self._resume:
                run.restored = is_new(run)  # the logs of a run that died before any save go
        if highest(run.step, -run.step) != [run.step, -run.step]:
            raise CheckpointError(f"all processes must see the same folder {self._store.directory}")
        self._voted_at = run.step
        self._saver.count_from(run.step)

    def _restore(self, run: Run, saved: Snapshot) -> None:
        if saved.kind != "engine":
            raise CheckpointError(
                f"{self._store.directory} holds no run of the engine, but "
                f"{'one on Ray' if saved.kind == 'ray' else 'weights alone'}: start a new run in "
                "another folder from the result of load_model"
            )
        step = self._engine.step
        saved = saved.for_resuming(step.accumulate)
        # With only their shapes kept, the devices never hold two states.
        model = described(step.eval_model(run.state))
        run.state = template_for(saved, step, run.state)
        saved = for_workers(saved, run.state)
        saved.require_fit("state/params", run.state.params)
        changes = []
        if self.compares_settings and (old := saved.data.get("settings")):
            new = self._describe(run, model, old["batch"])
            changes = settings.check(old, new, self._allow_changes)
            saved = settings.with_hyperparameters(saved, settings.new_hyperparameters(old, new))
            self._settings = new
        state = restored_state(saved, step, run.state, self._allow_changes)
        run.restore(state, saved.data)
        if saved.data["has_best"]:
            run.best_params, run.best_model_state = saved.fill("best", model)
        if is_first():
            settings.report(changes)

    def _describe(self, run: Run, model: tuple[PyTree, PyTree], batch: Any) -> settings.Settings:
        told = {"epochs": run.epochs or None, "steps": run.steps or None}
        return settings.describe(self._engine.step.config, *model, batch, **told)

    def _settings_to_save(self, run: Run, model: tuple[PyTree, PyTree]) -> settings.Settings | None:
        """They are described once. A model that is not known yet is tried on this run's batch."""
        is_known = self._settings is not None and self._settings["model"] is not None
        if self.compares_settings and not is_known:
            batch = outline(run.batch)
            if self._settings is None or self._settings["batch"] != json.loads(json.dumps(batch)):
                self._settings = self._describe(run, model, batch)
        return self._settings

    def _note_signal(self, run: Run, number: int) -> None:
        self._signal = number
        if jax.process_count() == 1:
            run.stopped = signal.Signals(number).name  # it outranks an early stop

    def _save_if_due(self, run: Run) -> None:
        due: int = self._every_steps is None and self._saver.is_due(run.step)
        if jax.process_count() > 1:  # each has its own clock and signals, but they must act as one
            interval = max(_AGREE_EVERY // self._engine.step.accumulate, 1)
            if run.step // interval == self._voted_at // interval:
                return
            self._voted_at = run.step
            due, number = highest(due, self._signal)
            if number:
                run.stop(signal.Signals(number).name)
        if not self._saver.is_busy() and due:
            self._save_unless_stopped(run)

    def _save_unless_stopped(self, run: Run) -> None:
        if not run.stopped:  # the end of the run saves
            self.save(run)

    def _save_if_signalled(self, run: Run) -> None:
        [self._ending_signal] = highest(self._signal)
        if self._ending_signal:
            run.stopped = signal.Signals(self._ending_signal).name
            self._end(run)
            if is_first():
                report_signal(run.stopped, run.step, self._store.directory)

    def _interrupt(self, run: Run) -> None:
        if self._ending_signal:
            raise Interrupted(self._ending_signal)

    def _end(self, run: Run) -> None:
        self.save(run)
        self.wait()

    def _leave(self) -> None:
        """A run that fails still finishes its last save, unless that needs the other processes."""
        self._is_training = False
        self._copy = None
        if jax.process_count() == 1:
            self.wait()
        self._saver.abandon()

    def save(self, run: Run) -> None:
        """Start a checkpoint of ``run``, which is written while the run goes on.

        Another hook may call this between steps. It first waits for the save before it.
        """
        step = self._engine.step
        params = run.state.params
        self.wait()
        step.check(run.state)
        for name, is_finite in zip(leaf_names(params), _are_finite(params).tolist(), strict=True):
            if not is_finite:
                raise CheckpointError(
                    f"step {run.step}: the value of {name or 'the parameters'} is not finite, so "
                    "nothing was saved. Earlier checkpoints are intact"
                )
        trees: dict[str, Any] = {"state": self._staged(run.state)}
        if run.best_params is not None:
            trees["best"] = run.best_params, run.best_model_state
        weights, model_state = step.eval_model(run.state)
        if run.state.average is not None:
            trees["model_state"] = model_state
        if run.state.step.ndim or not _are_equal(weights, params):
            trees["weights"] = weights
        data = run.progress() | {"has_best": "best" in trees, "metadata": self._metadata}
        data["outline"] = {"params": outline(weights), "model_state": outline(model_state)}
        data["settings"] = self._settings_to_save(run, (weights, model_state))
        self._saver.save(trees, data, "engine", run.step)
        if not self._is_training:  # nothing else would wait for it
            self.wait()

    def wait(self) -> None:
        """Wait until the latest save is on disk, and raise ``CheckpointError`` if it has failed."""
        self._saver.wait()

    def _staged(self, state: TrainState) -> TrainState:
        """On a CPU, a copy of ``state`` in the memory of the last one.

        The write would otherwise hold on to the state's own memory, and the next step would have to
        fill new pages, which takes several times as long. An accelerator's state goes to the host.
        """
        if not self._is_training or any(x.platform != "cpu" for x in state.step.devices()):
            return state
        self._copy = _copy_into(self._copy, state)
        return self._copy


@partial(jax.jit, donate_argnums=0, keep_unused=True)
def _copy_into(memory: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, tree)


@jax.jit
def _are_finite(tree: PyTree) -> jax.Array:
    return are_finite(jax.tree.leaves(tree))


@jax.jit
def _are_equal(one: PyTree, other: PyTree) -> jax.Array:
    return jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, one, other))).all()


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
