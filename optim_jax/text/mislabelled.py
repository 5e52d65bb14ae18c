"""Finding the training rows whose labels are likeliest to be wrong.

A network learns most wrong labels by heart, so its probabilities give few of them away. But such a
row's features still lie nearer to the rows of its true label than to those of its own.
"""

from typing import Any

import numpy as np

from optim_jax.data.splits import Split
from optim_jax.text.classifier import Classifier
from optim_jax.text.predictor import Outputs
from optim_jax.text.thresholds import flags_of

_LEAST = 10
_MOST = 200


def mislabelled(classifier: Classifier, train: Split) -> list[dict[str, Any]]:
    """The most doubtful twentieth of the rows as JSON data, each with the labels to consider."""
    judge = (
        _by_probability if classifier.model.multi_label or not classifier.clusters else _by_cluster
    )
    most = min(max(len(train.examples) // 20, _LEAST), _MOST)
    found: list[tuple[float, int, np.ndarray]] = []
    done = 0
    for outputs in classifier.outputs(row.text for row in train.examples):
        flags = flags_of(train.ids[done : done + len(outputs.rows)], len(classifier.labels))
        doubts, better = judge(classifier, outputs, flags)
        can_judge = np.flatnonzero(np.isfinite(doubts)).tolist()
        found += [(-doubts[i], done + i, np.flatnonzero(better[i])) for i in can_judge]
        found = sorted(found, key=lambda row: row[:2])[:most]
        done += len(flags)
    return [
        {
            "line": train.examples[i].line,
            "text": train.examples[i].text,
            "labels": list(train.examples[i].labels),
            "suggested": [classifier.labels[label] for label in better],
        }
        for _, i, better in found
    ]


def _by_cluster(
    classifier: Classifier, outputs: Outputs, flags: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How much nearer each row is to another label's cluster than to its own."""
    nearness = -np.log1p(classifier.metric.distances(outputs.features)[:, :-1])
    return _lead(nearness, flags)


def _by_probability(
    classifier: Classifier, outputs: Outputs, flags: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How surely the model disagrees with each row."""
    scores = classifier.calibrated(outputs)
    if not classifier.model.multi_label:
        return _lead(scores, flags)
    against = np.where(flags, -scores, scores)
    doubts = against.max(1)
    return doubts, flags ^ (against >= np.minimum(doubts, 0)[:, None])


def _lead(scores: np.ndarray, flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By how much each row's best other label beats its own, and flags for that label."""
    others = np.where(flags, -np.inf, scores)
    best = others.argmax(1)[:, None] == np.arange(scores.shape[1])
    return others.max(1) - np.where(flags, scores, -np.inf).max(1), best
