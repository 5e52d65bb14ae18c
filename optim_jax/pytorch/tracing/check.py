"""Comparing a model's graphs with PyTorch itself, on the example."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

from optim_jax._patterns import listing
from optim_jax._trees import path_name
from optim_jax._tuning import release_freed_memory
from optim_jax.pytorch.modules.graph import Graph, Value, apply
from optim_jax.pytorch.operations.registry import Draws, lowering_for
from optim_jax.pytorch.tensors import to_numpy
from optim_jax.pytorch.tracing.arguments import Arguments
from optim_jax.pytorch.tracing.export import as_pytree, bound, dtype_of
from optim_jax.pytorch.tracing.snapshot import Snapshot

CHECKS = ("outputs", "gradients")
# A gradient is a sum of terms that mostly cancel: in float32, a language model has errors of 1e-3.
_LEAST_GRADIENT_TOLERANCE = 1e-2
_AT_ONCE = 2**20
Arrays = dict[str, np.ndarray]


class Observed(NamedTuple):
    """What a call in PyTorch gave.

    Attributes:
        values: The outputs, and the buffers afterwards.
        unsteady: Those of them that a second call changed.
        trained: In training, the parameters that a backward pass from any output would reach.
        gradients: For each of those, the gradient of the :func:`_slopes`' sum.
        functions: The ``torch.autograd.Function`` classes on the way.
    """

    values: Arrays
    unsteady: list[str]
    trained: list[str]
    gradients: Arrays
    functions: list[str]


def check(
    snapshot: Snapshot,
    arguments: Arguments,
    graph: Graph,
    weights: Mapping[str, Any],
    training: bool,
    may_differ: Collection[str],
) -> list[str]:
    """Raise if ``graph`` differs from the model, in an output, a buffer or in training a gradient.

    Returns:
        In training, the parameters to which PyTorch gives a gradient.
    """
    slopes = _slopes(graph) if training and "gradients" not in may_differ else {}
    tolerance = tolerance_of(graph)
    mode = "training" if training else "evaluation"
    theirs = _observed(snapshot, arguments, training, slopes, tolerance)
    release_freed_memory()
    if set(CHECKS) <= set(may_differ):
        return theirs.trained
    if theirs.unsteady and "outputs" not in may_differ:
        raise ValueError(
            f"in {mode}, a second call of the model changes {listing(theirs.unsteady)}, so it "
            "keeps a state that is no buffer. Make that one with register_buffer, or an input"
        )

    def errors(values: Arrays, gradients: Arrays) -> dict[tuple[str, str], float]:
        found = {}
        for name in () if "outputs" in may_differ else theirs.values:
            own = values.get(name, weights.get(name))
            found["outputs", name] = difference(own, theirs.values[name])
        sizes = {name: _norm(x) for name, x in theirs.gradients.items()}
        floor = tolerance * max(sizes.values(), default=0)  # some are nothing but rounding
        for name, x in theirs.gradients.items():
            is_alike = np.array_equal(np.isfinite(gradients[name]), np.isfinite(x))
            error = _norm(gradients[name] - x) / (sizes[name] + floor or 1)
            found["gradients", name] = error if is_alike else math.inf
        return found

    inputs = arguments.signature(arguments.example)[1]
    found = errors(*_evaluated(graph, inputs, weights, theirs.gradients, slopes))
    most = {"outputs": tolerance, "gradients": max(tolerance, _LEAST_GRADIENT_TOLERANCE)}
    failed = {key: error for key, error in found.items() if error > most[key[0]]}
    release_freed_memory()
    # PyTorch may differ from itself as much, if the model is ill-conditioned or a unit lies at a
    # kink. One of two opposite changes of the weights takes such a unit across.
    for shake in tolerance / 4, -tolerance / 4:
        if failed:
            shaken = _observed(snapshot, arguments, training, slopes, None, shake)
            noise = errors(shaken.values, shaken.gradients)
            failed = {key: x for key, x in failed.items() if x == math.inf or x > 2 * noise[key]}
    for kind in CHECKS:
        if own := {name: error for (which, name), error in failed.items() if which == kind}:
            raise ValueError(_message(kind, own, mode, theirs.functions))
    return theirs.trained


def tolerance_of(graph: Graph) -> float:
    """The :func:`difference` that rounding explains: 1e-4 in float32, and 1.5e-10 in float64."""
    return 4 * graph.epsilon() ** (2 / 3)


def _message(kind: str, errors: dict[str, float], mode: str, functions: list[str]) -> str:
    worst = listing(
        f"{name} by {errors[name]:.2g}" for name in sorted(errors, key=errors.__getitem__)[::-1][:5]
    )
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
    with snapshot.installed(False, lambda x: x), torch.no_grad():
        return {name: _view(x) for name, x in _call(snapshot, arguments, inputs).items()}


def _call(snapshot: Snapshot, arguments: Arguments, inputs: Any) -> dict[str, torch.Tensor]:
    """The outputs of the installed model, from the snapshot's own buffers."""
    for name, x in snapshot.buffers.items():
        snapshot.model.get_buffer(name).data = x.clone()
    args, kwargs = arguments.for_torch(inputs)
    with SameDraws(), _WithoutFastPath():
        return _named(as_pytree(snapshot.model(*args, **kwargs)))


