"""A trained text classifier: loading it, and its answers."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from optim_jax import _checks
from optim_jax._files import local_path
from optim_jax._trees import PyTree
from optim_jax.data.examples import MAX_TEXT_CHARACTERS
from optim_jax.errors import InputError, OptionError, log
from optim_jax.models import TextCNN, as_function
from optim_jax.models.encoded_cnn import EncodedCNN, fine_tuned
from optim_jax.models.ensemble import TextEnsemble
from optim_jax.text.architecture import Model
from optim_jax.text.batches import Texts
from optim_jax.text.confidence.calibration import Calibration, probabilities_of
from optim_jax.text.confidence.clusters import Clusters, Metric
from optim_jax.text.confidence.declining import Ranking, Signs, require_one_aim
from optim_jax.text.confidence.wording import Reader, Wording
from optim_jax.text.encoder import EncodedCorpus, Encoder
from optim_jax.text.predictor import Outputs, Predictor
from optim_jax.text.saves import stored_model
from optim_jax.text.vocabulary import Speller, Tokenized, Vocabulary

MAX_PARAMETERS = 2**31 - 1
_AS_IT_IS = Calibration()
_STATISTICS: dict[str, Any] = {"clusters": Clusters, "wording": Wording, "ranking": Ranking}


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


class Answers(NamedTuple):
    """For a batch of texts, the calibrated scores and, if they were asked for, the percentiles."""

    scores: np.ndarray
    percentiles: np.ndarray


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
        calibration: What makes the network's scores honest probabilities.
        clusters: Where each label's training rows lie among the network's features.
        wording: The words that it was trained on.
        ranking: How sure it was of rows that it had not seen, by which it can decline.
        decline: The share of real texts that it declines. :meth:`declining` sets it.
    """

    labels: list[str]
    vocabulary: Vocabulary
    model: Model
    max_tokens: int
    params: PyTree = None
    pieces: Sequence[str] = ()
    thresholds: Sequence[float] = ()
    encoder: Encoder | None = None
    calibration: Calibration = _AS_IT_IS
    clusters: Clusters | None = None
    wording: Wording | None = None
    ranking: Ranking | None = None
    decline: float = 0.0

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> "Classifier":
        """Load the model in a folder of ``optim-jax train``, or if unfinished its checkpoint."""
        snapshot, encoder = stored_model(local_path(run))
        empty = cls.from_description(snapshot.data, encoder)
        parts: dict[str, Any] = {"params": snapshot.fill("params", empty.shapes)}
        for name, kind in _STATISTICS.items():
            if arrays := snapshot.part(name, name):
                parts[name] = kind(*(arrays[f"{name}/{field}"] for field in kind._fields))
        return dataclasses.replace(empty, **parts)

    def declining(self, share: float | None = None, accuracy: float | None = None) -> "Classifier":
        """Make a copy that declines the texts that it is least sure of, empty and foreign first.

        Args:
            share: How many of the texts like its training rows to decline, as in 0.05.
            accuracy: Or the accuracy that its answers to such texts should have, as in 0.98.

        Returns:
            A classifier whose :meth:`predict` and :meth:`top` give None for a declined text.
        """
        require_one_aim(share, accuracy)
        if share or accuracy is not None:
            ranking = self._ranking()
            share = share if accuracy is None else ranking.share_for(accuracy)
        return self.changed(decline=share or 0.0)

    def percentiles(self, texts: Iterable[str]) -> np.ndarray:
        """For each text, the share of real texts that the model is less sure of.

        A text is declined if this is below the share to decline.
        """
        return np.concatenate([[], *(x.percentiles for x in self.answers(texts, ranked=True))])

    def predict(self, texts: Iterable[str]) -> list[Any]:
        """Find the likeliest label of each text.

        Args:
            texts: The texts, as a list or another iterable of strings.

        Returns:
            A label for each text. A model of ``--multi-label`` gives each a list of the labels
            that reach their thresholds, the likeliest first.
        """
        if self.model.multi_label:
            return [own and [label for label, _ in own] for own in self.top(texts, None)]
        return self.each(texts, lambda scores: [self.labels[i] for i in scores.argmax(1)])

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        """Compute an array with a row for each text and a column for each of ``labels``."""
        empty = np.empty((0, len(self.labels)), "f4")
        batches = (self._probabilities(x.scores) for x in self.answers(texts))
        return np.concatenate([empty, *batches])

    def top(self, texts: Iterable[str], k: int | None = 3) -> list[Any]:
        """Find the likeliest labels of each text.

        Args:
            texts: The texts, as a list or another iterable of strings.
            k: How many labels to give. With None, they are those that :meth:`predict` gives.

        Returns:
            For each text, pairs of a label and its probability, the likeliest first.
        """
        _checks.counting(k=_checks.optional(k))

        def likeliest(scores: np.ndarray) -> list[list[tuple[str, float]]]:
            if k is None and self.model.multi_label:
                is_chosen = self.is_given(self._probabilities(scores))
                most = None
            else:
                most = min(k or 1, len(self.labels))
                least = scores.max(1) if most == 1 else np.partition(scores, -most)[:, -most]
                is_chosen = scores >= least[:, None]
            return self._in_order(scores, is_chosen, most)

        return self.each(texts, likeliest)

    def is_given(self, probabilities: np.ndarray) -> np.ndarray:
        """Flag the labels that a model of ``--multi-label`` gives for these probabilities."""
        return probabilities >= np.asarray(self.thresholds)

    def each(self, texts: Iterable[str], answer: Callable[[np.ndarray], list[Any]]) -> list[Any]:
        """Give each text its entry in the ``answer`` to its batch's scores, or None if declined."""
        result = []
        for scores, percentiles in self.answers(texts, ranked=self.decline > 0):
            pairs = zip(answer(scores), (percentiles < self.decline).tolist(), strict=True)
            result += [None if is_declined else own for own, is_declined in pairs]
        return result

    def answers(self, texts: Iterable[str], ranked: bool = False) -> Iterator[Answers]:
        """Yield what the model makes of ``texts``, a batch at a time."""
        ranking = self._ranking() if ranked else None
        for outputs in self.outputs(texts):
            percentiles = np.ones(len(outputs.scores))
            if ranking is not None:
                percentiles = ranking.percentiles(ranking.doubts_of(self.signs(outputs)))
            yield Answers(self.calibrated(outputs), percentiles)

    def signs(self, outputs: Outputs) -> Signs:
        """Find what speaks against answering each text of a batch."""
        texts = outputs.corpus.table_ids(outputs.rows)
        by_words = self.reader.support(*texts), self.reader.unseen(*texts)
        distances = self.metric.distances(outputs.features)
        return Signs.of(outputs.scores, distances, *by_words, self.model.multi_label)

    def calibrated(self, outputs: Outputs) -> np.ndarray:
        """The honest log-probabilities, or for any number of labels log-odds, of a batch."""
        return self.calibration.applied(outputs.scores, self.model.multi_label)

    def outputs(self, texts: Iterable[str]) -> Iterator[Outputs]:
        """Yield the network's own scores and features, a batch at a time."""
        encode = functools.partial(self.encode, "input")
        return self.predictor.of_texts(self.params, checked_texts(texts), encode)

    def changed(self, **fields: Any) -> "Classifier":
        """Make a copy with other values for the same network, which need not compile again."""
        copy = dataclasses.replace(self, **fields)
        vars(copy).update(predictor=self.predictor, _words=self._words)
        return copy

    def __repr__(self) -> str:
        reads = self.model.encoder or f"{len(self.vocabulary.words)} words"
        return f"Classifier({len(self.labels)} labels, {reads})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy leaves the compiled functions behind."""
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @classmethod
    def from_description(cls, data: dict[str, Any], encoder: Encoder | None) -> "Classifier":
        """Undo :meth:`describe`. The result has none of the :meth:`arrays`."""
        parts = data["labels"], Vocabulary(data["words"]), Model(**data["model"])
        more = {name: data.get(name, ()) for name in ("pieces", "thresholds")}
        most = data["max_tokens"]
        if encoder is not None and not data.get("windows"):  # before format 6 it read only one
            most = min(most, encoder.window)
        calibration = Calibration(*data.get("calibration", ()))
        return cls(*parts, most, encoder=encoder, calibration=calibration, **more)

    def arrays(self) -> dict[str, PyTree]:
        """List the weights, and the statistics that it has, by the names that they are saved as."""
        statistics = {name: getattr(self, name) for name in _STATISTICS}
        return {"params": self.params} | {k: x._asdict() for k, x in statistics.items() if x}

    def describe(self) -> dict[str, Any]:
        """Describe everything but its :meth:`arrays`, as JSON data."""
        return {
            "labels": self.labels,
            "words": self.vocabulary.words,
            "pieces": self.pieces,
            "model": dataclasses.asdict(self.model),
            "max_tokens": self.max_tokens,
            "thresholds": self.thresholds,
            "encoder": self.encoder and self.encoder.fingerprint,
            "windows": True,
            "calibration": list(self.calibration),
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
    def predictor(self) -> Predictor:
        """What runs the network outside training."""
        return Predictor(lambda: self.module(jax.random.key(0)), self.model)

    @functools.cached_property
    def metric(self) -> Metric:
        """What measures a text's distance from the ``clusters``."""
        assert self.clusters is not None
        return self.clusters.metric()

    def trained_encoder(self) -> Encoder:
        """Its encoder, with all that fine-tuning has changed in it."""
        assert self.encoder is not None
        if not self.model.fine_tune:
            return self.encoder
        own = jax.device_get(self.params)
        params = fine_tuned(own["pretrained"], own["changes"], self.model.encoder_rate)
        return dataclasses.replace(self.encoder, params=params)

    @functools.cached_property
    def reader(self) -> Reader:
        """What judges a text by the ``wording``."""
        assert self.wording is not None
        return Reader(self.wording)

    def wording_of(self, tokens: np.ndarray, lengths: np.ndarray, ids: np.ndarray) -> Wording:
        """Count the words of texts that lie end to end, and have these label ``ids``."""
        kinds = (self.encoder.tokenizer if self.encoder else self.vocabulary).kinds()
        return Wording.of(kinds, tokens, lengths, ids, len(self.labels))

    @functools.cached_property
    def _words(self) -> Vocabulary | Speller:
        return self.vocabulary if self.model.is_plain else Speller(self.vocabulary, self.pieces)

    def encode(self, source: object, texts: Sequence[str] | Tokenized) -> Texts:
        """Turn texts into token ids. A warning that some are cut calls them ``source``."""
        encoder = self.encoder
        if encoder is None:
            corpus = self._words.encode(texts, self.max_tokens)
        else:
            assert not isinstance(texts, Tokenized)
            corpus = encoder.tokenize(list(texts), self.max_tokens)
        if corpus.cut:
            log.warning("%s: cut %d text(s) to %d tokens", source, corpus.cut, self.max_tokens)
        frozen = not self.model.fine_tune
        return corpus if encoder is None else EncodedCorpus(source, encoder, corpus, frozen)

    def _ranking(self) -> Ranking:
        if self.ranking is None:
            raise InputError(
                "this model cannot decline, as it was not calibrated on rows that it had not seen. "
                "Train it with --out RUN --resume --calibrate, or anew with --valid"
            )
        return self.ranking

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
        return probabilities_of(scores, self.model.multi_label)
