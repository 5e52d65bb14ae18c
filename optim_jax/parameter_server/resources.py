"""What the workers reserve of a cluster's processors and cards, and what the driver leaves them."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from optim_jax.errors import ClusterError

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class Share(NamedTuple):
    cpus: float = 0.0
    gpus: float = 0.0


def worker_share(nodes: Sequence[Mapping[str, float]], workers: int) -> Share:
    """What each worker reserves, so that all fit on the nodes whose resources these are.

    If any node has a GPU, all workers go to such nodes, and share those nodes' CPUs.
    """
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1]
    if with_gpus:
        on_a_card = math.ceil(workers / sum(int(node["GPU"]) for node in with_gpus))
        cpus = (_part(node.get("CPU", 0), on_a_card * int(node["GPU"])) for node in with_gpus)
        return Share(min(cpus), _part(1, on_a_card))
    if any(node.get("TPU") for node in nodes) and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise ClusterError(
            "this Ray cluster has TPUs, which workers on Ray cannot use. Train on a mesh, with "
            "--detect-cluster or oj.connect(), or set JAX_PLATFORMS=cpu to use its CPUs"
        )
    return Share(_part(sum(int(node.get("CPU", 0)) for node in nodes), workers))


def _part(units: float, users: int) -> float:
    """The most of one unit that each user can have. Ray splits no part over two units."""
    return math.floor(1e4 / math.ceil(users / int(units))) / 1e4 if units >= 1 else 0.0


def leave_gpus_to_workers() -> None:
    """Keep the driver from taking most of a card, as JAX does unless it is told not to."""
    os.environ.setdefault(PREALLOCATE, "false")  # it counts if JAX has not used a device yet
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" in os.environ:
        return
    for device in (device for device in jax.local_devices() if device.platform == "gpu"):
        memory = device.memory_stats() or {}
        if memory.get("pool_bytes", 0) > memory.get("bytes_limit", math.inf) / 2:
            raise ClusterError(
                f"this process holds most of the memory of {device}, which the workers need. Start "
                f"it with {PREALLOCATE}=false, or with JAX_PLATFORMS=cpu"
            )
