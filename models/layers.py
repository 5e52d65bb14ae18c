"""Layers that the models share. They hold the weights, and compute with the tuned layers."""

from typing import Any

import jax
from flax import nnx

from optim_jax import layers
from optim_jax._trees import widen
from optim_jax.layers.products import dot_general
from optim_jax.models.packing import END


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
