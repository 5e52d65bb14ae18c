"""Joining a Ray cluster, and placing, starting, calling and ending actors on it."""

import contextlib
import logging
import math
import os
import socket
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from optim_jax.errors import ClusterError, ClusterTimeout, MissingExtraError, OptionError

_CONNECT_SECONDS = 10
_START_SECONDS = 300
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def import_ray() -> Any:
    # Under `uv run`, Ray would upload the working folder and start workers by a relative path. It
    # reads this switch when it is imported.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        import ray
    except ImportError as error:
        raise MissingExtraError.naming("training on Ray", "ray") from error
    return ray


@contextlib.contextmanager
def joined(address: str | None) -> Iterator[None]:
    """Join the cluster at ``address``, or without one use that which the process has joined."""
    ray = import_ray()
    if ray.is_initialized():
        if address is not None:
            raise ValueError("this process has joined a Ray cluster already: leave out address")
        yield
        return
    _require_cluster(address)
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise ClusterError(str(error)) from error
    try:
        yield
    finally:
        ray.shutdown()


def _require_cluster(address: str | None) -> None:
    """Given "local" or nothing, Ray would start a cluster. At a dead address it tries for long."""
    if address == "auto" and (address := os.environ.get("RAY_ADDRESS") or "auto") == "auto":
        return  # Ray then looks for one on this machine, and fails at once without
    try:
        url = urllib.parse.urlsplit(f"//{address}")
        host = url.hostname
        port = url.port
    except ValueError:
        host = port = None
    if not host or not port or url.path:
        raise OptionError(
            f"the address of a running Ray cluster is HOST:PORT or 'auto', got {address!r}. "
            "optim-jax never starts one: use `ray start --head`"
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ClusterError(f"no Ray cluster answers at {address}: {error}") from None


def launch(kind: type, count: int, cleanup: contextlib.ExitStack, *, computes: bool) -> list[Any]:
    """Start actors that end with ``cleanup``. Those that compute reserve a share of the cluster."""
    ray = import_ray()
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    share = worker_share(nodes, count) if computes else Share()
    variables = {"JAX_ENABLE_X64": str(int(jax.config.values["jax_enable_x64"]))}
    if share.gpus:
        variables[PREALLOCATE] = "false"  # workers may share a card
    else:
        variables["JAX_PLATFORMS"] = "cpu"
    # Ray could restart a dead actor, but would do so with its first state, and in silence.
    actor = ray.remote(
        num_cpus=share.cpus,
        num_gpus=share.gpus,
        max_restarts=0,
        scheduling_strategy="SPREAD",
        runtime_env={"env_vars": variables},
    )(kind)
    actors = [actor.remote() for _ in range(count)]
    for one in actors:
        cleanup.callback(ray.kill, one)
    return actors


def started(calls: Mapping[str, Any]) -> list[Any]:
    """:func:`results` of actors' first calls, which wait for room on the cluster."""
    _, late = import_ray().wait([*calls.values()], num_returns=len(calls), timeout=_START_SECONDS)
    if late:
        name = next(name for name, call in calls.items() if call in late)
        raise ClusterTimeout(
            f"{name} did not start in {_START_SECONDS} s: is the Ray cluster full?"
        )
    return results(calls)


def results(calls: Mapping[str, Any]) -> list[Any]:
    """Wait for calls, given by their actors' names. A dead actor is a ``ConnectionError``."""
    values = []
    for name, call in calls.items():
        try:
            values.append(result(call))
        except Died as error:
            raise ClusterError(f"{name} died ({error})") from error.__cause__
    return values


class Died(Exception):
    """The actor that was called is gone."""


def result(call: Any) -> Any:
    """Wait for a call. What the actor raised is raised here, with its own type and message."""
    ray = import_ray()
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise Died(type(error).__name__) from error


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
