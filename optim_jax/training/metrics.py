"""Metrics for a criterion's inputs: functions of a batch's ``(output, targets)``.

A metric returns a value per example, which is averaged, or a :class:`Tally`, which is counted.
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
    _check_labels(logits, labels)
    return logits.argmax(-1) == labels


def accuracy_any(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Whether each example's highest score is one of its labels: a row of ids, padded with -1.

    >>> logits = jnp.array([[0.0, 1.0, 2.0], [0.0, 1.0, 2.0]])
    >>> accuracy_any(logits, jnp.array([[0, 2], [1, -1]])).tolist()
    [True, False]
    """
    _check_labels(logits, labels[..., 0])
    return (logits.argmax(-1, keepdims=True) == labels).any(-1)


def top_k_accuracy(k: int) -> Metric:
    """A metric: whether each example's label is among its ``k`` highest scores.

    >>> top_k_accuracy(2)(jnp.array([[0.0, 1.0, 2.0]] * 2), jnp.array([1, 0])).tolist()
    [True, False]
    """
    _checks.counting(k=k)

    def metric(logits: jax.Array, labels: jax.Array) -> jax.Array:
        _check_labels(logits, labels)
        _, best = jax.lax.top_k(logits, min(k, logits.shape[-1]))
        return (best == labels[..., None]).any(-1)

    return metric


def confusion_matrix(logits: jax.Array, labels: jax.Array) -> Tally:
    """Counts with a row for each true label and a column for each predicted one.

    >>> confusion_matrix(jnp.zeros((8, 3)), jnp.zeros(8, int)).shape
    (3, 3)
    """
    _check_labels(logits, labels)
    return Tally((labels, logits.argmax(-1)), (logits.shape[-1],) * 2)


def _check_labels(logits: jax.Array, labels: jax.Array) -> None:
    if jnp.shape(labels) != logits.shape[:-1]:
        raise ValueError(
            f"scores of shape {logits.shape} need one label id each, in shape "
            f"{logits.shape[:-1]}; got labels of shape {jnp.shape(labels)}"
        )
