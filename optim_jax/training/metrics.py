"""Metrics for a criterion's inputs: functions of a batch's ``(output, targets)``.

A metric returns a value per example, which is averaged, or a :class:`Tally`, which is counted. A
:class:`SetMetric`, such as F1, is computed from all examples together.

A single score for each example is the logit of label 1 against label 0. An example with a NaN among
its scores has no prediction, and counts as wrong.
"""

import jax
import jax.numpy as jnp

from optim_jax import _checks
from optim_jax.training.measures import Metric, SetMetric, Tally, prepared
from optim_jax.training.set_metrics import f1, perplexity, precision, recall, roc_auc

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


def accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Tell whether each example's highest score is that of its label.

    Args:
        logits: The scores, with the labels along the last axis.
        labels: The right label's id for each example.

    Returns:
        A flag for each example.

    >>> accuracy(jnp.array([[0.0, 1.0], [0.0, 1.0]]), jnp.array([1, 0])).tolist()
    [True, False]
    """
    scores, labels, predicts = prepared(logits, labels)
    return predicts & (scores.argmax(-1) == labels)


def accuracy_any(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Tell whether each example's highest score is that of one of its labels.

    Args:
        logits: The scores, with the labels along the last axis.
        labels: A row of ids for each example, padded with -1.

    Returns:
        A flag for each example.

    >>> logits = jnp.array([[0.0, 1.0, 2.0], [0.0, 1.0, 2.0]])
    >>> accuracy_any(logits, jnp.array([[0, 2], [1, -1]])).tolist()
    [True, False]
    """
    scores, _, predicts = prepared(logits, labels[..., 0])
    return predicts & (scores.argmax(-1, keepdims=True) == labels).any(-1)


def top_k_accuracy(k: int) -> Metric:
    """Make a metric that tells whether an example's label is among its highest scores.

    Args:
        k: How many of the highest scores count.

    Returns:
        A metric that gives a flag for each example.

    >>> top_k_accuracy(2)(jnp.array([[0.0, 1.0, 2.0]] * 2), jnp.array([1, 0])).tolist()
    [True, False]
    """
    _checks.counting(k=k)

    def metric(logits: jax.Array, labels: jax.Array) -> jax.Array:
        scores, labels, predicts = prepared(logits, labels)
        _, best = jax.lax.top_k(scores, min(k, scores.shape[-1]))
        return predicts & (best == labels[..., None]).any(-1)

    return metric


def confusion_matrix(logits: jax.Array, labels: jax.Array) -> Tally:
    """Count examples in a table with a row for each true label and a column for each predicted one.

    Args:
        logits: The scores, with the labels along the last axis.
        labels: The right label's id for each example.

    Returns:
        A :class:`Tally`.

    >>> confusion_matrix(jnp.zeros((8, 3)), jnp.zeros(8, int)).shape
    (3, 3)
    """
    scores, labels, predicts = prepared(logits, labels)
    cell = labels.astype(jnp.int32), jnp.where(predicts, scores.argmax(-1), -1)
    return Tally(cell, (scores.shape[-1],) * 2)
