"""``train_on_ray``: its arguments, and setting up the actors for them."""

import contextlib
import os
import signal
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._signals import on_signals
from optim_jax._trees import PyTree, widen
from optim_jax.distributed.elementwise import is_elementwise
from optim_jax.distributed.exchange import Exchange
from optim_jax.errors import CheckpointError, ClusterError, OptionError
from optim_jax.parameter_server import cluster
from optim_jax.parameter_server.archive import Archive, part
from optim_jax.parameter_server.crew import Crew, Member, first_figures
from optim_jax.parameter_server.dealer import Dealer, Position
from optim_jax.parameter_server.driver import Driver, Pace, RayRun
from optim_jax.parameter_server.job import Job
from optim_jax.parameter_server.shard import Shard, split
from optim_jax.parameter_server.tester import Exam, Tester
from optim_jax.parameter_server.worker import Worker
from optim_jax.training.feed import Batches
from optim_jax.training.hooks.checkpoint import report_signal
from optim_jax.training.hooks.selection import sign_of
from optim_jax.training.store import Snapshot
from optim_jax.training.totals import Totals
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
    **options: Any,
) -> RayRun:
    """Train on a Ray cluster, where each worker pushes to a sharded server at its own pace.

    A dead worker's batches go to the others. The death of a shard, of the tester or of the last
    worker raises ``ConnectionError``. However the run ends, its actors end with it. Needs the
    extra ``ray``.

    Args:
        fn: The loss function or, with ``criterion=``, the model, as for :func:`make_train_step`.
        optimizer: One of :func:`on_workers`, :func:`on_server`, :func:`elastic`, :func:`downpour`,
            :func:`eamsgd` and :func:`diloco`. The last, and any that is ``synchronous``, waits
            for all workers at each sync. Workers' schedules follow the run's batches per worker.
        params: The initial weights.
        batches: As for ``Engine.train``. Each batch goes whole to one worker.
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
            With it, Ctrl-C, SIGTERM and SIGHUP save and stop.
        resume: True to carry on from the last checkpoint, if there is one, or a checkpoint's
            number. Without it, a folder that has a run is refused.
        checkpoint_seconds: The time between checkpoints.
        checkpoint_steps: The batches between them, instead of the time.
        metadata: JSON data to store in each checkpoint and snapshot.
        model_state: The model's initial state, such as batch statistics.
        seed: The source of dropout and noise, of which each worker draws its own.
        **options: Any other argument of :func:`make_train_step` but ``lazy``.
    """
    cluster.import_ray()
    if not isinstance(optimizer, Exchange):
        raise TypeError(
            "optimizer must be on_workers, on_server, elastic, downpour, eamsgd or diloco. To "
            "chain transformations, put the chain inside: on_workers(optax.chain(...))"
        )
    check_size(workers, shards)
    _checks.counting(epochs=epochs, patience=1 if patience is None else patience)
    _checks.counting(checkpoint_steps=1 if checkpoint_steps is None else checkpoint_steps)
    _checks.positive(test_seconds=test_seconds, checkpoint_seconds=checkpoint_seconds)
    if options.get("lazy"):
        raise ValueError("lazy updates do not go with workers, whose rows differ")
    if patience is not None and valid is None:
        raise ValueError("patience needs valid batches")
    if resume is not False and directory is None:
        raise ValueError("resume needs the run's directory")

    start = jax.device_get(jax.tree.map(jnp.asarray, (params, model_state, key_data(seed))))
    job = Job(fn, options, optimizer.rule, optimizer.synchronous, workers, *start)
    job.rule.check(workers, job.synchronous)
    shards = _usable(shards, job)
    scored = {name: list(x) for name, x in (("valid", valid), ("test", test)) if x is not None}
    exam = Exam(scored, metric, sign_of(metric, mode), patience)
    pace = Pace(test_seconds, checkpoint_seconds, checkpoint_steps)

    with contextlib.ExitStack() as cleanup:
        run, totals, archive, saved = RayRun(), Totals(), None, None
        if directory is not None:
            archive = Archive(directory, metadata, cleanup)
            saved = archive.open(resume)
            if (best := archive.best(job.params, job.model_state)) is not None:
                run._keep(best)
        data = {} if saved is None else saved.data
        if saved is not None:
            job = _restored(job, saved, shards, epochs)
            run.history, run.step = data["history"], data["step"]
            totals.load(data["totals"])
        run.workers = data.get("workers") or [first_figures(i) for i in range(workers)]
        dealer = Dealer(batches, epochs, Position(*data.get("position", ())))

        cleanup.enter_context(cluster.joined(address))
        members, servers, tester = _start(job, exam, shards, run, saved, cleanup)
        crew = Crew(members, servers, dealer, in_turn, data.get("turn", 0))
        seconds = data.get("seconds", 0.0)
        driver = Driver(run, job, crew, tester, archive, pace, on_record, seconds, totals)
        if archive is not None:
            archive.begin_log(run.history)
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
        if archive is not None and run.stopped in signal.Signals.__members__:
            report_signal(run.stopped, run.step, archive.directory)
    if not run.stopped and not any(worker["syncs"] for worker in run.workers):
        reason = "no worker had enough finite batches for an exchange"
        warnings.warn(f"the run ended with its weights untrained: {reason}", stacklevel=2)
    return run


def check_size(workers: int, shards: int) -> None:
    _checks.counting(workers=workers, shards=shards)
    if workers + shards > MAX_ACTORS:
        raise OptionError(f"workers and shards may number {MAX_ACTORS:,} together, at most")


def _usable(shards: int, job: Job) -> int:
    center = jax.tree.map(widen, job.pipeline().trainable(job.params))
    if shards == 1 or is_elementwise(job.rule.outer, center, split(center, shards)[0]):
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


def _start(
    job: Job,
    exam: Exam,
    shards: int,
    run: RayRun,
    saved: Snapshot | None,
    cleanup: contextlib.ExitStack,
) -> tuple[list[Member], list[Any], Any]:
    """The workers, the shards and the tester, ready for their first batch."""
    workers = cluster.launch(Worker, job.workers, cleanup, computes=True)
    servers = cluster.launch(Shard, shards, cleanup, computes=False)
    [tester] = cluster.launch(Tester, 1, cleanup, computes=False)
    shared = cluster.import_ray().put(job)
    calls = {
        f"worker {i}": worker.start.remote(shared, i, servers, part(saved, f"worker{i}"))
        for i, worker in enumerate(workers)
    }
    for i, ranges in enumerate(split(job.pipeline().trainable(job.params), shards)):
        own = part(saved, f"shard{i}")
        calls[f"server shard {i}"] = servers[i].start.remote(job.rule, ranges, own)
    calls["the tester"] = tester.start.remote(shared, exam, servers, run.best_record)
    members = []
    for worker, figures, place in zip(workers, run.workers, cluster.started(calls), strict=False):
        figures.update(place, alive=True)
        members.append(Member(worker, figures, job.model_state))
    return members, servers, tester
