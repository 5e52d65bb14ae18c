"""The user's model and criterion, evaluated and differentiated with the traced hooks in place."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._patterns import spread
from optim_jax._sharding import automatically
from optim_jax._trees import PyTree, widen
from optim_jax.metrics.measures import OWN_COUNT, Counts, Measured, Metric, Tally, over_batch
from optim_jax.metrics.pairing import call_paired
from optim_jax.pytorch.modules.forward import Forward
from optim_jax.pytorch.modules.graph import Scores
from optim_jax.step.batches import BatchForm, RowCounter, stated_count
from optim_jax.step.events import TRACED_EVENTS, Replace, Trace, TracedHook, check_event
from optim_jax.step.mixed_precision import autocast

_OFFERED = ("key", "model_state", "training")
_REPORTED = ("loss", "penalty", "grad_norm", "learning_rate", "skipped", "examples", "epoch")


class Outcome(NamedTuple):
    """What a batch gave. ``metrics`` holds the user's, and ``examples``."""

    loss: jax.Array
    metrics: dict[str, Any]
    model_state: PyTree


class Objective:
    """``make_train_step`` documents the arguments."""

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        criterion: Callable[[Any, Any], Any] | None = None,
        metrics: Mapping[str, Metric] | None = None,
        target: str | None = None,
        ignore_index: int | None = None,
        pad: Callable[[PyTree], PyTree] | Literal[False] | None = None,
        compute_dtype: jax.typing.DTypeLike | None = None,
        full_precision: PyTree = (),
        traced_hooks: Mapping[str, Sequence[TracedHook]] | None = None,
    ) -> None:
        metrics = metrics or {}
        hooks = traced_hooks or {}
        form = BatchForm(target, ignore_index)
        for event in hooks:
            check_event(event, traced=True)
        self._has_own_loss = isinstance(fn, Forward) and criterion is None
        if metrics and criterion is None and not self._has_own_loss:
            raise ValueError("metrics need a criterion; a loss function returns (loss, metrics)")
        if form != BatchForm() and criterion is None:
            raise ValueError("target and ignore_index need a criterion")
        if compute_dtype is not None and not jnp.issubdtype(compute_dtype, jnp.floating):
            raise ValueError(f"compute_dtype must be a floating-point type, got {compute_dtype!r}")
        if pad and not callable(pad):
            raise TypeError(f"pad must be a function, such as Padding({pad!r})")
        if pad is None and isinstance(fn, Forward) and fn.padding:
            pad = fn.padding if criterion is None or not fn.padding.widens_output else None
        self.pad = pad or None
        self.has_model = self._has_own_loss or criterion is not None
        self._model = fn
        self.fn = own_loss(fn, metrics) if isinstance(fn, Forward) and criterion is None else fn
        self.criterion = criterion
        self.metrics = metrics
        self.hooks = hooks
        self.compute_dtype = compute_dtype
        self.full_precision = full_precision
        self.form = form
        self.keywords = _wanted_keywords(fn)
        self._rows = RowCounter()
        self.replaces_gradients = False  # known once the step has been traced

    def evaluate(self, trace: Trace, model_state: PyTree, key: jax.Array) -> Outcome:
        """The forward pass and the criterion."""
        output, (model_state, metrics) = self._forward(trace, model_state, key)
        loss, metrics, _ = self._criterion(dataclasses.replace(trace, output=output), metrics)
        return Outcome(loss, metrics, model_state)

    def predict(self, trace: Trace, model_state: PyTree, key: jax.Array) -> PyTree:
        """The model's output, for a batch that may lack its targets."""
        output, _ = self._call(self._model, trace, model_state, key, self.form.inputs(trace.batch))
        return self._after_forward(trace, output, {})[0]

    def differentiate(
        self,
        trace: Trace,
        model_state: PyTree,
        key: jax.Array,
        trainable: optax.Params,
        with_frozen: Callable[[optax.Params], optax.Params],
        scale: jax.Array | None,
    ) -> tuple[Outcome, optax.Updates]:
        """As :meth:`evaluate`, with the gradient for ``trainable``.

        The model and the criterion are differentiated apart, which exposes the gradient between
        them to hooks and costs nothing once compiled. The model's backward pass runs on ``scale``
        times that gradient.
        """

        def forward(trainable: optax.Params) -> tuple[PyTree, Any]:
            at = dataclasses.replace(trace, params=with_frozen(trainable))
            return self._forward(at, model_state, key)

        def criterion(output: PyTree, trainable: optax.Params) -> tuple[jax.Array, Any]:
            at = dataclasses.replace(trace, output=output, params=with_frozen(trainable))
            loss, reported, is_empty = self._criterion(at, metrics)
            return loss, (reported, is_empty)

        output, backward, (new_model_state, metrics) = jax.vjp(forward, trainable, has_aux=True)
        (loss, (metrics, is_empty)), (output_grad, direct) = jax.value_and_grad(
            criterion, argnums=(0, 1), has_aux=True, allow_int=True
        )(output, trainable)

        trace = dataclasses.replace(trace, output=output, loss=loss, output_grad=output_grad)
        trace, metrics = self._fire("backward_criterion", trace, metrics)
        (grads,) = backward(_times(trace.output_grad, scale))
        grads = _times(grads, None if scale is None else 1 / scale)
        if self.hooks.get("forward_criterion"):  # such a hook may add a term in the weights
            grads = optax.tree.add(grads, direct)
        # An imported model's own cross-entropy of nothing has no gradient as it is.
        if is_empty is not None and not self._has_own_loss:
            grads = jax.tree.map(lambda g: jnp.where(is_empty, 0, g), grads)
        # For complex weights JAX's gradient is the conjugate of the direction of ascent.
        trace = dataclasses.replace(trace, grads=jax.tree.map(jnp.conj, grads))
        trace, metrics = self._fire("backward", trace, metrics)
        return Outcome(loss, metrics, new_model_state), trace.grads

    def _forward(self, trace: Trace, model_state: PyTree, key: jax.Array) -> tuple[PyTree, Any]:
        inputs = trace.batch if self.criterion is None else self.form.parts(trace.batch).inputs
        output, model_state = self._call(self.fn, trace, model_state, key, inputs)
        metrics: dict[str, Any] = {}
        if self.criterion is None:
            output, metrics = _loss_and_metrics(output)
        output, metrics = self._after_forward(trace, output, metrics)
        return output, (model_state, metrics)

    def _call(
        self, fn: Callable[..., Any], trace: Trace, model_state: PyTree, key: Any, inputs: PyTree
    ) -> tuple[PyTree, PyTree]:
        """The function's result, and the model state after it."""
        offered = {"key": key, "model_state": model_state, "training": trace.training}
        keywords = _wanted_keywords(fn)
        params = trace.params
        if self.compute_dtype is not None:
            fn = autocast(fn, self.compute_dtype, self._exact(inputs))
            if jnp.finfo(self.compute_dtype).bits > 16:
                params = jax.tree.map(_widened, params)
        output = fn(params, inputs, **{name: offered[name] for name in keywords})
        if "model_state" not in keywords:
            return output, model_state
        if not (isinstance(output, tuple) and len(output) == 2):
            raise TypeError("a function that takes model_state returns (result, model_state)")
        output, new = output
        return output, jax.tree.map(lambda n, old: n.astype(old.dtype), new, model_state)

    def _after_forward(
        self, trace: Trace, output: PyTree, metrics: dict[str, Any]
    ) -> tuple[PyTree, dict[str, Any]]:
        if self.compute_dtype is not None:
            output = jax.tree.map(_widened, output)
        trace, metrics = self._fire("forward", dataclasses.replace(trace, output=output), metrics)
        return trace.output, metrics

    def _exact(self, inputs: PyTree) -> list[jax.Array]:
        """The arrays that ``full_precision`` names."""
        flags = spread("full_precision", self.full_precision, inputs, False)
        return jax.tree.leaves(jax.tree.map(lambda flag, x: x if flag else None, flags, inputs))

    def _criterion(
        self, trace: Trace, metrics: dict[str, Any]
    ) -> tuple[jax.Array, dict[str, Any], jax.Array | None]:
        """The loss, the metrics and, if the user's function counts, whether it has counted none."""
        if self.criterion is None:
            losses = trace.output
            targets = self.form.named_targets(trace.batch)
            weights = None
        else:
            _, targets, weights = self.form.parts(trace.batch)
            result = call_paired(self.criterion, trace.output, targets, "the criterion")
            losses, reported = _loss_and_metrics(result, weights, self.form.ignore_index)
            metrics = _merge(reported, metrics)
        loss = over_batch(losses, weights, "the criterion")

        metrics = dict(metrics)
        is_empty = None
        if "examples" in metrics:
            if weights is not None:
                raise ValueError(
                    "the criterion returns 'examples', but the batch's weights or ignore_index "
                    "count them already: leave out one of the two"
                )
            examples = stated_count(metrics.pop("examples"))
            is_empty = examples == 0  # a mean over nothing is 0/0
            is_count = jnp.isfinite(examples) & (examples >= 0)
            loss = jnp.where(is_count, jnp.where(is_empty, 0, loss), jnp.nan)
        elif weights is not None:
            examples = jnp.sum(weights, dtype=jnp.float32)
        else:
            whole = trace.batch if self.criterion is None else trace.output
            examples = jnp.float32(self._rows.count(whole, losses, targets))

        for name, metric in self.metrics.items() if self.criterion is not None else ():
            source = f"the metric {name!r}"
            value = call_paired(metric, trace.output, targets, source)
            mean = over_batch(value, weights, source, self.form.ignore_index)
            metrics = _merge(metrics, {name: mean})
            if is_empty is not None and isinstance(value, jax.Array) and value.ndim:
                metrics[OWN_COUNT + name] = Counts(jnp.float32(value.size))
        trace = dataclasses.replace(trace, loss=loss)
        trace, metrics = self._fire("forward_criterion", trace, metrics)
        return trace.loss, metrics | {"examples": examples}, is_empty

    def _fire(
        self, event: str, trace: Trace, metrics: dict[str, Any]
    ) -> tuple[Trace, dict[str, Any]]:
        field = TRACED_EVENTS[event]
        for hook in self.hooks.get(event, ()):
            result = hook(trace)
            if isinstance(result, Replace):
                value = _same_kind(event, result.value, getattr(trace, field))
                trace = dataclasses.replace(trace, **{field: value})
                result = result.metrics
                self.replaces_gradients |= event.startswith("backward")
            if result is not None and not isinstance(result, Mapping):
                raise TypeError(
                    f"a {event!r} hook returns None, a dict of metrics or Replace({field}), "
                    f"not {type(result).__name__}"
                )
            metrics = _merge(metrics, _reported(result or {}))
        return trace, metrics


