"""From a run's settings to its engine."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from optim_jax.errors import InputError
from optim_jax.models.ensemble import Spelled, vote
from optim_jax.models.packing import BEGIN, END
from optim_jax.text.classifier import Classifier
from optim_jax.text.optimizer import build_optimizer, worker_axis
from optim_jax.text.settings import Settings
from optim_jax.training.engine import Engine
from optim_jax.training.metrics import accuracy_any


def build_engine(classifier: Classifier, settings: Settings, batches: int) -> Engine:
    """An engine that trains the classifier's network on epochs of that many ``batches``."""
    return Engine(
        classifier._network[0],
        build_optimizer(settings, count_updates(settings, batches)),
        workers=worker_axis(settings),
        **step_options(settings),
    )


def count_updates(settings: Settings, batches: int) -> int:
    """The updates of a worker that takes that many ``batches`` in each epoch."""
    recipe = settings.training
    if not (updates := recipe.epochs * batches // recipe.accumulate):
        raise InputError(f"--accumulate {recipe.accumulate} is more batches than the run has")
    return updates


def step_options(settings: Settings) -> dict[str, Any]:
    """The arguments of ``make_train_step``, but for the network, the optimizer and the workers."""
    recipe = settings.training
    return {
        "criterion": partial(_cross_entropy, smoothing=recipe.label_smoothing),
        "metrics": {"accuracy": _accuracy},
        "l1": recipe.l1,
        "l2": recipe.l2,
        "noise": recipe.noise,
        "clip_norm": recipe.clip_norm,
        "frozen": recipe.freeze,
        "lazy": {"embed/embedding": _used_rows} if recipe.lazy_embeddings else None,
        "accumulate": recipe.accumulate,
        "compute_dtype": jnp.bfloat16 if recipe.bfloat16 else None,
        "nonfinite": recipe.nonfinite,
    }


def _used_rows(batch: Any) -> tuple[jax.Array, Any]:
    """A packed batch lists its distinct words already. Those that stay zero need no row."""
    inputs, *rest = batch
    if isinstance(inputs, Spelled):  # its words share pieces; the reserved rows sort first
        rows, places = jnp.unique(
            inputs.rows, return_inverse=True, size=inputs.rows.size, fill_value=BEGIN
        )
        return jnp.where(rows > END, rows, -1), (inputs._replace(rows=places), *rest)
    has_row = inputs.words > END
    places = jnp.where(has_row, jnp.arange(len(has_row), dtype=inputs.words.dtype), BEGIN)
    return jnp.where(has_row, inputs.words, -1), (inputs._replace(words=places), *rest)


def _accuracy(log_probs: jax.Array, ids: jax.Array) -> jax.Array:
    return accuracy_any(vote(log_probs), ids)


def _cross_entropy(log_probs: jax.Array, ids: jax.Array, smoothing: float) -> Any:
    """For each row, minus the log of the probability of any right label.

    A row with no known label gets the others' mean, and so leaves the batch's loss as it is.
    """
    if log_probs.ndim == 3:  # each member of an ensemble learns for itself
        return jax.vmap(_cross_entropy, (1, None, None))(log_probs, ids, smoothing).mean(0)
    known = ids[:, 0] >= 0
    scores = jnp.take_along_axis(log_probs, jnp.maximum(ids, 0), axis=1)
    if ids.shape[1] > 1:
        scores = jax.nn.logsumexp(scores, axis=1, keepdims=True, where=(ids >= 0) | ~known[:, None])
    losses = -(1 - smoothing) * scores[:, 0] - smoothing * log_probs.mean(1)
    mean = jnp.sum(jnp.where(known, losses, 0)) / jnp.maximum(known.sum(), 1)
    return jnp.where(known, losses, jax.lax.stop_gradient(mean))
