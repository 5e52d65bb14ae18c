"""The train step on a worker axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._trees import PyTree, find, widen
from optim_jax.distributed import axis
from optim_jax.distributed.exchange import ExchangeState
from optim_jax.distributed.workers import Workers, gather, local
from optim_jax.errors import OptionError
from optim_jax.training import guard
from optim_jax.training.objective import Objective, Outcome
from optim_jax.training.pipeline import Pipeline
from optim_jax.training.state import TrainState
from optim_jax.training.step import TrainStep
from optim_jax.transforms.noise import share_noise


class WorkersStep(TrainStep):
    """Each array of the state and the metrics has an entry for each worker.

    With an optimizer that exchanges, such as ``downpour``, each worker has its own weights and runs
    the whole pipeline. With any other, the gradients are averaged first, and all workers hold the
    same weights.
    """

    def __init__(
        self,
        objective: Objective,
        pipeline: Pipeline,
        accumulate: int,
        stops: bool,
        donate: bool,
        workers: Workers,
    ) -> None:
        super().__init__(objective, pipeline, accumulate, stops, donate)
        self._workers, self._axis = workers, workers.axis_name
        self.jitted = jax.jit(workers.map(self._step), donate_argnums=(0,) if donate else ())
        self._begin = jax.jit(workers.map(self._first_state, None))
        self._variables = jax.jit(workers.map(self._worker_variables))
        self._watches = stops and jax.process_count() == 1  # processes must raise together

    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        return super().__call__(state, self._workers.deal(batch))

    def _several(self, state: TrainState, batches: PyTree) -> tuple[TrainState, PyTree, PyTree]:
        raise ValueError("steps_per_call cannot be used with workers")

    def _first_state(self, params: optax.Params, model_state: PyTree, key: jax.Array) -> TrainState:
        state = super()._first_state(params, model_state, key)
        return state if _exchanges(state) else share_noise(state, self._axis)

    def _keys(self, state: TrainState) -> tuple[jax.Array, jax.Array]:
        model_key, noise_key = super()._keys(state)
        me = jax.lax.axis_index(self._axis)
        if _exchanges(state):  # otherwise there is one gradient, and so one draw of noise
            noise_key = jax.random.fold_in(noise_key, me)
        return jax.random.fold_in(model_key, me), noise_key

    def _combine(
        self, state: TrainState, outcome: Outcome, grads: optax.Updates
    ) -> tuple[Outcome, optax.Updates, jax.Array]:
        examples = outcome.metrics["examples"]
        if _exchanges(state):
            return outcome, grads, examples
        total = jax.lax.psum(examples, self._axis)
        share = examples / jnp.where(total == 0, 1, total)

        def mean(x: jax.Array) -> jax.Array:
            weighted = jnp.where(share == 0, 0, widen(x) * share.astype(widen(x).dtype))
            return jax.lax.psum(weighted, self._axis).astype(x.dtype)

        return outcome._replace(loss=mean(outcome.loss)), jax.tree.map(mean, grads), total

    def _agreed(self, flag: jax.Array) -> jax.Array:
        return axis.agreed(flag, self._axis)

    def _guarded(
        self,
        state: TrainState,
        usable: jax.Array,
        diagnose: Callable[[], jax.Array],
        take: Callable[[bool | jax.Array], TrainState],
    ) -> TrainState:
        if not _exchanges(state):
            return super()._guarded(state, usable, diagnose, take)
        # A worker that skipped would miss its sync, so it steps with a gradient of zero.
        culprit = jax.lax.cond(
            self._agreed(~usable),
            lambda: diagnose().astype(jnp.int32),
            lambda: jnp.int32(0),
        )
        new, failed = take(usable), guard.record(state, True, culprit, self._stops)
        counts = optax.tree.where(usable, (new.skipped, new.fault), (failed.skipped, failed.fault))
        return new._replace(skipped=counts[0], fault=counts[1])

    def _worker_variables(self, state: TrainState) -> tuple[optax.Params, PyTree]:
        def mean(x: jax.Array) -> jax.Array:
            if jnp.issubdtype(x.dtype, jnp.inexact):
                return jax.lax.pmean(x, self._axis)
            return x

        weights, model_state = self._variables_to_evaluate(state)
        return weights, jax.tree.map(mean, model_state)

    def _eval_variables(self, state: TrainState) -> tuple[optax.Params, PyTree]:
        return local(self._variables(state))

    def _position(self, state: TrainState) -> tuple[int, int, int]:
        epoch, step, batch = map(int, local((state.epoch, state.step, state.batch)))
        return epoch, step, batch

    def _fetch(self, sums: PyTree) -> PyTree:
        return jax.tree.map(lambda x: np.asarray(x, np.float64).sum(0), gather(sums))

    def _restore(self, state: TrainState) -> TrainState:
        return self._workers.put(state)

    def _traffic(self, state: TrainState) -> dict[str, int]:
        """The bytes that workers have sent so far, as a ring or all-to-all sends them."""
        workers = self._workers.count
        if not (exchanges := _exchanges(state)):
            shapes = jax.tree.map(
                lambda w: jax.ShapeDtypeStruct(w.shape[1:], w.dtype), state.params
            )
            trainable = self._pipeline.bind(shapes).trainable(shapes)
            size = sum(w.size * max(w.dtype.itemsize, 4) for w in jax.tree.leaves(trainable))
            return {"bytes_exchanged": 2 * (workers - 1) * size * self._position(state)[1]}
        total = 0
        for part in exchanges:
            size = sum(c.nbytes for c in jax.tree.leaves(part.server.center))
            if not part.split and part.synchronous:
                size //= workers  # whole on every worker, but averaged once and not once for each
            total += 2 * (workers - 1) * size * int(local(part.syncs))
        return {"bytes_exchanged": total}

    def _require_one_worker(self) -> None:
        raise OptionError("L-BFGS, line searches and Sophia run on one worker: leave out workers")

    def _shortfall(self, state: TrainState) -> str | None:
        unsynced = any(not local(part.syncs) for part in _exchanges(state))
        late = "it was shorter than the period, so the workers never exchanged"
        return super()._shortfall(state) or (late if unsynced else None)


def _exchanges(state: TrainState) -> list[ExchangeState]:
    return find(state.opt_state, lambda node: isinstance(node, ExchangeState))
