"""A trained text classifier: loading, saving and predicting."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from optim_jax import _checks
from optim_jax._files import local_path
from optim_jax._trees import PyTree
from optim_jax.data.examples import MAX_TEXT_CHARACTERS
from optim_jax.errors import InputError, OptionError, log
from optim_jax.models import TextCNN, as_function
from optim_jax.models.ensemble import TextEnsemble, vote
from optim_jax.models.packing import Capacity, pack_flat, pad, size_of
from optim_jax.text.architecture import Model
from optim_jax.text.spelling import Speller
from optim_jax.text.vocabulary import Corpus, Tokenized, Vocabulary

BATCH = 256
MAX_PARAMETERS = 2**31 - 1


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Classifier:
    """A trained model with its vocabulary and labels. Get one from :meth:`load`.

    Attributes:
        labels: The labels, in the order of the columns of :meth:`probabilities`.
        vocabulary: The words that it knows.
        model: The network's sizes.
        max_tokens: The number of tokens after which a text is cut.
        params: The weights.
        pieces: The character n-grams that it knows.
    """

    labels: list[str]
    vocabulary: Vocabulary
    model: Model
    max_tokens: int
    params: PyTree = None
    pieces: Sequence[str] = ()

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> "Classifier":
        """Load the model that ``optim-jax train`` wrote, or an unfinished run's last checkpoint.

        Args:
            run: The run folder.

        Returns:
            The classifier.
        """
        from optim_jax.runs.saves import stored_model  # the one way up: runs builds on this

        snapshot = stored_model(local_path(run))
        empty = cls.from_description(snapshot.data)
        return dataclasses.replace(empty, params=snapshot.fill("params", empty.shapes))

    def predict(self, texts: Iterable[str]) -> list[str]:
        """Find the likeliest label of each text.

        Args:
            texts: The texts, as a list or another iterable of strings.

        Returns:
            A label for each text.
        """
        return [self.labels[i] for scores in self._scores(texts) for i in scores.argmax(1)]

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        """Compute the probability of every label.

        Args:
            texts: The texts, as a list or another iterable of strings.

        Returns:
            An array with a row for each text and a column for each of ``labels``.
        """
        return np.exp(np.concatenate([np.empty((0, len(self.labels)), "f4"), *self._scores(texts)]))

    def top(self, texts: Iterable[str], k: int = 3) -> list[list[tuple[str, float]]]:
        """Find the likeliest labels of each text.

        Args:
            texts: The texts, as a list or another iterable of strings.
            k: How many labels to give.

        Returns:
            For each text, pairs of a label and its probability, the likeliest first.
        """
        _checks.counting(k=k)
        return [
            [(self.labels[i], float(np.exp(row[i]))) for i in np.argsort(-row, kind="stable")[:k]]
            for scores in self._scores(texts)
            for row in scores
        ]

    def __repr__(self) -> str:
        return f"Classifier({len(self.labels)} labels, {len(self.vocabulary.words)} words)"

    @classmethod
    def from_description(cls, data: dict[str, Any]) -> "Classifier":
        """Build a classifier without weights.

        Args:
            data: What :meth:`describe` returned.

        Returns:
            A classifier whose ``params`` are None.
        """
        parts = data["labels"], Vocabulary(data["words"]), Model(**data["model"])
        return cls(*parts, data["max_tokens"], pieces=data.get("pieces", ()))

    def describe(self) -> dict[str, Any]:
        """Describe everything but the weights.

        Returns:
            JSON data.
        """
        return {
            "labels": self.labels,
            "words": self.vocabulary.words,
            "pieces": self.pieces,
            "model": dataclasses.asdict(self.model),
            "max_tokens": self.max_tokens,
        }

    def module(self, key: jax.Array) -> nnx.Module:
        """Build the Flax module, with new weights.

        Args:
            key: The key from which they are drawn.

        Returns:
            A ``TextCNN`` or an ensemble of them.
        """
        sizes = dataclasses.asdict(self.model)
        del sizes["subwords"], sizes["members"]
        shape, rngs = (len(self.vocabulary) + len(self.pieces), len(self.labels)), nnx.Rngs(key)
        if self.model.is_plain:
            return TextCNN(*shape, **sizes, rngs=rngs)
        return TextEnsemble(*shape, members=self.model.members, **sizes, rngs=rngs)

    @property
    def network(self) -> Callable[..., jax.Array]:
        """The model as a pure function of its weights and a batch."""
        return self._split[0]

    @property
    def shapes(self) -> PyTree:
        """The shapes of the weights, found without the cost of drawing any."""
        return self._split[1]

    @functools.cached_property
    def _split(self) -> tuple[Callable[..., jax.Array], PyTree]:
        abstract = nnx.eval_shape(lambda: self.module(jax.random.key(0)))
        forward, shapes, _ = as_function(abstract)
        if (size := sum(x.size for x in jax.tree.leaves(shapes))) > MAX_PARAMETERS:
            raise OptionError(
                f"the model would have {size:,} weights; the limit is {MAX_PARAMETERS:,}"
            )
        return forward, shapes

    @functools.cached_property
    def _forward(self) -> Callable[..., jax.Array]:
        return jax.jit(lambda params, x: vote(self.network(params, x, key=jax.random.key(0))))

    @functools.cached_property
    def _encoder(self) -> Vocabulary | Speller:
        return self.vocabulary if self.model.is_plain else Speller(self.vocabulary, self.pieces)

    def encode(self, source: object, texts: Sequence[str] | Tokenized) -> Corpus:
        """Turn texts into token ids.

        Args:
            source: What to call the texts in a warning, if any of them is cut.
            texts: The texts, as a list or another iterable of strings.

        Returns:
            The rows of ids.
        """
        corpus = self._encoder.encode(texts, self.max_tokens)
        if corpus.cut:
            log.warning("%s: cut %d text(s) to %d tokens", source, corpus.cut, self.max_tokens)
        return corpus

    def _scores(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        """Log-probabilities, a batch at a time."""
        if isinstance(texts, str):
            raise TypeError("give a list of texts, not one text: predict([text])")
        texts = list(texts)
        for i, text in enumerate(texts):
            if not isinstance(text, str):
                raise TypeError(f"texts[{i}] is {text!r}, not a string")
            if len(text) > MAX_TEXT_CHARACTERS:
                raise InputError(f"texts[{i}] has over {MAX_TEXT_CHARACTERS:,} characters")
        earlier, count = jnp.zeros((0, len(self.labels))), 0
        for start in range(0, len(texts), BATCH):
            part = texts[start : start + BATCH]
            corpus = self.encode("input", part)
            packed = pack_flat(corpus.tokens, np.diff(corpus.starts), self.model.width)
            packed = pad(packed, self._capacity(size_of(packed)))
            scores = self._forward(self.params, corpus.inputs(packed))
            yield _checked(earlier, count)  # one behind, so the device works while we tokenize
            earlier, count = scores, len(part)
        yield _checked(earlier, count)

    @functools.cached_property
    def _capacities(self) -> list[Capacity]:
        return []

    def _capacity(self, size: Capacity) -> Capacity:
        """A shape that is compiled already, unless all are too small or far too large."""
        for capacity in sorted(self._capacities):
            if all(n <= room <= 4 * max(n, BATCH) for n, room in zip(size, capacity, strict=True)):
                return capacity
        rows = 64 if size.rows <= 64 else BATCH
        self._capacities.append(Capacity(rows, *(64 * -(-5 * n // 256) for n in size[1:])))
        return self._capacities[-1]


def _checked(scores: jax.Array, rows: int) -> np.ndarray:
    if np.isnan(real := np.asarray(scores)[:rows]).any():
        raise InputError("the model's scores are NaN, so its run had diverged: train it again")
    return real
