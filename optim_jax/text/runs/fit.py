"""A whole training run, from settings to a finished run folder."""

import contextlib
import statistics
import time
import zlib
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from optim_jax._files import require_writable
from optim_jax.checkpoint.store import Store, locked
from optim_jax.data.examples import noting_memory
from optim_jax.data.splits import BLANK, Earlier, Splits, read_splits
from optim_jax.data.tables import Labelling
from optim_jax.distributed.processes import highest, is_first
from optim_jax.engine.records import prefixed
from optim_jax.errors import CheckpointError, InputError, Interrupted, OptionError, log
from optim_jax.parameter_server.cluster import import_ray, joined
from optim_jax.parameter_server.train import check_size
from optim_jax.text import saves
from optim_jax.text.classifier import Classifier
from optim_jax.text.encoder import load_encoder
from optim_jax.text.runs import trained_rows
from optim_jax.text.runs.calibrating import finished, needs_twins
from optim_jax.text.runs.folder import (
    RUNS,
    Manifest,
    as_data,
    check_claim,
    claim,
    draw_curves,
    finish,
    fixed,
)
from optim_jax.text.runs.origin import Origin, origin_of
from optim_jax.text.runs.presets import completed, optimizer_of
from optim_jax.text.runs.settings import Cluster, Output, Ray, Settings
from optim_jax.text.runs.task import Start, Task
from optim_jax.text.runs.trainers import EngineTrainer, RayTrainer, Trained, metric_of
from optim_jax.text.scoring import score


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


class Begun(NamedTuple):
    """What a run's checkpoint tells: its classifier, its origin, and the memory it started with."""

    classifier: Classifier
    origin: Origin
    earlier: trained_rows.Stored | None


def fit(settings: Settings, began: float | None = None, given: Collection[str] = ()) -> Fitted:
    """Train as ``settings`` say, of which the user chose those named in ``given``.

    ``began`` is when the clock started, by ``time.monotonic``.
    """
    began = time.monotonic() if began is None else began
    choice = optimizer_of(settings)
    output = settings.output
    choice.build(1)  # mistakes in the options show before any file is read
    _check_ray_options(settings)
    resumed = check_claim(settings)
    legacy = resumed is not None and resumed.legacy_reading
    begun = _begun(output, settings.training.epochs, given) if resumed else None
    if output.resume and begun is None:
        log.warning("%s has no checkpoint yet, so the run starts from its beginning", output.out)
    if is_first():
        require_writable(output.out or RUNS)
    task = read_task(settings, given, begun, legacy)
    if begun is None:
        settings = settled(settings, task, given)
    has_twins = needs_twins(task, settings.training, settings.on_ray)
    if has_twins and resumed and begun and (begun.earlier or resumed.settings.data.vectors):
        has_twins = _restore_start(task, output)
    # Everything that can be refused is, before the folder is touched.
    parts = task, choice, task.constrained(settings.training), output
    trainer = RayTrainer(*parts, settings.ray) if settings.on_ray else EngineTrainer(*parts)
    manifest = Manifest(settings, task.fingerprint, legacy)
    origin = origin_from(manifest, task).as_data()
    origin["inherits"] = task.splits.earlier is not BLANK
    _require_one_run(settings, task.fingerprint)

    cluster = joined(settings.ray.ray_address) if settings.on_ray else contextlib.nullcontext()
    with cluster, claim(manifest) as folder:
        if is_first():
            memory = trained_rows.memory_after(task.splits, settings, legacy)
            earlier = begun.earlier if begun else task.splits.earlier.as_data()
            trained_rows.write(folder, task.fingerprint, memory, earlier)
            if task.classifier.encoder is not None:
                saves.save_encoder(folder, task.classifier.encoder)
            if has_twins and not begun and (settings.training.init_from or settings.data.vectors):
                start = task.initial_params(settings.training.seed)
                saves.start_store(folder).save({"params": start}, {})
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
            run = trainer.train(folder, task.classifier.describe() | origin)
            twin = trainer.twin if has_twins else None
            classifier, scores = finished(task, settings.training, run.params, twin)
        except Interrupted as stop:
            raise Stopped(folder, stop.number) from None
        run.figures.update(prefixed("valid", scores))
        summary = _summarize(task, run, classifier, trainer.place, settings.parallel.workers)
        if not is_first():
            return Fitted(folder, task, classifier, summary)
        saves.save_model(
            folder, classifier.arrays(), classifier.describe() | origin, settings.on_ray
        )
        axes = "seconds" if settings.on_ray else "epoch", metric_of(classifier.model)
        draw_curves(run.history, *axes, folder / "curves.png")
        summary["wall_seconds"] = time.monotonic() - began
        finish(folder, summary)
    return Fitted(folder, task, classifier, summary)


def read_task(
    settings: Settings,
    given: Collection[str] = (),
    begun: Begun | None = None,
    legacy: bool = False,
) -> Task:
    """Read the files that ``settings`` names, of which the user chose those named in ``given``."""
    data = settings.data

    def read(earlier: Earlier) -> Splits:
        named = None if (earlier.weights or "").isdecimal() else earlier.weights
        labelling = Labelling(settings.model.multi_label, data.weight_column, named, legacy)
        sources = data.train, data.valid, data.test
        split = data.valid_fraction, settings.training.seed
        return read_splits(*sources, settings.files, labelling, *split, earlier)

    with noting_memory(f"preparing the texts of {data.train}"):
        return task_of(read, settings, given, begun)


