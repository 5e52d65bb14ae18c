"""Bringing a save of an earlier format to the current one."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from optim_jax.errors import log
from optim_jax.training.snapshot import Kind, Snapshot


def current(header: dict[str, Any], arrays: dict[str, Any]) -> Snapshot:
    """The snapshot of a save. To go on with its run, :func:`counting_updates` must follow."""
    if header["format"] < 3:
        arrays = _with_accumulated_examples(arrays)
    kind = header["kind"] if header["format"] >= 5 else _kind(arrays, header["data"])
    return Snapshot(arrays, header["data"], kind)


def counting_updates(saved: Snapshot, accumulate: int) -> Snapshot:
    """Before format 5, the steps of a run that accumulated were batches. Make them updates.

    ``accumulate`` is taken for the saved run's, unless the optimizer's count tells otherwise.
    """
    owners = [x for x in _accumulating(saved.arrays) if not saved.part(_counter(x), "")]
    if not owners:
        return saved
    if saved.kind == "engine":
        accumulate = _batches_to_an_update(saved, accumulate)
    arrays = dict(saved.arrays)
    for owner in owners:
        batches = arrays[_counter(owner)] = np.asarray(arrays[f"{owner}/step"])
        waiting = np.asarray(arrays[f"{owner}/accumulated/batches"])
        arrays[f"{owner}/step"] = np.asarray((batches - waiting) // accumulate)
    data = dict(saved.data)
    if saved.kind == "engine":
        data["step"] = int(arrays["state/step"].min())
    else:
        data["step"] //= accumulate
        data["position"] = [data["step"], *data["position"][1:]]

    def updates(batches: int) -> int:
        return min(batches // accumulate, data["step"])

    data["history"] = [record | {"step": updates(record["step"])} for record in data["history"]]
    if data.get("best_step") is not None:
        data["best_step"] = updates(data["best_step"])
    log.warning(
        "the checkpoint is of an earlier release, whose step %d is step %d now that steps count "
        "updates. From here on, each epoch ends with an update for its remaining batches",
        saved.data["step"],
        data["step"],
    )
    return saved._replace(arrays=arrays, data=data)


def _batches_to_an_update(saved: Snapshot, accumulate: int) -> int:
    def first(path: str) -> int:
        return int(np.asarray(saved.arrays[path]).flat[0])

    taken = first("state/step") - first("state/accumulated/batches") - first("state/skipped")
    paths = [x for x in saved.part("state/opt_state", "state/opt_state") if x.endswith("/count")]
    updates = first(paths[0]) if paths else 0
    if not updates or (taken % updates and accumulate > 1):
        return accumulate
    return max(round(taken / updates), 1)


def _accumulating(arrays: dict[str, Any]) -> list[str]:
    """The names of the training states that accumulate: the engine's, or those of Ray's workers."""
    owners = (x.partition("/")[0] for x in arrays if x.partition("/")[2] == "accumulated/batches")
    return [owner for owner in owners if f"{owner}/fault/step" in arrays]


def _counter(owner: str) -> str:
    return f"{owner}/accumulated/run_batches"


def _kind(arrays: dict[str, Any], data: dict[str, Any]) -> Kind:
    if "state/step" in arrays:
        return "engine"
    return "ray" if "shards" in data else "model"


def _with_accumulated_examples(arrays: dict[str, Any]) -> dict[str, Any]:
    """The weight -1 counts each batch as the next one."""
    added = {}
    for owner in _accumulating(arrays):
        batches = arrays[f"{owner}/accumulated/batches"]
        added[f"{owner}/accumulated/examples"] = np.where(batches, -1, 0).astype("f4")
        added[f"{owner}/accumulated/loss"] = np.zeros(batches.shape, jnp.result_type(float))
    return arrays | added
