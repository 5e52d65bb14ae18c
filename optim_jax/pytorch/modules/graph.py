"""A model's operations for one mode and one shape of input, and their evaluation with JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import PyTree, wide_dtype
from optim_jax.layers.forms import layer
from optim_jax.pytorch.operations.registry import Draws, Lowering


@dataclasses.dataclass(frozen=True)
class Value:
    """Stands for one of a graph's arrays. ``index`` chooses among an operation's results."""

    name: str
    index: int
    shape: tuple[int, ...]
    torch_dtype: np.dtype

    @property
    def dtype(self) -> np.dtype:
        """Outside JAX's 64-bit mode, this has at most 32 bits."""
        return jax.dtypes.canonicalize_dtype(self.torch_dtype)


class Operation(NamedTuple):
    """One call of a lowering, for the overload with ``name``, in this ``module`` of the model."""

    name: str
    lowering: Lowering
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value]
    module: str


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
    """The arguments of a cross-entropy, with the classes along the second axis of ``logits``."""

    logits: Any
    targets: Any
    class_weights: Any
    ignore_index: int = dataclasses.field(metadata={"static": True})


class Results(NamedTuple):
    """What a graph gives.

    Attributes:
        output: The model's output.
        buffers: The new value of each buffer that the model changes.
        conditions: By its message, each flag that PyTorch would have asserted.
        loss: The entry of ``output`` that is the model's own loss, if it has one.
        scores: What that loss is the mean cross-entropy of, if it is one.
    """

    output: PyTree
    buffers: dict[str, Any]
    conditions: dict[str, Any]
    loss: Any
    scores: Scores | None


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Operations in order, on inputs, on the model's parameters and buffers, and on constants.

    Attributes:
        inputs: The arrays among the model's arguments.
        weights: For each parameter or buffer that is read, its name in the model.
        constants: Every other tensor that the model holds or makes.
        operations: All that the results depend on.
        results: With a :class:`Value` for each array.
    """

    inputs: list[Value]
    weights: dict[Value, str]
    constants: dict[Value, np.ndarray]
    operations: list[Operation]
    results: Results

    def __call__(
        self,
        inputs: Sequence[Any],
        weights: Mapping[str, Any],
        key: jax.Array | None,
        keeps_all: bool = False,
    ) -> Results:
        """Evaluate it, as one compiled function. ``keeps_all`` is that of :class:`Draws`."""
        for value, name in self.weights.items():
            if jnp.shape(weights[name]) != value.shape:
                shape = jnp.shape(weights[name])
                raise ValueError(f"{name} has shape {shape}, but in the model {value.shape}")
        own = {name: weights[name] for name in self.weights.values()}
        return _evaluate(list(inputs), own, key, self, keeps_all)

    def epsilon(self) -> float:
        """The machine epsilon of the coarsest floating-point type that it computes in."""
        values = (value for operation in self.operations for value in operation.results)
        dtypes = {x.dtype for x in values if jnp.issubdtype(x.dtype, jnp.inexact)}
        return max((float(jnp.finfo(x).eps) for x in dtypes), default=0.0)


@layer
def _evaluate(
    inputs: list[Any], weights: dict[str, Any], key: Any, graph: Graph, keeps_all: bool
) -> Results:
    given = dict(zip(graph.inputs, inputs, strict=True)) | graph.constants
    given |= {value: weights[name] for value, name in graph.weights.items()}
    arrays = {value: jnp.asarray(x).astype(value.dtype) for value, x in given.items()}

    def read(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: arrays[x] if isinstance(x, Value) else x, tree)

    count = sum(operation.lowering.takes_draws for operation in graph.operations)
    keys = iter([key] * count if key is None or keeps_all else jax.random.split(key, count))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for operation in graph.operations:
            draws = Draws(next(keys), keeps_all) if operation.lowering.takes_draws else None
            try:
                args, kwargs = read((operation.args, operation.kwargs))
                results = apply(operation.lowering, args, kwargs, operation.results, draws)
            except (ValueError, TypeError, KeyError, ArithmeticError, NotImplementedError) as error:
                place = f"{operation.name} in {operation.module}"
                raise ValueError(f"cannot evaluate {place}: {error}") from error
            arrays.update(results)
    return read(graph.results)


def apply(
    lowering: Lowering,
    args: Any,
    kwargs: dict[str, Any],
    results: Sequence[Value],
    draws: Draws | None,
) -> dict[Value, jax.Array]:
    """Call a lowering as it asks to be, and give each of the ``results`` its shape and dtype."""
    if all(0 in value.shape for value in results):
        return {value: jnp.zeros(value.shape, value.dtype) for value in results}
    if lowering.promotes:
        args = jax.tree.map(lambda x: _promoted(x, results[0].dtype), args)
    if lowering.takes_result:
        kwargs = kwargs | {"result": jax.ShapeDtypeStruct(results[0].shape, results[0].dtype)}
    if lowering.takes_draws:
        kwargs = kwargs | {"draws": draws}
    computed = lowering.function(*args, **kwargs)
    computed = computed if isinstance(computed, tuple | list) else [computed]
    return {
        value: _conformed(x, value)
        for value, x in zip(results, computed, strict=False)
        if x is not None
    }


def _promoted(x: Any, dtype: np.dtype) -> Any:
    if not isinstance(x, jax.Array) or (jnp.iscomplexobj(x) and dtype.kind != "c"):
        return x
    return x.astype(wide_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype)


def _conformed(x: Any, value: Value) -> jax.Array:
    x = jnp.asarray(x)
    is_empty = x.size == 0 and 0 in value.shape
    if not is_empty and [n for n in x.shape if n != 1] != [n for n in value.shape if n != 1]:
        raise ValueError(f"its function gives shape {x.shape}, and PyTorch {value.shape}")
    if jnp.iscomplexobj(x) and value.dtype.kind not in "cb":
        x = x.real
    return x.astype(value.dtype).reshape(value.shape)
