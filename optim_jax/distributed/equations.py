"""The equations of each method, as a worker's part and a server's. Nothing here communicates."""

import dataclasses
import warnings
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar, widen
from optim_jax.optimizers.arithmetic import zeros
from optim_jax.optimizers.states import without_lookahead
from optim_jax.specs import AdjustRate


class WorkerState(NamedTuple):
    """A worker's optimizer state, and what it has gathered for its next push."""

    inner: optax.OptState
    pending: optax.Updates | None


class ServerState(NamedTuple):
    """The centre, or a range of it, and the state of the server's optimizer for that."""

    center: optax.Params
    inner: optax.OptState


@dataclasses.dataclass(frozen=True)
class Method:
    """A worker steps with ``inner`` and now and then pushes; the server answers each push.

    Here the server runs ``outer`` on the push and answers with the centre, which the worker takes
    for its weights. Subclasses say what is pushed.
    """

    inner: optax.GradientTransformation
    outer: optax.GradientTransformation
    period: Any

    def check(self, workers: int, synchronous: bool) -> None:
        """Warn if the method cannot converge with these workers."""

    def at_rate(self, adjust_rate: AdjustRate) -> "Method":
        """The method whose server has the changed rate too, if that is where the steps are made."""
        return self

    def is_sync(self, count: jax.Array) -> jax.Array:
        return count % self.period == 0

    def new_worker(self, params: optax.Params) -> WorkerState:
        return WorkerState(self.inner.init(params), None)

    def new_server(self, params: optax.Params) -> ServerState:
        center = jax.tree.map(lambda w: jnp.copy(widen(w)), params)  # a copy can be donated
        return ServerState(center, self.outer.init(center))

    def work(
        self, grads: optax.Updates, worker: WorkerState, params: optax.Params, **extra: Any
    ) -> tuple[optax.Updates, WorkerState]:
        """The worker's own step."""
        tx = optax.with_extra_args_support(self.inner)
        updates, inner = tx.update(grads, worker.inner, params, **extra)
        return _wide(updates), worker._replace(inner=inner)

    def push(
        self, before: WorkerState, after: WorkerState, params: optax.Params, step: PyTree
    ) -> PyTree:
        """What to send, given the worker before and after its own ``step`` from ``params``."""
        return after.pending

    def serve(self, server: ServerState, push: PyTree) -> tuple[ServerState, PyTree]:
        """Take one push, and answer it."""
        updates, inner = self.outer.update(push, server.inner, server.center)
        center = optax.apply_updates(server.center, updates)
        return ServerState(center, inner), center

    def serve_mean(
        self, server: ServerState, mean: PyTree, workers: int
    ) -> tuple[ServerState, PyTree]:
        """Take all workers' pushes at once, given their mean, with one answer for all."""
        return self.serve(server, mean)

    def own_answer(self, answer: PyTree, push: PyTree) -> PyTree:
        """What the answer of :meth:`serve_mean` means for the worker that sent ``push``."""
        return answer

    def pull(
        self, worker: WorkerState, params: optax.Params, step: PyTree, answer: PyTree
    ) -> tuple[optax.Updates, WorkerState]:
        """The update that takes the place of ``step`` on a sync."""
        target = optax.tree.add(answer, _lookahead(worker, params))
        emptied = worker._replace(pending=optax.tree.zeros_like(worker.pending))
        return optax.tree.sub(target, _wide(params)), emptied


class OnWorkers(Method):
    """Pushes the sum of the worker's steps."""

    def new_worker(self, params: optax.Params) -> WorkerState:
        return WorkerState(self.inner.init(params), zeros(params))

    def work(
        self, grads: optax.Updates, worker: WorkerState, params: optax.Params, **extra: Any
    ) -> tuple[optax.Updates, WorkerState]:
        step, after = super().work(grads, worker, params, **extra)
        shift = optax.tree.sub(_lookahead(after, params), _lookahead(worker, params))
        pending = optax.tree.add(worker.pending, optax.tree.sub(step, shift))
        return step, after._replace(pending=pending)


class OnServer(OnWorkers):
    """Pushes the sum of the worker's gradients, and stays put between syncs."""

    def at_rate(self, adjust_rate: AdjustRate) -> Method:
        if adjust_rate is None:
            return self
        init, update = optax.with_extra_args_support(self.outer)
        outer = optax.GradientTransformation(init, partial(update, adjust_rate=adjust_rate))
        return dataclasses.replace(self, outer=outer)

    def work(
        self, grads: optax.Updates, worker: WorkerState, params: optax.Params, **extra: Any
    ) -> tuple[optax.Updates, WorkerState]:
        return zeros(params), worker._replace(pending=optax.tree.add(worker.pending, _wide(grads)))


class DiLoCo(Method):
    """Pushes the worker's weights at the end of each period."""

    def is_sync(self, count: jax.Array) -> jax.Array:
        return (count + 1) % self.period == 0

    def push(
        self, before: WorkerState, after: WorkerState, params: optax.Params, step: PyTree
    ) -> PyTree:
        return without_lookahead(after.inner, optax.tree.add(_wide(params), step))

    def serve(self, server: ServerState, push: PyTree) -> tuple[ServerState, PyTree]:
        return super().serve(server, optax.tree.sub(server.center, push))


@dataclasses.dataclass(frozen=True)
class Elastic(Method):
    """Pushes the worker's weights. The answer is the pull between them and the centre."""

    moving_rate: Scalar

    def check(self, workers: int, synchronous: bool) -> None:
        # Past this, an exchange leaves workers and centre further apart than it found them.
        limit = 2 / (workers + 1) if synchronous else 1
        rate = _checks.known(self.moving_rate)
        if rate is not None and rate >= limit:
            warnings.warn(
                f"moving_rate={rate:g} is unstable: it must be below {limit:.3g}, and further "
                "below the higher the learning rate is",
                stacklevel=3,
            )

    def push(
        self, before: WorkerState, after: WorkerState, params: optax.Params, step: PyTree
    ) -> PyTree:
        return without_lookahead(before.inner, _wide(params))

    def serve(self, server: ServerState, push: PyTree) -> tuple[ServerState, PyTree]:
        pull = self.own_answer(server.center, push)
        return server._replace(center=optax.tree.add(server.center, pull)), pull

    def serve_mean(
        self, server: ServerState, mean: PyTree, workers: int
    ) -> tuple[ServerState, PyTree]:
        pulls = optax.tree.scale(workers, self.own_answer(server.center, mean))
        return server._replace(center=optax.tree.add(server.center, pulls)), server.center

    def own_answer(self, answer: PyTree, push: PyTree) -> PyTree:
        return jax.tree.map(
            lambda c, w: jnp.asarray(self.moving_rate, c.dtype) * (w - c), answer, push
        )

    def pull(
        self, worker: WorkerState, params: optax.Params, step: PyTree, answer: PyTree
    ) -> tuple[optax.Updates, WorkerState]:
        return optax.tree.sub(step, answer), worker


def _wide(tree: PyTree) -> PyTree:
    return jax.tree.map(widen, tree)


def _lookahead(worker: WorkerState, params: optax.Params) -> PyTree:
    """How far ahead of its weights the worker's optimizer has it stand: zero, but for ``msgd``."""
    return optax.tree.scale(-1, without_lookahead(worker.inner, zeros(params)))
