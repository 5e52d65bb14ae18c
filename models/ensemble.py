"""Several text CNNs that train side by side, on words and the pieces that they are spelt with."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from optim_jax import _checks
from optim_jax._branches import stored
from optim_jax._trees import widen
from optim_jax.models.layers import embedding_table, linear, on_any_axes, to_scores
from optim_jax.models.packing import END, Packed
from optim_jax.models.text_cnn import Convolution, hide_words


class Spelled(NamedTuple):
    """A packed batch, with rows of the embedding table for each of its distinct words.

    The first is the word's own, or the unknown word's. The others are its pieces', padded with 0.
    """

    packed: Packed
    rows: Any


class TextEnsemble(nnx.Module):
    """``members`` networks like ``TextCNN``, whose arguments it has, that share no weight.

    Their embeddings lie side by side in one table. The output has the shape
    ``(texts, members, labels)``. Each member should have a loss of its own, which keeps their
    mistakes apart; :func:`vote` gives the prediction.
    """

    def __init__(
        self,
        vocabulary: int,
        labels: int,
        *,
        members: int,
        embedding: int,
        projection: int,
        filters: int,
        width: int,
        hidden: int,
        embedding_scale: float,
        dropout: float,
        word_dropout: float,
        rngs: nnx.Rngs,
        multi_label: bool = False,
    ) -> None:
        _checks.non_negative(embedding_scale=embedding_scale)
        _checks.below_one(dropout=dropout, word_dropout=word_dropout)
        self.multi_label = multi_label
        each = range(members)
        self.embed = embedding_table(vocabulary, members * embedding, embedding_scale, rngs)
        self.project = nnx.List([linear(embedding, projection, rngs) for _ in each])
        self.conv = nnx.List([Convolution(width, projection, filters, rngs) for _ in each])
        self.hidden = nnx.List([linear(filters, hidden, rngs) for _ in each])
        self.output = nnx.List([linear(hidden, labels, rngs) for _ in each])
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.word_dropout = nnx.Dropout(word_dropout, rngs=rngs if word_dropout else None)

    @on_any_axes
    def __call__(self, batch: Spelled) -> jax.Array:
        return member_scores(self.output, self.features(batch), self.multi_label)

    def features(self, batch: Spelled) -> list[jax.Array]:
        """Compute what each member's last layer reads."""
        members = len(self.conv)
        embedded = jnp.split(self.dropout(self._embed(batch.rows)), members, axis=1)
        kept = self.word_dropout(jnp.ones((members, *batch.packed.chunks.shape))) > 0
        pooled = [
            conv(jnp.tanh(project(x)), hide_words(batch.packed, own))
            for project, conv, x, own in zip(self.project, self.conv, embedded, kept, strict=True)
        ]
        features = jnp.unstack(self.dropout(jnp.tanh(jnp.stack(pooled))))
        return [jnp.tanh(hidden(x)) for hidden, x in zip(self.hidden, features, strict=True)]

    def _embed(self, rows: jax.Array) -> jax.Array:
        """A word's own vector, plus its pieces' scaled to the spread of one."""
        return _spelled(jnp.asarray(self.embed.embedding[...]), rows)


@jax.custom_vjp
def _spelled(table: jax.Array, rows: jax.Array) -> jax.Array:
    """Unrolled over a word's rows in both directions, so that their vectors are never stacked."""
    return _spell(table, rows)[0]


def _spell(table: jax.Array, rows: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    used = rows > END
    scale = (jnp.maximum(used[:, 1:].sum(1, keepdims=True), 1) ** -0.5).astype(table.dtype)

    def total() -> jax.Array:
        own, *pieces = (
            jnp.where(u[:, None], table[r], 0) for r, u in zip(rows.T, used.T, strict=True)
        )
        return own + scale * sum(pieces)

    return stored(total), (table, jnp.where(used, rows, len(table)), scale)


def _unspell(saved: tuple[jax.Array, ...], grad: jax.Array) -> tuple[jax.Array, None]:
    table, rows, scale = saved
    for_table = jnp.zeros_like(widen(table))
    for_pieces = widen(scale * grad)
    for i, column in enumerate(rows.T):
        for_table = for_table.at[column].add(for_pieces if i else widen(grad), mode="drop")
    return for_table.astype(table.dtype), None


_spelled.defvjp(_spell, _unspell)


def member_scores(layers: Any, features: list[jax.Array], multi_label: bool) -> jax.Array:
    """The scores that the members' last ``layers`` give, with the members as the second axis."""
    logits = [layer(x) for layer, x in zip(layers, features, strict=True)]
    return to_scores(jnp.stack(logits, axis=1), multi_label)


def vote(scores: jax.Array, multi_label: bool = False) -> jax.Array:
    """An ensemble's scores, from the mean of its members'. A single network's pass through."""
    return scores if scores.ndim == 2 else to_scores(scores.mean(1), multi_label)
