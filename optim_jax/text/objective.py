"""The classifier's loss and accuracy, and the rows of its embedding table that a batch uses."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_jax.models.ensemble import Spelled, vote
from optim_jax.models.packing import BEGIN, END
from optim_jax.training.metrics import accuracy_any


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


def accuracy(log_probs: jax.Array, ids: jax.Array) -> jax.Array:
    """For each row, whether the likeliest label is one of its own."""
    return accuracy_any(vote(log_probs), ids)


def cross_entropy(log_probs: jax.Array, ids: jax.Array, smoothing: float) -> Any:
    """For each row, minus the log of the probability of any right label.

    A row with no known label gets the others' mean, and so leaves the batch's loss as it is.
    """
    if log_probs.ndim == 3:  # each member of an ensemble learns for itself
        return jax.vmap(cross_entropy, (1, None, None))(log_probs, ids, smoothing).mean(0)
    known = ids[:, 0] >= 0
    scores = jnp.take_along_axis(log_probs, jnp.maximum(ids, 0), axis=1)
    if ids.shape[1] > 1:
        scores = jax.nn.logsumexp(scores, axis=1, keepdims=True, where=(ids >= 0) | ~known[:, None])
    losses = -(1 - smoothing) * scores[:, 0] - smoothing * log_probs.mean(1)
    mean = jnp.sum(jnp.where(known, losses, 0)) / jnp.maximum(known.sum(), 1)
    return jnp.where(known, losses, jax.lax.stop_gradient(mean))
