"""A classifier's accuracy on labelled texts, by label and by confusion."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from optim_jax.data.examples import Example
from optim_jax.text.classifier import Classifier


def score(classifier: Classifier, examples: Sequence[Example], ids: np.ndarray) -> dict[str, Any]:
    """Score ``examples``, whose ``label_ids`` are ``ids``.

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
            label: {
                "precision": pairs[label, label] / predicted[label] if predicted[label] else None,
                "recall": pairs[label, label] / support[label] if support[label] else None,
                "support": support[label],
            }
            for label in sorted(support | predicted)
        },
        "confusions": [
            {"label": true, "predicted": guess, "count": count}
            for (true, guess), count in pairs.most_common()
            if true != guess
        ],
    }
