"""``train_on_ray``: its arguments, and setting up the actors for them."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._json import outline
from optim_jax._signals import on_signals
from optim_jax._trees import PyTree, widen
from optim_jax.checkpoint import settings
from optim_jax.checkpoint.store import Snapshot
from optim_jax.distributed.elementwise import is_elementwise
from optim_jax.distributed.exchange import Exchange
from optim_jax.engine.records import Monitor, report_signal, warn_if_untrained
from optim_jax.errors import CheckpointError, ClusterError, OptionError, log
from optim_jax.hooks.reports import write_records
from optim_jax.loaders.iterator import Batches
from optim_jax.metrics.totals import Totals
from optim_jax.parameter_server import cluster
from optim_jax.parameter_server.archive import Archive, part
from optim_jax.parameter_server.cluster import leave_gpus_to_workers
from optim_jax.parameter_server.driver import Driver, RayRun
from optim_jax.parameter_server.job import BatchQueue, Job, Position
from optim_jax.parameter_server.pool import WorkerHandle, WorkerPool, new_statistics
from optim_jax.parameter_server.shard import Shard, split
from optim_jax.parameter_server.tester import Evaluation, Tester
from optim_jax.parameter_server.worker import Worker
from optim_jax.step.options import UpdateOptions
from optim_jax.step.train_step import TrainStep, make_train_step
from optim_jax.transforms.noise import key_data

MAX_ACTORS = 1024


def train_on_ray(
    fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    params: optax.Params,
    batches: Batches,
    *,
    address: str | None = None,
    workers: int = 2,
    shards: int = 1,
    epochs: int = 1,
    in_turn: bool = False,
    valid: Iterable[PyTree] | None = None,
    test: Iterable[PyTree] | None = None,
    test_seconds: float = 10.0,
    metric: str = "valid_loss",
    mode: Literal["min", "max"] | None = None,
    patience: int | None = None,
    on_record: Callable[[RayRun], Any] | None = None,
    directory: str | os.PathLike[str] | None = None,
    resume: bool | int = False,
    checkpoint_seconds: float = 60.0,
    checkpoint_steps: int | None = None,
    metadata: dict[str, Any] | None = None,
    model_state: PyTree = None,
    seed: int | jax.Array = 0,
    allow_changes: bool = False,
    **options: Unpack[UpdateOptions],
) -> RayRun:
    """Train on a Ray cluster, where each worker pushes to a sharded server at its own pace.

    A dead worker's batches go to the others. The death of a shard, of the tester or of the last
    worker raises ``ConnectionError``. However the run ends, its actors end with it. Needs the
    extra ``ray``.

    Args:
        fn: The loss function or, with ``criterion=``, the model, as for :func:`make_train_step`.
        optimizer: One of :func:`on_workers`, :func:`on_server`, :func:`elastic`, :func:`downpour`,
            :func:`eamsgd` and :func:`diloco`. The last, and any that is ``synchronous``, waits
            for all workers at each sync. Workers' schedules follow the run's updates per worker.
        params: The initial weights.
        batches: As for ``Engine.train``. Each batch goes whole to one worker, and with
            ``accumulate`` so do all those of an update.
        address: ``HOST:PORT`` of a running cluster, or ``"auto"``. Leave it out after your own
            ``ray.init``. No cluster is ever started.
        workers: The number of workers.
        shards: The number of parts that the server has.
        epochs: The number of the last epoch.
        in_turn: Let one worker act at a time, in order. That is slow, but repeatable.
        valid: Batches on which the tester scores the centre, and chooses the best.
        test: Batches that it only scores.
        test_seconds: The time between tests. An epoch's end brings one too, if the tester is free.
        metric: What the best is chosen by.
        mode: Whether a low or a high ``metric`` is good. A loss or an accuracy needs none.
        patience: Stop when the best has stood for this many epochs.
        on_record: Called with the :class:`RayRun` after each test.
        directory: Holds ``checkpoints/``, the best centres in ``model/``, and ``metrics.jsonl``.
            With it, Ctrl-C, SIGTERM and SIGHUP save the run before they have their usual effect.
        resume: True to carry on from the last checkpoint, if there is one, or a checkpoint's
            number. Without it, a folder that has a run is refused.
        checkpoint_seconds: The time between checkpoints.
        checkpoint_steps: The updates between them, instead of the time.
        metadata: JSON data to store in each checkpoint and snapshot.
        model_state: The model's initial state, such as batch statistics.
        seed: The source of dropout and noise, of which each worker draws its own.
        allow_changes: Resume a run of another rule or model, if its arrays fit, or with other
            batches. A new rate, length or option applies without this, and is logged.
        **options: Any other argument of :func:`make_train_step` but ``lazy``, ``average``,
            ``loss_scale`` and ``adjustable_rate``.

    Returns:
        The finished :class:`RayRun`.
    """
    cluster.import_ray()
    if not isinstance(optimizer, Exchange):
        raise TypeError(
            "optimizer must be on_workers, on_server, elastic, downpour, eamsgd or diloco. To "
            "chain transformations, put the chain inside: on_workers(optax.chain(...))"
        )
    if optimizer.bits is not None or optimizer.fragments > 1:
        raise OptionError("diloco's bits and fragments work on a mesh, and not on Ray")
    check_size(workers, shards)
    _checks.counting(epochs=epochs, patience=_checks.optional(patience))
    _checks.counting(checkpoint_steps=_checks.optional(checkpoint_steps))
    _checks.positive(test_seconds=test_seconds, checkpoint_seconds=checkpoint_seconds)
    if options.get("lazy"):
        raise ValueError("lazy updates do not go with workers, whose rows differ")
    for name in filter(options.get, ("average", "loss_scale", "adjustable_rate")):
        raise ValueError(f"{name} does not work on Ray, whose checkpoints do not hold its state")
    if patience is not None and valid is None:
        raise ValueError("patience needs valid batches")
    if resume is not False and directory is None:
        raise ValueError("resume needs the run's directory")

    leave_gpus_to_workers()
    start = jax.device_get(jax.tree.map(jnp.asarray, (params, model_state, key_data(seed))))
    job = Job(fn, dict(options), optimizer.method, optimizer.synchronous, workers, *start)
    job.method.check(workers, job.synchronous)
    step = make_train_step(fn, optimizer, workers=workers, **options)  # as it would be on a mesh
    step.trainable(job.params)  # checks the options
    shards = _usable(shards, job)
    scored = {name: list(x) for name, x in (("valid", valid), ("test", test)) if x is not None}
    evaluation = Evaluation(scored, Monitor(metric, mode), patience)

    with contextlib.ExitStack() as cleanup:
        run = RayRun()
        totals = Totals()
        archive = None
        saved = None
        if directory is not None:
            archive = Archive(directory, metadata, checkpoint_seconds, checkpoint_steps, cleanup)
            saved = archive.open(resume)
            saved = saved and saved.for_resuming(step.accumulate)
            best = archive.best(job.params, job.model_state)
            if best is not None:
                run.best_record, run.best_params, run.best_model_state = best
        data = {} if saved is None else saved.data
        if saved is not None:
            job = _restored(job, saved, shards, epochs)
            run.history = data["history"]
            run.step = data["step"]
            totals.load(data["totals"])
        run.workers = data.get("workers") or [new_statistics(i) for i in range(workers)]
        queue = _queue(batches, epochs, workers, step.accumulate, data, allow_changes)
        job = job._replace(accumulates=step.accumulate > 1 or queue.position.round is not None)
        described = None
        if archive is not None:
            described, saved = _settings(step, job, queue, epochs, saved, allow_changes)

        cleanup.enter_context(cluster.joined(address))
        handles, servers, tester = _start(job, evaluation, shards, run, saved, cleanup)
        pool = WorkerPool(handles, servers, queue, in_turn, data.get("turn", 0))
        seconds = data.get("seconds", 0.0)
        driver = Driver(
            run, job, pool, tester, archive, test_seconds, on_record, seconds, totals, described
        )
        if archive is not None:
            write_records(archive.log_path, run.history)
            cleanup.enter_context(on_signals(driver.note_signal))
        try:
            driver.drive()
        except ConnectionError as error:
            if archive is None:
                raise
            raise ClusterError(
                f"{error}. What was saved in {directory} is intact: go on from its last checkpoint "
                "with resume=True, or --resume on the command line"
            ) from error
        if archive is not None:
            report_signal(run.stopped, run.step, archive.directory)
    if not run.stopped and not any(worker["syncs"] for worker in run.workers):
        warn_if_untrained("no worker had enough finite batches for an exchange")
    return run


def check_size(workers: int, shards: int) -> None:
    _checks.counting(workers=workers, shards=shards)
    if workers + shards > MAX_ACTORS:
        raise OptionError(f"workers and shards may number {MAX_ACTORS:,} together, at most")


def _usable(shards: int, job: Job) -> int:
    center = jax.tree.map(widen, job.trainable(job.params))
    if shards == 1 or is_elementwise(job.method.outer, center, split(center, shards)[0]):
        return shards
    warnings.warn("the server's optimizer is not elementwise, so it gets one shard", stacklevel=3)
    return 1


def _restored(job: Job, saved: Snapshot, shards: int, epochs: int) -> Job:
    """The job from the saved centre, where a worker that had died starts afresh."""
    had = len(saved.data["workers"]), saved.data["shards"]
    if had != (job.workers, shards):
        raise CheckpointError(f"the checkpoint is of {had[0]} worker(s) and {had[1]} shard(s)")
    if saved.data["epoch"] > epochs:
        raise ValueError(f"epochs={epochs}, but the run has reached epoch {saved.data['epoch']}")
    return job._replace(
        params=jax.device_get(saved.fill("weights", job.params)),
        model_state=jax.device_get(saved.fill("model_state", job.model_state)),
    )


def _queue(
    batches: Batches,
    epochs: int,
    workers: int,
    accumulate: int,
    saved: dict[str, Any],
    allow_changes: bool,
) -> BatchQueue:
    """The batches from the saved position on or, if that is lost and allowed, its whole epoch."""
    position = Position(*saved.get("position", ()))
    try:
        return BatchQueue(batches, epochs, position, workers, accumulate, saved.get("source"))
    except CheckpointError as error:
        if not allow_changes:
            error.add_note("On Ray, allow_changes=True takes the epoch again from its start")
            raise
    log.warning("the order of the batches is another, so epoch %d starts again", position.epoch)
    return BatchQueue(batches, epochs, Position(position.step, position.epoch), workers, accumulate)


def _settings(
    step: TrainStep,
    job: Job,
    queue: BatchQueue,
    epochs: int,
    saved: Snapshot | None,
    allow_changes: bool,
) -> tuple[settings.Settings, Snapshot | None]:
    """Describe the run, compare it with the saved one, and apply its new hyperparameters."""
    old = None if saved is None else saved.data.get("settings")
    first = queue.prepare()
    batch = old["batch"] if old else outline(first and first.batches[0])
    new = settings.describe(step.config, job.params, job.model_state, batch, epochs=epochs)
    if saved is None or old is None:
        return new, saved
    settings.report(settings.check(old, new, allow_changes))
    return new, settings.with_hyperparameters(saved, settings.new_hyperparameters(old, new))


def _start(
    job: Job,
    evaluation: Evaluation,
    shards: int,
    run: RayRun,
    saved: Snapshot | None,
    cleanup: contextlib.ExitStack,
) -> tuple[list[WorkerHandle], list[Any], Any]:
    """The workers, the shards and the tester, ready for their first batch."""
    workers = cluster.launch(Worker, job.workers, cleanup, computes=True)
    servers = cluster.launch(Shard, shards, cleanup, computes=False)
    [tester] = cluster.launch(Tester, 1, cleanup, computes=False)
    shared = cluster.import_ray().put(job)
    calls = {
        f"worker {i}": worker.start.remote(shared, i, servers, part(saved, f"worker{i}"))
        for i, worker in enumerate(workers)
    }
    for i, ranges in enumerate(split(job.trainable(job.params), shards)):
        own = part(saved, f"shard{i}")
        calls[f"server shard {i}"] = servers[i].start.remote(job.method, ranges, own)
    calls["the tester"] = tester.start.remote(shared, evaluation, servers, run.best_record)
    for statistics, place in zip(run.workers, cluster.started(calls), strict=False):
        statistics.update(place, alive=True)
    pairs = zip(workers, run.workers, strict=True)
    return [WorkerHandle(*pair, job.model_state) for pair in pairs], servers, tester
