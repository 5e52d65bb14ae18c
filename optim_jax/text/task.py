"""Everything a run needs before its first step: data, starting weights and batches."""

import dataclasses
import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optim_jax._trees import PyTree
from optim_jax.errors import InputError, log
from optim_jax.models.packing import RESERVED
from optim_jax.text import demo, weights
from optim_jax.text.batches import Batcher
from optim_jax.text.classifier import BATCH, Classifier
from optim_jax.text.examples import Example, noting_memory
from optim_jax.text.labels import collect_labels, label_ids
from optim_jax.text.reading import read_examples
from optim_jax.text.settings import SIZES, Settings
from optim_jax.text.spelling import shared_pieces
from optim_jax.text.vectors import read_vectors
from optim_jax.text.vocabulary import Vocabulary, frequent_words


class Split(NamedTuple):
    """Examples with their ``label_ids``."""

    source: object
    examples: list[Example]
    ids: np.ndarray


class Task:
    """A text classification problem, read from the files that ``settings`` names.

    A resumed run passes ``stored``, the classifier of its checkpoint, and so needs neither the
    word vectors nor the model that it started from. Those two set some of the model's sizes, which
    ``self.settings`` then has. ``given`` names the settings that the user chose.
    """

    def __init__(
        self, settings: Settings, stored: Classifier | None = None, given: Collection[str] = ()
    ) -> None:
        self.settings, self._given = settings, given
        with noting_memory(f"preparing the texts of {settings.data.train}"):
            self._prepare(settings, stored)

    def _prepare(self, settings: Settings, stored: Classifier | None) -> None:
        data = settings.data
        source = data.train or "the standard library's docstrings"
        examples = (
            read_examples(data.train, settings.files) if data.train else demo.standard_library()
        )
        self.rows_read = len(examples)
        labels = collect_labels(source, examples)

        def read(path: Path) -> Split:
            rows = read_examples(path, settings.files, set(labels))
            return Split(path, rows, label_ids(path, rows, labels))

        if data.valid:
            self.valid = read(data.valid)
        else:
            examples, held = _hold_out(examples, data.valid_fraction, settings.training.seed)
            self.valid = Split(source, held, label_ids(source, held, labels))
        self.train = Split(source, examples, label_ids(source, examples, labels))
        self.test = read(data.test) if data.test else None

        self._vectors: dict[int, np.ndarray] = {}
        self._donor: Classifier | None = None
        self.classifier = stored or self._new_classifier(labels)
        size = settings.training.batch_size
        self.batches = self._batcher(
            self.train,
            _batch_size(len(examples)) if size is None else size,
            1 if settings.on_ray else settings.parallel.workers,  # Ray deals whole batches
        )
        self.valid_batches = self.scored(self.valid)

    def scored(self, split: Split | None) -> Sequence[Any] | None:
        """Batches to evaluate, if ``split`` has any rows."""
        return self._batcher(split, BATCH).epoch(0) if split and split.examples else None

    def sample(self) -> list[Any]:
        """One batch to evaluate: of validation rows, or without any of training rows."""
        first = Split(self.train.source, self.train.examples[:8], self.train.ids[:8])
        return [(self.valid_batches or self._batcher(first, BATCH).epoch(0))[0]]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when the training or validation examples do."""
        digest = hashlib.sha256()
        for split in (self.train, self.valid):
            for text, labels, _ in split.examples:
                digest.update(json.dumps([text, labels]).encode())
            digest.update(b"\n")
        return digest.hexdigest()

    def initial_params(self, seed: int) -> PyTree:
        """Random weights, with the word vectors or another run's weights laid over them."""
        params = weights.random_weights(self.classifier, seed)
        if self._donor is not None:
            weights.lay_donor(params, self.classifier, self._donor)
        weights.lay_vectors(params, self._vectors)
        return params

    def _new_classifier(self, labels: list[str]) -> Classifier:
        data, model = self.settings.data, self.settings.model
        words = frequent_words((example.text for example in self.train.examples), data.max_tokens)
        if len(words) > data.max_vocabulary:
            log.warning("kept the %d commonest of %d words", data.max_vocabulary, len(words))
            words = words[: data.max_vocabulary]
        pieces: Sequence[str] = ()
        if (run := self.settings.training.init_from) is not None:
            if data.vectors:
                raise InputError("--vectors and --init-from both set the word vectors; give one")
            donor = self._donor = Classifier.load(run)
            words = list(dict.fromkeys(donor.vocabulary.words + words))
            sizes = {x: getattr(donor.model, x) for x in SIZES}
            for name, size in sizes.items():
                if name in self._given and size != getattr(model, name):
                    raise InputError(
                        f"--{name} is {getattr(model, name)}, but the model in {run} has {size}, "
                        f"and --init-from takes its sizes: leave out --{name}"
                    )
            model, pieces = dataclasses.replace(model, **sizes), donor.pieces
        pieces = list(dict.fromkeys([*pieces, *shared_pieces(words, model.subwords)]))
        vocabulary = Vocabulary(words)
        if len(vocabulary) == RESERVED:
            raise InputError(f"{self.train.source}: every text is empty")
        if data.vectors:
            self._vectors = read_vectors(data.vectors, vocabulary, self.settings.files.encoding)
            size = len(next(iter(self._vectors.values())))
            if "embedding" in self._given and size != model.embedding:
                log.warning("--embedding is %d, as the word vectors set it", size)
            model = dataclasses.replace(model, embedding=size)
        self.settings = dataclasses.replace(self.settings, model=model)
        return Classifier(labels, vocabulary, model, data.max_tokens, pieces=pieces)

    def _batcher(self, split: Split, size: int, workers: int = 1) -> Batcher:
        corpus = self.classifier._encode(split.source, [example.text for example in split.examples])
        seed = self.settings.training.seed
        return Batcher(corpus, split.ids, size, self.classifier.model.width, seed, workers)


def _batch_size(rows: int) -> int:
    """Large batches are cheaper, but a small data set would then have too few steps."""
    return min(max(rows // 64, 16), 128)


def _hold_out(
    examples: list[Example], fraction: float, seed: int
) -> tuple[list[Example], list[Example]]:
    """Split off ``fraction`` of each label's rows, but never a label's last one."""
    rng = np.random.default_rng(seed)
    by_label = defaultdict(list)
    for i in rng.permutation(len(examples)).tolist():
        by_label[examples[i].labels[0]].append(i)
    held: set[int] = set()
    seen = 0
    for rows in by_label.values():
        seen += len(rows)  # the rounding is carried over, so that rare labels have a share too
        held.update(rows[: max(min(round(fraction * seen) - len(held), len(rows) - 1), 0)])
    return [x for i, x in enumerate(examples) if i not in held], [examples[i] for i in sorted(held)]
