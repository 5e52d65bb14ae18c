"""Letting our models run on Explicit axes, whichever way the user shards their weights."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import PartitionSpec

from optim_jax._sharding import automatically, mesh_of, specs_of

F = TypeVar("F", bound=Callable[..., jax.Array])


def on_any_axes(call: F) -> F:
    """Have the compiler shard a model's layers. The output's rows lie as the input's do."""

    @functools.wraps(call)
    def method(model: nnx.Module, *args: Any, **kwargs: Any) -> jax.Array:
        mesh = mesh_of((nnx.state(model), args, kwargs))
        if mesh is None or not mesh.explicit_axes:
            return call(model, *args, **kwargs)
        graph, weights, *rest = nnx.split(model, nnx.Param, ...)

        def pure(weights: Any, rest: Any, args: Any, kwargs: Any) -> tuple[jax.Array, Any]:
            copy = nnx.merge(graph, weights, *rest, copy=True)
            return call(copy, *args, **kwargs), nnx.state(copy, nnx.Not(nnx.Param))

        inputs = next(iter(args or kwargs.values()))
        rows = specs_of(inputs)[0] if isinstance(inputs, jax.Array) and inputs.ndim > 1 else None
        specs = PartitionSpec(rows), PartitionSpec()
        output, moved = automatically(pure, weights, rest, args, kwargs, specs=specs)
        nnx.update(model, moved)  # dropout's streams have moved on
        return output

    return method  # type: ignore[return-value]
