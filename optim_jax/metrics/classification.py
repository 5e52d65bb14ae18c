"""The ready-made metrics. Those of a whole set are as scikit-learn defines them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._trees import widen
from optim_jax.errors import OptionError
from optim_jax.metrics.measures import Classes, Metric, SetMetric, Tally, counts, prepared

Mean: TypeAlias = Literal["macro", "micro", "weighted", "binary"] | None
_MEANS = ("macro", "micro", "weighted", "binary", None)
_CERTAIN = 64  # log-odds from which a log-probability nears float32's underflow
_Ratio: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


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

    >>> confusion_matrix(jnp.zeros((8, 3)), jnp.zeros(8, int)).shape
    (3, 3)
    """
    scores, labels, predicts = prepared(logits, labels)
    cell = labels.astype(jnp.int32), jnp.where(predicts, scores.argmax(-1), -1)
    return Tally(cell, (scores.shape[-1],) * 2)


def precision(average: Mean = "macro", *, ignore_index: int | None = None) -> SetMetric:
    """Make the metric that gives the share of a label's predictions that are right.

    Args:
        average: As in :func:`f1`.
        ignore_index: As in :func:`f1`.
    """
    return _of_counts(lambda hits, said, true: _share(hits, said), average, ignore_index)


def recall(average: Mean = "macro", *, ignore_index: int | None = None) -> SetMetric:
    """Make the metric that gives the share of a label's examples that are found.

    Args:
        average: As in :func:`f1`.
        ignore_index: As in :func:`f1`.
    """
    return _of_counts(lambda hits, said, true: _share(hits, true), average, ignore_index)


def f1(average: Mean = "macro", *, ignore_index: int | None = None) -> SetMetric:
    """Make the metric that gives the harmonic mean of precision and recall.

    It takes logits with a label id for each example. If the targets have the logits' own shape,
    they are flags for any number of labels, and a logit above 0 predicts one. 0/0 counts as 0.

    Args:
        average: ``"macro"`` for the mean over the labels that occur or are predicted,
            ``"weighted"`` for their mean by examples, ``"micro"`` to count all labels together,
            ``"binary"`` for label 1 of two, or None for a list with each label's.
        ignore_index: A target, such as -100, whose examples do not count. If it is one of the
            labels, a macro average leaves that label out.
    """
    return _of_counts(f1_of_counts, average, ignore_index)


