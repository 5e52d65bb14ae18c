"""Several processes, on one host or many, through ``jax.distributed``."""

import contextlib
import ipaddress
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from optim_jax.errors import OptionError

_HEARTBEAT_SECONDS = 10


def connect(
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    *,
    cpu_devices: int | None = None,
) -> None:
    """Join this process to the others. Call it before anything else uses JAX's devices.

    It differs from ``jax.distributed.initialize`` in what it makes safe: a lost process is noticed
    within seconds, SIGTERM reaches your handlers, a coordinator on loopback listens only there,
    and the environment is searched for a cluster only if you give no address.

    Args:
        coordinator: ``host:port`` of process 0. Without it, JAX detects a Slurm, MPI, Kubernetes
            or TPU cluster.
        processes: How many there are.
        process_id: This one's number, from 0.
        cpu_devices: How many workers this process runs, if it computes on the CPU.
    """
    options: dict[str, Any] = {}
    if (coordinator, processes, process_id) != (None, None, None):
        host, _, port = (coordinator or "").rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise OptionError(f"coordinator must be HOST:PORT, got {coordinator!r}")
        if processes is None or process_id is None or not 0 <= process_id < processes:
            raise OptionError(
                "a coordinator needs the number of processes, and a process id from 0 to one less"
            )
        coordinator = f"127.0.0.1:{port}" if host == "localhost" else coordinator
        options["cluster_detection_method"] = "deactivate"
        if _is_loopback(host):
            options["coordinator_bind_address"] = coordinator
    if cpu_devices is not None:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=60,
        **options,
    )


def is_first() -> bool:
    """Whether this is the process that writes files and reports."""
    return jax.process_index() == 0


def highest(*values: int) -> list[int]:
    """The highest of each value over all processes. All must call it, and it waits for all."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def from_each(data: Any) -> list[Any]:
    """Every process's JSON data, in their order. All must call this together."""
    if jax.process_count() == 1:
        return [data]
    text = json.dumps(data).encode()
    padded = np.frombuffer(text.ljust(highest(len(text))[0]), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


@contextlib.contextmanager
def failing_together(otherwise: Exception) -> Iterator[None]:
    """Wait for all processes at the block's end, and raise ``otherwise`` if another failed."""
    try:
        yield
    except Exception:
        highest(1)
        raise
    if highest(0)[0]:
        raise otherwise


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
