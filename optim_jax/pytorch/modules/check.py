"""Comparing a model's graphs with PyTorch itself, on the example."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optim_jax._patterns import listing
from optim_jax._trees import path_name
from optim_jax.pytorch.conversion.tensors import to_numpy
from optim_jax.pytorch.modules.arguments import Arguments
from optim_jax.pytorch.modules.export import as_pytree, bound, dtype_of
from optim_jax.pytorch.modules.graph import Graph, Value, apply
from optim_jax.pytorch.modules.snapshot import Snapshot
from optim_jax.pytorch.operations.rules import Draws, rule_for

CHECKS = ("outputs", "gradients")
# A unit whose input rounds to the other side of a kink changes a gradient by far more than it does
# an output.
_LEAST_GRADIENT_TOLERANCE = 1e-2
_NOISE_FACTOR = 10
_AT_ONCE = 2**20
Arrays = dict[str, np.ndarray]


class Observed(NamedTuple):
    """What one call in PyTorch gave.

    Attributes:
        values: The outputs, and the buffers afterwards.
        gradients: For each parameter that has one, that of a fixed random sum of the outputs.
        functions: The ``torch.autograd.Function`` classes on the way to those.
    """

    values: Arrays
    gradients: Arrays
    functions: list[str]


def check(
    snapshot: Snapshot,
    arguments: Arguments,
    graph: Graph,
    weights: Mapping[str, Any],
    training: bool,
    may_differ: Collection[str],
) -> set[str]:
    """Raise if ``graph`` differs from the model, in an output, a buffer or in training a gradient.

    Returns:
        In training, the parameters to which PyTorch gives a gradient.
    """
    theirs, again = _observed(snapshot, arguments, training, calls=2)
    trained = set(theirs.gradients)
    if set(CHECKS) <= set(may_differ):
        return trained
    inputs = arguments.signature(arguments.example)[1]
    wanted = () if "gradients" in may_differ else trained
    values, gradients = _evaluated(graph, inputs, weights, wanted)
    tolerance = tolerance_of(graph)
    mode = "training" if training else "evaluation"

    def errors(values: Arrays, gradients: Arrays) -> Iterator[tuple[str, str, float, float]]:
        for name in () if "outputs" in may_differ else theirs.values:
            own = values.get(name, weights.get(name))
            yield "outputs", name, difference(own, theirs.values[name]), tolerance
        sizes = {name: _norm(x) for name, x in theirs.gradients.items()}
        floor = tolerance * max(sizes.values(), default=0)  # some are nothing but rounding
        for name in wanted:
            error = _norm(gradients[name] - theirs.gradients[name]) / (sizes[name] + floor or 1)
            if (np.isfinite(gradients[name]) != np.isfinite(theirs.gradients[name])).any():
                error = math.inf
            yield "gradients", name, error, max(tolerance, _LEAST_GRADIENT_TOLERANCE)

    changed = [k for k, x in again.values.items() if difference(x, theirs.values[k]) > tolerance]
    if changed and "outputs" not in may_differ:
        raise ValueError(
            f"in {mode}, a second call of the model changes {listing(changed)}, so it keeps a state "
            "that is no buffer. Make that a buffer with register_buffer, or an input"
        )
    failed = {(kind, name): x for kind, name, x, most in errors(values, gradients) if x > most}
    if failed:  # perhaps the model is so ill-conditioned that PyTorch differs from itself as much
        (shaken,) = _observed(snapshot, arguments, training, shake=4 * graph.epsilon())
        noise = {(kind, name): x for kind, name, x, _ in errors(shaken.values, shaken.gradients)}
        failed = {k: x for k, x in failed.items() if x == math.inf or x > _NOISE_FACTOR * noise[k]}
    for kind in CHECKS:
        if own := {name: error for (which, name), error in failed.items() if which == kind}:
            raise ValueError(_message(kind, own, mode, theirs.functions))
    return trained


def tolerance_of(graph: Graph) -> float:
    """The :func:`difference` that rounding explains: 1e-4 in float32, and 1.5e-10 in float64."""
    return 4 * graph.epsilon() ** (2 / 3)


def _message(kind: str, errors: dict[str, float], mode: str, functions: list[str]) -> str:
    worst = listing(f"{name} by {errors[name]:.2g}" for name in sorted(errors, key=errors.__getitem__)[::-1][:5])
    message = f"in {mode}, the {kind} here differ from PyTorch's, relative to their size: {worst}. "
    if kind == "gradients":
        custom = f"of {listing(functions)}" if functions else "of a torch.autograd.Function"
        message += (
            f"The graph has neither hooks on gradients nor the backward {custom}. Write that with "
            "detach(), or make it an operation with torch.library.custom_op and register_op. "
        )
    return message + f"To go on all the same, pass may_differ={kind!r}"


def outputs_of(snapshot: Snapshot, arguments: Arguments, inputs: Any) -> Arrays:
    """PyTorch's outputs for ``inputs`` in evaluation, by their names."""
    with snapshot.installed(False, lambda x: x), SameDraws(), _WithoutFastPath():
        args, kwargs = arguments.for_torch(inputs)
        return {k: to_numpy(x) for k, x in _named(as_pytree(snapshot.model(*args, **kwargs))).items()}


