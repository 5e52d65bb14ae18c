"""Text CNNs that read a pretrained encoder's vectors in place of embeddings of their own."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from optim_jax._trees import widen
from optim_jax.models.bert import Bert, BertConfig
from optim_jax.models.ensemble import member_scores
from optim_jax.models.layers import linear
from optim_jax.models.packing import RESERVED, Packed
from optim_jax.models.text_cnn import Convolution, hide_words

_INPUT_DROPOUT = 2 / 3  # as a share of the dropout after the pooling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Encoded:
    """A packed batch in which every token is a word of its own, with a row for each word.

    ``embeddings`` are from the encoder's table. A frozen encoder has given its ``vectors`` already.
    One that is fine-tuned needs the ``positions`` and ``longest`` that :class:`Bert` takes, and
    must know whether a text ``has_windows``, each of which it reads as a text of its own.
    """

    packed: Packed
    embeddings: Any
    vectors: Any = None
    positions: Any = None
    longest: int = dataclasses.field(default=0, metadata={"static": True})
    has_windows: bool = dataclasses.field(default=False, metadata={"static": True})


class EncodedCNN(nnx.Module):
    """``members`` CNNs over one encoder, with the arguments and the output of ``TextEnsemble``.

    A token's features are its vector and its embedding, which keeps what the encoder has dropped
    as unimportant. Their mean over the text joins the pooled features.

    With an ``encoder_rate`` the encoder is part of the model. Its weights are then ``pretrained``
    plus that rate times ``changes``. Any optimizer therefore moves them more slowly than the
    CNNs', and a penalty pulls them back to where they began. ``pretrained`` and
    ``standardize`` must be frozen.
    """

    def __init__(
        self,
        encoder: BertConfig,
        labels: int,
        *,
        encoder_rate: float | None,
        members: int,
        projection: int,
        filters: int,
        width: int,
        hidden: int,
        dropout: float,
        word_dropout: float,
        multi_label: bool,
        rngs: nnx.Rngs,
    ) -> None:
        self.encoder_rate = encoder_rate
        self.multi_label = multi_label
        each = range(members)
        if encoder_rate is not None:
            self.pretrained = Bert(encoder, rngs=rngs)
            self.changes = Bert(encoder, rngs=rngs)
        features = 2 * encoder.width
        self.standardize = _Standardize(features)
        self.project = nnx.List([linear(features, projection, rngs) for _ in each])
        self.conv = nnx.List([Convolution(width, projection, filters, rngs) for _ in each])
        self.hidden = nnx.List([linear(filters + features, hidden, rngs) for _ in each])
        self.output = nnx.List([linear(hidden, labels, rngs) for _ in each])
        self.input_dropout = nnx.Dropout(_INPUT_DROPOUT * dropout, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.word_dropout = nnx.Dropout(word_dropout, rngs=rngs)

    def __call__(self, batch: Encoded) -> jax.Array:
        return member_scores(self.output, self.features(batch), self.multi_label)

    def features(self, batch: Encoded) -> list[jax.Array]:
        """Compute what each member's last layer reads."""
        packed = batch.packed
        vectors = self._encode(batch) if batch.vectors is None else batch.vectors
        tokens = self.standardize(jnp.concatenate([vectors, batch.embeddings], axis=1))
        owners = _owners(packed)
        tokens = jnp.where(owners[:, None] < len(packed.lengths), tokens, 0)
        total = jax.ops.segment_sum(widen(tokens), owners, len(packed.lengths))
        mean = (total / jnp.maximum(packed.lengths, 1)[:, None]).astype(tokens.dtype)
        tokens = self.input_dropout(tokens)
        features = []
        for project, conv, hidden in zip(self.project, self.conv, self.hidden, strict=True):
            shown = hide_words(packed, self.word_dropout(jnp.ones(packed.chunks.shape)) > 0)
            pooled = jax.nn.gelu(conv(jax.nn.gelu(project(tokens)), shown))
            both = self.dropout(jnp.concatenate([pooled, mean], axis=1))
            features.append(jax.nn.gelu(hidden(both)))
        return features

    def _encode(self, batch: Encoded) -> jax.Array:
        graph, weights, *rest = nnx.split(self.pretrained, nnx.Param, ...)
        weights = fine_tuned(weights, nnx.state(self.changes, nnx.Param), self.encoder_rate or 0)
        encoder = nnx.merge(graph, weights, *rest)
        further = len(batch.positions) // batch.longest if batch.has_windows else 0
        texts = len(batch.packed.lengths) + further
        return encoder(batch.embeddings, batch.positions, texts, batch.longest)


def fine_tuned(pretrained: Any, changes: Any, rate: float) -> Any:
    """The weights that the encoder of an :class:`EncodedCNN` computes with."""
    return jax.tree.map(lambda weight, change: weight + rate * change, pretrained, changes)


class _Standardize(nnx.Module):
    """Encoders differ widely in the mean and the spread of their vectors. This takes both out."""

    def __init__(self, size: int) -> None:
        self.mean, self.deviation = (nnx.Param(jnp.full(size, x, jnp.float32)) for x in (0, 1))

    def __call__(self, x: jax.Array) -> jax.Array:
        return (x - self.mean[...]) / self.deviation[...]


def _owners(packed: Packed) -> jax.Array:
    """Each word's row. The reserved and the spare words get the number after the last row's."""
    rows = len(packed.lengths)
    owners = jnp.full(len(packed.words), rows).at[packed.chunks].set(packed.owners[:, None])
    return owners.at[:RESERVED].set(rows)
