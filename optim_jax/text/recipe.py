"""From a run's settings to its engine."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from optim_jax.models.packing import BEGIN, END
from optim_jax.text.classifier import Classifier
from optim_jax.text.examples import InputError
from optim_jax.text.optimizer import build_optimizer, worker_axis
from optim_jax.text.settings import Settings
from optim_jax.training.engine import Engine
from optim_jax.training.metrics import accuracy_any


def build_engine(classifier: Classifier, settings: Settings, batches: int) -> Engine:
    """An engine that trains the classifier's network on epochs of that many ``batches``."""
    recipe = settings.training
    updates = recipe.epochs * batches // recipe.accumulate
    if not updates:
        raise InputError(f"--accumulate {recipe.accumulate} is more batches than the run has")
    return Engine(
        classifier._network[0],
        build_optimizer(settings, updates),
        criterion=partial(_cross_entropy, smoothing=recipe.label_smoothing),
        metrics={"accuracy": accuracy_any},
        l1=recipe.l1,
        l2=recipe.l2,
        noise=recipe.noise,
        clip_norm=recipe.clip_norm,
        frozen=recipe.freeze,
        lazy={"embed/embedding": _used_words} if recipe.lazy_embeddings else None,
        accumulate=recipe.accumulate,
        compute_dtype=jnp.bfloat16 if recipe.bfloat16 else None,
        nonfinite=recipe.nonfinite,
        workers=worker_axis(settings),
    )


def _used_words(batch: Any) -> tuple[jax.Array, Any]:
    """A packed batch lists its distinct words already. Those that stay zero need no row."""
    packed, *rest = batch
    places = jnp.arange(len(packed.words), dtype=packed.words.dtype)
    has_row = packed.words > END
    return jnp.where(has_row, packed.words, -1), (
        packed._replace(words=jnp.where(has_row, places, BEGIN)),
        *rest,
    )


def _cross_entropy(log_probs: jax.Array, ids: jax.Array, smoothing: float) -> Any:
    """Minus the log of the probability of any right label, over the rows that have one."""
    known = ids[:, 0] >= 0
    scores = jnp.take_along_axis(log_probs, jnp.maximum(ids, 0), axis=1)
    if ids.shape[1] > 1:
        scores = jax.nn.logsumexp(scores, axis=1, keepdims=True, where=(ids >= 0) | ~known[:, None])
    losses = -(1 - smoothing) * scores[:, 0] - smoothing * log_probs.mean(1)
    return jnp.sum(jnp.where(known, losses, 0)) / jnp.maximum(known.sum(), 1)
