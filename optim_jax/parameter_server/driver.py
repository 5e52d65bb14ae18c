"""The loop of a run on Ray: it deals batches, calls on the tester, and takes checkpoints."""

import dataclasses
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from optim_jax._trees import PyTree
from optim_jax.parameter_server import shard
from optim_jax.parameter_server.archive import Archive
from optim_jax.parameter_server.cluster import import_ray, results
from optim_jax.parameter_server.crew import Crew
from optim_jax.parameter_server.job import Job
from optim_jax.parameter_server.tester import Best, Verdict
from optim_jax.training.totals import Totals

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
        step: The batches dealt so far.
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
        """Deal no further batch."""
        self.stopped = self.stopped or reason

    def _keep(self, best: Best) -> None:
        self.best_record, self.best_params, self.best_model_state = best

    def __repr__(self) -> str:
        return f"RayRun(step={self.step}, stopped={self.stopped!r})"


class Pace(NamedTuple):
    """The seconds between tests and between checkpoints, or the batches between the latter."""

    test_seconds: float
    checkpoint_seconds: float
    checkpoint_steps: int | None


@dataclasses.dataclass
class Driver:
    """``seconds`` and ``totals`` are those of the checkpoint that the run starts from."""

    run: RayRun
    job: Job
    crew: Crew
    tester: Any
    archive: Archive | None
    pace: Pace
    on_record: Callable[[RayRun], Any] | None
    seconds: float
    totals: Totals

    def __post_init__(self) -> None:
        self._began = time.monotonic() - self.seconds
        self._poll: Any = None
        self._untested = "examples" in self.totals.result()
        self._tested_at = self.run.history[-1]["seconds"] if self.run.history else 0.0
        self._tested_epochs = self.crew.epochs_done
        self._saved_at, self._saved_step = self.seconds, self.run.step
        self._signalled = False

    def note_signal(self, number: int) -> None:
        self._signalled = True
        self.run.stopped = signal.Signals(number).name  # it outranks an early stop

    def drive(self) -> None:
        """Train to the end. A checkpoint is taken at rest, so that all its parts agree."""
        run, crew = self.run, self.crew
        while True:
            self.seconds = time.monotonic() - self._began
            ending = bool(run.stopped) or crew.dealer.empty
            if self._poll is None and self._untested and self._test_is_due(ending):
                self._ask_tester()
            # Only the end of the run, and a run that must be repeatable, wait for the tester.
            waits = self._poll is not None and (ending or crew.in_turn)
            if crew.at_rest and not waits and (ending or self._checkpoint_is_due()):
                self._checkpoint()
                if ending and crew.at_rest:
                    break
            if not (waits and crew.in_turn):
                crew.deal(fresh=not (ending or self._checkpoint_is_due()))
            run.step = crew.dealer.position.step
            self._collect()
        if run.best_record is None and not self._signalled:  # a finished run, less its snapshots
            self._keep(Best(run.history[-1], run.params, run.model_state))
        if self.archive is not None:
            self.archive.wait()

    def _collect(self) -> None:
        members = self.crew.calls
        calls = [*members] if self._poll is None else [self._poll, *members]
        ready = import_ray().wait(calls, timeout=_WAKE_SECONDS)[0] if calls else []
        for call in ready:
            if call not in members:
                self._poll = None
                self._hear(*results({"the tester": call}))
            elif (metrics := self.crew.collect(members[call])) is not None:
                self.totals.add(metrics)
                self._untested = True

    def _test_is_due(self, ending: bool) -> bool:
        if self._signalled:
            return False
        if ending:
            return self.crew.at_rest
        if self.crew.in_turn:  # the clock must decide nothing
            return self.crew.at_rest and self.crew.epochs_done > self._tested_epochs
        overdue = self.seconds - self._tested_at >= self.pace.test_seconds
        return overdue or self.crew.epochs_done > self._tested_epochs

    def _ask_tester(self) -> None:
        done, means = self.crew.epochs_done, self.totals.result()
        ended = done > self._tested_epochs or self.crew.dealer.empty
        record = {"epoch": done if ended else done + 1, "step": self.run.step, **means}
        record["seconds"] = self.seconds
        record["examples_per_second"] = means["examples"] / (self.seconds - self._tested_at)
        self._poll = self.tester.poll.remote(record, self.crew.model_state(), done)
        self._tested_at, self._tested_epochs = self.seconds, done
        self.totals, self._untested = Totals(), False

    def _hear(self, verdict: Verdict) -> None:
        self.run.history.append(verdict.record)
        if self.archive is not None:
            self.archive.log(verdict.record)
        if verdict.best is not None:
            self._keep(verdict.best)
        if verdict.stop and not self.crew.dealer.empty:
            self.run.stop(verdict.stop)
        if self.on_record is not None:
            self.on_record(self.run)

    def _keep(self, best: Best) -> None:
        self.run._keep(best)
        if self.archive is not None:
            self.archive.keep(best)

    def _checkpoint_is_due(self) -> bool:
        steps = self.run.step - self._saved_step
        if self.archive is None or not steps:
            return False
        if self.pace.checkpoint_steps is not None:
            return steps >= self.pace.checkpoint_steps
        return self.seconds - self._saved_at >= self.pace.checkpoint_seconds

    def _checkpoint(self) -> None:
        run, crew, pipeline = self.run, self.crew, self.job.pipeline()
        center = shard.fetch_center(crew.shards, pipeline.trainable(self.job.params))
        run.params = pipeline.with_frozen(self.job.params, center)
        run.model_state = crew.model_state()
        if self.archive is None:
            return
        trees = {"weights": run.params, "model_state": run.model_state}
        trees |= {f"worker{i}": state for i, state in crew.states().items()}
        if not crew.at_rest:  # one has just died, and its last batches must be done again first
            return
        servers = shard.ask([one.state.remote() for one in crew.shards])
        trees |= {f"shard{i}": server for i, server in enumerate(servers)}
        position = crew.dealer.position
        data = {
            "epoch": position.epoch - (position.batches == 0 and position.step > 0),
            "step": position.step,
            "position": position,
            "turn": crew.turn,
            "shards": len(servers),
            "workers": run.workers,
            "seconds": self.seconds,
            "history": run.history,
            "totals": self.totals.dump(),
        }
        self.archive.checkpoint(trees, data)
        self._saved_at, self._saved_step = time.monotonic() - self._began, run.step
