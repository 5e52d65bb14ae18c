"""A whole training run, from settings to a finished run folder."""

import contextlib
import dataclasses
import statistics
import time
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax

from optim_jax._files import require_writable
from optim_jax.data.examples import noting_memory
from optim_jax.data.options import Labelling
from optim_jax.data.splits import Splits, read_splits
from optim_jax.distributed.processes import highest, is_first
from optim_jax.errors import CheckpointError, InputError, Interrupted, OptionError, log
from optim_jax.parameter_server.cluster import import_ray, joined
from optim_jax.parameter_server.train import check_size
from optim_jax.runs import folder as folders
from optim_jax.runs import saves
from optim_jax.runs.curves import draw_curves
from optim_jax.runs.manifest import Manifest, as_data, fixed
from optim_jax.runs.on_ray import RayTrainer
from optim_jax.runs.presets import completed, optimizer_of
from optim_jax.runs.recipe import metric_of
from optim_jax.runs.settings import Cluster, Ray, Settings
from optim_jax.runs.start import Start
from optim_jax.runs.task import Task
from optim_jax.runs.trainer import EngineTrainer, Trained
from optim_jax.text.classifier import Classifier
from optim_jax.text.pretrained import load_encoder
from optim_jax.text.scoring import score
from optim_jax.training.policy import checkpoint_to_resume, prefixed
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
    choice, output = optimizer_of(settings), settings.output
    choice.build(1)  # mistakes in the options show before any file is read
    _check_ray_options(settings)
    stored = _stored_classifier(settings, given)
    if is_first():
        require_writable(output.out or folders.RUNS)
    task = read_task(settings, given, stored)
    if stored is None:
        settings = completed(settings, task.classifier.model, len(task.train.examples), given)
    # Everything that can be refused is, before the folder is touched.
    parts = task, choice, settings.training, output
    trainer = RayTrainer(*parts, settings.ray) if settings.on_ray else EngineTrainer(*parts)
    manifest = Manifest(settings, task.fingerprint)
    _require_one_run(settings, task.fingerprint)

    cluster = joined(settings.ray.ray_address) if settings.on_ray else contextlib.nullcontext()
    with cluster, folders.claim(manifest) as folder:
        if task.classifier.encoder is not None and is_first():
            saves.save_encoder(folder, task.classifier.encoder)
        highest(0)  # the other processes wait until the folder is ready
        log.info(
            "%s training and %s validation rows, %d labels, %s, on %s. Run folder: %s",
            f"{len(task.train.examples):,}",
            f"{len(task.valid.examples):,}",
            len(task.classifier.labels),
            settings.model.encoder or f"{len(task.classifier.vocabulary.words):,} words",
            trainer.place,
            folder,
        )
        try:
            run = trainer.train(folder, task.classifier.describe() | as_data(manifest))
        except Interrupted as stop:
            raise Stopped(folder, stop.number) from None
        classifier, scores = task.trained(run.params)
        run.figures.update(prefixed("valid", scores))
        summary = _summarize(task, run, classifier, trainer.place, settings.parallel.workers)
        if not is_first():
            return Fitted(folder, task, classifier, summary)
        if classifier.thresholds or not settings.on_ray:  # there, the tester has saved the rest
            saves.save_model(folder, run.params, classifier.describe(), settings.on_ray)
        axes = "seconds" if settings.on_ray else "epoch", metric_of(classifier.model)
        draw_curves(run.history, *axes, folder / "curves.png")
        summary["wall_seconds"] = time.monotonic() - began
        folders.finish(folder, summary)
    return Fitted(folder, task, classifier, summary)


def read_task(
    settings: Settings, given: Collection[str] = (), stored: Classifier | None = None
) -> Task:
    """Read the files that ``settings`` names. The other arguments are those of ``Start``."""
    data = settings.data
    labelling = Labelling(settings.model.multi_label, data.weight_column)
    with noting_memory(f"preparing the texts of {data.train}"):
        sources = data.train, data.valid, data.test
        split = data.valid_fraction, settings.training.seed
        splits = read_splits(*sources, settings.files, labelling, *split)
        return task_of(splits, settings, given, stored)