def _wanted_keywords(fn: Callable[..., Any]) -> list[str]:
    """The offered keywords that ``fn`` names, less those that a ``partial`` has fixed."""
    extra = list(inspect.signature(fn).parameters.values())[2:]
    for parameter in extra:
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.name not in _OFFERED and parameter.default is parameter.empty and not variadic:
            raise TypeError(
                f"the function needs {parameter.name!r}, but is called with the parameters, the "
                f"batch, and by name whichever it has of {', '.join(_OFFERED)}"
            )
    return [
        p.name for p in extra if p.name in _OFFERED and p.name not in getattr(fn, "keywords", ())
    ]


def _times(tree: PyTree, factor: Any) -> PyTree:
    def scaled(x: jax.Array) -> jax.Array:
        is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
        return (widen(x) * factor).astype(x.dtype) if is_inexact else x

    return tree if factor is None else jax.tree.map(scaled, tree)


def _loss_and_metrics(
    result: Any, weights: jax.Array | None = None, ignore_index: int | None = None
) -> tuple[jax.Array, dict[str, Any]]:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, Mapping) or not jax.tree_util.all_leaves([loss]):
        raise TypeError("a loss function returns the loss, or (loss, a dict of metrics)")
    metrics = _reported(metrics, weights, ignore_index)
    count = {"examples": metrics.pop("examples")} if "examples" in metrics else {}
    return loss, _merge(count, metrics)