def _observed(
    snapshot: Snapshot,
    arguments: Arguments,
    training: bool,
    slopes: Arrays,
    tolerance: float | None,
    shake: float = 0,
) -> Observed:
    """Call the model on the example, with relative noise of size ``shake`` on its parameters.

    With a ``tolerance``, a model that has changed its attributes is called once more.
    """

    def shaken(x: torch.Tensor) -> torch.Tensor:
        if not shake or not x.is_floating_point():
            return x
        return x * (1 + shake * torch.randn(x.shape, dtype=x.dtype, generator=generator))

    generator = torch.Generator().manual_seed(0)
    with snapshot.installed(training, shaken) as tensors, torch.set_grad_enabled(training):
        before = _attributes(snapshot.model)
        outputs = _call(snapshot, arguments, arguments.example)
        buffers = {
            name: x
            for name, old in snapshot.buffers.items()
            if (x := snapshot.model.get_buffer(name)).shape == old.shape
            or name in snapshot.persistent
        }
        values = {name: _view(x) for name, x in (outputs | buffers).items()}
        nodes = _backward_nodes(outputs.values())
        own = {name: tensors[name] for name in snapshot.parameters if tensors[name].requires_grad}
        own = {name: x for name, x in own.items() if get_gradient_edge(x).node in nodes}
        functions = (x for x in nodes if isinstance(x, torch.autograd.function.BackwardCFunction))
        names = sorted({x.name().removesuffix("Backward") for x in functions})
        gradients = _gradients(outputs, own, slopes) if slopes and own else {}
        del outputs, nodes
        unsteady = []
        if tolerance is not None and _attributes(snapshot.model).keys() != before.keys():
            with torch.no_grad():
                again = _call(snapshot, arguments, arguments.example)
            unsteady = [k for k, x in again.items() if difference(_view(x), values[k]) > tolerance]
    return Observed(values, unsteady, list(own), gradients, names)


def _attributes(model: torch.nn.Module) -> dict[Any, Any]:
    """The modules' attributes, under keys that change when one is replaced or a list grows."""
    every = [x for module in model.modules() for x in vars(module).values()]
    every += [value for x in every if isinstance(x, dict) for value in x.values()]
    return {(i, id(x), isinstance(x, list) and len(x)): x for i, x in enumerate(every)}


def _gradients(outputs: dict[str, Any], parameters: dict[str, Any], slopes: Arrays) -> Arrays:
    terms = (outputs[name].real * torch.from_numpy(x) for name, x in slopes.items())
    total = torch.stack([term.sum().double() for term in terms]).sum()
    if not total.requires_grad:
        return {}
    with SameDraws():  # a checkpointed part is computed again
        found = torch.autograd.grad(total, list(parameters.values()), materialize_grads=True)
    return dict(zip(parameters, map(_view, found), strict=True))


