"""What a run needs before its first step: its classifier, its first weights and its batches."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.data.examples import Example, class_weights, row_weights, some
from optim_jax.data.labels import respelled
from optim_jax.data.splits import Split, Splits, hashes
from optim_jax.data.vectors import read_vectors
from optim_jax.errors import InputError, OptionError, log
from optim_jax.models.packing import END
from optim_jax.text.architecture import SIZES, Model
from optim_jax.text.batches import Batcher
from optim_jax.text.classifier import Classifier
from optim_jax.text.encoder import load_encoder
from optim_jax.text.runs.settings import Data, Training
from optim_jax.text.vocabulary import (
    Tokenized,
    Vocabulary,
    frequent_words,
    normalize,
    shared_pieces,
    tokenized,
)

_LAYERS = ("project", "conv", "hidden", "output")
_LEAKED = 0.9  # validation rows are of no use if this share of them is among the training rows


class Start:
    """A classifier without weights, and what goes into them: word vectors or an earlier model.

    Those overrule some of the sizes in ``model``, and ``given`` names the settings that the user
    chose. A resumed run needs neither: it passes ``stored``, the classifier of its checkpoint.
    ``encoding`` is that of the word vectors, and ``earlier`` is the model of ``--init-from``.
    """

    def __init__(
        self,
        splits: Splits,
        data: Data,
        encoding: str,
        model: Model,
        training: Training,
        given: Collection[str],
        stored: Classifier | None,
        earlier: Classifier | None,
    ) -> None:
        self._train = splits.train
        self._vectors = dict[int, np.ndarray]()
        self._earlier = earlier
        self.texts: Tokenized | None = None  # the training texts, if they had to be tokenized
        if stored is not None:
            self.classifier = stored
            return
        if earlier is not None:
            if data.vectors:
                raise InputError("--vectors and --init-from both set the word vectors")
            model = _with_sizes_of(earlier.model, model, given, training.init_from)
        _check_encoder_options(data, model, training)
        labels = splits.labels
        if model.encoder is None:
            new = self._with_words(labels, data, encoding, model, given)
        else:
            encoder = earlier.trained_encoder() if earlier else load_encoder(model.encoder)
            new = Classifier(labels, Vocabulary([]), model, data.max_tokens, encoder=encoder)
        thresholds = first_thresholds(labels, earlier) if model.multi_label else []
        if earlier is not None and earlier.model.multi_label == model.multi_label:
            new = dataclasses.replace(new, calibration=earlier.calibration)
        self.classifier = dataclasses.replace(new, thresholds=thresholds)

    def params(self, seed: int) -> PyTree:
        """Draw random weights, and copy what is known already in."""
        params = random_weights(self.classifier, seed)
        if self.classifier.model.multi_label:
            set_base_rates(params, self._train.ids)
        if self.classifier.encoder is not None:
            add_encoder(params, self.classifier, [x.text for x in self._train.examples])
        if self._earlier is not None:
            copy_weights(params, self.classifier, self._earlier)
        copy_vectors(params, self._vectors)
        return params

    def _with_words(
        self, labels: list[str], data: Data, encoding: str, model: Model, given: Collection[str]
    ) -> Classifier:
        self.texts = tokenized((example.text for example in self._train.examples), data.max_tokens)
        words = frequent_words(self.texts, data.max_tokens)
        if len(words) > data.max_vocabulary:
            log.warning("kept the %d commonest of %d words", data.max_vocabulary, len(words))
            words = words[: data.max_vocabulary]
        pieces: Sequence[str] = ()
        earlier = self._earlier
        if earlier is not None:
            words = list(dict.fromkeys(earlier.vocabulary.words + words))
            pieces = earlier.pieces
        if not words:
            raise InputError(f"{self._train.source}: every text is empty")
        pieces = list(dict.fromkeys([*pieces, *shared_pieces(words, model.subwords)]))
        vocabulary = Vocabulary(words)
        if data.vectors:
            self._vectors = read_vectors(data.vectors, vocabulary.ids, normalize, encoding)
            size = len(next(iter(self._vectors.values())))
            if "embedding" in given and size != model.embedding:
                log.warning("--embedding is %d, as the word vectors set it", size)
            model = dataclasses.replace(model, embedding=size)
        return Classifier(labels, vocabulary, model, data.max_tokens, pieces=pieces)


def first_thresholds(labels: list[str], earlier: Classifier | None) -> list[float]:
    """The thresholds that hold until validation rows have chosen others."""
    known = dict(zip(earlier.labels, earlier.thresholds, strict=False)) if earlier else {}
    usual = statistics.median(known.values() or [0.5])
    return [known.get(label, usual) for label in labels]


def _with_sizes_of(earlier: Model, model: Model, given: Collection[str], run: object) -> Model:
    sizes = {name: getattr(earlier, name) for name in (*SIZES, "encoder")}
    for name, size in sizes.items():
        if name in given and size != getattr(model, name):
            raise InputError(
                f"--{name} is {getattr(model, name)}, but the model in {run} has {size}, and "
                f"--init-from takes its sizes: leave out --{name}"
            )
    return dataclasses.replace(model, **sizes)


def _check_encoder_options(data: Data, model: Model, training: Training) -> None:
    if model.encoder_rate != Model().encoder_rate and not model.fine_tune:
        raise OptionError("--encoder-rate needs --fine-tune")
    if model.encoder is None:
        if model.fine_tune:
            raise OptionError("--fine-tune needs --encoder")
        return
    for_words = {
        "--vectors": data.vectors,
        "--subwords": model.subwords,
        "--lazy-embeddings": training.lazy_embeddings,
        "--freeze embed": "embed" in training.freeze,
    }
    if found := [option for option, is_on in for_words.items() if is_on]:
        raise OptionError(f"{found[0]} is for the model's own word vectors, and --encoder has none")


class Task:
    """A text classification problem. Each of ``workers`` gets a part of every batch."""

    def __init__(self, splits: Splits, start: Start, training: Training, workers: int) -> None:
        self.splits = splits
        self.train = splits.train
        self.valid = splits.valid
        self.test = splits.test
        self.classifier = start.classifier
        self._initial_params: Callable[[int], PyTree] = start.params
        self._seed = training.seed
        self._at_once = self.classifier.model.scored_at_once
        balanced, named = class_weights(training.class_weight)
        weights = row_weights(*self.train, balanced, _factors(named, splits.labels))
        # Large batches are cheaper, but a small data set would then have too few steps.
        size = training.batch_size or min(max(len(self.train.examples) // 64, 16), 128)
        self.batches = self._batcher(self.train, size, workers, start.texts, weights)
        valid = self._batcher(self.valid, self._at_once) if self.valid.examples else None
        self.valid_batches = valid.epoch(0) if valid else None
        self.valid_corpus = valid.corpus if valid else None

    def initial_params(self, seed: int) -> PyTree:
        """The weights before the first step."""
        return self._initial_params(seed)

    def start_from(self, params: PyTree) -> None:
        """Take ``params`` as the initial weights, whatever the seed."""
        self._initial_params = lambda seed: params

    @functools.cached_property
    def unseen_valid_rows(self) -> int:
        """The number of validation rows, or 0 if nearly all of them are trained on."""
        valid = self.valid.examples
        is_leaked = valid and np.isin(hashes(valid), hashes(self.train.examples)).mean() >= _LEAKED
        return 0 if is_leaked else len(valid)

    def constrained(self, training: Training) -> Training:
        """Invented texts keep a model's labels only if its features stay as they are."""
        if not self.splits.earlier.invented:
            return training
        first = "changes" if self.classifier.model.fine_tune else "embed"
        layers = [x for x in (first, "project", "conv", "hidden") if x in self.classifier.shapes]
        return dataclasses.replace(training, freeze=tuple(layers))  # type: ignore[arg-type]

    def scored(self, split: Split | None) -> Sequence[Any] | None:
        """Return batches to evaluate, if ``split`` has any rows."""
        return self._batcher(split, self._at_once).epoch(0) if split and split.examples else None

    @functools.cached_property
    def sample(self) -> list[Any]:
        """One batch to evaluate: of validation rows, or without any of training rows."""
        first = Split(self.train.source, self.train.examples[:8], self.train.ids[:8])
        return [(self.valid_batches or self._batcher(first, self._at_once).epoch(0))[0]]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that changes when the training or validation examples do."""
        return self.splits.fingerprint()

    def _batcher(
        self,
        split: Split,
        size: int,
        workers: int = 1,
        texts: Tokenized | None = None,
        weights: np.ndarray | None = None,
    ) -> Batcher:
        corpus = self.classifier.encode(split.source, texts or [x.text for x in split.examples])
        width = self.classifier.model.width
        return Batcher(corpus, split.ids, size, width, self._seed, workers, weights)


def _factors(named: Mapping[str, float], labels: list[str]) -> list[float]:
    """Each label's class weight, if any are ``named``."""
    rows = respelled([Example("", (label,), 0, x) for label, x in named.items()], labels)
    weights = {row.labels[0]: row.weight for row in rows}
    if unknown := sorted(weights.keys() - labels):
        raise InputError(f"--class-weight names {some(unknown)}, but the labels are {some(labels)}")
    return [weights.get(label, 1.0) for label in labels] if named else []


