"""Metrics for a criterion's inputs: functions of a batch's ``(output, targets)``.

A metric returns a value per example, which is averaged, or a :class:`Tally`, which is counted.

A single score for each example is the logit of label 1 against label 0. An example with a NaN among
its scores has no prediction, and counts as wrong.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optim_jax import _checks

__all__ = ["Tally", "accuracy", "accuracy_any", "confusion_matrix", "top_k_accuracy"]


class Tally(NamedTuple):
    """Counts in a table of ``shape``: example ``i`` adds to cell ``tuple(c[i] for c in cell)``.

    Examples whose cell lies outside the table are not counted.
    """

    cell: tuple[jax.Array, ...]
    shape: tuple[int, ...]


Metric: TypeAlias = Callable[[Any, Any], jax.Array | Tally]


def accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Whether each example's highest score is its label's.

    >>> accuracy(jnp.array([[0.0, 1.0], [0.0, 1.0]]), jnp.array([1, 0])).tolist()
    [True, False]
    """
    scores, labels, predicts = _prepared(logits, labels)
    return predicts & (scores.argmax(-1) == labels)


def accuracy_any(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Whether each example's highest score is one of its labels: a row of ids, padded with -1.

    >>> logits = jnp.array([[0.0, 1.0, 2.0], [0.0, 1.0, 2.0]])
    >>> accuracy_any(logits, jnp.array([[0, 2], [1, -1]])).tolist()
    [True, False]
    """
    scores, _, predicts = _prepared(logits, labels[..., 0])
    return predicts & (scores.argmax(-1, keepdims=True) == labels).any(-1)


def top_k_accuracy(k: int) -> Metric:
    """A metric: whether each example's label is among its ``k`` highest scores.

    >>> top_k_accuracy(2)(jnp.array([[0.0, 1.0, 2.0]] * 2), jnp.array([1, 0])).tolist()
    [True, False]
    """
    _checks.counting(k=k)

    def metric(logits: jax.Array, labels: jax.Array) -> jax.Array:
        scores, labels, predicts = _prepared(logits, labels)
        _, best = jax.lax.top_k(scores, min(k, scores.shape[-1]))
        return predicts & (best == labels[..., None]).any(-1)

    return metric


def confusion_matrix(logits: jax.Array, labels: jax.Array) -> Tally:
    """Counts with a row for each true label and a column for each predicted one.

    >>> confusion_matrix(jnp.zeros((8, 3)), jnp.zeros(8, int)).shape
    (3, 3)
    """
    scores, labels, predicts = _prepared(logits, labels)
    cell = labels.astype(jnp.int32), jnp.where(predicts, scores.argmax(-1), -1)
    return Tally(cell, (scores.shape[-1],) * 2)


def _prepared(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A score for each label, a label for each example, and whether its scores are numbers."""
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if logits.shape[-1:] == (1,):
        labels = labels[..., 0] if labels.shape == logits.shape else labels
        logits = jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1)
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"scores of shape {logits.shape} need one label id each, in shape "
            f"{logits.shape[:-1]}; got labels of shape {jnp.shape(labels)}"
        )
    return logits, labels, ~jnp.isnan(logits).any(-1)
