"""What the models share: layers that hold weights, and the way to run on Explicit axes."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import PartitionSpec

from optim_jax import layers
from optim_jax._sharding import automatically, mesh_of, specs_of
from optim_jax._trees import widen
from optim_jax.layers.products import dot_general
from optim_jax.models.packing import END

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


class Linear(nnx.Linear):
    def __init__(self, inputs: int, outputs: int, **options: Any) -> None:
        super().__init__(inputs, outputs, dot_general=dot_general, **options)


class LayerNorm(nnx.LayerNorm):
    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        assert self.scale is not None
        assert self.bias is not None
        return layers.layer_norm(
            x, self.num_features, self.scale[...], self.bias[...], self.epsilon
        )


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    """A linear layer whose weights and biases start as Torch's: within ``±1 / sqrt(inputs)``."""
    bound = inputs**-0.5

    def uniform(key: jax.Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return Linear(inputs, outputs, kernel_init=uniform, bias_init=uniform, rngs=rngs)


def embedding_table(rows: int, size: int, scale: float, rngs: nnx.Rngs) -> nnx.Embed:
    """Embeddings that start normal with deviation ``scale``; the begin and end marks' at zero."""

    def normal(key: jax.Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
        return (scale * jax.random.normal(key, shape, dtype)).at[: END + 1].set(0)

    return nnx.Embed(rows, size, embedding_init=normal, rngs=rngs)


def to_scores(logits: jax.Array, multi_label: bool) -> jax.Array:
    """Log-probabilities that sum to one or, with ``multi_label``, each label's own log-odds."""
    return widen(logits) if multi_label else jax.nn.log_softmax(widen(logits))