def _observed(
    snapshot: Snapshot, arguments: Arguments, training: bool, calls: int = 1, shake: float = 0
) -> list[Observed]:
    """Call the model, each time with the same buffers. ``shake`` is relative noise on its weights."""

    def shaken(x: torch.Tensor) -> torch.Tensor:
        return x * (1 + shake * torch.randn_like(x)) if shake and x.is_floating_point() else x

    results: list[Observed] = []
    with snapshot.installed(training, shaken) as tensors:
        model = snapshot.model
        parameters = {k: tensors[k] for k in snapshot.parameters if tensors[k].requires_grad}
        for _ in range(calls):
            for name, x in snapshot.buffers.items():
                model.get_buffer(name).data = x.clone()
            args, kwargs = arguments.for_torch(arguments.example)
            with SameDraws(), _WithoutFastPath():
                outputs = _named(as_pytree(model(*args, **kwargs)))
            buffers = {name: model.get_buffer(name) for name in snapshot.buffers}
            values = {name: to_numpy(x) for name, x in (outputs | buffers).items()}
            ends = {name: x for name, x in outputs.items() if x.requires_grad}
            if results or not (training and ends and parameters):
                results.append(Observed(values, {}, []))
                continue
            functions = _custom_functions(ends.values())
            slopes = [torch.tensor(_slopes(k, x.shape)).to(x.dtype) for k, x in ends.items()]
            with SameDraws():  # a checkpointed part is computed again
                found = torch.autograd.grad(
                    list(ends.values()), list(parameters.values()), slopes, allow_unused=True
                )
            pairs = zip(parameters, found, strict=True)
            gradients = {name: to_numpy(x) for name, x in pairs if x is not None}
            results.append(Observed(values, gradients, functions))
    return results


def _evaluated(
    graph: Graph, inputs: list[Any], weights: Mapping[str, Any], wanted: Collection[str]
) -> tuple[Arrays, Arrays]:
    """The graph's outputs and new buffers, and the gradients of the ``wanted`` parameters."""

    @jax.jit
    def evaluate(own: Any, others: Any, inputs: Any, slopes: Any) -> Any:
        def total(own: Any) -> tuple[Any, Any]:
            results = graph(inputs, others | own, _key(), keeps_all=True)
            outputs = _named(results.output)
            terms = (jnp.sum(outputs[name].real * x) for name, x in slopes.items())
            return sum(terms, 0.0), (outputs | results.buffers, results.conditions)

        return jax.grad(total, has_aux=True)(own)

    outputs = _named(graph.results.output) if wanted else {}
    inexact = {k: x for k, x in outputs.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
    slopes = {name: _slopes(name, x.shape) for name, x in inexact.items()}
    with jax.default_matmul_precision("highest"):
        gradients, (values, conditions) = evaluate(
            {name: weights[name] for name in wanted}, dict(weights), inputs, slopes
        )
    if unmet := [message for message, flag in conditions.items() if not flag]:
        raise ValueError(f"the example does not meet the condition: {listing(unmet)}")
    return values, {name: to_numpy(x).conj() for name, x in gradients.items()}


def _key() -> jax.Array:
    return jax.random.key(0)


def _named(output: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(output)
    return {f"the output {path_name(path)}".strip(): x for path, x in leaves}


def _slopes(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """The weights of an output's elements in the sum whose gradient is compared."""
    rng = np.random.default_rng(list(name.encode()))
    return rng.standard_normal(shape, np.float32) / np.float32(max(math.prod(shape), 1) ** 0.5)


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(np.where(np.isfinite(x), x, 0).ravel()))


def difference(ours: Any, theirs: np.ndarray) -> float:
    """The largest error of any element, relative to its own size plus a usual element's."""
    if np.shape(ours) != theirs.shape:
        return math.inf
    ours, theirs = np.asarray(ours).ravel(), theirs.ravel()
    sample = np.abs(theirs[:: len(theirs) // _AT_ONCE + 1] * 1.0)
    sample = sample[np.isfinite(sample) & (sample > 0)]
    usual, worst = np.median(sample) if sample.size else 1.0, 0.0
    for start in range(0, len(theirs), _AT_ONCE):
        a, b = (to_numpy(x[start : start + _AT_ONCE]) * 1.0 for x in (ours, theirs))
        with np.errstate(all="ignore"):
            is_same = (a == b) | (np.isnan(a) & np.isnan(b))
            errors = np.where(is_same, 0, np.abs(a - b) / (np.abs(b) + usual))
        worst = max(worst, math.inf if np.isnan(largest := errors.max()) else float(largest))
    return worst


def _custom_functions(outputs: Any) -> list[str]:
    seen, waiting = set(), [x.grad_fn for x in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    custom = (x for x in seen if isinstance(x, torch.autograd.function.BackwardCFunction))
    return sorted({x.name().removesuffix("Backward") for x in custom})


class _WithoutFastPath(torch.overrides.TorchFunctionMode):
    """Under any such mode, a transformer computes the padded places too, as its graph does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class SameDraws(TorchDispatchMode):
    """Gives PyTorch the random numbers that a graph has with ``keeps_all``."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (rule := rule_for(str(func))) is None or not rule.takes_draws:
            return result
        tensors = result if isinstance(result, tuple) else [result]
        if func is torch.ops.aten.rrelu_with_noise.default:  # it writes its slopes to an argument
            tensors = [result, args[1]]
        values = [Value("", i, tuple(x.shape), dtype_of(x.dtype)) for i, x in enumerate(tensors)]
        own = jax.tree.map(
            lambda x: to_numpy(x) if torch.is_tensor(x) else x, bound(func, args, kwargs or {})
        )
        drawn = apply(rule, *own, values, Draws(_key(), keeps_all=True))
        for x, array in zip(tensors, drawn.values(), strict=False):
            x.copy_(torch.tensor(to_numpy(array)))
        return result
