"""A worker on Ray takes ordinary train steps, and exchanges with the shards in between."""

import os
import socket
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._branches import when
from optim_jax._trees import PyTree
from optim_jax.checkpoint.store import Snapshot
from optim_jax.distributed.equations import Method, WorkerState
from optim_jax.errors import DivergenceError
from optim_jax.optimizers.arithmetic import zeros
from optim_jax.optimizers.states import at_step
from optim_jax.parameter_server import shard
from optim_jax.parameter_server.job import Job, Update
from optim_jax.step.guard import NonFiniteError
from optim_jax.step.state import TrainState
from optim_jax.step.train_step import make_train_step
from optim_jax.transforms.noise import as_key, own_noise

_UNTIL_FLUSH = 2**30


class Report(NamedTuple):
    """What an update gave, with ``metrics`` for each of its batches.

    ``staleness`` is set after an exchange, and ``push`` if one is awaited.
    """

    metrics: list[dict[str, Any]]
    model_state: PyTree
    compute_seconds: float
    sync_seconds: float = 0.0
    staleness: int | None = None
    push: PyTree = None


class _Local(NamedTuple):
    """The optimizer's state on a worker. While ``due``, ``push`` waits to be sent."""

    steps: jax.Array
    due: jax.Array
    worker: WorkerState
    push: PyTree


def _own_steps(method: Method, number: int) -> optax.GradientTransformation:
    """The part of ``method`` that needs no server."""

    def init(params: optax.Params) -> _Local:
        worker = own_noise(method.new_worker(params), number)
        return _Local(jnp.zeros([], jnp.int32), jnp.zeros([], bool), worker, zeros(params))

    def update(
        grads: optax.Updates, state: _Local, params: optax.Params, **extra: Any
    ) -> tuple[optax.Updates, _Local]:
        step, worker = method.work(grads, state.worker, params, **extra)
        due = method.is_sync(state.steps)

        def new_push(old: PyTree) -> PyTree:
            return optax.tree.cast_like(method.push(state.worker, worker, params, step), old)

        push = when(due, new_push, state.push)
        return optax.tree.cast_like(step, grads), _Local(state.steps + 1, due, worker, push)

    return optax.GradientTransformationExtraArgs(init, update)


class Worker:
    """The actor that trains its own copy of the weights, and exchanges with the shards."""

    def start(
        self, job: Job, number: int, shards: Sequence[Any], saved: Snapshot | None
    ) -> dict[str, Any]:
        """Build the step and the state, and return the actor's host and process id."""
        self._job = job
        self._number = number
        self._shards = shards
        # The driver decides how many batches an update has, and sends them together.
        options: dict[str, Any] = job.options | {
            "accumulate": _UNTIL_FLUSH if job.accumulates else 1
        }
        self._step = make_train_step(job.fn, _own_steps(job.method, number), **options)
        seed = jax.random.fold_in(as_key(job.key), number)
        self._state = self._step.init(job.params, model_state=job.model_state, seed=seed)
        if saved is not None:
            like = _with_push(self._state, None)._replace(accumulated=None)
            if saved.part("state/accumulated", ""):
                like = like._replace(accumulated=self._step.accumulating(self._state).accumulated)
            restored = _with_push(saved.fill("state", like), self._state.opt_state.push)
            self._state = self._step.adopt(restored)
        self._advance = jax.jit(self._advanced, donate_argnums=0)
        self._flush = jax.jit(self._step.flush, donate_argnums=0)
        self._pull = jax.jit(self._pulled, donate_argnums=0)
        self._seen = [0] * len(shards)
        return {"host": socket.gethostname(), "pid": os.getpid()}

    def train(self, update: Update) -> Report:
        began = time.perf_counter()
        metrics = []
        for batch in map(self._step.pad, update.batches):
            self._state, own = self._advance(self._state, update._replace(batches=[batch]))
            metrics.append(own)
        if self._job.accumulates:
            self._state, last = self._flush(self._state, batch)
            metrics[-1] |= last | {"skipped": metrics[-1]["skipped"] | last["skipped"]}
        metrics, model_state = jax.device_get((metrics, self._state.model_state))
        if any(own["skipped"] for own in metrics):
            try:
                self._step.check(self._state)
            except NonFiniteError as error:  # its state is of no use to the driver
                raise DivergenceError(f"{error} on worker {self._number}") from None
        report = Report(metrics, model_state, time.perf_counter() - began)
        if not self._state.opt_state.due:
            return report
        if self._job.synchronous:
            return report._replace(push=jax.device_get(self._state.opt_state.push))
        staleness = self._exchange()
        seconds = time.perf_counter() - began - report.compute_seconds
        return report._replace(sync_seconds=seconds, staleness=staleness)

    def pull(self, answer: PyTree) -> None:
        self._state = jax.block_until_ready(self._pull(self._state, answer))

    def state(self) -> TrainState:
        return jax.device_get(_with_push(self._state, None))

    def _exchange(self) -> int:
        """Push and pull. Returns how many pushes of others have come since this worker's last."""
        push = jax.device_get(self._state.opt_state.push)
        parts = zip(self._shards, shard.split(push, len(self._shards)), strict=True)
        answers, seen = zip(*shard.ask([s.serve.remote(part) for s, part in parts]), strict=True)
        staleness = max(now - before for now, before in zip(seen, self._seen, strict=True)) - 1
        self._seen = list(seen)
        self.pull(shard.join(answers, push))
        return staleness

    def _advanced(self, state: TrainState, update: Update) -> tuple[TrainState, dict[str, Any]]:
        # By its own count a fast worker would run off the end of a schedule, and a slow one never
        # get there. So all follow the run: this is the count they would have at an equal pace.
        count = update.number // self._job.workers
        opt_state = at_step(state.opt_state, count, schedules_only=True)
        epoch = jnp.asarray(update.epoch, state.epoch.dtype)
        return self._step.jitted(state._replace(opt_state=opt_state, epoch=epoch), *update.batches)

    def _pulled(self, state: TrainState, answer: PyTree) -> TrainState:
        method = self._job.method
        local = state.opt_state
        params = self._step.trainable(state.params)
        if self._job.synchronous:
            answer = method.own_answer(answer, local.push)
        updates, worker = method.pull(local.worker, params, zeros(params), answer)  # it has stepped
        return state._replace(
            params=self._step.with_frozen(state.params, optax.apply_updates(params, updates)),
            opt_state=local._replace(due=jnp.zeros([], bool), worker=worker),
        )


def _with_push(state: TrainState, push: PyTree) -> TrainState:
    return state._replace(opt_state=state.opt_state._replace(push=push))