def roc_auc(average: Mean = "macro", *, ignore_index: int | None = None) -> SetMetric:
    """Make the metric that gives the exact area under the ROC curve.

    It takes what :func:`f1` does, and keeps every example's scores on the host. With two labels it
    is that of label 1. With more, each label is ranked against the rest by its probability. One
    that has no positive or no negative example gets NaN, and is left out of a mean.

    Args:
        average: As in :func:`f1`.
        ignore_index: As in :func:`f1`.
    """
    _check_average(average)

    def measure(logits: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        if _has_flags(logits, targets):
            flags = jnp.where(counts(targets, ignore_index), widen(targets) > 0.5, -1)
            return {"scores": widen(logits), "flags": flags, "rows": flags.max(-1)}
        scores, labels, _ = prepared(widen(logits), targets)
        ids = jnp.arange(scores.shape[-1])
        if len(ids) == 2:  # the difference, since a probability would round to 1
            scores = scores[..., 1:] - scores[..., :1]
            ids = ids[1:]
        else:
            scores = _ranks(scores)
        flags = jnp.where(counts(labels, ignore_index)[..., None], labels[..., None] == ids, -1)
        return {"scores": scores, "flags": flags.astype(jnp.int8), "rows": flags.max(-1)}

    def finish(scores: np.ndarray, flags: np.ndarray, rows: Any, weights: np.ndarray) -> Any:
        weights = weights[:, None] if weights.ndim == 1 else weights
        positive, negative = (weights * (flags == x) for x in (1, 0))
        scores = np.where(positive + negative == 0, 0, scores)  # a NaN that does not count
        if average == "micro":
            return _area(scores.ravel(), positive.ravel(), negative.ravel())
        areas = np.array(list(map(_area, scores.T, positive.T, negative.T)))
        if average is None or np.isnan(scores).any():
            return areas if average is None else np.nan
        if average == "binary" and len(areas) > 1:
            raise ValueError(f"average='binary' needs two labels, but there are {len(areas)}")
        known = ~np.isnan(areas)
        shares = positive.sum(0)[known] if average == "weighted" else None
        return np.average(areas[known], weights=shares) if known.any() else np.nan

    return SetMetric(measure, finish, keep=True)


def perplexity(*, ignore_index: int | None = None) -> SetMetric:
    """Make the metric that gives the exponential of the mean cross-entropy of all tokens.

    Args:
        ignore_index: A target, such as -100, whose tokens do not count.
    """

    def measure(logits: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        scores, labels, _ = prepared(widen(logits), targets)
        is_right = labels[..., None] == jnp.arange(scores.shape[-1])
        losses = jax.nn.logsumexp(scores, -1) - jnp.where(is_right, scores, 0).sum(-1)
        losses = jnp.where(is_right.any(-1), losses, jnp.nan)
        tokens = counts(labels, ignore_index)
        return {"loss": jnp.where(tokens, losses, 0), "tokens": tokens}

    return SetMetric(measure, lambda loss, tokens: np.exp(loss / tokens))


def f1_of_counts(hits: Any, said: Any, true: Any) -> Any:
    """The F1 from the numbers of examples that are rightly given a label, given it, and have it."""
    return _share(2 * hits, said + true)


def _share(above: Any, below: Any) -> Any:
    return above / np.where(below == 0, 1, below)


def _of_counts(ratio: _Ratio, average: Mean, ignore_index: int | None) -> SetMetric:
    _check_average(average)

    def finish(
        hits: np.ndarray, said: np.ndarray, true: np.ndarray, flags: Any = None, classes: Any = 1
    ) -> Any:
        if average == "micro":
            return ratio(hits.sum(), said.sum(), true.sum())
        each = ratio(hits, said, true)
        if average is None:
            return each
        if average == "binary":
            if len(each) != 2:
                raise ValueError(f"average='binary' needs two labels, but there are {len(each)}")
            return each[1]
        occurs = (
            (said + true > 0) & (classes > 0) if flags is None else np.full(len(said), flags > 0)
        )
        shares = true if average == "weighted" else occurs
        return each @ shares / (shares.sum() or 1)

    return SetMetric(partial(_label_counts, ignore_index), finish)


def _label_counts(
    ignore_index: int | None, logits: jax.Array, targets: jax.Array
) -> dict[str, Any]:
    """For each label, the examples that have it, those that are said to, and those with both."""
    if _has_flags(logits, targets):
        size = logits.shape[-1]
        ids = jnp.broadcast_to(jnp.arange(size), logits.shape)
        said = jnp.where(logits > 0, ids, -1)
        true = jnp.where(widen(targets) > 0.5, ids, -1)
        more: dict[str, Any] = {
            "flags": Tally((jnp.where(counts(targets, ignore_index), ids, -1),), (size,))
        }
    else:
        scores, targets, predicts = prepared(logits, targets)
        said = jnp.where(predicts, scores.argmax(-1), -1)
        true = targets.astype(jnp.int32)
        size = scores.shape[-1]
        more = {"classes": Classes(counts(jnp.arange(size), ignore_index))}
    cells = {"hits": jnp.where(said == true, true, -1), "said": said, "true": true}
    kept = counts(targets, ignore_index)
    return more | {name: Tally((jnp.where(kept, x, -1),), (size,)) for name, x in cells.items()}


def _has_flags(logits: jax.Array, targets: jax.Array) -> bool:
    return jnp.shape(logits) == jnp.shape(targets) and logits.ndim > 1 and logits.shape[-1] > 1


def _ranks(logits: jax.Array) -> jax.Array:
    """Scores in the order of the labels' probabilities, even of those that round to 1.

    They are the log-probabilities and, where even those would round to 0, the log-odds.
    """
    is_best = jnp.arange(logits.shape[-1]) == logits.argmax(-1, keepdims=True)
    rest = jax.nn.logsumexp(logits, -1, keepdims=True, where=~is_best)
    lead = logits.max(-1, keepdims=True) - rest
    of_best = jnp.where(lead > _CERTAIN, lead, jax.nn.log_sigmoid(lead))
    return jnp.where(is_best, of_best, jax.nn.log_softmax(logits))


def _area(scores: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> float:
    """The weighted share of pairs that are in the right order, with a half for a tie."""
    _, ranks = np.unique(scores, return_inverse=True)
    above = np.bincount(ranks, positive)
    below = np.bincount(ranks, negative)
    pairs = np.nan if np.isnan(scores).any() else above.sum() * below.sum()
    return float(above @ (np.cumsum(below) - below / 2) / (pairs or np.nan))


def _check_average(average: Any) -> None:
    if not isinstance(average, str | None) or average not in _MEANS:
        raise OptionError(f"average must be one of {_MEANS}, got {average!r}")
