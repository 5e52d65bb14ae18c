"""Everything a run needs before its first step: data, starting weights and batches."""

import dataclasses
import hashlib
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.models.packing import END, RESERVED
from optim_jax.text import demo
from optim_jax.text.batches import Batcher
from optim_jax.text.classifier import BATCH, Classifier
from optim_jax.text.examples import Example, InputError, log
from optim_jax.text.labels import collect_labels, label_ids
from optim_jax.text.reading import read_examples
from optim_jax.text.settings import SIZES, Settings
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
    word vectors nor the model that it started from.
    """

    def __init__(self, settings: Settings, stored: Classifier | None = None) -> None:
        self.settings = settings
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
        self.batches = self._batcher(
            self.train, settings.training.batch_size, settings.parallel.workers
        )
        self.valid_batches = None
        if self.valid.examples:
            self.valid_batches = self._batcher(self.valid, BATCH).epoch(0)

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
        params = _random_weights(self.classifier, seed)
        if (donor := self._donor) is not None:
            old = jax.device_get(donor.params)
            params |= {name: old[name] for name in ("project", "conv", "hidden")}
            params["embed"]["embedding"][: len(donor.vocabulary)] = old["embed"]["embedding"]
            columns = {label: i for i, label in enumerate(donor.labels)}
            for i, label in enumerate(self.classifier.labels):
                if label in columns:
                    for name, weights in params["output"].items():
                        weights[..., i] = old["output"][name][..., columns[label]]
        for i, vector in self._vectors.items():
            params["embed"]["embedding"][i] = vector
        return params

    def _new_classifier(self, labels: list[str]) -> Classifier:
        data, model = self.settings.data, self.settings.model
        words = frequent_words((example.text for example in self.train.examples), data.max_tokens)
        if len(words) > data.max_vocabulary:
            log.warning("kept the %d commonest of %d words", data.max_vocabulary, len(words))
            words = words[: data.max_vocabulary]
        if (run := self.settings.training.init_from) is not None:
            if data.vectors:
                raise InputError("--vectors and --init-from both set the word vectors; give one")
            donor = self._donor = Classifier.load(run)
            words = list(dict.fromkeys(donor.vocabulary.words + words))
            model = dataclasses.replace(model, **{x: getattr(donor.model, x) for x in SIZES})
        vocabulary = Vocabulary(words)
        if len(vocabulary) == RESERVED:
            raise InputError(f"{self.train.source}: every text is empty")
        if data.vectors:
            self._vectors = read_vectors(data.vectors, vocabulary, self.settings.files.encoding)
            model = dataclasses.replace(model, embedding=len(next(iter(self._vectors.values()))))
        return Classifier(labels, vocabulary, model, data.max_tokens)

    def _batcher(self, split: Split, size: int, workers: int = 1) -> Batcher:
        corpus = self.classifier._encode(split.source, [example.text for example in split.examples])
        seed = self.settings.training.seed
        return Batcher(corpus, split.ids, size, self.classifier.model.width, seed, workers)


def _random_weights(classifier: Classifier, seed: int) -> PyTree:
    """Weights as ``TextCNN`` draws them, but from NumPy, which needs seconds less to start."""
    rng, shapes = np.random.default_rng(seed), dict(classifier._network[1])
    table = rng.standard_normal(shapes.pop("embed")["embedding"].shape, np.float32)
    table *= classifier.model.embedding_scale
    table[: END + 1] = 0
    params = {"embed": {"embedding": table}}
    for name, layer in sorted(shapes.items()):
        bound = math.prod(layer["kernel"].shape[:-1]) ** -0.5
        params[name] = {
            part: rng.uniform(-bound, bound, like.shape).astype(np.float32)
            for part, like in sorted(layer.items())
        }
    return params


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
