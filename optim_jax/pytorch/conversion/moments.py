"""The state of the optimizers that keep a few arrays for each parameter, in both directions."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._patterns import listing
from optim_jax._trees import leaf_names, path_name
from optim_jax.pytorch.conversion import tensors
from optim_jax.pytorch.conversion.optimizers import Located
from optim_jax.pytorch.conversion.saved import Entry


def import_moments(rule: Located, entries: Mapping[str, Entry], resumed: bool) -> Any:
    """``rule.state``, whose count is already set, with PyTorch's history in it."""
    state = rule.state
    started = {path: entry for path, entry in entries.items() if entry.steps != 0}
    for entry in started.values():
        _check_keys(rule, entry)
    steps = _common_steps(rule, started)
    if not started:
        if resumed and (idle := [e.name for e in entries.values() if _slots(rule, e.group)]):
            warnings.warn(
                f"PyTorch has no state for {listing(idle)}, so tx starts afresh there; "
                "list what is not trained in frozen=",
                stacklevel=4,
            )
    elif hasattr(state, "history_steps"):
        state = state._replace(history_steps=jnp.asarray(steps, jnp.int32))
    if rule.settings.get("lr_decay") and steps != int(state.count) and leaf_names(rule.params):
        if rule.scheduled:
            raise ValueError(
                f"lr_decay is at step {steps} for {listing(leaf_names(rule.params))}, but the "
                f"schedule at step {state.count}; give the schedule to optax.inject_hyperparams"
            )
        state = state._replace(count=jnp.asarray(steps, jnp.int32))

    def fill(key: str) -> Callable[[jax.tree_util.KeyPath, jax.Array], jax.Array]:
        def leaf(path: jax.tree_util.KeyPath, fresh: jax.Array) -> jax.Array:
            entry = started.get(path_name(path))
            if entry is None or entry.state.get(key) is None:
                return fresh
            value = entry.read(key)
            if entry.link.is_complex:
                value = np.stack([value.real, value.imag], axis=-1)
            return tensors.to_jax(value - _offset(rule), fresh, f"{key} of {entry.name}")

        return leaf

    return state._replace(
        **{
            field: jax.tree.map_with_path(fill(key), getattr(state, field))
            for key, field in rule.torch.slots.items()
        }
    )


def export_moments(rule: Located, entries: Mapping[str, Entry]) -> dict[int, dict[str, Any]]:
    """PyTorch's state for each of the rule's parameters, in NumPy arrays."""
    steps = int(getattr(rule.state, "history_steps", rule.state.count))
    result: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, field in _slots(rule, rule.settings).items() if steps else ():
        for path, slot in jax.tree.leaves_with_path(getattr(rule.state, field)):
            if (entry := entries.get(path_name(path))) is None:
                continue
            value = np.asarray(slot) + _offset(rule)
            if entry.link.is_complex:
                value = value[..., 0] + 1j * value[..., 1]
            if rule.torch.has_step:
                result[entry.key]["step"] = np.array(steps, "f4" if steps <= 2**24 else "f8")
            result[entry.key][key] = entry.link.to_torch(value)
    return dict(result)


def _slots(rule: Located, settings: Mapping[str, Any]) -> dict[str, str]:
    """The arrays that PyTorch keeps under these settings, with our field for each."""
    off = {key for key, switch in rule.torch.switches.items() if not settings.get(switch)}
    return {key: field for key, field in rule.torch.slots.items() if key not in off}


def _offset(rule: Located) -> float:
    """What PyTorch's state includes and ours leaves out."""
    return rule.settings.get("initial_accumulator_value", 0)


def _check_keys(rule: Located, entry: Entry) -> None:
    kind, counter = rule.kind, {"step"} if rule.torch.has_step else set()
    present = {key for key, value in entry.state.items() if value is not None}
    if missing := sorted({*counter, *_slots(rule, entry.group)} - present):
        raise ValueError(f"PyTorch's state for {entry.name} lacks {listing(missing)}")
    if unknown := sorted(present - {"step", *rule.torch.slots}):
        raise ValueError(f"PyTorch's state for {entry.name} has {listing(unknown)}; {kind} has not")


def _common_steps(rule: Located, started: Mapping[str, Entry]) -> int:
    """PyTorch counts steps for each parameter, and we for each optimizer."""
    if not started:
        return 0
    if idle := [path for path in leaf_names(rule.params) if path not in started]:
        raise ValueError(
            f"PyTorch has no state for {listing(idle)}, though it has for their group. List them "
            "in frozen=, or to train them from now on give them their own group with param_groups"
        )
    by_steps = defaultdict(list)
    for path, entry in started.items():
        by_steps[entry.steps or max(int(rule.state.count), 1)].append(path)
    if len(by_steps) > 1 and ("betas" in rule.settings or rule.settings.get("lr_decay")):
        counts = "; ".join(f"{n} for {listing(paths)}" for n, paths in by_steps.items())
        raise ValueError(
            f"PyTorch's step counts differ within one group ({counts}). "
            "Give each count its own group with param_groups"
        )
    return max(by_steps)
