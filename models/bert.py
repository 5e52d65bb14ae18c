"""BERT's encoder (Devlin et al., 2019), on texts that lie end to end without padding."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from optim_jax.layers import attention, embedding, gelu
from optim_jax.models.layers import LayerNorm, Linear

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "gelu_new": partial(gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(gelu, approximate="tanh"),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
_DROPOUT = 0.1


class BertConfig(NamedTuple):
    """The sizes of a :class:`Bert`."""

    context: int
    layers: int
    heads: int
    width: int
    hidden: int
    activation: str = "gelu"
    epsilon: float = 1e-12


class Bert(nnx.Module):
    """Gives each token a vector that depends on the rest of its text.

    The table of token embeddings is not part of it. That is most of a small encoder's weights and
    is never trained, so its rows are looked up on the host.
    """

    def __init__(self, config: BertConfig, *, rngs: nnx.Rngs) -> None:
        self.positions = nnx.Embed(config.context, config.width, rngs=rngs)
        self.norm = _layer_norm(config, rngs)
        self.blocks = nnx.List(_Block(config, rngs) for _ in range(config.layers))
        self.dropout = nnx.Dropout(_DROPOUT, deterministic=True, rngs=rngs)

    def __call__(
        self, embeddings: jax.Array, positions: jax.Array, texts: int, longest: int
    ) -> jax.Array:
        """Encode up to ``texts`` texts, each of up to ``longest`` tokens.

        ``positions`` has each token's place in its text, from 0, and -1 for a spare token.
        """
        # Only attention lays the texts out in rows. All other layers work on the tokens alone.
        tokens = jnp.arange(len(positions))
        cells = (jnp.cumsum(positions == 0) - 1) * longest + positions
        cells = jnp.where(positions < 0, texts * longest, cells)
        rows = jnp.full(texts * longest, -1).at[cells].set(tokens, mode="drop")
        x = embeddings + embedding(jnp.maximum(positions, 0), self.positions.embedding[...])
        x = self.dropout(self.norm(x))
        for block in self.blocks:
            x = block(x, rows.reshape(texts, longest), cells)
        return x


class _Block(nnx.Module):
    """Self-attention and a feed-forward layer, each added to its input and then normalized."""

    def __init__(self, config: BertConfig, rngs: nnx.Rngs) -> None:
        width = config.width
        self.heads = config.heads
        self.activation = config.activation
        self.query = Linear(width, width, rngs=rngs)
        self.key = Linear(width, width, rngs=rngs)
        self.value = Linear(width, width, rngs=rngs)
        self.attention_output = Linear(width, width, rngs=rngs)
        self.attention_norm = _layer_norm(config, rngs)
        self.mlp_hidden = Linear(width, config.hidden, rngs=rngs)
        self.mlp_output = Linear(config.hidden, width, rngs=rngs)
        self.mlp_norm = _layer_norm(config, rngs)
        self.dropout = nnx.Dropout(_DROPOUT, deterministic=True, rngs=rngs)

    def __call__(self, x: jax.Array, rows: jax.Array, cells: jax.Array) -> jax.Array:
        attended = _attend(self.query(x), self.key(x), self.value(x), rows, cells, self.heads)
        x = self.attention_norm(x + self.dropout(self.attention_output(attended)))
        hidden = ACTIVATIONS[self.activation](self.mlp_hidden(x))
        return self.mlp_norm(x + self.dropout(self.mlp_output(hidden)))


def _attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    rows: jax.Array,
    cells: jax.Array,
    heads: int,
) -> jax.Array:
    """``rows`` has each text's tokens, filled up with -1, and ``cells`` each token's place."""
    width = query.shape[1]
    heads_first = (
        x[rows].reshape(*rows.shape, heads, -1).swapaxes(1, 2) for x in (query, key, value)
    )
    query, key, value = heads_first
    mixed = attention(query, key, value, rows[:, None, None] >= 0).swapaxes(1, 2)
    return mixed.reshape(-1, width).at[cells].get(mode="clip")


def _layer_norm(config: BertConfig, rngs: nnx.Rngs) -> LayerNorm:
    return LayerNorm(config.width, epsilon=config.epsilon, rngs=rngs)