def task_of(
    splits: Splits, settings: Settings, given: Collection[str], stored: Classifier | None = None
) -> Task:
    """As :func:`read_task`, for examples that are at hand."""
    workers = 1 if settings.on_ray else settings.parallel.workers  # Ray deals whole batches
    groups = settings.data, settings.files.encoding, settings.model, settings.training
    return Task(splits, Start(splits, *groups, given, stored), settings.training, workers)


def _check_ray_options(settings: Settings) -> None:
    if settings.ray.ray_address is None:
        if settings.ray != Ray():
            raise OptionError("--shards, --test-seconds and a run on Ray need --ray-address")
        return
    import_ray()
    obstacles = {
        "--coordinator or --detect-cluster": settings.cluster != Cluster(),
        "--lazy-embeddings": settings.training.lazy_embeddings,
        "--tensorboard": settings.output.tensorboard,
    }
    if found := [option for option, given in obstacles.items() if given]:
        raise OptionError(f"--ray-address does not go with {found[0]}")
    check_size(settings.parallel.workers, settings.ray.shards or 1)


def _require_one_run(settings: Settings, fingerprint: str) -> None:
    """Several processes must agree on all but their numbers and where their data lies."""
    shared = fixed(settings), settings.training.epochs, settings.training.patience
    code = zlib.crc32(repr((shared, settings.output.checkpoint_every, fingerprint)).encode()) >> 1
    if highest(code, -code) != [code, -code]:
        raise InputError("the processes were given different options or data")


def _stored_classifier(settings: Settings, given: Collection[str]) -> Classifier | None:
    output = settings.output
    folder = output.out if folders.check_claim(settings) else None
    store = folder and Store(folder / "checkpoints")
    if folder and store and (number := checkpoint_to_resume(store, output.checkpoint)) is not None:
        data = store.load_with(lambda saved: saved.data, number)
        if data["epoch"] > settings.training.epochs:
            raise InputError(f"the run has reached epoch {data['epoch']}; --epochs is less")
        for name in {"init_from", "vectors"}.intersection(given):
            log.info("--%s has no effect on a run that has begun", name.replace("_", "-"))
        log.info("resuming after step %d, in epoch %d", data["step"], data["epoch"])
        return _with_encoder(folder, data["metadata"])
    if output.resume:
        log.warning("%s has no checkpoint yet, so the run starts from its beginning", output.out)
    return None


def _with_encoder(folder: Path, description: dict[str, Any]) -> Classifier:
    """A checkpoint's classifier. If the folder has lost the encoder, that is loaded anew."""
    classifier = Classifier.from_description(description)
    try:
        encoder = saves.stored_encoder(folder, description)
    except CheckpointError:
        log.warning("the encoder in %s is missing or damaged, and is loaded again", folder)
        encoder = load_encoder(name := str(classifier.model.encoder))
        if encoder.fingerprint != description["encoder"]:
            raise InputError(
                f"{name} is no longer the encoder that the run began with: restore "
                f"{folder / 'model'} from a copy, or start again with --overwrite"
            ) from None
    return dataclasses.replace(classifier, encoder=encoder)


def _summarize(
    task: Task, run: Trained, classifier: Classifier, place: str, workers: int
) -> dict[str, Any]:
    speeds = [record["examples_per_second"] for record in run.history]
    tested = score(classifier, *task.test[1:]) if task.test else {}
    names = ("micro_f1", "macro_f1") if classifier.model.multi_label else ()
    unscored = {f"valid_{name}": None for name in ("accuracy", *names)}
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
        "workers": workers,
        "stopped": run.stopped,
        **unscored | run.figures,
        **{f"test_{name}": tested.get(name) for name in ("accuracy", *names)},
        # The first epoch includes compilation.
        "examples_per_second": statistics.median(speeds[1:] or speeds),
    }
