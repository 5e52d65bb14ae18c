"""Layers that the models share. Their weights start as Torch's do."""

from typing import Any

import jax
from flax import nnx

from optim_jax._trees import widen
from optim_jax.models.packing import END


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    """A linear layer whose weights and biases start uniform in ``±1 / sqrt(inputs)``."""
    bound = inputs**-0.5

    def uniform(key: jax.Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return nnx.Linear(inputs, outputs, kernel_init=uniform, bias_init=uniform, rngs=rngs)


def embedding_table(rows: int, size: int, scale: float, rngs: nnx.Rngs) -> nnx.Embed:
    """Embeddings that start normal with deviation ``scale``; the begin and end marks' at zero."""

    def normal(key: jax.Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
        return (scale * jax.random.normal(key, shape, dtype)).at[: END + 1].set(0)

    return nnx.Embed(rows, size, embedding_init=normal, rngs=rngs)


def rows_of(table: jax.Array, ids: jax.Array, **options: Any) -> jax.Array:
    """Look rows up. Their gradients are added in at least float32, whatever the table's type."""
    return widen(table).at[ids].get(**options).astype(table.dtype)


def to_scores(logits: jax.Array, multi_label: bool) -> jax.Array:
    """Log-probabilities that sum to one or, with ``multi_label``, each label's own log-odds."""
    return widen(logits) if multi_label else jax.nn.log_softmax(widen(logits))
