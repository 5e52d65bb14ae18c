"""The text CNN of ``cnn.lua``."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from optim_jax import _checks
from optim_jax.layers import embedding
from optim_jax.models.layers import embedding_table, linear, on_any_axes, to_scores
from optim_jax.models.packing import BEGIN, CHUNK, END, RESERVED, UNKNOWN, Packed, pack
from optim_jax.models.pooling import convolve_and_pool


class TextCNN(nnx.Module):
    """A convolutional network that gives each text a log-probability for each label.

    Its layers are embedding, linear, tanh, convolution, max over time, tanh, linear, tanh, linear.
    The max runs over a row's own windows, so a prediction never depends on the rest of the batch.

    Ids 0 and 1 mark a text's begin and end, and have embeddings that stay zero. Id 2 stands for
    unknown words.

    Args:
        vocabulary: The number of token ids.
        labels: The number of labels.
        embedding: The width of a word's embedding.
        projection: The width after the first linear layer.
        filters: The number of convolution filters.
        width: The number of tokens in a convolution window.
        hidden: The width of the hidden layer after the max.
        embedding_scale: The standard deviation of the initial embeddings.
        dropout: Dropout on the embeddings, with one mask for each distinct word of a batch, and on
            the pooled features.
        word_dropout: The share of words that training replaces with the unknown word.
        rngs: The source of the initial weights and of dropout.
        multi_label: Give each label its own log-odds, for texts with any number of labels.

    >>> model = TextCNN(10, 3, filters=8, hidden=8, rngs=nnx.Rngs(0))
    >>> model([[0, 5, 7, 1], [0, 9, 1]]).shape
    (2, 3)
    """

    def __init__(
        self,
        vocabulary: int,
        labels: int,
        *,
        embedding: int = 100,
        projection: int = 200,
        filters: int = 1000,
        width: int = 2,
        hidden: int = 1000,
        embedding_scale: float = 1.0,
        dropout: float = 0.0,
        word_dropout: float = 0.0,
        rngs: nnx.Rngs,
        multi_label: bool = False,
    ) -> None:
        _checks.counting(vocabulary=vocabulary, labels=labels, embedding=embedding, width=width)
        _checks.counting(projection=projection, filters=filters, hidden=hidden)
        _checks.non_negative(embedding_scale=embedding_scale)
        _checks.below_one(dropout=dropout, word_dropout=word_dropout)
        if vocabulary < RESERVED:
            raise ValueError(f"vocabulary must cover the {RESERVED} reserved ids, got {vocabulary}")

        self.width = width
        self.multi_label = multi_label
        self.embed = embedding_table(vocabulary, embedding, embedding_scale, rngs)
        self.project = linear(embedding, projection, rngs)
        self.conv = Convolution(width, projection, filters, rngs)
        self.hidden = linear(filters, hidden, rngs)
        self.output = linear(hidden, labels, rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.word_dropout = nnx.Dropout(word_dropout, rngs=rngs if word_dropout else None)

    def __call__(self, tokens: Packed | jax.Array | Sequence[Sequence[int]]) -> jax.Array:
        """Score a :class:`Packed` batch, or rows of ids in which every position counts."""
        return self._score(self._as_packed(tokens))

    @on_any_axes
    def _score(self, packed: Packed) -> jax.Array:
        return to_scores(self.output(self.features(packed)[0]), self.multi_label)

    def features(self, packed: Packed) -> list[jax.Array]:
        """Compute what the last layer reads, in a list as an ensemble gives its members'."""
        packed = hide_words(packed, self.word_dropout(jnp.ones(packed.chunks.shape)) > 0)
        # Under jit an id cannot be refused, so one outside the vocabulary counts as unknown.
        outside = (packed.words < 0) | (packed.words >= self.embed.num_embeddings)
        words = jnp.where(outside, UNKNOWN, packed.words)
        table = jnp.asarray(self.embed.embedding[...])  # calling the layer would cast to float32
        embedded = jnp.where(words[:, None] > END, embedding(words, table), 0)
        features = jnp.tanh(self.project(self.dropout(embedded)))
        pooled = self.dropout(jnp.tanh(self.conv(features, packed)))
        return [jnp.tanh(self.hidden(pooled))]

    def _as_packed(self, tokens: Packed | jax.Array | Sequence[Sequence[int]]) -> Packed:
        if isinstance(tokens, jax.core.Tracer):
            return _pack_traced(tokens, self.width)
        packed = tokens if isinstance(tokens, Packed) else pack(tokens, self.width)  # type: ignore[arg-type]
        width = packed.chunks.shape[1] - CHUNK + 1
        if width != self.width:
            raise ValueError(f"the batch is packed for width {width}, the model has {self.width}")
        words = _checks.known(packed.words)
        if words is not None and words.max() >= self.embed.num_embeddings:
            raise ValueError(
                f"token id {words.max()} is outside the vocabulary of {self.embed.num_embeddings}"
            )
        return packed


class Convolution(nnx.Module):
    """Holds a kernel of shape ``(width, inputs, filters)``, as ``nnx.Conv`` does."""

    def __init__(self, width: int, inputs: int, filters: int, rngs: nnx.Rngs) -> None:
        flat = linear(width * inputs, filters, rngs)
        assert flat.bias is not None
        self.kernel = nnx.Param(flat.kernel[...].reshape(width, inputs, filters))
        self.bias = nnx.Param(flat.bias[...])

    def __call__(self, features: jax.Array, packed: Packed) -> jax.Array:
        with jax.named_scope("pooling"):  # for profiles
            return convolve_and_pool(features, self.kernel[...], packed) + self.bias[...]


def hide_words(packed: Packed, kept: jax.Array) -> Packed:
    """Put the unknown word in each place of the chunks that is not ``kept``, but for the marks."""
    return packed._replace(chunks=jnp.where(kept | (packed.chunks <= END), packed.chunks, UNKNOWN))


def _pack_traced(tokens: jax.Array, width: int) -> Packed:
    """Pack a matrix of ids whose values are unknown, by treating every position as a new word."""
    rows, length = tokens.shape
    layout = pack(RESERVED + np.arange(rows * length).reshape(rows, length), width)
    words = jnp.concatenate([jnp.arange(RESERVED, dtype=tokens.dtype), tokens.ravel()])
    ids = words[layout.chunks]
    chunks = jnp.where((ids == BEGIN) | (ids == END), ids, layout.chunks)
    return layout._replace(words=words, chunks=chunks)
