"""Joining a run of several processes, and leaving it when it breaks."""

import contextlib
import os
import traceback
from collections.abc import Iterator

import jax

from optim_jax.cli import output, process
from optim_jax.distributed.processes import connect
from optim_jax.errors import OptionError, log
from optim_jax.text.runs.settings import Cluster, Settings

_FAILED_COLLECTIVE = jax.errors.JaxRuntimeError, ValueError  # JAX raises either


@contextlib.contextmanager
def joined(settings: Settings) -> Iterator[None]:
    """Connect if the options ask for it."""
    cluster = settings.cluster
    workers = settings.parallel.workers
    if settings.on_ray:
        jax.config.update("jax_platforms", "cpu")  # the accelerators are the workers'
    if settings.on_ray or cluster == Cluster():
        yield
        return
    if cluster.detect_cluster != (cluster.coordinator is None):
        raise OptionError("give --coordinator, --processes and --process-id, or --detect-cluster")
    if settings.output.out is None:
        raise OptionError("several processes need --out, a folder that they all see")
    each = None
    if cluster.processes is not None and cluster.processes > 0:
        each, left = divmod(workers, cluster.processes)
        if left:
            raise OptionError(f"--workers must be a multiple of --processes, {cluster.processes}")
    connect(cluster.coordinator, cluster.processes, cluster.process_id, cpu_devices=each)
    try:
        yield
    except Exception as error:
        status = output.report(error)
        if status is None and type(error) in _FAILED_COLLECTIVE:
            log.error("%s", error)
            log.error("if another process has died, start them all again with --resume")
        elif status is None:
            traceback.print_exc()
        process.flush_output()
        os._exit(status or 1)  # an orderly exit would wait for processes that will never come