def task_of(
    split: Callable[[Earlier], Splits],
    settings: Settings,
    given: Collection[str],
    begun: Begun | None = None,
) -> Task:
    """As :func:`read_task`, with the examples that ``split`` gives."""
    training = settings.training
    source = None
    earlier = Earlier()
    if begun is not None and begun.earlier is not None:
        origin = begun.origin
        recall = partial(trained_rows.restored, begun.earlier)
        earlier = Earlier(begun.earlier["labels"], origin.files, origin.weights, recall)
    elif begun is None and (run := training.init_from) is not None:
        source = Classifier.load(run)
        origin = origin_of(run)
        recall = partial(trained_rows.recalled, run, origin, source, training.drop_labels)
        earlier = Earlier(source.labels, origin.files, origin.weights, recall)
    splits = split(earlier)
    groups = settings.data, settings.files.encoding, settings.model, training
    start = Start(splits, *groups, given, begun.classifier if begun else None, source)
    workers = 1 if settings.on_ray else settings.parallel.workers  # Ray deals whole batches
    return Task(splits, start, training, workers)


def settled(settings: Settings, task: Task, given: Collection[str]) -> Settings:
    """The settings of a new run, with those that only its examples can decide."""
    if task.valid_batches is None and not {"patience", "keep_best"} & set(given):
        settings = settings.changed(patience=None, keep_best=False)  # they were an earlier model's
    return completed(settings, task.classifier.model, len(task.train.examples), given)


def origin_from(manifest: Manifest, task: Task) -> Origin:
    """The origin of the model that this run trains."""
    return Origin(
        settings=as_data(manifest)["settings"],
        fingerprint=manifest.fingerprint,
        legacy_reading=manifest.legacy_reading,
        rows=len(task.train.examples),
        files=task.splits.files,
        weights=task.splits.weights,
    )


def save_alone(
    folder: Path, classifier: Classifier, about: dict[str, Any], memory: trained_rows.Stored | None
) -> None:
    """Write a model that has no run. ``about`` has its origin."""
    require_writable(folder)
    with locked(folder):
        if classifier.encoder is not None:
            saves.save_encoder(folder, classifier.encoder)
        saves.save_model(folder, classifier.arrays(), classifier.describe() | about)
        if memory is None:
            (folder / saves.TRAINED_ROWS).unlink(missing_ok=True)
        else:
            trained_rows.write(folder, about["data"], memory)


def _restore_start(task: Task, output: Output) -> bool:
    """Give a resumed run its first weights back, if the folder has them."""
    assert output.out is not None
    try:
        saved = saves.start_store(output.out).read()
    except CheckpointError:
        return False
    task.start_from(saved.fill("params", task.classifier.shapes))
    return True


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


def _begun(output: Output, epochs: int, given: Collection[str]) -> Begun | None:
    assert output.out is not None
    store = Store(output.out / "checkpoints")
    number = store.to_resume(output.checkpoint)
    if number is None:
        return None
    data = store.load_with(lambda saved: saved.data, number)
    if data["epoch"] > epochs:
        raise InputError(f"the run has reached epoch {data['epoch']}; --epochs is less")
    for name in {"init_from", "vectors"}.intersection(given):
        log.info("--%s has no effect on a run that has begun", name.replace("_", "-"))
    log.info("resuming after step %d, in epoch %d", data["step"], data["epoch"])
    about = data["metadata"]
    classifier = _with_encoder(output.out, about)
    return Begun(classifier, Origin.from_data(about), _first_memory(output.out, about))


def _first_memory(folder: Path, description: dict[str, Any]) -> trained_rows.Stored | None:
    """The memory that a run took over from the model that it started from."""
    if not description.get("inherits"):
        return None
    memory = trained_rows.read(folder, description["data"], "earlier")
    if memory is None:
        raise InputError(
            f"{folder / saves.TRAINED_ROWS} is missing or damaged, and lists the earlier rows that "
            f"this run needs: restore it from a copy, or start a new run with --init-from {folder}"
        )
    return memory


def _with_encoder(folder: Path, description: dict[str, Any]) -> Classifier:
    """A checkpoint's classifier. If the folder has lost the encoder, that is loaded anew."""
    try:
        encoder = saves.stored_encoder(folder, description)
    except CheckpointError:
        log.warning("the encoder in %s is missing or damaged, and is loaded again", folder)
        name = description["model"]["encoder"]
        encoder = load_encoder(name)
        if encoder.fingerprint != description["encoder"]:
            raise InputError(
                f"{name} is no longer the encoder that the run began with: restore "
                f"{folder / 'model'} from a copy, or start again with --overwrite"
            ) from None
    return Classifier.from_description(description, encoder)


def _summarize(
    task: Task, run: Trained, classifier: Classifier, place: str, workers: int
) -> dict[str, Any]:
    speeds = [record["examples_per_second"] for record in run.history]
    tested = score(classifier, *task.test[1:]) if task.test else {}
    names = ("micro_f1", "macro_f1") if classifier.model.multi_label else ()
    unscored = {f"valid_{name}": None for name in ("accuracy", *names)}
    return {
        "train_examples": task.splits.rows_read,
        "rehearsed_examples": task.splits.rehearsed,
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
        "test_calibration_error": tested.get("calibration_error"),
        # The first epoch includes compilation.
        "examples_per_second": statistics.median(speeds[1:] or speeds),
    }
