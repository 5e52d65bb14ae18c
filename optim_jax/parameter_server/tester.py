"""The tester: it scores the centre while the workers go on, and knows the best so far."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import optax

from optim_jax._trees import PyTree
from optim_jax.engine.evaluator import Evaluator
from optim_jax.engine.records import Monitor, Record, prefixed
from optim_jax.parameter_server.job import Job
from optim_jax.parameter_server.shard import fetch_center
from optim_jax.step.options import model_options


class Evaluation(NamedTuple):
    """What the tester scores, by the prefix of their metrics, and how it judges the scores."""

    batches: Mapping[str, Sequence[PyTree]]
    monitor: Monitor
    patience: int | None


class Best(NamedTuple):
    record: dict[str, Any]
    params: optax.Params
    model_state: PyTree


class TestResult(NamedTuple):
    """A record with the scores added, the weights if they are a new best, and a reason to stop."""

    record: dict[str, Any]
    best: Best | None
    stop: str | None


class Tester:
    """The actor that scores the centre, and remembers the record of the best one."""

    def start(self, job: Job, plan: Evaluation, shards: Sequence[Any], best: Record | None) -> None:
        self._job = job
        self._plan = plan
        self._shards = shards
        self._best = best
        self._evaluator = Evaluator(job.fn, **model_options(job.options))

    def poll(self, record: Record, model_state: PyTree, epochs_done: int) -> TestResult:
        """Add the centre's scores to ``record``. Without validation, the latest is the best."""
        params = fetch_center(self._shards, self._job)
        (splits, monitor, patience) = self._plan
        for prefix, batches in splits.items():
            scores = self._evaluator.evaluate(params, batches, model_state=model_state)
            record |= prefixed(prefix, scores)
        if validates := "valid" in splits:
            monitor.require(record)
        if validates and self._best is None and math.isnan(record["valid_loss"]):
            return TestResult(record, None, None)  # a centre that has diverged is no model to keep
        if not validates or self._best is None or monitor.improves(record, self._best):
            self._best = record
            return TestResult(record, Best(record, params, model_state), None)
        since = epochs_done - self._best["epoch"]
        return TestResult(record, None, monitor.reason_to_stop(since, patience))
