"""What a trained model learns from rows that it has not seen: calibration, ranking, thresholds.

Those are the validation rows. If there are too few, a twin is trained: the same network from the
same start, without some of the training rows. Its answers to these stand in for the model's, which
therefore keeps all its rows.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.data.examples import Example
from optim_jax.errors import DivergenceError, log
from optim_jax.models.packing import RESERVED, UNKNOWN
from optim_jax.text.batches import Texts
from optim_jax.text.classifier import Classifier
from optim_jax.text.confidence import calibration
from optim_jax.text.confidence.clusters import Clusters, groups_of, sample_of
from optim_jax.text.confidence.declining import Ranking, Signs
from optim_jax.text.predictor import Outputs
from optim_jax.text.runs.settings import Training
from optim_jax.text.runs.task import Task
from optim_jax.text.scoring import is_right, with_thresholds
from optim_jax.text.thresholds import flags_of

# From a function that gives each epoch's batches to the weights that they train.
Train = Callable[[Callable[[int], Sequence[Any]]], PyTree]
_ENOUGH = 600  # validation rows, below which twins add theirs
_WANTED = 1000  # held-out rows, with which the calibration's own error is about 0.01
_MOST = 5000
_MOST_TWINS = 3


class _HeldOut(NamedTuple):
    """Rows of a corpus, with a classifier that was not trained on them."""

    classifier: Classifier
    corpus: Texts
    rows: np.ndarray
    ids: np.ndarray
    examples: list[Example]

    def sample(self) -> "_HeldOut":
        """Enough of the rows to calibrate on. Those of weight 0 are not meant to count."""
        rows = np.array([i for i in self.rows if self.examples[i].weight], int)
        return self._replace(rows=np.random.default_rng(0).permutation(rows)[:_MOST])

    def outputs(self) -> Iterator[tuple[Outputs, np.ndarray]]:
        """The model's outputs for the rows, with these rows' label ids."""
        batches = self.classifier.predictor.of_rows(self.classifier.params, self.corpus, self.rows)
        return ((outputs, self.ids[outputs.rows]) for outputs in batches)


def needs_twins(task: Task, training: Training, on_ray: bool) -> bool:
    """Whether there are too few validation rows. A twin cannot follow a choice of best epoch."""
    valid = task.unseen_valid_rows
    is_chosen = valid > 0 and (training.keeps_best or on_ray)
    return training.calibrate and valid < _ENOUGH and not is_chosen


def finished(
    task: Task, training: Training, params: PyTree, train: Train | None
) -> tuple[Classifier, dict[str, float]]:
    """The classifier with these weights, and for several labels its validation F1.

    ``train`` trains a twin, if one is needed and can be.
    """
    own = np.arange(len(task.train.examples))
    classifier = _with_statistics(task.classifier.changed(params=params), task, own)
    valid = []
    if task.valid_corpus is not None:
        (_, examples, ids) = task.valid
        valid = [_HeldOut(classifier, task.valid_corpus, np.arange(len(ids)), ids, examples)]
    twins = list(_twins(task, training.seed, train)) if train else []
    samples = (part.sample() for part in (valid if task.unseen_valid_rows else []) + twins)
    unseen = [part for part in samples if len(part.rows)]
    if training.calibrate and unseen:
        classifier = classifier.changed(calibration=_calibration(unseen))
    scores: dict[str, float] = {}
    if classifier.model.multi_label:
        classifier, scores = _with_thresholds(classifier, valid or twins)
    if training.calibrate and unseen and classifier.clusters:
        classifier = classifier.changed(ranking=_ranking(classifier, unseen))
    elif training.calibrate and not unseen:
        is_raw = classifier.calibration == calibration.Calibration()
        log.warning(
            "with no rows that it has not seen, the model %s and cannot decline: give --valid",
            "is not calibrated" if is_raw else "keeps the earlier one's calibration",
        )
    return classifier, scores if valid else {}


def _with_statistics(classifier: Classifier, task: Task, rows: np.ndarray) -> Classifier:
    """Add the clusters and the wording of these training ``rows``, unless some are made up."""
    if task.splits.earlier.invented:
        return classifier
    labels = len(classifier.labels)
    groups = groups_of(task.train.ids[rows], labels)
    sample = sample_of(groups, classifier.model.members * classifier.model.hidden)
    batches = classifier.predictor.of_rows(classifier.params, task.batches.corpus, rows[sample])
    features = np.concatenate([x.features for x in batches])
    counts = np.bincount(groups, minlength=labels + 1)
    clusters = Clusters.of(features, groups[sample], counts)
    wording = classifier.wording_of(*task.batches.corpus.table_ids(rows), task.train.ids[rows])
    return classifier.changed(clusters=clusters, wording=wording)


def _twins(task: Task, seed: int, train: Train) -> Iterator[_HeldOut]:
    (_, examples, ids) = task.train
    corpus = task.batches.corpus
    # A twin that misses more of the rows would be too unlike the model.
    size = min(np.clip(_WANTED, len(examples) / 10, len(examples) / 6), _MOST)
    count = min(max(round((_WANTED - task.unseen_valid_rows) / size), 1), _MOST_TWINS)
    folds = task.splits.folds(size / len(examples), seed, task.classifier.model.multi_label)
    for is_held in itertools.islice(folds, count):
        held = np.flatnonzero(is_held)
        kept = np.flatnonzero(~is_held)
        log.info(
            "to calibrate, training a twin for as many epochs, without %s rows", f"{len(held):,}"
        )
        try:
            params = train(functools.partial(task.batches.epoch, only=kept))
        except DivergenceError as error:
            log.warning("the twin is left out: %s", error)
            continue
        seen = corpus.table_ids(kept)[0]
        params = _without_words(params, np.setdiff1d(corpus.table_ids(held)[0], seen))
        twin = _with_statistics(task.classifier.changed(params=params), task, kept)
        yield _HeldOut(twin, corpus, held, ids, examples)


def _without_words(params: PyTree, words: np.ndarray) -> PyTree:
    """Make these words unknown, as those of new texts are to the model."""
    if "embed" not in params:
        return params
    table = np.array(jax.device_get(params["embed"]["embedding"]))
    table[words[words >= RESERVED]] = table[UNKNOWN]
    return params | {"embed": {"embedding": table}}


def _calibration(held: list[_HeldOut]) -> calibration.Calibration:
    batches = [(x.scores, ids) for part in held for x, ids in part.outputs()]
    scores = np.concatenate([scores for scores, _ in batches])
    flags = np.concatenate([flags_of(ids, scores.shape[1]) for _, ids in batches])
    return calibration.fitted(scores, flags, held[0].classifier.model.multi_label)


def _with_thresholds(
    classifier: Classifier, held: list[_HeldOut]
) -> tuple[Classifier, dict[str, float]]:
    if not held:
        kept = "the earlier model's" if set(classifier.thresholds) != {0.5} else "0.5"
        log.warning("without validation rows, every label's threshold is %s", kept)
        return classifier, {}
    batches = ((classifier.calibrated(x), ids) for part in held for x, ids in part.outputs())
    examples = [part.examples[i] for part in held for i in part.rows]
    return with_thresholds(classifier, batches, examples)


def _ranking(classifier: Classifier, held: list[_HeldOut]) -> Ranking:
    batches = []
    for part in held:
        for outputs, ids in part.outputs():
            signs = part.classifier.signs(outputs)
            batches.append((*signs, is_right(classifier, classifier.calibrated(outputs), ids)))
    *columns, right = map(np.concatenate, zip(*batches, strict=True))
    return Ranking.of(Signs(*columns), right)
