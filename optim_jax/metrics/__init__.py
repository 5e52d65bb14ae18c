"""Metrics for a criterion's inputs: functions of a batch's ``(output, targets)``.

A metric returns a value per example, which is averaged, or a :class:`Tally`, which is counted. A
:class:`SetMetric`, such as F1, is computed from all examples together.

A single score for each example is the logit of label 1 against label 0. An example with a NaN among
its scores has no prediction, and counts as wrong.
"""

from optim_jax.metrics.classification import (
    accuracy,
    accuracy_any,
    confusion_matrix,
    f1,
    perplexity,
    precision,
    recall,
    roc_auc,
    top_k_accuracy,
)
from optim_jax.metrics.measures import SetMetric, Tally

__all__ = [
    "SetMetric",
    "Tally",
    "accuracy",
    "accuracy_any",
    "confusion_matrix",
    "f1",
    "perplexity",
    "precision",
    "recall",
    "roc_auc",
    "top_k_accuracy",
]
