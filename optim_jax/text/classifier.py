"""A trained text classifier: loading it, and predicting in few enough shapes to compile seldom."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from optim_jax import _checks
from optim_jax._files import local_path
from optim_jax._trees import PyTree, one_behind
from optim_jax.data.examples import MAX_TEXT_CHARACTERS
from optim_jax.errors import InputError, OptionError, log
from optim_jax.models import TextCNN, as_function
from optim_jax.models.encoded_cnn import EncodedCNN
from optim_jax.models.ensemble import TextEnsemble, vote
from optim_jax.models.packing import Capacity, pack_flat, pad, size_of
from optim_jax.text.architecture import Model
from optim_jax.text.batches import Texts
from optim_jax.text.encoder import EncodedCorpus, Encoder
from optim_jax.text.saves import stored_model
from optim_jax.text.vocabulary import Speller, Tokenized, Vocabulary

MAX_PARAMETERS = 2**31 - 1


def checked_texts(texts: Iterable[str]) -> list[str]:
    """The texts that a caller has given, as a list."""
    if isinstance(texts, str):
        raise TypeError("give a list of texts, not one text: predict([text])")
    texts = list(texts)
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"texts[{i}] is {text!r}, not a string")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InputError(f"texts[{i}] has over {MAX_TEXT_CHARACTERS:,} characters")
    return texts


class Predictor:
    """Gives a network's scores: log-probabilities or, for any number of labels, log-odds."""

    def __init__(self, network: Callable[..., jax.Array], model: Model) -> None:
        def forward(params: PyTree, inputs: Any) -> jax.Array:
            return vote(network(params, inputs, key=jax.random.key(0)), model.multi_label)

        self.forward = jax.jit(forward)
        self._model = model
        self._capacities = list[Capacity]()

    def scores(
        self, params: PyTree, texts: list[str], encode: Callable[[list[str]], Texts]
    ) -> Iterator[np.ndarray]:
        """Yield the scores of ``texts``, a batch at a time."""
        begun = ((self.forward(params, x), rows) for x, rows in self._batches(texts, encode))
        return itertools.starmap(_checked, one_behind(begun))

    def _batches(
        self, texts: list[str], encode: Callable[[list[str]], Texts]
    ) -> Iterator[tuple[Any, int]]:
        size = self._model.scored_at_once
        chunk = 4096 if self._model.encoder else size  # an encoder sorts them by length
        for start in range(0, len(texts), chunk):
            part = texts[start : start + chunk]
            corpus = encode(part)
            numbers = np.arange(len(part))
            for rows in np.split(numbers, numbers[size::size]):
                packed = pack_flat(*corpus.take(rows), self._model.width)
                yield corpus.inputs(pad(packed, self._capacity(size_of(packed)))), len(rows)

    def _capacity(self, size: Capacity) -> Capacity:
        """A shape that is compiled already, unless all are too small or far too large."""
        most = self._model.scored_at_once
        for capacity in sorted(self._capacities):
            if all(n <= room <= 4 * max(n, most) for n, room in zip(size, capacity, strict=True)):
                return capacity
        rows = min(64, most) if size.rows <= 64 else most
        self._capacities.append(Capacity(rows, *(64 * -(-5 * n // 256) for n in size[1:])))
        return self._capacities[-1]


def _checked(scores: jax.Array, rows: int) -> np.ndarray:
    real = np.asarray(scores)[:rows]
    if np.isnan(real).any():
        raise InputError("the model's scores are NaN, so its run had diverged: train it again")
    return real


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
        thresholds: For a model of ``--multi-label``, the probability from which each label is
            given. It is 0.5 until validation data has chosen another.
        encoder: The pretrained encoder, if it has one.
    """

    labels: list[str]
    vocabulary: Vocabulary
    model: Model
    max_tokens: int
    params: PyTree = None
    pieces: Sequence[str] = ()
    thresholds: Sequence[float] = ()
    encoder: Encoder | None = None

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> "Classifier":
        """Load the model in a folder of ``optim-jax train``, or if unfinished its checkpoint."""
        snapshot, encoder = stored_model(local_path(run))
        empty = dataclasses.replace(cls.from_description(snapshot.data), encoder=encoder)
        return dataclasses.replace(empty, params=snapshot.fill("params", empty.shapes))

    def predict(self, texts: Iterable[str]) -> list[Any]:
        """Find the likeliest label of each text.

        Args:
            texts: The texts, as a list or another iterable of strings.

        Returns:
            A label for each text. A model of ``--multi-label`` gives each a list of the labels
            that reach their thresholds, the likeliest first.
        """
        if self.model.multi_label:
            return [[label for label, _ in own] for own in self.top(texts, None)]
        return [self.labels[i] for scores in self._scores(texts) for i in scores.argmax(1)]

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        """Compute an array with a row for each text and a column for each of ``labels``."""
        empty = np.empty((0, len(self.labels)), "f4")
        return np.concatenate([empty, *map(self._probabilities, self._scores(texts))])

    def top(self, texts: Iterable[str], k: int | None = 3) -> list[list[tuple[str, float]]]:
        """Find the likeliest labels of each text.

        Args:
            texts: The texts, as a list or another iterable of strings.
            k: How many labels to give. With None, they are those that :meth:`predict` gives.

        Returns:
            For each text, pairs of a label and its probability, the likeliest first.
        """
        _checks.counting(k=_checks.optional(k))
        result = []
        for scores in self._scores(texts):
            if k is None and self.model.multi_label:
                is_chosen = self.is_given(self._probabilities(scores))
                most = None
            else:
                most = min(k or 1, len(self.labels))
                least = scores.max(1) if most == 1 else np.partition(scores, -most)[:, -most]
                is_chosen = scores >= least[:, None]
            result += self._in_order(scores, is_chosen, most)
        return result

    def is_given(self, probabilities: np.ndarray) -> np.ndarray:
        """Flag the labels that a model of ``--multi-label`` gives for these probabilities."""
        return probabilities >= np.asarray(self.thresholds)

    def batch_probabilities(self, inputs: Any) -> np.ndarray:
        """As :meth:`probabilities`, for a batch as the network takes it, with its spare rows."""
        return self._probabilities(np.asarray(self._predictor.forward(self.params, inputs)))

    def __repr__(self) -> str:
        reads = self.model.encoder or f"{len(self.vocabulary.words)} words"
        return f"Classifier({len(self.labels)} labels, {reads})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy leaves the compiled functions behind."""
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @classmethod
    def from_description(cls, data: dict[str, Any]) -> "Classifier":
        """Undo :meth:`describe`. The result has neither ``params`` nor ``encoder``."""
        parts = data["labels"], Vocabulary(data["words"]), Model(**data["model"])
        more = {name: data.get(name, ()) for name in ("pieces", "thresholds")}
        return cls(*parts, data["max_tokens"], None, **more)

    def describe(self) -> dict[str, Any]:
        """Describe everything but the weights, as JSON data."""
        return {
            "labels": self.labels,
            "words": self.vocabulary.words,
            "pieces": self.pieces,
            "model": dataclasses.asdict(self.model),
            "max_tokens": self.max_tokens,
            "thresholds": self.thresholds,
            "encoder": self.encoder and self.encoder.fingerprint,
        }

    def module(self, key: jax.Array) -> nnx.Module:
        """Build the Flax module, a ``TextCNN`` or an ensemble, with weights drawn from ``key``."""
        model = self.model
        labels = len(self.labels)
        shared = "projection filters width hidden dropout word_dropout multi_label".split()
        options = {name: getattr(model, name) for name in shared}
        options["rngs"] = nnx.Rngs(key)
        if self.encoder is not None:
            options["encoder_rate"] = model.encoder_rate if model.fine_tune else None
            return EncodedCNN(self.encoder.config, labels, members=model.members, **options)
        rows = len(self.vocabulary) + len(self.pieces)
        options |= {"embedding": model.embedding, "embedding_scale": model.embedding_scale}
        if model.is_plain:
            return TextCNN(rows, labels, **options)
        return TextEnsemble(rows, labels, members=model.members, **options)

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
        size = sum(x.size for x in jax.tree.leaves(shapes))
        if size > MAX_PARAMETERS:
            raise OptionError(
                f"the model would have {size:,} weights; the limit is {MAX_PARAMETERS:,}"
            )
        return forward, shapes

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.network, self.model)

    @functools.cached_property
    def _words(self) -> Vocabulary | Speller:
        return self.vocabulary if self.model.is_plain else Speller(self.vocabulary, self.pieces)

    def encode(self, source: object, texts: Sequence[str] | Tokenized) -> Texts:
        """Turn texts into token ids. A warning that some are cut calls them ``source``."""
        encoder = self.encoder
        if encoder is None:
            corpus = self._words.encode(texts, self.max_tokens)
            most = self.max_tokens
        else:
            assert not isinstance(texts, Tokenized)
            most = encoder.most_tokens(self.max_tokens)
            corpus = encoder.tokenize(list(texts), most)
        if corpus.cut:
            log.warning("%s: cut %d text(s) to %d tokens", source, corpus.cut, most)
        frozen = not self.model.fine_tune
        return corpus if encoder is None else EncodedCorpus(source, encoder, corpus, frozen)

    def _scores(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        encode = functools.partial(self.encode, "input")
        return self._predictor.scores(self.params, checked_texts(texts), encode)

    def _in_order(
        self, scores: np.ndarray, is_chosen: np.ndarray, most: int | None
    ) -> list[list[tuple[str, float]]]:
        """Each row's chosen labels, the likeliest first. Only those are sorted."""
        rows, columns = np.divmod(np.flatnonzero(is_chosen), scores.shape[1])
        order = np.lexsort((-scores[rows, columns], rows))
        columns = columns[order]
        chances = self._probabilities(scores[rows, columns]).tolist()
        pairs = list(zip(map(self.labels.__getitem__, columns.tolist()), chances, strict=True))
        starts = np.searchsorted(rows, np.arange(len(scores) + 1)).tolist()
        return [pairs[start:stop][:most] for start, stop in itertools.pairwise(starts)]

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -scores) if self.model.multi_label else scores)
