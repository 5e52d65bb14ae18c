"""The hook that saves a run and resumes it."""

import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._trees import leaf_names
from optim_jax.distributed.processes import highest, is_first
from optim_jax.distributed.workers import gather
from optim_jax.training.engine import Engine
from optim_jax.training.run import Run
from optim_jax.training.store import CheckpointError, Snapshot, Store

_AGREE_EVERY = 16  # steps between the votes of several processes


class Checkpoint:
    """Save the run from time to time and at its end. On Ctrl-C or SIGTERM, save and stop.

    A resumed run ends with the same weights as an unbroken one, if its batches come in the same
    order each time. Weights that are not finite are never saved.

    Args:
        directory: Holds a numbered folder for each save. One run at a time can use it.
        resume: True to carry on from the last checkpoint, if there is one, or a checkpoint's
            number. Without it, a folder that has checkpoints is refused.
        every_seconds: The time between saves.
        every_steps: The steps between saves, instead of the time.
        keep: How many checkpoints to keep.
        metadata: JSON data to store in each one.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        resume: bool | int = False,
        every_seconds: float = 60.0,
        every_steps: int | None = None,
        keep: int = 3,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        _checks.counting(keep=keep, every_steps=1 if every_steps is None else every_steps)
        _checks.positive(every_seconds=every_seconds)
        self._store, self._resume = Store(directory, keep), resume
        self._every_seconds, self._every_steps = every_seconds, every_steps
        self._metadata = json.loads(json.dumps(metadata or {}))

    def attach(self, engine: Engine) -> None:
        self._engine = engine
        # Restore before any other hook looks, and save after all have had their say.
        engine.on("start", self._start, training=True, order=-100)
        engine.on("update", self._save_if_due, order=100)
        if self._every_steps is not None:
            engine.on("update", self._save_unless_stopped, every=self._every_steps, order=100)
        engine.on("end", self._save, training=True, order=100)

    def _start(self, run: Run) -> None:
        self._saved_at, self._signal = time.monotonic(), 0
        run.cleanup.enter_context(on_signals(partial(self._note_signal, run)))
        if is_first():
            run.cleanup.enter_context(locked(self._store.directory))
        if self._resume is False:
            if self._store.numbers():
                raise CheckpointError(
                    f"{self._store.directory} has checkpoints: pass resume=True, or another folder"
                )
        elif self._resume is not True:
            self._restore(run, self._store.load(self._resume))
        elif self._store.numbers():
            self._restore(run, self._store.load())
        else:
            run.restored = run.step == 0  # the logs of a run that died before its first save go
        if highest(run.step, -run.step) != [run.step, -run.step]:
            raise CheckpointError(f"all processes must see the same folder {self._store.directory}")

    def _restore(self, run: Run, snapshot: Snapshot) -> None:
        data, step = snapshot.data, self._engine.step
        state = step._restore(snapshot.fill("state", run.state))
        if data["has_best"]:
            run.best_params, run.best_model_state = snapshot.fill(
                "best", step._eval_variables(state)
            )
        run.state, run.restored = state, True
        run.epoch, run.step, run.batches = data["epoch"], data["step"], data["batches"]
        run.history, run.seconds = data["history"], data["seconds"]
        run.totals.load(data["totals"])

    def _note_signal(self, run: Run, number: int) -> None:
        self._signal = number
        if jax.process_count() == 1:
            run.stop(signal.Signals(number).name)

    def _save_if_due(self, run: Run) -> None:
        due: int = time.monotonic() - self._saved_at >= self._every_seconds
        if jax.process_count() > 1:  # each has its own clock and signals, but they must act as one
            due, number = highest(due, self._signal) if run.step % _AGREE_EVERY == 0 else (0, 0)
            if number:
                run.stop(signal.Signals(number).name)
        if due and self._every_steps is None:
            self._save_unless_stopped(run)

    def _save_unless_stopped(self, run: Run) -> None:
        if not run.stopped:  # the end of the run saves
            self._save(run)

    def _save(self, run: Run) -> None:
        self._engine.step.check(run.state)
        state = gather(run.state)
        for name, w in zip(leaf_names(state.params), jax.tree.leaves(state.params), strict=True):
            if not np.isfinite(np.asarray(w)).all():
                raise CheckpointError(
                    f"step {run.step}: the value of {name or 'the parameters'} is not finite, so "
                    "nothing was saved. Earlier checkpoints are intact"
                )
        trees: dict[str, Any] = {"state": state}
        if run.best_params is not None:
            trees["best"] = run.best_params, run.best_model_state
        weights = self._engine.step.eval_params(run.state)
        if not jax.tree.all(jax.tree.map(np.array_equal, weights, state.params)):
            trees["weights"] = weights
        data = {
            "epoch": run.epoch,
            "step": run.step,
            "batches": run.batches,
            "seconds": run.seconds,
            "history": json.loads(json.dumps(run.history, default=lambda array: array.tolist())),
            "totals": run.totals.dump(),
            "has_best": run.best_params is not None,
            "metadata": self._metadata,
        }
        if is_first():
            self._store.save(trees, data)
        self._saved_at = time.monotonic()


def load_params(directory: str | os.PathLike[str], like: optax.Params) -> optax.Params:
    """The ``eval_params`` of the last checkpoint in ``directory``, to use or start a new run from.

    ``like`` gives their structure, shapes and dtypes. Any difference is an error that names it.
    """
    return weights_of(Store(directory).load()).fill("params", like)


def weights_of(checkpoint: Snapshot) -> Snapshot:
    """A checkpoint's ``eval_params`` as ``params``. They are stored apart only if they differ."""
    arrays = checkpoint.arrays
    source = "weights" if any(p.split("/")[0] == "weights" for p in arrays) else "state/params"
    weights = {
        "params" + path.removeprefix(source): array
        for path, array in arrays.items()
        if f"{path}/".startswith(f"{source}/")
    }
    return Snapshot(weights, checkpoint.data)


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Hold ``directory`` for this run. The system lets go of it when the process dies."""
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise CheckpointError(f"another run is using {directory}") from None
    with lock:
        yield


@contextlib.contextmanager
def on_signals(action: Callable[[int], None]) -> Iterator[None]:
    """Call ``action`` on the first Ctrl-C or SIGTERM. A second one acts as it did before."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def stop(number: int, frame: Any) -> None:
        restore()
        action(number)

    for number in previous:
        signal.signal(number, stop)
    try:
        yield
    finally:
        restore()
