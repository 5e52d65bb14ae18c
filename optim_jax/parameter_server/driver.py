"""The loop of a run on Ray: it deals batches, calls on the tester, and takes checkpoints."""

import dataclasses
import enum
import signal
import time
from collections.abc import Callable
from typing import Any

import optax

from optim_jax._trees import PyTree
from optim_jax.checkpoint.settings import Settings
from optim_jax.engine.records import new_record, stop_signal
from optim_jax.hooks.reports import append_record
from optim_jax.metrics.totals import Totals
from optim_jax.parameter_server import shard
from optim_jax.parameter_server.archive import Archive
from optim_jax.parameter_server.cluster import import_ray, results
from optim_jax.parameter_server.job import Job
from optim_jax.parameter_server.pool import WorkerPool
from optim_jax.parameter_server.tester import Best, TestResult

_WAKE_SECONDS = 0.2


@dataclasses.dataclass(repr=False)
class RayRun:
    """One call of :func:`train_on_ray`, as it stands.

    Attributes:
        params: The centre, once the run has ended.
        model_state: The workers' mean model state then.
        best_params: The centre with the best validation score so far, or else the latest tested.
        best_model_state: The model state that goes with it.
        best_record: Its record.
        history: The tester's records. Each has ``epoch``, ``step``, ``seconds`` since the start,
            ``examples_per_second`` and the training metrics' means since the record before, and
            the scores as ``valid_*`` and ``test_*``.
        workers: For each worker, its ``host`` and ``pid``, whether it is ``alive``, its
            ``batches``, ``syncs``, ``compute_seconds`` and ``sync_seconds``, and its
            ``mean_staleness`` and ``max_staleness``: the others' pushes between two of its own.
        step: The updates dealt so far, to all workers together.
        stopped: Why the run ended early.
    """

    params: optax.Params = None
    model_state: PyTree = None
    best_params: optax.Params = None
    best_model_state: PyTree = None
    best_record: dict[str, Any] | None = None
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    workers: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    step: int = 0
    stopped: str | None = None

    def stop(self, reason: str = "stopped by on_record") -> None:
        """Deal no further batch. ``stopped`` keeps the first reason."""
        self.stopped = self.stopped or reason

    def __repr__(self) -> str:
        return f"RayRun(step={self.step}, stopped={self.stopped!r})"


class Phase(enum.Enum):
    """What the driver is doing. Only in the first does it deal new batches."""

    TRAINING = enum.auto()
    SAVING = enum.auto()  # the workers finish their batches for a checkpoint
    TESTING = enum.auto()  # a run that is ending, or must be repeatable, waits for the tester
    ENDING = enum.auto()  # the workers finish their batches for the last test and checkpoint