def random_weights(classifier: Classifier, seed: int) -> PyTree:
    """Weights as the network draws them, but from NumPy, which needs seconds less to start."""
    rng = np.random.default_rng(seed)
    shapes = classifier.shapes
    params = {}
    if "embed" in shapes:
        table = rng.standard_normal(shapes["embed"]["embedding"].shape, np.float32)
        table *= classifier.model.embedding_scale
        table[: END + 1] = 0
        params["embed"] = {"embedding": table}

    def draw(layer: dict[str, jax.ShapeDtypeStruct]) -> dict[str, np.ndarray]:
        bound = math.prod(layer["kernel"].shape[:-1]) ** -0.5
        return jax.tree.map(lambda x: rng.uniform(-bound, bound, x.shape).astype("f4"), layer)

    layers = {name: shapes[name] for name in _LAYERS}
    return params | jax.tree.map(draw, layers, is_leaf=lambda node: "kernel" in node)


def set_base_rates(params: PyTree, ids: np.ndarray) -> None:
    """Start each label's log-odds at its share of the rows, whose label ids are ``ids``."""
    for bias in (x for x in jax.tree.leaves(params["output"]) if x.ndim == 1):
        counts = np.bincount(ids[ids >= 0], minlength=len(bias))
        bias[:] = np.log((counts + 1) / (len(ids) - counts + 1))


