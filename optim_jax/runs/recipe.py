"""From a run's settings to its engine."""

from functools import partial
from typing import Any

import jax.numpy as jnp

from optim_jax.runs.optimizer import OptimizerChoice
from optim_jax.runs.settings import Training
from optim_jax.text import objective
from optim_jax.text.architecture import Model
from optim_jax.text.classifier import Classifier
from optim_jax.training.engine import Engine

CHECKPOINT_SECONDS = 30


def build_engine(
    classifier: Classifier, choice: OptimizerChoice, training: Training, batches: int
) -> Engine:
    """Build an engine that trains the classifier's network on epochs of that many ``batches``."""
    optimizer = choice.build(count_updates(training, batches))
    options = step_options(training, classifier.model)
    return Engine(classifier.network, optimizer, workers=choice.workers, **options)


def metric_of(model: Model) -> str:
    """The name of the metric that is shown, and by which the best epoch is chosen."""
    return "f1" if model.multi_label else "accuracy"


def count_updates(training: Training, batches: int) -> int:
    """Count the updates of a worker that takes that many ``batches`` in each epoch."""
    return training.epochs * -(-batches // training.accumulate)


def step_options(training: Training, model: Model) -> dict[str, Any]:
    """Return the arguments of ``make_train_step`` that the recipe decides."""
    smoothing, multi_label = training.label_smoothing, model.multi_label
    fixed = ["standardize"] * bool(model.encoder) + ["pretrained"] * model.fine_tune
    return {
        "criterion": partial(objective.criterion, smoothing=smoothing, multi_label=multi_label),
        "metrics": {metric_of(model): objective.F1 if multi_label else objective.accuracy},
        "l1": training.l1,
        "l2": training.l2,
        "noise": training.noise,
        "clip_norm": training.clip_norm,
        "frozen": (*training.freeze, *fixed),
        "lazy": {"embed/embedding": objective.used_rows} if training.lazy_embeddings else None,
        "accumulate": training.accumulate,
        "compute_dtype": jnp.bfloat16 if training.bfloat16 else None,
        "nonfinite": training.nonfinite,
    }
