"""A decoder-only transformer with GPT-2's layers, and the names that Hugging Face gives them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from optim_jax import _checks
from optim_jax._trees import widen
from optim_jax.layers import attention, embedding, gelu, linear, remat
from optim_jax.models.layers import LayerNorm, Linear, on_any_axes
from optim_jax.pytorch.conversion.layers import Renaming

_NAMES = {
    "transformer.wte": "tokens",
    "transformer.wpe": "positions",
    "transformer.h.*.ln_1": "blocks/*/attention_norm",
    "transformer.h.*.attn.c_attn": "blocks/*/query_key_value",
    "transformer.h.*.attn.c_proj": "blocks/*/attention_output",
    "transformer.h.*.ln_2": "blocks/*/mlp_norm",
    "transformer.h.*.mlp.c_fc": "blocks/*/mlp_hidden",
    "transformer.h.*.mlp.c_proj": "blocks/*/mlp_output",
    "transformer.ln_f": "norm",
}
_CONFIG = {
    "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
}
_DEVIATION = 0.02  # of the initial weights


class FromGPT2:
    """``GPT.FROM_GPT2``. That of a model also has its settings, which no weight's shape shows."""

    def __get__(self, model: Any, owner: type) -> Renaming:
        if model is None:
            return Renaming(_NAMES, _CONFIG)
        own = {"n_head": (model.blocks[0].heads,), "layer_norm_epsilon": (model.norm.epsilon,)}
        return Renaming(_NAMES, _CONFIG | own)