def _evaluated(
    graph: Graph,
    inputs: list[Any],
    weights: Mapping[str, Any],
    wanted: Collection[str],
    slopes: Arrays,
) -> tuple[Arrays, Arrays]:
    """The graph's outputs and new buffers, and the gradients of the ``wanted`` parameters."""

    def total(own: Any, others: Any, inputs: Any, slopes: Any) -> tuple[Any, Any]:
        results = graph(inputs, others | own, _key(), keeps_all=True)
        outputs = _named(results.output)
        terms = (jnp.sum(outputs[name].real * x) for name, x in slopes.items())
        return sum(terms, 0.0), (outputs | results.buffers, results.conditions)

    with jax.default_matmul_precision("highest"):
        gradients, (values, conditions) = jax.jit(jax.grad(total, has_aux=True))(
            {name: weights[name] for name in wanted}, dict(weights), inputs, slopes
        )
    if unmet := [message for message, flag in conditions.items() if not flag]:
        raise ValueError(f"the example does not meet the condition: {listing(unmet)}")
    return values, {name: _view(x).conj() for name, x in gradients.items()}


def _view(x: Any) -> np.ndarray:
    """As ``to_numpy``, but with no copy of the usual type, which may be a model's size."""
    if torch.is_tensor(x):
        return x.numpy(force=True) if x.dtype == torch.float32 and not x.is_sparse else to_numpy(x)
    return np.asarray(x) if x.dtype == np.float32 else to_numpy(x)


def _key() -> jax.Array:
    return jax.random.key(0)


def _named(output: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(output)
    return {f"the output {path_name(path)}".strip(): x for path, x in leaves}


def _slopes(graph: Graph) -> Arrays:
    """Weights for a sum of the outputs: of the model's own loss, or else at random of them all."""
    rng = np.random.default_rng(0)
    loss = graph.results.loss
    result = {}
    for name, x in _named(graph.results.output).items():
        if jnp.issubdtype(x.dtype, jnp.inexact) and loss in (None, x):
            size = np.float32(max(math.prod(x.shape), 1) ** 0.5)
            result[name] = np.asarray(rng.standard_normal(x.shape, np.float32) / size)
    return result


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x if np.isfinite(x).all() else x[np.isfinite(x)]))


def difference(ours: Any, theirs: np.ndarray) -> float:
    """The largest error of any element, relative to its own size plus a usual element's."""
    if np.shape(ours) != theirs.shape:
        return math.inf
    ours = np.asarray(ours).ravel()
    theirs = theirs.ravel()
    sample = np.abs(theirs[:: len(theirs) // _AT_ONCE + 1] * 1.0)
    sample = sample[np.isfinite(sample) & (sample > 0)]
    usual = np.median(sample) if sample.size else 1.0
    worst = 0.0
    for start in range(0, len(theirs), _AT_ONCE):
        a, b = (_view(x[start : start + _AT_ONCE]) * 1.0 for x in (ours, theirs))
        with np.errstate(all="ignore"):
            is_same = (a == b) | (np.isnan(a) & np.isnan(b))
            errors = np.where(is_same, 0, np.abs(a - b) / (np.abs(b) + usual))
        largest = errors.max()
        worst = max(worst, math.inf if np.isnan(largest) else float(largest))
    return worst


def _backward_nodes(outputs: Any) -> set[Any]:
    seen = set()
    waiting = [get_gradient_edge(x).node for x in outputs if x.requires_grad]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


class _WithoutFastPath(torch.overrides.TorchFunctionMode):
    """Under any such mode, a transformer computes the padded places too, as its graph does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class SameDraws(TorchDispatchMode):
    """Gives PyTorch the random numbers that a graph has with ``keeps_all``."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        lowering = lowering_for(str(func))
        if lowering is None or not lowering.takes_draws:
            return result
        tensors = result if isinstance(result, tuple) else [result]
        if func is torch.ops.aten.rrelu_with_noise.default:  # it writes its slopes to an argument
            tensors = [result, args[1]]
        values = [Value("", i, tuple(x.shape), dtype_of(x.dtype)) for i, x in enumerate(tensors)]
        given, named = jax.tree.map(
            lambda x: to_numpy(x) if torch.is_tensor(x) else x, bound(func, args, kwargs or {})
        )
        drawn = apply(lowering, given, named, values, Draws(_key(), keeps_all=True))
        for x, array in zip(tensors, drawn.values(), strict=False):
            x.copy_(torch.tensor(to_numpy(array)))
        return result
