"""A classifier's scores on labelled texts: over all, by label and by confusion."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from optim_jax.data.examples import Example
from optim_jax.data.labels import resolve, respelled
from optim_jax.metrics.classification import f1_of_counts
from optim_jax.text import thresholds
from optim_jax.text.classifier import Classifier


def score(classifier: Classifier, examples: Sequence[Example], ids: np.ndarray) -> dict[str, Any]:
    """Score ``examples``, whose ``label_ids`` are ``ids``."""
    return (_score_sets if classifier.model.multi_label else _score_one)(classifier, examples, ids)


def with_thresholds(
    classifier: Classifier, batches: Iterable[Any], examples: list[Example]
) -> tuple[Classifier, dict[str, float]]:
    """Choose the thresholds on ``batches`` of validation ``examples``, and give the F1 there."""
    pairs = (
        (classifier.batch_probabilities(inputs)[mask > 0], ids[mask > 0])
        for inputs, ids, mask in batches
    )
    counts = thresholds.histogram(pairs, len(classifier.labels))
    chosen = thresholds.choose(counts)
    hits, said, true = (x[np.arange(len(chosen)), chosen] for x in thresholds.outcomes(counts))
    missed = Counter(label for own in _unknown(classifier, examples) for label in own)
    outcomes = _with_missed(hits, said, true, missed)
    values = thresholds.CANDIDATES[chosen].tolist()
    return dataclasses.replace(classifier, thresholds=values), mean_f1(*outcomes)


def mean_f1(hits: np.ndarray, said: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """The F1 of all labels together and the mean of their own, from each label's counts."""
    micro = f1_of_counts(hits.sum(), said.sum(), true.sum())
    return {"micro_f1": float(micro), "macro_f1": float(f1_of_counts(hits, said, true).mean())}


def _score_sets(
    classifier: Classifier, examples: Sequence[Example], ids: np.ndarray
) -> dict[str, Any]:
    labels = classifier.labels
    index = {label: i for i, label in enumerate(classifier.labels)}
    (hits, said, true) = np.zeros((3, len(labels)), int)
    exact = 0
    unknown = _unknown(classifier, list(examples))
    predicted = classifier.predict(e.text for e in examples)
    for row, guesses, others in zip(ids, predicted, unknown, strict=True):
        right = set(row[row >= 0].tolist())
        given = {index[label] for label in guesses}
        for counts, own in (hits, right & given), (said, given), (true, right):
            counts[list(own)] += 1
        exact += right == given and not others
    missed = Counter(label for own in unknown for label in own)
    hits, said, true = _with_missed(hits, said, true, missed)
    limits = dict(zip(labels, classifier.thresholds, strict=True))
    each = f1_of_counts(hits, said, true)
    return {
        "examples": len(examples),
        **mean_f1(hits, said, true),
        "exact_match": exact / len(examples),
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
    classifier: Classifier, examples: Sequence[Example], ids: np.ndarray
) -> dict[str, Any]:
    """Score a classifier that gives one label.

    A prediction is right if it is any of a row's labels, and the row then counts for that label.
    A row that is wrong counts for its first label.
    """
    labels = classifier.labels
    pairs: Counter[tuple[str, str]] = Counter()
    for example, row, guess in zip(
        examples, ids, classifier.predict(e.text for e in examples), strict=True
    ):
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
