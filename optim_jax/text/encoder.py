"""A pretrained encoder with its tokenizer: from texts to a vector for each token."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from optim_jax._trees import PyTree, one_behind
from optim_jax.models import as_function
from optim_jax.models.bert import Bert, BertConfig
from optim_jax.text.tokenizer import MARKS, Tokenizer
from optim_jax.text.vocabulary import Corpus
from optim_jax.training.store import Store
from optim_jax.training.stored import checksum

_TOKENS_AT_ONCE = 1024
_FEW_TOKENS = 128  # a smaller shape, so that a single text is answered quickly
_SHORT = 64
_SAMPLE_TEXTS, _SAMPLE_TOKENS = 128, 64


def shapes_of(config: BertConfig) -> PyTree:
    """The shapes of a ``Bert``'s weights."""
    return _split(config)[1]


def power_of_two(size: int, least: int) -> int:
    return max(1 << (int(size) - 1).bit_length(), least)


def positions_in(lengths: np.ndarray) -> np.ndarray:
    """Each token's place in its text, for texts of these ``lengths`` that lie end to end."""
    starts = np.cumsum(lengths) - lengths
    return (np.arange(lengths.sum()) - np.repeat(starts, lengths)).astype(np.int32)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Encoder:
    """A ``Bert``'s sizes and weights, its table of token embeddings, and its tokenizer."""

    config: BertConfig
    params: PyTree
    table: np.ndarray
    tokenizer: Tokenizer

    def tokenize(self, texts: Sequence[str], max_tokens: int) -> Corpus:
        """Number each text's first tokens, between the encoder's own marks."""
        return self.tokenizer.encode(texts, self.most_tokens(max_tokens))

    def most_tokens(self, max_tokens: int) -> int:
        """The number of tokens after which a text is cut, not counting the marks."""
        return min(max_tokens, self.config.context - MARKS)

    def vectors(self, corpus: Corpus) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each row's number with its tokens' vectors, the longest rows first."""
        groups = ((rows, *corpus.take(rows)) for rows in _groups(np.diff(corpus.starts)))
        begun = ((rows, lengths, self._encode(ids, lengths)) for rows, ids, lengths in groups)
        for rows, lengths, vectors in one_behind(begun):
            each = np.split(np.asarray(vectors), np.cumsum(lengths))
            yield from zip(rows.tolist(), each, strict=False)

    def statistics(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of a token's vector and embedding, over some of ``texts``."""
        sample = self.tokenize(texts[:: -(-len(texts) // _SAMPLE_TEXTS)], _SAMPLE_TOKENS)
        vectors = np.concatenate([own for _, own in self.vectors(sample)])
        both = vectors, self.table[sample.tokens]
        deviations = [np.sqrt(x.var(0).mean()) or np.float32(1) for x in both]
        return np.concatenate([x.mean(0) for x in both]), np.repeat(deviations, self.config.width)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A short hash of everything in the encoder."""
        trees, data = self._contents()
        return checksum(map(np.asarray, jax.tree.leaves(trees)), data)[:16]

    def save(self, store: Store) -> None:
        store.save(*self._contents())

    @classmethod
    def read(cls, store: Store) -> "Encoder":
        """Read what :meth:`save` wrote."""
        saved = store.read()
        config, arrays = BertConfig(**saved.data), saved.arrays
        params = saved.fill("params", shapes_of(config))
        return cls(
            config, params, arrays["table"], Tokenizer(arrays["tokenizer"].tobytes().decode())
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.config, self.params, self.table, self.tokenizer)

    def _contents(self) -> tuple[dict[str, PyTree], dict[str, Any]]:
        text = np.frombuffer(self.tokenizer.specification.encode(), np.uint8)
        trees = {"params": self.params, "table": self.table, "tokenizer": text}
        return trees, self.config._asdict()

    def _encode(self, ids: np.ndarray, lengths: np.ndarray) -> jax.Array:
        longest = _row_length(lengths.max())
        size, most = _room(longest)
        if len(ids) <= _FEW_TOKENS or len(lengths) == 1:
            size = max(_FEW_TOKENS, longest)
        texts = min(power_of_two(len(lengths), size // longest), most)
        spare = 0, size - len(ids)
        positions = np.pad(positions_in(lengths), spare, constant_values=-1)
        embeddings = self.table[np.pad(ids, spare)]
        return _compiled(self.config)(self._on_device, embeddings, positions, texts, longest)

    @functools.cached_property
    def _on_device(self) -> PyTree:
        return jax.device_put(self.params)


def _row_length(longest: int) -> int:
    """The length to which attention pads. Its cost counts for long texts, which get finer steps."""
    length = power_of_two(longest, 16)
    return 3 * length // 4 if length > _SHORT and longest <= 3 * length // 4 else length


def _room(length: int) -> tuple[int, int]:
    """The most tokens and texts in a group with such rows."""
    size = max(_TOKENS_AT_ONCE, 8 * length)
    return size, 2 * size // length if length <= _SHORT else 5 * size // (4 * length)


def _groups(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """The rows by falling length, in groups that the encoder takes at once."""
    order = np.argsort(-lengths, kind="stable")
    ends, start = np.cumsum(lengths[order]), 0
    while start < len(order):
        size, most = _room(_row_length(lengths[order[start]]))
        room = ends[start] - lengths[order[start]] + size
        stop = max(min(int(np.searchsorted(ends, room, "right")), start + most), start + 1)
        yield order[start:stop]
        start = stop


@functools.cache
def _split(config: BertConfig) -> tuple[Callable[..., jax.Array], PyTree]:
    return as_function(nnx.eval_shape(lambda: Bert(config, rngs=nnx.Rngs(0))))[:2]


@functools.cache
def _compiled(config: BertConfig) -> Callable[..., jax.Array]:
    def encode(params: PyTree, *inputs: Any) -> jax.Array:
        return _split(config)[0](params, inputs, key=jax.random.key(0))

    return jax.jit(encode, static_argnums=(3, 4))
