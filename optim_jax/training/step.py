"""One jitted training step for any loss function and any Optax optimizer."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree
from optim_jax.distributed.workers import gather
from optim_jax.errors import OptionError
from optim_jax.optimizers.states import last_rate
from optim_jax.training import foreign, guard
from optim_jax.training.accumulation import Accumulated
from optim_jax.training.events import Trace
from optim_jax.training.lazy import UsedRows
from optim_jax.training.objective import Objective, Outcome
from optim_jax.training.pipeline import Pipeline
from optim_jax.training.state import TrainState
from optim_jax.training.totals import shares
from optim_jax.transforms.clipping import global_norm
from optim_jax.transforms.noise import as_key, key_data


class TrainStep:
    """What :func:`make_train_step` returns: ``state, metrics = step(state, batch)``.

    Attributes:
        jitted: The compiled function itself, for ``lower`` and ``jax.export``. It never raises.
    """

    def __init__(
        self, objective: Objective, pipeline: Pipeline, accumulate: int, stops: bool, donate: bool
    ) -> None:
        self._objective, self._pipeline = objective, pipeline
        self._accumulate, self._stops, self._watches = accumulate, stops, stops
        self._latest: tuple[Any, Any] = None, None
        self.jitted = jax.jit(self._step, donate_argnums=(0,) if donate else ())
        self._jitted_steps = jax.jit(self._steps, donate_argnums=(0,) if donate else ())
        self._begin = jax.jit(self._first_state)
        self._variables = jax.jit(self._variables_to_evaluate)
        self._evaluate = jax.jit(self._evaluation)

    def init(
        self, params: optax.Params, *, model_state: PyTree = None, seed: int | jax.Array = 0
    ) -> TrainState:
        """The state before the first step, from copies of the arguments. ``seed`` may be a key."""
        if (model_state is not None) and "model_state" not in self._objective.keywords:
            raise ValueError("model_state is given, but the function has no argument of that name")
        return self._begin(params, model_state, key_data(seed))

    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        return self._watched(self.jitted, state, batch)

    def _watched(self, call: Callable[..., Any], state: TrainState, batch: PyTree) -> Any:
        """Call the step, and raise if ``state`` had halted. So the device always has work."""
        culprit, (latest, skipped) = state.fault.culprit, self._latest
        if not self._watches or isinstance(culprit, jax.core.Tracer):
            return call(state, batch)
        # The call may donate the fault. For the state that we returned last, its metrics tell.
        halted = skipped if culprit is latest else guard.has_halted(culprit)
        result = new, metrics, *_ = call(state, batch)
        if not isinstance(new.step, jax.core.Tracer):
            self._latest = new.fault.culprit, metrics["skipped"]
            if np.asarray(halted).any():
                self.check(new)
        return result

    def check(self, state: TrainState) -> None:
        """Raise ``NonFiniteError`` if a step has stopped the run. Waits for the device."""
        steps, culprits = (np.ravel(x) for x in gather(state.fault))
        steps = np.where(guard.has_halted(culprits), steps, 0)
        if self._stops and steps.any():
            worker = int(np.where(steps > 0, steps, np.inf).argmin())
            step = int(steps[worker])
            message = guard.describe(state.params, step, culprits[worker])
            if not (steps == step).all():
                message += f" on worker {worker}"
            late = state.step - step  # calls that found the run stopped
            if np.ndim(state.step) == 0:
                state = state._replace(
                    step=state.step - late,
                    batch=jnp.maximum(state.batch - late, 0),
                    skipped=state.skipped - late,
                )
            state = state._replace(fault=jax.tree.map(lambda x: x * 0, state.fault))
            raise guard.NonFiniteError(message, step, state)

    def eval_params(self, state: TrainState) -> optax.Params:
        """A copy of the weights to evaluate or save. Later steps leave it intact."""
        return self._eval_variables(state)[0]

    # What the engine asks of a state. A worker axis changes the answers.

    def _several(self, state: TrainState, batches: PyTree) -> tuple[TrainState, PyTree, PyTree]:
        return self._watched(self._jitted_steps, state, batches)

    def _eval_variables(self, state: TrainState) -> tuple[optax.Params, PyTree]:
        return self._variables(state)

    def _position(self, state: TrainState) -> tuple[int, int, int]:
        return int(state.epoch), int(state.step), int(state.batch)

    def _fetch(self, sums: PyTree) -> PyTree:
        return jax.device_get(sums)

    def _restore(self, state: TrainState) -> TrainState:
        return state

    def _shortfall(self, state: TrainState) -> str | None:
        """Why the steps so far have not changed the weights to evaluate, if they have not."""
        steps, skipped = (int(np.min(x)) for x in gather((state.step, state.skipped)))
        if steps == skipped:
            return "every step was skipped as not finite"
        if steps - skipped < self._accumulate:
            return f"accumulate={self._accumulate}, but it had only {steps - skipped} batch(es)"
        return None

    def _traffic(self, state: TrainState) -> dict[str, int]:
        return {}

    # The traced functions.

    def _first_state(self, params: optax.Params, model_state: PyTree, key: jax.Array) -> TrainState:
        params = _strong(params)
        trainable = self._pipeline.bind(params).trainable(params)
        zero = jnp.zeros([], jnp.int32)
        state = TrainState(
            params=params,
            opt_state=foreign.init(self._pipeline.optimizer, trainable),
            model_state=model_state,
            key=key,
            step=zero,
            epoch=zero + 1,
            batch=zero,
            skipped=zero,
            accumulated=Accumulated.empty(trainable) if self._accumulate > 1 else None,
            fault=guard.no_fault(),
        )
        return _strong(state)

    def _step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        rows = UsedRows(self._pipeline.lazy, state.params, batch)
        new, metrics = self._advance(rows.cut(state), rows)
        return rows.paste(state, new), metrics

    def _steps(self, state: TrainState, batches: PyTree) -> tuple[TrainState, PyTree, PyTree]:
        """A step for each of the stacked batches, the last one's metrics, and all their sums."""
        state, metrics = jax.lax.scan(self._step, state, batches)
        sums = jax.tree.map(lambda x: x.sum(0), jax.vmap(shares)(metrics))
        return state, jax.tree.map(lambda x: x[-1], metrics), sums

    def _advance(self, state: TrainState, rows: UsedRows) -> tuple[TrainState, dict[str, Any]]:
        pipeline = self._pipeline.bind(state.params)
        params = pipeline.trainable(state.params)
        with_frozen = partial(pipeline.with_frozen, state.params)
        model_key, noise_key = self._keys(state)

        trace = Trace(True, state.epoch, state.step + 1, state.params, rows.batch)

        def gradient(params: optax.Params) -> tuple[Outcome, optax.Updates, jax.Array]:
            found = self._objective.differentiate(
                trace, state.model_state, model_key, params, with_frozen
            )
            return self._combine(state, *found)

        def perturb(grads: optax.Updates, params: optax.Params) -> optax.Updates:
            return rows.without_spares(pipeline.perturb(grads, params, noise_key, state.epoch))

        def obj_fn(params: optax.Params) -> jax.Array:
            self._require_one_worker()
            at = dataclasses.replace(trace, params=with_frozen(params))
            loss = self._objective.evaluate(at, state.model_state, model_key).loss
            return loss + pipeline.penalty(params).astype(loss.dtype)

        def value_fn(params: optax.Params) -> jax.Array:
            self._require_exact_gradients()
            return obj_fn(params)

        def grad_fn(params: optax.Params, ascent: int) -> optax.Updates:
            if self._accumulate > 1:
                raise OptionError(
                    "SAM in opaque mode takes the batch's gradient again, so it cannot be used "
                    "with gradient accumulation"
                )
            grads = perturb(gradient(params)[1], params)
            return pipeline.clipped(grads, global_norm(grads))

        outcome, batch_grads, examples = gradient(params)
        penalty = pipeline.penalty(params).astype(outcome.loss.dtype)
        grads, loss = batch_grads, outcome.loss
        if (waiting := state.accumulated) is not None:
            whole = waiting.add(grads, loss, examples)
            grads, loss = optax.tree.cast_like(whole.mean(), grads), whole.loss.astype(loss.dtype)
        grads = perturb(grads, params)
        norm, rate = global_norm(grads), guard.next_rate(pipeline.optimizer, state)

        def take(usable: bool | jax.Array) -> TrainState:
            model_state = _either(usable, outcome.model_state, state.model_state)

            def update() -> TrainState:
                size = norm._replace(scaled=_or_zeros(usable, norm.scaled))
                updates, opt_state = foreign.update(
                    pipeline.optimizer,
                    pipeline.clipped(_or_zeros(usable, grads), size),
                    state.opt_state,
                    params,
                    loss + penalty,
                    foreign.Closures(value_fn, obj_fn, grad_fn),
                    state.epoch,
                )
                new = state._replace(
                    params=with_frozen(optax.apply_updates(params, updates)),
                    opt_state=jax.tree.map(_cast_like, opt_state, state.opt_state),
                    model_state=model_state,
                    accumulated=optax.tree.zeros_like(waiting),
                )
                return guard.commit(state, new, self._stops) if rate is None else new

            if waiting is None:
                return update()
            pending = waiting.add(*_or_zeros(usable, (batch_grads, outcome.loss, examples)))
            return jax.lax.cond(
                self._agreed(pending.batches >= self._accumulate),
                update,
                lambda: state._replace(model_state=model_state, accumulated=pending),
            )

        diagnose = partial(guard.diagnose, state.params, grads, outcome.loss)
        new = self._guarded(state, guard.is_usable(outcome.loss, norm, rate), diagnose, take)
        metrics = {"loss": outcome.loss, "penalty": penalty, "grad_norm": norm.value}
        if (used := last_rate(new.opt_state)) is not None:
            metrics["learning_rate"] = used
        metrics |= {"skipped": new.skipped > state.skipped, **outcome.metrics}
        return new._replace(step=state.step + 1, batch=state.batch + 1), metrics

    def _guarded(
        self,
        state: TrainState,
        usable: jax.Array,
        diagnose: Callable[[], jax.Array],
        take: Callable[[bool | jax.Array], TrainState],
    ) -> TrainState:
        """Take the step if it is finite, or else count it as skipped."""
        if self._stops:
            usable &= ~guard.has_halted(state.fault.culprit)

        def skip() -> TrainState:
            return guard.record(state, True, diagnose(), self._stops)

        return jax.lax.cond(self._agreed(usable), lambda: take(True), skip)

    def _keys(self, state: TrainState) -> tuple[jax.Array, jax.Array]:
        """This step's keys for the model and for the noise."""
        key = jax.random.fold_in(as_key(state.key), state.step)
        model_key, noise_key = jax.random.split(key)
        return model_key, noise_key

    def _combine(
        self, state: TrainState, outcome: Outcome, grads: optax.Updates
    ) -> tuple[Outcome, optax.Updates, jax.Array]:
        """The outcome, the gradient, and the weight of the examples that it is of."""
        return outcome, grads, outcome.metrics["examples"]

    def _variables_to_evaluate(self, state: TrainState) -> tuple[optax.Params, PyTree]:
        weights = self._pipeline.weights_to_evaluate(state.opt_state, state.params)
        return _strong((weights, state.model_state))

    def _require_one_worker(self) -> None:
        pass

    def _agreed(self, flag: jax.Array) -> jax.Array:
        return flag

    def _evaluation(
        self, params: optax.Params, model_state: PyTree, position: PyTree, batch: PyTree
    ) -> dict[str, Any]:
        trace = Trace(False, position[0], position[1], params, batch)
        outcome = self._objective.evaluate(trace, model_state, as_key(key_data(0)))
        return {"loss": outcome.loss, **outcome.metrics}

    def _require_exact_gradients(self) -> None:
        obstacles = {
            "gradient noise": not _checks.is_off(self._pipeline.noise),
            "clipping": self._pipeline.clip_norm is not None,
            "lazy updates": bool(self._pipeline.lazy),
            "gradient accumulation": self._accumulate > 1,
            "a hook that replaces gradients": self._objective.replaces_gradients,
        }
        if found := [name for name, present in obstacles.items() if present]:
            raise OptionError(
                f"{' and '.join(found)} cannot be used with L-BFGS or a line search: they evaluate "
                "the loss again, and need the gradient to be that loss's own"
            )


def _either(flag: bool | jax.Array, new: PyTree, old: PyTree) -> PyTree:
    return new if flag is True else optax.tree.where(flag, new, old)


def _or_zeros(flag: bool | jax.Array, tree: PyTree) -> PyTree:
    return tree if flag is True else jax.tree.map(lambda x: jnp.where(flag, x, 0), tree)


def _cast_like(new: Any, old: jax.Array) -> jax.Array:
    return new if jnp.result_type(new) == old.dtype else jnp.asarray(new).astype(old.dtype)


def _strong(tree: PyTree) -> PyTree:
    """A copy without weak types, which would cost a second compilation.

    No two leaves of the copy share a buffer, so all of them can be donated.
    """
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), tree)