@dataclasses.dataclass
class Driver:
    """Runs the loop. ``seconds`` and ``totals`` are those of the checkpoint that it starts from."""

    run: RayRun
    job: Job
    pool: WorkerPool
    tester: Any
    archive: Archive | None
    test_seconds: float
    on_record: Callable[[RayRun], Any] | None
    seconds: float
    totals: Totals
    settings: Settings | None

    def __post_init__(self) -> None:
        self._began = time.monotonic() - self.seconds
        self._poll: Any = None
        self._untested = "examples" in self.totals.result()
        self._tested_at = self.run.history[-1]["seconds"] if self.run.history else 0.0
        self._tested_epochs = self.pool.epochs_done
        if self.archive is not None:
            self.archive.saver.count_from(self.run.step)

    def note_signal(self, number: int) -> None:
        self.run.stopped = signal.Signals(number).name  # it outranks an early stop

    def drive(self) -> None:
        """Train to the end. Checkpoints wait for idle workers, so that all their parts agree."""
        run = self.run
        pool = self.pool
        while True:
            self.seconds = time.monotonic() - self._began
            phase = self._phase()
            if self._poll is None and self._untested and self._test_is_due(phase):
                self._ask_tester()
                phase = self._phase()
            if phase in (Phase.SAVING, Phase.ENDING) and pool.is_idle:
                self._checkpoint()
                if phase is Phase.ENDING and pool.is_idle:  # unless a worker has just died
                    break
                phase = self._phase()
            if phase is not Phase.TESTING or not pool.in_turn:
                pool.deal(fresh=phase is Phase.TRAINING)
            run.step = pool.queue.position.step
            self._collect()
        if run.best_record is None and not stop_signal(run.stopped):  # its snapshots are gone
            self._keep(Best(run.history[-1], run.params, run.model_state))
        if self.archive is not None:
            self.archive.wait()

    def _phase(self) -> Phase:
        ending = bool(self.run.stopped) or self.pool.queue.empty
        if self._poll is not None and (ending or self.pool.in_turn):
            return Phase.TESTING
        if ending:
            return Phase.ENDING
        is_due = self.archive is not None and self.archive.saver.is_due(self.run.step)
        return Phase.SAVING if is_due else Phase.TRAINING

    def _collect(self) -> None:
        workers = self.pool.calls
        calls = [*workers] if self._poll is None else [self._poll, *workers]
        ready = import_ray().wait(calls, timeout=_WAKE_SECONDS)[0] if calls else []
        for call in ready:
            if call not in workers:
                self._poll = None
                self._record(*results({"the tester": call}))
                continue
            for metrics in self.pool.collect(workers[call]):
                self.totals.add(metrics)
                self._untested = True

    def _test_is_due(self, phase: Phase) -> bool:
        if stop_signal(self.run.stopped):
            return False
        if phase is Phase.ENDING:
            return self.pool.is_idle
        if self.pool.in_turn:  # the clock must decide nothing
            return self.pool.is_idle and self.pool.epochs_done > self._tested_epochs
        overdue = self.seconds - self._tested_at >= self.test_seconds
        return overdue or self.pool.epochs_done > self._tested_epochs

    def _ask_tester(self) -> None:
        done = self.pool.epochs_done
        means = self.totals.result()
        ended = done > self._tested_epochs or self.pool.queue.empty
        epoch = done if ended else done + 1
        took = self.seconds - self._tested_at
        record = new_record(epoch, self.run.step, means, self.seconds, took)
        self._poll = self.tester.poll.remote(record, self.pool.model_state(), done)
        self._tested_at = self.seconds
        self._tested_epochs = done
        self.totals = Totals()
        self._untested = False

    def _record(self, tested: TestResult) -> None:
        self.run.history.append(tested.record)
        if self.archive is not None:
            append_record(self.archive.log_path, tested.record)
        if tested.best is not None:
            self._keep(tested.best)
        if tested.stop and not self.pool.queue.empty:
            self.run.stop(tested.stop)
        if self.on_record is not None:
            self.on_record(self.run)

    def _keep(self, best: Best) -> None:
        self.run.best_record, self.run.best_params, self.run.best_model_state = best
        if self.archive is not None:
            self.archive.keep(best)

    def _checkpoint(self) -> None:
        run = self.run
        pool = self.pool
        run.params = shard.fetch_center(pool.shards, self.job)
        run.model_state = pool.model_state()
        if self.archive is None:
            return
        trees = {"weights": run.params, "model_state": run.model_state}
        trees |= {f"worker{i}": state for i, state in pool.states().items()}
        if not pool.is_idle:  # one has just died, and its last batches must be done again first
            return
        servers = shard.ask([one.state.remote() for one in pool.shards])
        trees |= {f"shard{i}": server for i, server in enumerate(servers)}
        position = pool.queue.position
        is_between_epochs = position.batches == 0 and position.round is None
        data = {
            "epoch": position.epoch - (is_between_epochs and position.step > 0),
            "step": position.step,
            "position": position,
            "source": pool.queue.source_position(),
            "turn": pool.turn,
            "shards": len(servers),
            "workers": run.workers,
            "seconds": self.seconds,
            "history": run.history,
            "totals": self.totals.dump(),
            "settings": self.settings,
        }
        self.archive.checkpoint(trees, data)
