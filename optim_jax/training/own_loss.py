"""The loss that an imported PyTorch model computes itself, as a loss function for the step."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optim_jax._sharding import automatically
from optim_jax._trees import PyTree
from optim_jax.pytorch.modules.forward import Forward
from optim_jax.pytorch.modules.graph import Scores
from optim_jax.training.measures import OWN_COUNT, Counts, Metric, over_batch


def own_loss(forward: Forward, metrics: Mapping[str, Metric]) -> Callable[..., Any]:
    """If the loss is a cross-entropy, its targets count as examples, and ``metrics`` get them."""

    def loss(
        params: PyTree, batch: PyTree, *, model_state: PyTree, key: Any, training: bool
    ) -> Any:
        results = forward.results(params, batch, model_state, key, training)
        if results.loss is None:
            raise ValueError(
                "the model returns no loss for this batch: give it its labels, or pass criterion="
            )
        if results.scores is None and metrics:
            raise ValueError("the model's loss is no cross-entropy, so metrics need a criterion")
        reported = {} if results.scores is None else _measured(results.scores, metrics)
        return (results.loss, reported), results.buffers

    return loss


def _measured(scores: Scores, metrics: Mapping[str, Metric]) -> dict[str, Any]:
    ignored = scores.ignore_index
    counts = scores.targets != ignored
    targets = jnp.where(counts, scores.targets, 0)
    weights = counts
    if scores.class_weights is not None:
        weights = counts * automatically(jnp.take, scores.class_weights, targets)
    reported: dict[str, Any] = {"examples": weights.sum()}
    for name, metric in metrics.items():
        value = metric(jnp.moveaxis(scores.logits, min(scores.logits.ndim - 1, 1), -1), targets)
        reported[name] = over_batch(value, counts, f"the metric {name!r}", ignored)
        if isinstance(value, jax.Array):
            reported[OWN_COUNT + name] = Counts(counts.sum(dtype=jnp.float32))
    return reported
