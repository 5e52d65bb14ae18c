"""A classifier's scores on labelled texts: over all, by label, by confusion and by coverage."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optim_jax.data.examples import Example
from optim_jax.data.labels import resolve, respelled
from optim_jax.metrics.classification import f1_of_counts
from optim_jax.text import thresholds
from optim_jax.text.classifier import Classifier
from optim_jax.text.confidence.calibration import Reliability, probabilities_of

_SHARES = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)


class Judged(NamedTuple):
    """For each row its answer, the top probability, whether it is right, and its percentile."""

    guesses: list[list[str]]
    chances: np.ndarray
    right: np.ndarray
    percentiles: np.ndarray
    reliability: Reliability


def score(classifier: Classifier, examples: Sequence[Example], ids: np.ndarray) -> dict[str, Any]:
    """Score ``examples``, whose ``label_ids`` are ``ids``."""
    return summarized(classifier, examples, ids, judge(classifier, examples, ids))


def judge(classifier: Classifier, examples: Sequence[Example], ids: np.ndarray) -> Judged:
    """Answer every row, and decline none. A model that cannot decline ranks by probability."""
    multi_label = classifier.model.multi_label
    labels = np.array(classifier.labels, object)
    reliability = Reliability()
    guesses: list[list[str]] = []
    batches = []
    can_rank = classifier.ranking is not None
    for scores, percentiles in classifier.answers((x.text for x in examples), can_rank):
        own = ids[len(guesses) : len(guesses) + len(scores)]
        right = is_right(classifier, scores, own)
        top = probabilities_of(scores.max(1), multi_label)
        if multi_label:
            chances = probabilities_of(scores, multi_label)
            reliability.add(chances, thresholds.flags_of(own, len(labels)))
            guesses += [labels[flags].tolist() for flags in classifier.is_given(chances)]
        else:
            reliability.add(top, right)
            guesses += labels[scores.argmax(1), None].tolist()
        batches.append((top, right, percentiles))
    top, right, percentiles = map(np.concatenate, zip(*batches, strict=True))
    if multi_label:
        right &= [not own for own in _unknown(classifier, list(examples))]
    if not can_rank:
        percentiles = np.searchsorted(np.sort(top), top) / len(top)
    return Judged(guesses, top, right, percentiles, reliability)


def is_right(classifier: Classifier, scores: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Whether each row's answer is one of its labels or, for any number, is all of them."""
    if not classifier.model.multi_label:
        return (ids == scores.argmax(1)[:, None]).any(1)
    given = classifier.is_given(probabilities_of(scores, multi_label=True))
    return (given == thresholds.flags_of(ids, scores.shape[1])).all(1)


def summarized(
    classifier: Classifier, examples: Sequence[Example], ids: np.ndarray, judged: Judged
) -> dict[str, Any]:
    """The scores of ``judged`` rows, as JSON data."""
    own = _score_sets if classifier.model.multi_label else _score_one
    return own(classifier, examples, ids, judged) | {
        "calibration_error": judged.reliability.error,
        "calibration": judged.reliability.curve,
        "coverage": coverage(judged, _SHARES),
    }


def coverage(judged: Judged, shares: Iterable[float]) -> list[dict[str, Any]]:
    """For each share to decline, the share of the rows that are answered, and their accuracy."""
    points = []
    for share in shares:
        right = judged.right[judged.percentiles >= share]
        accuracy = float(right.mean()) if len(right) else None
        answered = len(right) / len(judged.right)
        points.append({"decline": share, "coverage": answered, "accuracy": accuracy})
    return points


