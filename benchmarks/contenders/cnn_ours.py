"""The text CNN as ``optim-jax train --preset original --clip-norm 5`` runs it."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.racing.harness import Work
from benchmarks.racing.workload import CLIP, Workload
from optim_jax import Engine, TrainState
from optim_jax.text import Classifier
from optim_jax.text.batches import Batcher
from optim_jax.text.runs.presets import optimizer_of, preset
from optim_jax.text.runs.trainers import build_engine
from optim_jax.text.vocabulary import Corpus, Vocabulary


def classifier_of(load: Workload) -> Classifier:
    labels = [str(i) for i in range(load.labels.max() + 1)]
    words = Vocabulary([f"w{i}" for i in range(3, load.vocabulary)])
    return Classifier(labels, words, preset("original").model, 1000, jax.device_put(load.weights()))


def prepare(load: Workload, *, lazy: bool = False) -> tuple[Engine, TrainState, Batcher]:
    starts = np.cumsum([0, *map(len, load.rows)])
    corpus = Corpus(np.concatenate(load.rows), starts, 0)
    batcher = Batcher(corpus, load.labels[:, None], load.batch_size, width=2, seed=0)
    settings = preset("original").changed(
        clip_norm=CLIP, bfloat16=load.bfloat16, lazy_embeddings=lazy
    )
    classifier = classifier_of(load)
    engine = build_engine(classifier, optimizer_of(settings), settings.training, len(batcher))
    return engine, engine.step.init(classifier.params), batcher


def train(load: Workload, *, bare: bool = False, lazy: bool = False) -> Work:
    """Epochs through the engine or, if ``bare``, in a plain loop over the compiled step."""
    (engine, state, batcher), epochs = prepare(load, lazy=lazy), itertools.count(1)

    def loop(batches: Any) -> float:
        nonlocal state
        for batch in batches:
            state, metrics = engine.step.jitted(state, batch)
        return float(metrics["loss"])

    def through_engine() -> None:
        nonlocal state
        state = engine.train(state, batcher.epoch, epochs=next(epochs)).state

    run: Callable[[], object] = through_engine
    if bare:
        run = lambda: loop(batcher.epoch(next(epochs)))  # noqa: E731
    return Work(run, lambda: loop(map(batcher.batch, load.probes())))


def predict(load: Workload) -> Work:
    """From strings, so that tokenizing is timed too; the peers start from ids."""
    classifier = classifier_of(load)
    texts = [" ".join(f"w{i}" for i in row[1:-1]) for row in load.rows]

    def run() -> float:
        return float(np.log(classifier.probabilities(texts).max(1)).mean())

    return Work(run, run)
