"""The compiled functions behind ``TrainStep``."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax._patterns import with_frozen
from optim_jax._sharding import like, like_weights, pin, under_mesh
from optim_jax._trees import PyTree
from optim_jax.errors import OptionError
from optim_jax.optimizers import evaluation
from optim_jax.pytorch.conversion.continuing import Continued, parts_like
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
        self._donated, self.shapes = (0,) if donate else (), ShapeCounter(options.pad is not None)
        self.init = jax.jit(each(self._first_state, None))
        self.complete = jax.jit(each(under_mesh(options.completed)))
        self.accumulating = jax.jit(each(self._accumulating))
        self.eval_model = jax.jit(each(self._model_to_evaluate))
        self.evaluate, self.predict = jax.jit(self._evaluation), jax.jit(self._prediction)

    def steps(self, shardings: Any) -> tuple[Any, Any, Any]:
        """One batch, a loop of them and a flush, which hold the state to ``auto_shardings``."""
        mapped = self._placement.map(self._step)

        def flush(state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
            state, metrics = self._placement.map(self._flush)(state, batch)
            return pin(state, shardings), metrics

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

        compiled = partial(jax.jit, donate_argnums=self._donated)
        one = compiled(under_mesh(step))
        return one, compiled(under_mesh(loop)), compiled(under_mesh(flush))

    @under_mesh
    def _first_state(
        self,
        params: optax.Params,
        model_state: PyTree,
        key: jax.Array,
        imported: optax.OptState,
        step: jax.Array,
    ) -> TrainState:
        params, zero = _strong(params), jnp.zeros([], jnp.int32)
        trainable = self._options.trainable(params)
        self._options.coefficients(params)  # a misspelt module fails here, not at the first step
        opt_state = _first_opt_state(self._options.optimizer, trainable, imported)
        if self._options.eval_params is evaluation.eval_params:
            evaluation.require_last(opt_state, names_are_in_order=True)
        accumulates = self._options.accumulate > 1
        state = TrainState(
            params=params,
            opt_state=like_weights(opt_state, trainable),
            model_state=model_state,
            key=key,
            step=step,
            epoch=zero + 1,
            batch=zero,
            skipped=zero,
            accumulated=Accumulated.empty(trainable, step) if accumulates else None,
            fault=Fault(zero, zero),
        )
        return self._placement.start(_strong(self._options.completed(state)))

    def _step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        self.shapes.note("training", batch)
        with foreign.matmul_precision(state.opt_state):
            return Pipeline(self._options, state, batch).run()

    def _flush(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        return Pipeline(self._options, state, batch, is_taken=True).flush()

    @under_mesh
    def _accumulating(self, state: TrainState) -> Accumulated:
        return _strong(Accumulated.empty(self._options.trainable(state.params), state.step))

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
        self.shapes.note("evaluation", batch)
        trace = Trace(False, epoch, step, params, batch)
        outcome = self._options.objective.evaluate(trace, model_state, as_key(key_data(0)))
        return {"loss": outcome.loss, **outcome.metrics}

    @under_mesh
    def _prediction(
        self, params: PyTree, model_state: PyTree, epoch: jax.Array, step: jax.Array, batch: PyTree
    ) -> PyTree:
        self.shapes.note("prediction", batch)
        trace = Trace(False, epoch, step, params, batch)
        return self._options.objective.predict(trace, model_state, as_key(key_data(0)))


def _first_opt_state(
    optimizer: optax.GradientTransformation, params: optax.Params, imported: optax.OptState
) -> optax.OptState:
    """The optimizer's first state. An ``imported`` one is all of it, or its part of a chain."""
    if isinstance(optimizer, Continued) and imported is not None:
        return foreign.init(partial(optimizer.init_from, imported), params)
    state = foreign.init(optimizer.init, params)
    if imported is None:
        return state
    if len(parts := parts_like(state, imported)) != 1:
        raise OptionError(
            "the imported run's optimizer state does not fit this step: give the step run.tx as "
            "its optimizer, and the same frozen= as from_torch. To start afresh, pass run.params"
        )

    def fits(node: Any) -> bool:
        return node is parts[0]

    return jax.tree.map(lambda node: imported if fits(node) else node, state, is_leaf=fits)


def _strong(tree: PyTree) -> PyTree:
    """Copy ``tree`` without weak types, which would cost a second compilation.

    No two leaves of the copy share a buffer, so all of them can be donated.
    """
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), tree)