def with_thresholds(
    classifier: Classifier,
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
    examples: list[Example],
) -> tuple[Classifier, dict[str, float]]:
    """Choose the thresholds on the scores and ids of held-out ``examples``, and give their F1."""
    pairs = ((probabilities_of(scores, multi_label=True), ids) for scores, ids in batches)
    counts = thresholds.histogram(pairs, len(classifier.labels))
    chosen = thresholds.choose(counts)
    hits, said, true = (x[np.arange(len(chosen)), chosen] for x in thresholds.outcomes(counts))
    missed = Counter(label for own in _unknown(classifier, examples) for label in own)
    outcomes = _with_missed(hits, said, true, missed)
    values = thresholds.CANDIDATES[chosen].tolist()
    return classifier.changed(thresholds=values), mean_f1(*outcomes)


def mean_f1(hits: np.ndarray, said: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """The F1 of all labels together and the mean of their own, from each label's counts."""
    micro = f1_of_counts(hits.sum(), said.sum(), true.sum())
    return {"micro_f1": float(micro), "macro_f1": float(f1_of_counts(hits, said, true).mean())}


def _score_sets(
    classifier: Classifier, examples: Sequence[Example], ids: np.ndarray, judged: Judged
) -> dict[str, Any]:
    labels = classifier.labels
    index = {label: i for i, label in enumerate(classifier.labels)}
    (hits, said, true) = np.zeros((3, len(labels)), int)
    unknown = _unknown(classifier, list(examples))
    for row, guesses in zip(ids, judged.guesses, strict=True):
        right = set(row[row >= 0].tolist())
        given = {index[label] for label in guesses}
        for counts, own in (hits, right & given), (said, given), (true, right):
            counts[list(own)] += 1
    missed = Counter(label for own in unknown for label in own)
    hits, said, true = _with_missed(hits, said, true, missed)
    limits = dict(zip(labels, classifier.thresholds, strict=True))
    each = f1_of_counts(hits, said, true)
    return {
        "examples": len(examples),
        **mean_f1(hits, said, true),
        "exact_match": float(judged.right.mean()),
        "labels": {
            label: _of_label(int(hits[i]), int(said[i]), int(true[i]))
            | {"f1": float(each[i]), "threshold": limits.get(label)}
            for i, label in enumerate([*labels, *missed])
        },
    }


def _unknown(classifier: Classifier, examples: list[Example]) -> list[list[str]]:
    """Each example's labels that the classifier does not have."""
    known = set(classifier.labels)
    rows = respelled(examples, known)
    return [[label for label in row.labels if not resolve(label, known)] for row in rows]


def _with_missed(
    hits: np.ndarray, said: np.ndarray, true: np.ndarray, missed: Counter[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Add the counts of the labels that are never given, because the classifier lacks them."""
    counts = np.fromiter(missed.values(), int)
    return np.append(hits, 0 * counts), np.append(said, 0 * counts), np.append(true, counts)


def _of_label(hits: int, said: int, true: int) -> dict[str, Any]:
    return {
        "precision": hits / said if said else None,
        "recall": hits / true if true else None,
        "support": true,
    }


def _score_one(
    classifier: Classifier, examples: Sequence[Example], ids: np.ndarray, judged: Judged
) -> dict[str, Any]:
    """Score a classifier that gives one label.

    A prediction is right if it is any of a row's labels, and the row then counts for that label.
    A row that is wrong counts for its first label.
    """
    labels = classifier.labels
    pairs: Counter[tuple[str, str]] = Counter()
    for example, row, (guess,) in zip(examples, ids, judged.guesses, strict=True):
        right = [labels[i] for i in row if i >= 0] or example.labels
        pairs[guess if guess in right else right[0], guess] += 1
    support: Counter[str] = Counter()
    predicted: Counter[str] = Counter()
    for (true, guess), count in pairs.items():
        support[true] += count
        predicted[guess] += count
    return {
        "examples": len(examples),
        "accuracy": sum(pairs[label, label] for label in labels) / len(examples),
        "labels": {
            label: _of_label(pairs[label, label], predicted[label], support[label])
            for label in sorted(support | predicted)
        },
        "confusions": [
            {"label": true, "predicted": guess, "count": count}
            for (true, guess), count in pairs.most_common()
            if true != guess
        ],
    }
