"""Joining a run of several processes, and leaving it when it breaks."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

import jax

from optim_jax.distributed.processes import connect
from optim_jax.text.examples import InputError, log
from optim_jax.text.settings import Cluster, Settings

_LOST_PEER = re.compile(r"gloo|nccl|coordination service|heartbeat|UNAVAILABLE", re.IGNORECASE)


@contextlib.contextmanager
def joined(settings: Settings) -> Iterator[None]:
    """Connect if the options ask for it."""
    cluster, workers = settings.cluster, settings.parallel.workers
    if settings.on_ray:
        jax.config.update("jax_platforms", "cpu")  # the accelerators are the workers'
    if settings.on_ray or cluster == Cluster():
        yield
        return
    if cluster.detect_cluster != (cluster.coordinator is None):
        raise InputError("give --coordinator, --processes and --process-id, or --detect-cluster")
    if settings.output.out is None:
        raise InputError("several processes need --out, a folder that they all see")
    each = None
    if cluster.processes is not None and cluster.processes > 0:
        each, left = divmod(workers, cluster.processes)
        if left:
            raise InputError(f"--workers must be a multiple of --processes, {cluster.processes}")
    connect(cluster.coordinator, cluster.processes, cluster.process_id, cpu_devices=each)
    try:
        yield
    except (ValueError, OSError, FloatingPointError, jax.errors.JaxRuntimeError) as error:
        if _LOST_PEER.search(str(error)):
            log.error("another process has died. Start all of them again with --resume")
        else:
            log.error("%s", error)
        sys.stdout.flush()
        os._exit(1)  # an orderly exit would wait for processes that will never come
