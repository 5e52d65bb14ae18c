"""The tester: it scores the centre while the workers go on, and knows the best so far."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import optax

from optim_jax._trees import PyTree
from optim_jax.parameter_server.job import Job
from optim_jax.parameter_server.shard import fetch_center
from optim_jax.training.engine import Engine


class Exam(NamedTuple):
    """Batches by the prefix of their metrics, and what to watch. ``sign`` is 1 if high is good."""

    batches: Mapping[str, Sequence[PyTree]]
    metric: str
    sign: int
    patience: int | None


class Best(NamedTuple):
    record: dict[str, Any]
    params: optax.Params
    model_state: PyTree


class Verdict(NamedTuple):
    """A record with the scores added, the weights if they are a new best, and a reason to stop."""

    record: dict[str, Any]
    best: Best | None
    stop: str | None


class Tester:
    """An actor."""

    def start(
        self, job: Job, exam: Exam, shards: Sequence[Any], best: dict[str, Any] | None
    ) -> None:
        self._params, self._exam, self._shards, self._best = job.params, exam, shards, best
        self._pipeline = job.pipeline()
        self._engine = Engine(job.fn, optax.identity(), **job.options)

    def poll(self, record: dict[str, Any], model_state: PyTree, epochs_done: int) -> Verdict:
        center = fetch_center(self._shards, self._pipeline.trainable(self._params))
        params = self._pipeline.with_frozen(self._params, center)
        for prefix, batches in self._exam.batches.items():
            scores = self._engine.evaluate(params, batches, model_state=model_state)
            record |= {f"{prefix}_{name}": value for name, value in scores.items()}
        judged = "valid" in self._exam.batches  # or else the latest counts as the best
        if judged and self._exam.metric not in record:
            raise ValueError(f"no metric {self._exam.metric!r}; the run has {', '.join(record)}")
        if judged and self._best is None and math.isnan(record["valid_loss"]):
            return Verdict(record, None, None)  # a centre that has diverged is no model to keep
        if not judged or self._best is None or self._score(record) > self._score(self._best):
            self._best = record
            return Verdict(record, Best(record, params, model_state), None)
        since, patience = epochs_done - self._best["epoch"], self._exam.patience
        reason = f"{self._exam.metric} has not improved for {since} epochs"
        return Verdict(record, None, reason if patience and since >= patience else None)

    def _score(self, record: dict[str, Any]) -> float:
        value = record.get(self._exam.metric, math.nan)
        return -math.inf if math.isnan(value) else self._exam.sign * value