def _reported(
    metrics: Mapping[str, Any], weights: jax.Array | None = None, ignore_index: int | None = None
) -> dict[str, Any]:
    return {
        name: over_batch(value, weights, ignore_index=ignore_index)
        if isinstance(value, Tally | Measured)
        else value
        for name, value in metrics.items()
    }


def _merge(metrics: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    for name in more:
        if name in metrics or name in _REPORTED:
            raise ValueError(f"the metric {name!r} is already reported: give it another name")
    return {**metrics, **more}


def _same_kind(event: str, new: PyTree, old: PyTree) -> PyTree:
    shapes = [jax.tree.map(jnp.shape, tree) for tree in (new, old)]
    if event != "forward" and shapes[0] != shapes[1]:
        raise ValueError(f"a {event!r} hook put shape {shapes[0]} in the place of {shapes[1]}")
    return new if event == "forward" else optax.tree.cast_like(new, old)


def _widened(x: Any) -> Any:
    return widen(x) if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating) else x


def own_loss(forward: Forward, metrics: Mapping[str, Metric]) -> Callable[..., Any]:
    """If the loss is a cross-entropy, its targets count as examples, and ``metrics`` get them."""

    def loss(
        params: PyTree, batch: PyTree, *, model_state: PyTree, key: Any, training: bool
    ) -> Any:
        results = forward.results(params, batch, model_state, key, training)
        if results.loss is None:
            raise ValueError(
                "the model returns no loss for this batch: give it its labels, or pass criterion="
            )
        if results.scores is None and metrics:
            raise ValueError("the model's loss is no cross-entropy, so metrics need a criterion")
        reported = {} if results.scores is None else _measured(results.scores, metrics)
        return (results.loss, reported), results.buffers

    return loss


def _measured(scores: Scores, metrics: Mapping[str, Metric]) -> dict[str, Any]:
    ignored = scores.ignore_index
    counts = scores.targets != ignored
    targets = jnp.where(counts, scores.targets, 0)
    weights = counts
    if scores.class_weights is not None:
        weights = counts * automatically(jnp.take, scores.class_weights, targets)
    reported: dict[str, Any] = {"examples": weights.sum()}
    for name, metric in metrics.items():
        value = metric(jnp.moveaxis(scores.logits, min(scores.logits.ndim - 1, 1), -1), targets)
        reported[name] = over_batch(value, counts, f"the metric {name!r}", ignored)
        if isinstance(value, jax.Array):
            reported[OWN_COUNT + name] = Counts(counts.sum(dtype=jnp.float32))
    return reported
