"""One jitted training step for any loss function and any Optax optimizer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers._common import zeros
from optim_jax.optimizers.states import eval_params, last_rate
from optim_jax.training import guard
from optim_jax.training.events import Trace, TracedHook
from optim_jax.training.metrics import Metric
from optim_jax.training.objective import Objective
from optim_jax.training.pipeline import Pipeline
from optim_jax.training.state import Accumulated, TrainState
from optim_jax.transforms.clipping import global_norm

_GENERATOR = "threefry2x32"  # the one that every function of jax.random accepts


class TrainStep:
    """What :func:`make_train_step` returns: ``state, metrics = step(state, batch)``.

    Attributes:
        jitted: The compiled function itself, for ``lower`` and ``jax.export``. It never raises.
    """

    def __init__(
        self, objective: Objective, pipeline: Pipeline, accumulate: int, stops: bool, donate: bool
    ) -> None:
        self._objective, self._pipeline = objective, pipeline
        self._accumulate, self._stops = accumulate, stops
        self._last_skipped: jax.Array | None = None
        self.jitted = jax.jit(self._step, donate_argnums=(0,) if donate else ())
        self._evaluate = jax.jit(self._evaluation)

    def init(
        self, params: optax.Params, *, model_state: PyTree = None, seed: int | jax.Array = 0
    ) -> TrainState:
        """The state before the first step, from copies of the arguments. ``seed`` may be a key."""
        if (model_state is not None) and "model_state" not in self._objective.keywords:
            raise ValueError("model_state is given, but the function has no argument of that name")
        if jnp.ndim(seed) == 1 or jnp.issubdtype(jnp.result_type(seed), jax.dtypes.prng_key):
            seed = jax.random.bits(seed, dtype=jnp.uint32)
        key = jax.random.key_data(jax.random.key(seed, impl=_GENERATOR))
        return jax.jit(self._first_state)(params, model_state, key)

    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        state, metrics = self.jitted(state, batch)
        if self._stops and not isinstance(state.step, jax.core.Tracer):
            # Look at the step before this one, so that the device always has work queued.
            earlier, self._last_skipped = self._last_skipped, metrics["skipped"]
            if earlier is not None and np.asarray(earlier):
                self.check(state)
        return state, metrics

    def check(self, state: TrainState) -> None:
        """Raise ``NonFiniteError`` if a step has stopped the run. Waits for the device."""
        step, culprit = map(int, jax.device_get(state.fault))
        if self._stops and step:
            message = guard.describe(state.params, step, culprit)
            late = state.step - step  # calls that found the run stopped
            state = state._replace(
                step=state.step - late,
                batch=jnp.maximum(state.batch - late, 0),
                skipped=state.skipped - late,
                fault=guard.no_fault(),
            )
            raise guard.NonFiniteError(message, step, state)

    def eval_params(self, state: TrainState) -> optax.Params:
        """A copy of the weights to evaluate or save. Later steps leave it intact."""
        return self._eval_variables(state)[0]

    def _eval_variables(self, state: TrainState) -> tuple[optax.Params, PyTree]:
        return _eval_variables(state.opt_state, state.params, state.model_state)

    def _first_state(self, params: optax.Params, model_state: PyTree, key: jax.Array) -> TrainState:
        params = _strong(params)
        trainable = self._pipeline.bind(params).trainable(params)
        zero = jnp.zeros([], jnp.int32)
        state = TrainState(
            params=params,
            opt_state=self._pipeline.optimizer.init(trainable),
            model_state=model_state,
            key=key,
            step=zero,
            epoch=zero + 1,
            batch=zero,
            skipped=zero,
            accumulated=Accumulated(zero, zeros(trainable)) if self._accumulate > 1 else None,
            fault=guard.no_fault(),
        )
        return _strong(state)

    def _step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        pipeline = self._pipeline.bind(state.params)
        params = pipeline.trainable(state.params)
        with_frozen = partial(pipeline.with_frozen, state.params)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key, impl=_GENERATOR), state.step)
        model_key, noise_key = jax.random.split(key)

        trace = Trace(True, state.epoch, state.step + 1, state.params, batch)
        outcome, grads = self._objective.differentiate(
            trace, state.model_state, model_key, params, with_frozen
        )
        penalty = pipeline.penalty(params).astype(outcome.loss.dtype)

        def value_fn(params: optax.Params) -> jax.Array:
            self._require_exact_gradients()
            at = dataclasses.replace(trace, params=with_frozen(params))
            loss = self._objective.evaluate(at, state.model_state, model_key).loss
            return loss + pipeline.penalty(params).astype(loss.dtype)

        pending = state.accumulated
        if pending is not None:
            pending = Accumulated(pending.batches + 1, optax.tree.add(pending.grads, grads))
            mean = optax.tree.scale(1 / pending.batches.astype(jnp.float32), pending.grads)
            grads = optax.tree.cast_like(mean, grads)
        grads = pipeline.perturb(grads, params, noise_key, state.epoch)
        norm = global_norm(grads)
        value = outcome.loss + penalty

        def update() -> TrainState:
            new_params, opt_state = pipeline.descend(
                grads,
                norm,
                state.opt_state,
                params,
                value=value,
                value_fn=value_fn,
                epoch=state.epoch,
            )
            return state._replace(
                params=with_frozen(new_params),
                opt_state=jax.tree.map(_cast_like, opt_state, state.opt_state),
                model_state=outcome.model_state,
                accumulated=optax.tree.zeros_like(pending),
            )

        def wait() -> TrainState:
            return state._replace(model_state=outcome.model_state, accumulated=pending)

        def take() -> TrainState:
            if pending is None:
                return update()
            return jax.lax.cond(pending.batches >= self._accumulate, update, wait)

        def skip() -> TrainState:
            return state._replace(skipped=state.skipped + 1, fault=guard.diagnose(state, grads))

        usable = jnp.isfinite(outcome.loss) & norm.is_finite
        if self._stops:
            usable &= state.fault.step == 0
        new = jax.lax.cond(usable, take, skip)

        metrics = {"loss": outcome.loss, "penalty": penalty, "grad_norm": norm.value}
        if (rate := last_rate(new.opt_state)) is not None:
            metrics["learning_rate"] = rate
        metrics |= {"skipped": ~usable, **outcome.metrics}
        return new._replace(step=state.step + 1, batch=state.batch + 1), metrics

    def _evaluation(
        self, params: optax.Params, model_state: PyTree, position: PyTree, batch: PyTree
    ) -> dict[str, Any]:
        trace = Trace(False, position[0], position[1], params, batch)
        outcome = self._objective.evaluate(trace, model_state, jax.random.key(0, impl=_GENERATOR))
        return {"loss": outcome.loss, **outcome.metrics}

    def _require_exact_gradients(self) -> None:
        obstacles = {
            "gradient noise": not _checks.is_off(self._pipeline.noise),
            "clipping": self._pipeline.clip_norm is not None,
            "gradient accumulation": self._accumulate > 1,
            "a hook that replaces gradients": self._objective.replaces_gradients,
        }
        if found := [name for name, present in obstacles.items() if present]:
            raise ValueError(
                f"{' and '.join(found)} cannot be used with L-BFGS or a line search: they evaluate "
                "the loss again, and need the gradient to be that loss's own"
            )


@jax.jit
def _eval_variables(
    opt_state: optax.OptState, params: optax.Params, model_state: PyTree
) -> tuple[optax.Params, PyTree]:
    return _strong((eval_params(opt_state, params), model_state))


def _cast_like(new: Any, old: jax.Array) -> jax.Array:
    return new if jnp.result_type(new) == old.dtype else jnp.asarray(new).astype(old.dtype)


def _strong(tree: PyTree) -> PyTree:
    """A copy without weak types, which would cost a second compilation.

    No two leaves of the copy share a buffer, so all of them can be donated.
    """
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), tree)


def make_train_step(
    fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    criterion: Callable[[Any, Any], Any] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    l1: PyTree = 0.0,
    l2: PyTree = 0.0,
    noise: Scalar = 0.0,
    clip_norm: Scalar | None = None,
    frozen: PyTree = (),
    accumulate: int = 1,
    compute_dtype: jax.typing.DTypeLike | None = None,
    nonfinite: Literal["raise", "skip"] = "raise",
    traced_hooks: Mapping[str, Sequence[TracedHook]] | None = None,
    donate: bool = True,
) -> TrainStep:
    """Build a jitted step: gradient, then penalties, noise, clipping and the optimizer.

    The step returns the new state and a dict of device arrays: ``loss``, ``penalty``,
    ``grad_norm`` (before clipping), ``skipped``, ``examples``, your own metrics, and
    ``learning_rate`` if the optimizer is one of ours or uses ``optax.inject_hyperparams``.

    Args:
        fn: ``fn(params, batch)``, which returns the loss or ``(loss, metrics)``. It is also given
            whichever of these it names: ``key``, new for each step; ``training``; and
            ``model_state``, in which case it returns ``(result, new_model_state)``.
        optimizer: Any Optax optimizer. One that takes a closure, such as L-BFGS, is given it.
        criterion: ``criterion(output, targets)``, a loss for the batch or for each example. With
            it ``fn(params, inputs)`` is the model, and a batch is ``(inputs, targets)`` or
            ``(inputs, targets, weights)``.
        metrics: Named functions of ``(output, targets)``, as in ``optim_jax.metrics``.
        l1: The L1 coefficient, or one for each module, as in :func:`add_l2`.
        l2: The same for L2.
        noise: Gradient noise has the standard deviation ``noise / sqrt(state.epoch)``.
        clip_norm: The bound on the joint norm of the gradients.
        frozen: Paths such as ``["embed", "conv/bias"]``, or a pytree prefix of flags. These
            weights get no gradient, penalty, noise or optimizer state.
        accumulate: Update once for this many batches, with the mean of their gradients.
        compute_dtype: Run ``fn`` in this type, such as ``jnp.bfloat16``. The weights, the
            criterion and the optimizer keep their precision.
        nonfinite: A step whose loss or gradient is not finite changes no weight. ``"skip"`` counts
            it and goes on. ``"raise"`` stops there, and raises ``NonFiniteError`` from the next
            call, so that the host need not wait; ``step.check(state)`` covers the last one.
        traced_hooks: Lists of pure functions by event; see ``Engine.trace``.
        donate: Reuse the memory of the state passed in, which can then no longer be read.

    >>> import optim_jax as oj
    >>> step = make_train_step(lambda w, x: (w - x) ** 2, oj.sgd(0.25), clip_norm=4.0)
    >>> state, metrics = step(step.init(0.0), 3.0)
    >>> float(metrics["loss"]), float(metrics["grad_norm"]), float(state.params)
    (9.0, 6.0, 1.0)
    """
    _checks.counting(accumulate=accumulate)
    if nonfinite not in ("raise", "skip"):
        raise ValueError(f"nonfinite must be 'raise' or 'skip', got {nonfinite!r}")
    objective = Objective(fn, criterion, metrics or {}, traced_hooks or {}, compute_dtype)
    pipeline = Pipeline(optimizer, l1, l2, noise, clip_norm, frozen)
    return TrainStep(objective, pipeline, accumulate, nonfinite == "raise", donate)