class GPT(nnx.Module):
    """A language model that scores the next token at each position (Radford et al., 2019).

    Its blocks normalize before attention and before the feed-forward layers, its positions are
    learned, and its output layer is its token embedding. It computes in its weights' dtype, except
    that normalization and softmax have at least float32.

    A model's ``FROM_GPT2`` is the ``rename`` with which ``optim_jax.pytorch`` converts the weights
    of Hugging Face's ``GPT2LMHeadModel``, and checks its heads and other settings.

    Args:
        vocabulary: The number of token ids.
        context: The most tokens in a row.
        layers: The number of blocks.
        heads: The number of attention heads, which must divide ``width``.
        width: The size of a token's vector.
        dropout: Dropout on the embeddings and on what each layer adds to them.
        remat: Keep only each block's input for the backward pass, and compute the rest again. That
            costs one more forward pass, and saves most of the memory.
        rngs: The source of the initial weights and of dropout.

    >>> model = GPT(256, context=8, layers=1, heads=2, width=16, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(model, jnp.array([[72, 105, 33]])).shape
    (1, 3, 256)
    """

    FROM_GPT2 = FromGPT2()

    def __init__(
        self,
        vocabulary: int,
        *,
        context: int = 128,
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        dropout: float = 0.0,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        _checks.counting(vocabulary=vocabulary, context=context, layers=layers)
        _checks.counting(heads=heads, width=width)
        _checks.below_one(dropout=dropout)
        if width % heads:
            raise ValueError(f"width must be a multiple of heads, got {width} and {heads}")
        normal = nnx.initializers.normal(_DEVIATION)
        self.tokens = nnx.Embed(vocabulary, width, embedding_init=normal, rngs=rngs)
        self.positions = nnx.Embed(context, width, embedding_init=normal, rngs=rngs)
        self.blocks = nnx.List(_Block(width, heads, layers, dropout, rngs) for _ in range(layers))
        self.norm = _layer_norm(width, rngs)
        self.remat = remat
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)

    def __call__(
        self,
        tokens: jax.Array | None = None,
        attention_mask: jax.Array | None = None,
        position_ids: jax.Array | None = None,
        *,
        input_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Give rows of token ids their logits. An id outside the vocabulary gives NaN.

        Args:
            tokens: The ids, with each row along the last axis.
            attention_mask: 1 for a token and 0 for padding, on either side, which no token sees.
            position_ids: Each token's position. As in Hugging Face's GPT-2, the default counts
                from the start of the row, padding included.
            input_ids: Hugging Face's name for ``tokens``.

        Returns:
            The logits of the next token at each place.
        """
        if isinstance(tokens, Mapping):
            raise TypeError(
                "GPT takes tokens or input_ids, attention_mask and position_ids, but the inputs "
                f"are {', '.join(map(str, tokens))}"
            )
        if (tokens is None) == (input_ids is None):
            raise TypeError("GPT needs either tokens or input_ids")
        tokens = jnp.asarray(input_ids if tokens is None else tokens)
        context = self.positions.num_embeddings
        if not tokens.ndim or not 0 < tokens.shape[-1] <= context:
            raise ValueError(f"a row must have 1 to {context} tokens, got shape {tokens.shape}")
        mask = _for_each_token("attention_mask", attention_mask, tokens)
        return self._logits(tokens, mask, _for_each_token("position_ids", position_ids, tokens))

    @on_any_axes
    def _logits(
        self, tokens: jax.Array, mask: jax.Array | None, positions: jax.Array | None
    ) -> jax.Array:
        table = jnp.asarray(self.tokens.embedding[...])  # calling the layer would cast to float32
        length = tokens.shape[-1]
        ids = tokens.reshape(-1, length)
        seen = None
        if mask is not None:
            is_token = mask.reshape(ids.shape) != 0
            ids = jnp.where(is_token, ids, ids.clip(0, len(table) - 1))
            seen = is_token[:, None, None]
        places = self.positions.embedding[...]
        if positions is None:
            places = widen(places[:length])  # its gradient is a sum over the rows
        else:
            places = embedding(positions.reshape(ids.shape), places)
        x = self.dropout((embedding(ids, table) + places).astype(table.dtype))
        for block in self.blocks:
            x = _rematerialized(block, x, seen) if self.remat else block(x, seen)
        return widen(linear(self.norm(x), table)).reshape(*tokens.shape, -1)


def _for_each_token(name: str, values: jax.Array | None, tokens: jax.Array) -> jax.Array | None:
    if values is None:
        return None
    values = jnp.asarray(values)
    if values.shape not in (tokens.shape, tokens.shape[-1:], (1, tokens.shape[-1])):
        raise ValueError(f"{name} has shape {values.shape}, but the tokens have {tokens.shape}")
    return jnp.broadcast_to(values, tokens.shape)


class _Block(nnx.Module):
    """Causal self-attention and a feed-forward layer, each added to its input."""

    def __init__(self, width: int, heads: int, layers: int, dropout: float, rngs: nnx.Rngs) -> None:
        def dense(inputs: int, outputs: int, scale: float = 1.0) -> nnx.Linear:
            normal = nnx.initializers.normal(scale * _DEVIATION)
            return Linear(inputs, outputs, kernel_init=normal, rngs=rngs)

        residual = (2 * layers) ** -0.5  # so that the sum over all layers keeps its spread
        self.heads = heads
        self.attention_norm = _layer_norm(width, rngs)
        self.query_key_value = dense(width, 3 * width)
        self.attention_output = dense(width, width, residual)
        self.mlp_norm = _layer_norm(width, rngs)
        self.mlp_hidden = dense(width, 4 * width)
        self.mlp_output = dense(4 * width, width, residual)
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)

    def __call__(self, x: jax.Array, seen: jax.Array | None) -> jax.Array:
        x += self.dropout(self.attention_output(self._attend(self.attention_norm(x), seen)))
        hidden = gelu(self.mlp_hidden(self.mlp_norm(x)), approximate="tanh")
        return x + self.dropout(self.mlp_output(hidden))

    def _attend(self, x: jax.Array, seen: jax.Array | None) -> jax.Array:
        parts = jnp.split(self.query_key_value(x), 3, axis=-1)
        query, key, value = (y.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2) for y in parts)
        return attention(query, key, value, seen, is_causal=True).swapaxes(1, 2).reshape(x.shape)


def _rematerialized(block: _Block, x: jax.Array, seen: jax.Array | None) -> jax.Array:
    graph, state = nnx.split(block)

    def run(state: nnx.State, x: jax.Array, seen: jax.Array | None) -> tuple[jax.Array, nnx.State]:
        copy = nnx.merge(graph, state, copy=True)
        return copy(x, seen), nnx.state(copy, nnx.RngCount)

    x, counts = remat(run)(state, x, seen)
    nnx.update(block, counts)  # dropout's stream has moved on
    return x


def _layer_norm(width: int, rngs: nnx.Rngs) -> LayerNorm:
    return LayerNorm(width, epsilon=1e-5, rngs=rngs)
