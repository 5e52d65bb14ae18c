"""The hook that saves a run and resumes it."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optim_jax import _checks
from optim_jax._signals import on_signals
from optim_jax._trees import leaf_names
from optim_jax.distributed.processes import highest, is_first
from optim_jax.errors import CheckpointError
from optim_jax.training.engine import Engine
from optim_jax.training.loading import load_params as load_params  # also importable here
from optim_jax.training.policy import checkpoint_to_resume, report_signal
from optim_jax.training.run import Run
from optim_jax.training.store import Store

_AGREE_EVERY = 16  # steps between the votes of several processes


class Checkpoint:
    """Save the run from time to time and at its end.

    Ctrl-C, SIGTERM and SIGHUP save and stop the run, with a warning. ``train`` then returns, and
    ``run.stopped`` is the signal's name; ending the program is left to its caller.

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
        _checks.counting(keep=keep, every_steps=_checks.optional(every_steps))
        _checks.positive(every_seconds=every_seconds)
        self._store, self._resume = Store(directory, keep), resume
        self._every_seconds, self._every_steps = every_seconds, every_steps
        self._metadata = json.loads(json.dumps(metadata or {}))

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you.

        Args:
            engine: The engine to register with.
        """
        self._engine = engine
        # Restore before any other hook looks, and save after all have had their say.
        engine.on("start", self._start, training=True, order=-100)
        engine.on("update", self._save_if_due, order=100)
        if self._every_steps is not None:
            engine.on("update", self._save_unless_stopped, every=self._every_steps, order=100)
        engine.on("end", self._end, training=True, order=100)

    def _start(self, run: Run) -> None:
        self._saved_at, self._signal = time.monotonic(), 0
        run.cleanup.enter_context(on_signals(partial(self._note_signal, run)))
        if is_first():
            run.cleanup.enter_context(locked(self._store.directory))
        if (saved := checkpoint_to_resume(self._store, self._resume)) is not None:
            step = self._engine.step
            run.restore(step.place(saved.fill("state", run.state)), saved.data)
            if saved.data["has_best"]:
                best = saved.fill("best", step.eval_model(run.state))
                run.best_params, run.best_model_state = best
        elif self._resume:
            run.restored = run.step == 0  # the logs of a run that died before its first save go
        if highest(run.step, -run.step) != [run.step, -run.step]:
            raise CheckpointError(f"all processes must see the same folder {self._store.directory}")

    def _note_signal(self, run: Run, number: int) -> None:
        self._signal = number
        if jax.process_count() == 1:
            run.stopped = signal.Signals(number).name  # it outranks an early stop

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
            self.save(run)

    def _end(self, run: Run) -> None:
        self.save(run)
        if is_first():
            report_signal(run.stopped, run.step, self._store.directory)

    def save(self, run: Run) -> None:
        """Save a checkpoint now. Another hook may call this between steps.

        Args:
            run: The run that the hook was given.
        """
        self._engine.step.check(run.state)
        state = self._engine.step.gather(run.state)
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
        data = run.progress() | {"has_best": "best" in trees, "metadata": self._metadata}
        if is_first():
            self._store.save(trees, data)
        self._saved_at = time.monotonic()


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
