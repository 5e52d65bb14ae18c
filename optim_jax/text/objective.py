"""The classifier's loss and metric, and the rows of its embedding table that a batch uses."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_jax.metrics import SetMetric, Tally, accuracy_any
from optim_jax.models.ensemble import Spelled, vote
from optim_jax.models.packing import BEGIN, END
from optim_jax.text import thresholds


class Weighted(NamedTuple):
    """A batch's label ids, with a factor for each row's loss."""

    ids: Any
    weights: Any


def used_rows(batch: Any) -> tuple[jax.Array, Any]:
    """Select a batch's rows for lazy updates. The marks, whose vectors stay zero, need none."""
    inputs, *rest = batch
    if isinstance(inputs, Spelled):  # its words share pieces; the reserved rows sort first
        rows, places = jnp.unique(
            inputs.rows, return_inverse=True, size=inputs.rows.size, fill_value=BEGIN
        )
        return jnp.where(rows > END, rows, -1), (inputs._replace(rows=places), *rest)
    has_row = inputs.words > END
    places = jnp.where(has_row, jnp.arange(len(has_row), dtype=inputs.words.dtype), BEGIN)
    return jnp.where(has_row, inputs.words, -1), (inputs._replace(words=places), *rest)


def accuracy(log_probs: jax.Array, targets: jax.Array | Weighted) -> jax.Array:
    """For each row, whether the likeliest label is one of its own."""
    return accuracy_any(vote(log_probs), _ids(targets))


def _count_outcomes(log_odds: jax.Array, targets: jax.Array | Weighted) -> dict[str, Tally]:
    log_odds = vote(log_odds, multi_label=True)
    candidates = thresholds.LOG_ODDS
    reached = jnp.floor((log_odds - candidates[0]) / (candidates[1] - candidates[0])) + 1
    cell = _flags(log_odds, _ids(targets)), jnp.clip(reached, 0, len(candidates))
    return {"counts": Tally(tuple(x.astype(jnp.int32) for x in cell), (2, len(candidates) + 1))}


# The micro F1 at the best threshold that all labels share.
F1 = SetMetric(_count_outcomes, lambda counts: thresholds.f1_curve(counts).max())


def criterion(
    scores: jax.Array, targets: jax.Array | Weighted, smoothing: float, multi_label: bool
) -> jax.Array:
    """Each row's loss. Each member of an ensemble learns for itself."""
    loss = binary_cross_entropy if multi_label else cross_entropy
    ids = _ids(targets)
    if scores.ndim == 3:
        losses = jax.vmap(loss, (1, None, None))(scores, ids, smoothing).mean(0)
    else:
        losses = loss(scores, ids, smoothing)
    return losses * targets.weights if isinstance(targets, Weighted) else losses


def binary_cross_entropy(log_odds: jax.Array, ids: jax.Array, smoothing: float) -> jax.Array:
    """For each row, the sum of every label's own loss."""
    shares = (1 - smoothing) * _flags(log_odds, ids) + smoothing / max(log_odds.shape[1], 2)
    return (jax.nn.softplus(log_odds) - shares * log_odds).sum(1)


def cross_entropy(log_probs: jax.Array, ids: jax.Array, smoothing: float) -> Any:
    """For each row, minus the log of the probability of any right label.

    A row with no known label gets the others' mean, and so leaves the batch's loss as it is.
    """
    known = ids[:, 0] >= 0
    scores = jnp.take_along_axis(log_probs, jnp.maximum(ids, 0), axis=1)
    if ids.shape[1] > 1:
        scores = jax.nn.logsumexp(scores, axis=1, keepdims=True, where=(ids >= 0) | ~known[:, None])
    losses = -(1 - smoothing) * scores[:, 0] - smoothing * log_probs.mean(1)
    mean = jnp.sum(jnp.where(known, losses, 0)) / jnp.maximum(known.sum(), 1)
    return jnp.where(known, losses, jax.lax.stop_gradient(mean))


def _ids(targets: jax.Array | Weighted) -> jax.Array:
    return targets.ids if isinstance(targets, Weighted) else targets


def _flags(scores: jax.Array, ids: jax.Array) -> jax.Array:
    return (ids[:, :, None] == jnp.arange(scores.shape[1])).any(1)
