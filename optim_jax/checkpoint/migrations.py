"""Bringing what earlier releases saved to the current format.

`docs/architecture.md` lists what each format added.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.errors import log
from optim_jax.loaders.positions import Check, Mark, Origin, Position, Randomness, Start, frozen

# A run of the engine, a run on Ray, or weights alone.
Kind: TypeAlias = Literal["engine", "ray", "model"]
Arrays: TypeAlias = dict[str, Any]
# What killed saves left before format 5.
EARLIER_TEMPORARY = re.compile(r"\d+\.(tmp|orbax-checkpoint-tmp.*)")


def current(header: dict[str, Any], arrays: Arrays) -> tuple[Arrays, Kind]:
    """A save's arrays and its kind. To go on with its run, :func:`counting_updates` must follow."""
    kind = header["kind"] if header["format"] >= 5 else _kind(arrays, header["data"])
    if header["format"] < 3:
        arrays = _with_accumulated_examples(arrays)
    if header["format"] < 6 and kind != "model":
        arrays = _with_own_fields(arrays)
    return arrays, kind


def counting_updates(
    arrays: Arrays, data: dict[str, Any], kind: Kind, accumulate: int
) -> tuple[Arrays, dict[str, Any]]:
    """Before format 5, the steps of a run that accumulated were batches. Make them updates.

    ``accumulate`` is taken for the saved run's, unless the optimizer's count tells otherwise.
    """
    owners = [x for x in _accumulating(arrays) if _counter(x) not in arrays]
    if not owners:
        return arrays, data
    if kind == "engine":
        accumulate = _batches_to_an_update(arrays, accumulate)
    arrays = dict(arrays)
    for owner in owners:
        batches = arrays[_counter(owner)] = np.asarray(arrays[f"{owner}/step"])
        waiting = np.asarray(arrays[f"{owner}/accumulated/batches"])
        arrays[f"{owner}/step"] = np.asarray((batches - waiting) // accumulate)
    new = dict(data)
    if kind == "engine":
        new["step"] = int(arrays["state/step"].min())
    else:
        new["step"] //= accumulate
        new["position"] = [new["step"], *new["position"][1:]]

    def updates(batches: int) -> int:
        return min(batches // accumulate, new["step"])

    new["history"] = [record | {"step": updates(record["step"])} for record in new["history"]]
    if new.get("best_step") is not None:
        new["best_step"] = updates(new["best_step"])
    log.warning(
        "the checkpoint is of an earlier release, whose step %d is step %d now that steps count "
        "updates. From here on, each epoch ends with an update for its remaining batches",
        data["step"],
        new["step"],
    )
    return arrays, new


def current_position(data: dict[str, Any] | None) -> dict[str, Any] | None:
    """A packed position in the batches. Without a state, format 4's held only within an epoch."""
    if data is None or "at" not in data:
        return data
    has_state = [*data["at"], None, None][3] is not None
    return _position_of_format_4(data).packed() | {"suits_endless": has_state}


def template_of_paths(arrays: Mapping[str, Any], name: str) -> PyTree:
    """Nested dicts for the arrays at or below the path ``name``, of a save that has no outline."""
    root: dict[str, Any] = {}
    for path, array in arrays.items():
        *parents, last = path.split("/")
        node = root
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = jax.ShapeDtypeStruct(array.shape, array.dtype)
    return _with_numbers(root.get(name))


def _with_numbers(node: Any) -> Any:
    """Make keys that count a list's entries numbers again, so that they index as the list did."""
    if not isinstance(node, dict):
        return node
    is_numbered = all(key.isdecimal() and str(int(key)) == key for key in node)
    return {int(key) if is_numbered else key: _with_numbers(x) for key, x in node.items()}


def _with_own_fields(arrays: Arrays) -> Arrays:
    """Format 6 renamed the fault's cause, and took the options' state out of the optimizer's."""
    moves = {"fault/culprit": "fault/cause"}
    signs = "rate_factor/factor", "weight_average/models", "loss_scale/good_updates"
    if any(f"state/opt_state/{sign}" in arrays for sign in signs):
        moves |= {
            "opt_state/optimizer_state": "opt_state",
            "opt_state/rate_factor": "rate_factor",
            "opt_state/weight_average": "average",
            "opt_state/loss_scale": "loss_scale",
        }

    def moved(path: str) -> str:
        owner, _, within = path.partition("/")
        for old, new in moves.items():
            if f"{within}/".startswith(f"{old}/") and f"{owner}/fault/step" in arrays:
                return f"{owner}/{new}{within.removeprefix(old)}"
        return path

    return {moved(path): array for path, array in arrays.items()}


def _batches_to_an_update(arrays: Arrays, accumulate: int) -> int:
    def first(path: str) -> int:
        return int(np.asarray(arrays[path]).flat[0])

    taken = first("state/step") - first("state/accumulated/batches") - first("state/skipped")
    paths = [x for x in arrays if x.startswith("state/opt_state/") and x.endswith("/count")]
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


def _position_of_format_4(data: dict[str, Any]) -> Position:
    """It lacks the epoch, which is 0 here, and between passes their length, which is 0 too."""
    at: list[Any] = [*data["at"], None, None]
    drawn, first, generators, state = at[:4]
    passes, opening, latest = data["passes"]
    saved: Randomness = {}
    if generators is not None:
        python, (name, key, place, has_gauss, gauss), torch = generators
        numpy = {"bit_generator": name, "state": {"key": key, "pos": place}}
        saved = {
            "random": python,
            "numpy": frozen(numpy | {"has_gauss": has_gauss, "gauss": gauss}),
        }
        if torch is not None:
            saved["torch"] = torch.numpy().tobytes()
    is_data_loader = isinstance(state, dict) and "has_workers" in state
    if is_data_loader:
        saved["format 4"] = (
            tuple(x.numpy().tobytes() for x in state["generators"]),
            tuple(state["epochs"]),
        )
        saved["workers"] = state["has_workers"]
    if not drawn and (is_data_loader or not passes):
        return Position(None, True, 0, saved)
    start = Start(max(passes, 1), 0, earlier=None, opening=opening)
    first = first if drawn else latest
    checks = () if first is None else (Check(1, {}, first),)
    doubt = "the checkpoint is from an earlier release, which saved less about them"
    if is_data_loader:
        mark = Mark(start._replace(origin=Origin({}, saved)), drawn, checks)
        return Position(mark, False, 0, {}, doubt=doubt)
    if state is not None:
        log.warning("the loader goes on from its saved state unchecked, as %s", doubt)
    mark = Mark(start, drawn, checks, None if state is None else (drawn, state))
    return Position(mark, not drawn, 0, saved, doubt=doubt)
