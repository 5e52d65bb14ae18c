"""The driver's view of the workers: who is busy with what, and what each has done."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from optim_jax._trees import PyTree, mean_of
from optim_jax.errors import ClusterError, log
from optim_jax.parameter_server import shard
from optim_jax.parameter_server.cluster import Died, import_ray, result
from optim_jax.parameter_server.job import BatchQueue, Update
from optim_jax.parameter_server.worker import Report

_COUNTERS = "batches syncs compute_seconds sync_seconds mean_staleness max_staleness".split()


@dataclasses.dataclass(eq=False)
class WorkerHandle:
    """One worker. ``unsent`` has the updates that the server has not heard of yet."""

    actor: Any
    statistics: dict[str, Any]
    model_state: PyTree
    call: Any = None
    unsent: list[Update] = dataclasses.field(default_factory=list)
    push: PyTree = None  # in a synchronous run, while it waits for the others
    waits_since: float = 0.0

    def note_sync(self, seconds: float, staleness: int) -> None:
        own = self.statistics
        own["syncs"] += 1
        own["sync_seconds"] += seconds
        own["mean_staleness"] += (staleness - own["mean_staleness"]) / own["syncs"]
        own["max_staleness"] = max(own["max_staleness"], staleness)
        self.unsent = []


def new_statistics(number: int) -> dict[str, Any]:
    return {"worker": number, **dict.fromkeys(_COUNTERS, 0)}


class WorkerPool:
    """Keeps the workers busy. With ``in_turn`` only one works at a time, ``turn`` the next."""

    def __init__(
        self,
        workers: list[WorkerHandle],
        shards: Sequence[Any],
        queue: BatchQueue,
        in_turn: bool,
        turn: int,
    ) -> None:
        self.workers = workers
        self.shards = shards
        self.queue = queue
        self.in_turn = in_turn
        self.turn = turn

    @property
    def alive(self) -> list[WorkerHandle]:
        return [worker for worker in self.workers if worker.statistics["alive"]]

    @property
    def calls(self) -> dict[Any, WorkerHandle]:
        return {worker.call: worker for worker in self.alive if worker.call is not None}

    @property
    def is_idle(self) -> bool:
        """Whether every batch dealt so far is in the state of a living worker or of the server."""
        return not (self.calls or self._waiting or self.queue.returned)

    @property
    def epochs_done(self) -> int:
        held = [worker.unsent[-1] for worker in self.calls.values() if worker.unsent]
        epochs = [item.epoch for item in (*held, *self.queue.returned)]
        return min([self.queue.position.epoch, *epochs]) - 1

    @property
    def _waiting(self) -> list[WorkerHandle]:
        return [worker for worker in self.alive if worker.push is not None]

    def deal(self, fresh: bool) -> None:
        """Give each free worker an update. Without ``fresh``, only what going idle needs."""
        for worker in self.workers[self.turn :] + self.workers[: self.turn]:
            if self.in_turn and self.calls:
                break
            if not worker.statistics["alive"] or worker.call is not None or worker.push is not None:
                continue
            item = self.queue.take(fresh or bool(self._waiting))
            if item is None:
                break
            worker.unsent.append(item)
            worker.call = worker.actor.train.remote(item)
            self.turn = (worker.statistics["worker"] + 1) % len(self.workers)
        self.queue.prepare()
        if self._waiting and not self.calls:
            self._serve_together(self._waiting)

    def collect(self, worker: WorkerHandle) -> list[dict[str, Any]]:
        """Take in a worker's finished call. Returns its batches' metrics, unless it has died."""
        call = worker.call
        worker.call = None
        try:
            report: Report = result(call)
        except Died:
            self._remove_dead(worker)
            return []
        worker.statistics["batches"] += len(report.metrics)
        worker.statistics["compute_seconds"] += report.compute_seconds
        worker.model_state = report.model_state
        worker.push = report.push
        worker.waits_since = time.perf_counter()
        if report.staleness is not None:
            worker.note_sync(report.sync_seconds, report.staleness)
        return report.metrics

    def model_state(self) -> PyTree:
        """The living workers' mean, as on a mesh."""
        return mean_of([worker.model_state for worker in self.alive])

    def states(self) -> dict[int, PyTree]:
        """The state of each worker that answers."""
        calls = {worker: worker.actor.state.remote() for worker in self.alive}
        states = {}
        for worker, call in calls.items():
            try:
                states[worker.statistics["worker"]] = result(call)
            except Died:
                self._remove_dead(worker)
        return states

    def _serve_together(self, workers: list[WorkerHandle]) -> None:
        mean = mean_of([worker.push for worker in workers])
        parts = zip(self.shards, shard.split(mean, len(self.shards)), strict=True)
        answers = shard.ask([s.serve_mean.remote(part, len(workers)) for s, part in parts])
        answer = import_ray().put(shard.join(answers, mean))
        for worker, call in [(worker, worker.actor.pull.remote(answer)) for worker in workers]:
            with contextlib.suppress(Died):  # its next call will tell
                result(call)
            worker.push = None
            worker.note_sync(time.perf_counter() - worker.waits_since, 0)

    def _remove_dead(self, worker: WorkerHandle) -> None:
        import_ray().kill(worker.actor)  # it may only be out of reach, and must not push again
        worker.statistics["alive"] = False
        self.queue.give_back(worker.unsent)
        if not self.alive:
            raise ClusterError("every worker has died")
        log.warning(
            "worker %d died; the other %d take its batches",
            worker.statistics["worker"],
            len(self.alive),
        )
