"""Everything a run needs before its first step: data, starting weights and batches."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from optim_jax._trees import PyTree
from optim_jax.data.splits import Split, Splits
from optim_jax.data.weighting import row_weights
from optim_jax.errors import log
from optim_jax.runs.settings import Training
from optim_jax.runs.start import Start
from optim_jax.text.batches import Batcher
from optim_jax.text.classifier import Classifier
from optim_jax.text.scoring import with_thresholds
from optim_jax.text.vocabulary import Tokenized


class Task:
    """A text classification problem. Each of ``workers`` gets a part of every batch."""

    def __init__(self, splits: Splits, start: Start, training: Training, workers: int) -> None:
        self.splits = splits
        self.train = splits.train
        self.valid = splits.valid
        self.test = splits.test
        self.classifier, self.initial_params = start.classifier, start.params
        self._seed, self._at_once = training.seed, self.classifier.model.scored_at_once
        weights = row_weights(*self.train, balanced=training.class_weight == "balanced")
        # Large batches are cheaper, but a small data set would then have too few steps.
        size = training.batch_size or min(max(len(self.train.examples) // 64, 16), 128)
        self.batches = self._batcher(self.train, size, workers, start.texts, weights)
        self.valid_batches = self.scored(self.valid)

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

    def trained(self, params: PyTree) -> tuple[Classifier, dict[str, float]]:
        """The classifier with these weights. If it needs thresholds, also their validation F1."""
        classifier = dataclasses.replace(self.classifier, params=params)
        if not classifier.model.multi_label:
            return classifier, {}
        if self.valid_batches is None:
            kept = "the earlier model's" if set(classifier.thresholds) != {0.5} else "0.5"
            log.warning("without validation rows, every label's threshold is %s", kept)
            return classifier, {}
        return with_thresholds(classifier, self.valid_batches, self.valid.examples)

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
