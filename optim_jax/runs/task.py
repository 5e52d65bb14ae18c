"""Everything a run needs before its first step: data, starting weights and batches."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from optim_jax._trees import PyTree
from optim_jax.data.examples import noting_memory
from optim_jax.data.options import FileOptions
from optim_jax.data.splits import Split, read_splits
from optim_jax.data.vectors import read_vectors
from optim_jax.errors import InputError, log
from optim_jax.runs.settings import Data, Training
from optim_jax.text import weights
from optim_jax.text.architecture import SIZES, Model
from optim_jax.text.batches import Batcher
from optim_jax.text.classifier import BATCH, Classifier
from optim_jax.text.spelling import shared_pieces
from optim_jax.text.vocabulary import Tokenized, Vocabulary, frequent_words, normalize, tokenized


class Task:
    """A text classification problem, read from the files that ``data`` names.

    Each of ``workers`` gets a part of every batch. ``given`` names the settings that the user
    chose, since word vectors and an earlier model overrule some of the sizes in ``model``. A
    resumed run needs neither of those: it passes ``stored``, the classifier of its checkpoint.
    """

    def __init__(
        self,
        data: Data,
        files: FileOptions,
        model: Model,
        training: Training,
        workers: int = 1,
        given: Collection[str] = (),
        stored: Classifier | None = None,
    ) -> None:
        self._seed, self._vectors = training.seed, dict[int, np.ndarray]()
        self._earlier: Classifier | None = None
        with noting_memory(f"preparing the texts of {data.train}"):
            sources = data.train, data.valid, data.test
            splits = read_splits(*sources, files, data.valid_fraction, training.seed)
            labels, self.rows_read, self.train, self.valid, self.test = splits
            if stored is None and training.init_from is not None:
                if data.vectors:
                    raise InputError("--vectors and --init-from both set the word vectors")
                self._earlier = Classifier.load(training.init_from)
                model = _with_sizes_of(self._earlier.model, model, given, training.init_from)
            most = stored.max_tokens if stored else data.max_tokens
            texts = tokenized((example.text for example in self.train.examples), most)
            self.classifier = stored or self._new_classifier(
                labels, texts, data, files, model, given
            )
            # Large batches are cheaper, but a small data set would then have too few steps.
            size = training.batch_size or min(max(len(self.train.examples) // 64, 16), 128)
            self.batches = self._batcher(self.train, size, workers, texts)
            self.valid_batches = self.scored(self.valid)

    def scored(self, split: Split | None) -> Sequence[Any] | None:
        """Return batches to evaluate, if ``split`` has any rows."""
        return self._batcher(split, BATCH).epoch(0) if split and split.examples else None

    @functools.cached_property
    def sample(self) -> list[Any]:
        """One batch to evaluate: of validation rows, or without any of training rows."""
        first = Split(self.train.source, self.train.examples[:8], self.train.ids[:8])
        return [(self.valid_batches or self._batcher(first, BATCH).epoch(0))[0]]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that changes when the training or validation examples do."""
        digest = hashlib.sha256()
        # These are the bytes of `json.dumps([text, labels])`, in a fifth of its time.
        quoted, listed = json.encoder.encode_basestring_ascii, functools.cache(json.dumps)
        for split in (self.train, self.valid):
            for text, labels, _ in split.examples:
                digest.update(f"[{quoted(text)}, {listed(labels)}]".encode())
            digest.update(b"\n")
        return digest.hexdigest()

    def initial_params(self, seed: int) -> PyTree:
        """Draw random weights, and copy the word vectors or an earlier model's weights in."""
        params = weights.random_weights(self.classifier, seed)
        if self._earlier is not None:
            weights.copy_weights(params, self.classifier, self._earlier)
        weights.copy_vectors(params, self._vectors)
        return params

    def _new_classifier(
        self,
        labels: list[str],
        texts: Tokenized,
        data: Data,
        files: FileOptions,
        model: Model,
        given: Collection[str],
    ) -> Classifier:
        words = frequent_words(texts, data.max_tokens)
        if len(words) > data.max_vocabulary:
            log.warning("kept the %d commonest of %d words", data.max_vocabulary, len(words))
            words = words[: data.max_vocabulary]
        pieces: Sequence[str] = ()
        if (earlier := self._earlier) is not None:
            words, pieces = list(dict.fromkeys(earlier.vocabulary.words + words)), earlier.pieces
        if not words:
            raise InputError(f"{self.train.source}: every text is empty")
        pieces = list(dict.fromkeys([*pieces, *shared_pieces(words, model.subwords)]))
        vocabulary = Vocabulary(words)
        if data.vectors:
            self._vectors = read_vectors(data.vectors, vocabulary.ids, normalize, files.encoding)
            size = len(next(iter(self._vectors.values())))
            if "embedding" in given and size != model.embedding:
                log.warning("--embedding is %d, as the word vectors set it", size)
            model = dataclasses.replace(model, embedding=size)
        return Classifier(labels, vocabulary, model, data.max_tokens, pieces=pieces)

    def _batcher(
        self, split: Split, size: int, workers: int = 1, texts: Tokenized | None = None
    ) -> Batcher:
        corpus = self.classifier.encode(split.source, texts or [x.text for x in split.examples])
        return Batcher(corpus, split.ids, size, self.classifier.model.width, self._seed, workers)


def _with_sizes_of(earlier: Model, model: Model, given: Collection[str], run: object) -> Model:
    sizes = {name: getattr(earlier, name) for name in SIZES}
    for name, size in sizes.items():
        if name in given and size != getattr(model, name):
            raise InputError(
                f"--{name} is {getattr(model, name)}, but the model in {run} has {size}, and "
                f"--init-from takes its sizes: leave out --{name}"
            )
    return dataclasses.replace(model, **sizes)
