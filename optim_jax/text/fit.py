"""A whole training run, from settings to a finished run folder."""

import contextlib
import dataclasses
import signal
import statistics
import time
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax

from optim_jax._paths import require_writable
from optim_jax.distributed.processes import highest, is_first
from optim_jax.errors import InputError, Interrupted, log
from optim_jax.parameter_server.cluster import joined
from optim_jax.text import folder as folders
from optim_jax.text.classifier import Classifier
from optim_jax.text.curves import draw_curves
from optim_jax.text.on_ray import RayTrainer, check_options
from optim_jax.text.optimizer import build_optimizer
from optim_jax.text.record import Record, fixed
from optim_jax.text.scoring import score
from optim_jax.text.settings import Settings
from optim_jax.text.task import Task
from optim_jax.text.trainer import EngineTrainer, Trained
from optim_jax.training.store import Store


class Stopped(Interrupted):
    """A signal stopped the run, and a checkpoint was saved."""

    def __init__(self, folder: Path, number: int) -> None:
        super().__init__(number)
        self.folder = folder


class Fitted(NamedTuple):
    folder: Path
    task: Task
    classifier: Classifier
    summary: dict[str, Any]


def fit(settings: Settings, began: float | None = None, given: Collection[str] = ()) -> Fitted:
    """Train as ``settings`` say, of which the user chose those named in ``given``.

    ``began`` is when the clock started, by ``time.monotonic``.
    """
    began = time.monotonic() if began is None else began
    build_optimizer(settings, 1)  # mistakes in the options show before any file is read
    check_options(settings)
    stored = _stored_classifier(settings, given)
    if is_first():
        require_writable(settings.output.out or folders.RUNS)
    task = Task(settings, stored, given)
    # Everything that can be refused is, before the folder is touched.
    trainer = RayTrainer(task) if settings.on_ray else EngineTrainer(task)
    _require_one_run(settings, task.fingerprint)

    cluster = joined(settings.ray.ray_address) if settings.on_ray else contextlib.nullcontext()
    with cluster, folders.claim(Record(task.settings, task.fingerprint)) as folder:
        highest(0)  # the other processes wait until the folder is ready
        log.info(
            "%s training and %s validation rows, %d labels, %s words, on %s. Run folder: %s",
            f"{len(task.train.examples):,}",
            f"{len(task.valid.examples):,}",
            len(task.classifier.labels),
            f"{len(task.classifier.vocabulary.words):,}",
            trainer.place,
            folder,
        )
        run = trainer.train(folder)
        if run.stopped in signal.Signals.__members__:
            raise Stopped(folder, signal.Signals[str(run.stopped)])
        classifier = dataclasses.replace(task.classifier, params=run.params)
        summary = _summarize(task, run, classifier, trainer.place)
        if not is_first():
            return Fitted(folder, task, classifier, summary)
        if not settings.on_ray:  # there, the tester's last snapshot is the model
            classifier._save(folder)
        draw_curves(run.history, "seconds" if settings.on_ray else "epoch", folder / "curves.png")
        summary["wall_seconds"] = time.monotonic() - began
        folders.finish(folder, summary)
    return Fitted(folder, task, classifier, summary)


def _require_one_run(settings: Settings, fingerprint: str) -> None:
    """Several processes must agree on all but their numbers and where their data lies."""
    shared = fixed(settings), settings.training.epochs, settings.training.patience
    code = zlib.crc32(repr((shared, settings.output.checkpoint_every, fingerprint)).encode()) >> 1
    if highest(code, -code) != [code, -code]:
        raise InputError("the processes were given different options or data")


def _stored_classifier(settings: Settings, given: Collection[str]) -> Classifier | None:
    output = settings.output
    if folders.check_claim(settings) is not None and output.out is not None:
        store = Store(output.out / "checkpoints")
        if store.numbers() or output.from_checkpoint is not None:
            data = store.load(output.from_checkpoint).data
            if data["epoch"] > settings.training.epochs:
                raise InputError(f"the run has reached epoch {data['epoch']}; --epochs is less")
            for name in {"init_from", "vectors"}.intersection(given):
                log.info("--%s has no effect on a run that has begun", name.replace("_", "-"))
            log.info("resuming after step %d, in epoch %d", data["step"], data["epoch"])
            return Classifier._from_description(data["metadata"])
    if output.resume:
        log.warning("%s has no checkpoint yet, so the run starts from its beginning", output.out)
    return None


def _summarize(task: Task, run: Trained, classifier: Classifier, place: str) -> dict[str, Any]:
    speeds = [record["examples_per_second"] for record in run.history]
    return {
        "train_examples": task.rows_read,
        "valid_examples": len(task.valid.examples),
        "test_examples": len(task.test.examples) if task.test else 0,
        "labels": classifier.labels,
        "words": len(classifier.vocabulary.words),
        "parameters": sum(w.size for w in jax.tree.leaves(classifier.params)),
        "device": place,
        "epochs": run.history[-1]["epoch"],
        "steps": run.steps,
        "skipped_steps": sum(record["skipped"] for record in run.history),
        "workers": task.settings.parallel.workers,
        "stopped": run.stopped,
        **run.figures,
        "test_accuracy": task.test and score(classifier, *task.test[1:])["accuracy"],
        # The first epoch includes compilation.
        "examples_per_second": statistics.median(speeds[1:] or speeds),
    }