def add_encoder(params: PyTree, classifier: Classifier, texts: Sequence[str]) -> None:
    """Add the weights that come from the encoder, among them its statistics on ``texts``."""
    assert classifier.encoder is not None
    mean, deviation = classifier.encoder.statistics(texts)
    params["standardize"] = {"mean": mean, "deviation": deviation}
    if classifier.model.fine_tune:
        params["pretrained"] = jax.device_get(classifier.encoder.params)
        params["changes"] = jax.tree.map(np.zeros_like, params["pretrained"])


def copy_vectors(params: PyTree, vectors: Mapping[int, np.ndarray]) -> None:
    """Copy word vectors into the table. Every member of an ensemble gets the same ones."""
    for row, vector in vectors.items():
        table = params["embed"]["embedding"]
        table[row] = np.resize(vector, table.shape[1])


def copy_weights(params: PyTree, classifier: Classifier, earlier: Classifier) -> None:
    """Copy in the weights of a model whose words and pieces are the first of the classifier's."""
    old = jax.device_get(earlier.params)
    params |= {name: old[name] for name in (*_LAYERS[:-1], "standardize") if name in old}
    if "embed" in old:
        table = params["embed"]["embedding"]
        old_table = old["embed"]["embedding"]
        words = len(earlier.vocabulary)
        first_piece = len(classifier.vocabulary)
        table[:words] = old_table[:words]
        table[first_piece : first_piece + len(earlier.pieces)] = old_table[words:]
    columns = {label: i for i, label in enumerate(earlier.labels)}
    shared = [i for i, label in enumerate(classifier.labels) if label in columns]
    theirs = [columns[classifier.labels[i]] for i in shared]
    for new, source in zip(*(jax.tree.leaves(p["output"]) for p in (params, old)), strict=True):
        new[..., shared] = source[..., theirs]
