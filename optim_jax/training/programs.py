"""The compiled functions behind ``TrainStep``."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax._patterns import with_frozen
from optim_jax._sharding import like, like_weights, pin, under_mesh
from optim_jax._trees import PyTree
from optim_jax.training import foreign
from optim_jax.training.accumulation import Accumulated
from optim_jax.training.batches import ShapeCounter
from optim_jax.training.events import Trace
from optim_jax.training.extras import extras_of
from optim_jax.training.options import StepOptions
from optim_jax.training.pipeline import Pipeline
from optim_jax.training.state import Fault, TrainState
from optim_jax.training.totals import no_sums, with_batch
from optim_jax.transforms.noise import as_key, key_data


class Programs:
    """Those that take a state are written for one worker, and run on all of them."""

    def __init__(self, options: StepOptions, donate: bool) -> None:
        self._options, self._placement, each = options, options.placement, options.placement.map
        self._donated, self._shapes = (0,) if donate else (), ShapeCounter()
        self.init = jax.jit(each(self._first_state, None))
        self.complete = jax.jit(each(under_mesh(options.completed)))
        self.eval_model = jax.jit(each(self._model_to_evaluate))
        self.evaluate, self.predict = jax.jit(self._evaluation), jax.jit(self._prediction)

    def steps(self, shardings: Any) -> tuple[Any, Any]:
        """One step and a loop of steps, which hold the state to these ``auto_shardings``."""
        mapped = self._placement.map(self._step)

        def step(state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
            state, metrics = mapped(state, batch)
            return pin(state, shardings), metrics

        def loop(state: TrainState, batches: PyTree, count: jax.Array) -> tuple[Any, ...]:
            def take(i: Any, state: TrainState) -> tuple[TrainState, dict[str, Any]]:
                return one(state, jax.tree.map(lambda x: x[i], batches))

            def turn(i: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
                state, metrics = take(i, carry[0])
                return state, metrics, with_batch(carry[2], metrics, i)

            metrics = optax.tree.zeros_like(jax.eval_shape(take, 0, state)[1])
            start = (
                state,
                metrics,
                no_sums(metrics, max(map(len, jax.tree.leaves(batches)), default=1)),
            )
            state, *results = jax.lax.fori_loop(0, count, turn, start)
            return pin(state, shardings), *results

        one = jax.jit(under_mesh(step), donate_argnums=self._donated)
        return one, jax.jit(under_mesh(loop), donate_argnums=self._donated)

    @under_mesh
    def _first_state(self, params: optax.Params, model_state: PyTree, key: jax.Array) -> TrainState:
        params, zero = _strong(params), jnp.zeros([], jnp.int32)
        trainable = self._options.trainable(params)
        self._options.coefficients(params)  # a misspelt module fails here, not at the first step
        state = TrainState(
            params=params,
            opt_state=like_weights(foreign.init(self._options.optimizer, trainable), trainable),
            model_state=model_state,
            key=key,
            step=zero,
            epoch=zero + 1,
            batch=zero,
            skipped=zero,
            accumulated=Accumulated.empty(trainable) if self._options.accumulate > 1 else None,
            fault=Fault(zero, zero),
        )
        return self._placement.start(_strong(self._options.completed(state)))

    def _step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        self._shapes.note("training", batch)
        return Pipeline(self._options, state, batch).run()

    @under_mesh
    def _model_to_evaluate(self, state: TrainState) -> tuple[optax.Params, PyTree]:
        extras, model_state = extras_of(state), state.model_state
        trainable = self._options.trainable(state.params)
        weights = self._options.eval_params(extras.optimizer_state, trainable)
        if (average := extras.weight_average) is not None:
            weights = average.eval_params(weights)
            model_state = average.eval_model_state(model_state)
        model_state, _ = self._placement.average(model_state, jnp.float32(1))
        model = _strong((with_frozen(state.params, weights), model_state))
        return like(model, (state.params, state.model_state))

    @under_mesh
    def _evaluation(
        self, params: PyTree, model_state: PyTree, epoch: jax.Array, step: jax.Array, batch: PyTree
    ) -> dict[str, Any]:
        self._shapes.note("evaluation", batch)
        trace = Trace(False, epoch, step, params, batch)
        outcome = self._options.objective.evaluate(trace, model_state, as_key(key_data(0)))
        return {"loss": outcome.loss, **outcome.metrics}

    @under_mesh
    def _prediction(
        self, params: PyTree, model_state: PyTree, epoch: jax.Array, step: jax.Array, batch: PyTree
    ) -> PyTree:
        self._shapes.note("prediction", batch)
        trace = Trace(False, epoch, step, params, batch)
        return self._options.objective.predict(trace, model_state, as_key(key_data(0)))


def _strong(tree: PyTree) -> PyTree:
    """Copy ``tree`` without weak types, which would cost a second compilation.

    No two leaves of the copy share a buffer, so all of them can be donated.
    """
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), tree)
