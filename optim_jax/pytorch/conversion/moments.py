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
                stacklevel=5,
            )
    elif hasattr(state, "history_steps"):
        state = state._replace(history_steps=jnp.asarray(steps, jnp.int32))
    for key, field in rule.torch.scalars.items() if started else ():
        if len(values := {float(entry.state[key]) for entry in started.values()}) > 1:
            raise ValueError(
                f"PyTorch's {key} differs among {listing(started)}, which are one group here"
            )
        state = state._replace(**{field: jnp.full_like(getattr(state, field), values.pop())})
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
            value = entry.read(key, rule.torch.reduced.get(key))[path_name(path)]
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


def export_moments(rule: Located, entries: Mapping[str, Entry]) -> dict[Any, dict[str, Any]]:
    """PyTorch's state for each of the rule's parameters, in NumPy arrays."""
    steps = int(getattr(rule.state, "history_steps", rule.state.count))
    shared: dict[str, Any] = {
        k: np.array(getattr(rule.state, x)) for k, x in rule.torch.scalars.items()
    }
    if rule.torch.has_step:
        tensor = np.array(steps, "f4" if steps <= 2**24 else "f8")
        shared["step"] = tensor if rule.torch.step_is_tensor else steps
    result: dict[Any, dict[str, Any]] = defaultdict(lambda: dict(shared))
    for key, field in _slots(rule, rule.settings).items() if steps else ():
        slot = getattr(rule.state, field)
        leaves = dict(zip(leaf_names(slot), jax.tree.leaves(slot), strict=True))
        for entry in {e.key: e for path, e in entries.items() if path in leaves}.values():
            pieces = {path: np.asarray(leaves[path]) + _offset(rule) for path in entry.link.paths}
            if entry.link.is_complex:
                pieces = {path: x[..., 0] + 1j * x[..., 1] for path, x in pieces.items()}
            result[entry.key][key] = entry.link_of(rule.torch.reduced.get(key)).to_torch(pieces)
    return dict(result)


def _slots(rule: Located, settings: Mapping[str, Any]) -> dict[str, str]:
    """The arrays that PyTorch keeps under these settings, with our field for each."""
    off = {key for key, switch in rule.torch.switches.items() if not settings.get(switch)}
    return {key: field for key, field in rule.torch.slots.items() if key not in off}


def _offset(rule: Located) -> float:
    """What PyTorch's state includes and ours leaves out."""
    return rule.settings.get("initial_accumulator_value", 0)


def _check_keys(rule: Located, entry: Entry) -> None:
    kept = set(_slots(rule, entry.group))
    if reduced := set(rule.torch.reduced):  # a matrix has those means, and a vector the others
        kept = reduced if len(entry.link.shape) > 1 else kept - reduced
    kept |= {*rule.torch.scalars, *["step"] * rule.torch.has_step}
    present = {key for key, value in entry.state.items() if value is not None}
    if missing := sorted(kept - present):
        raise ValueError(f"PyTorch's state for {entry.name} lacks {listing(missing)}")
    if unknown := sorted(present - {"step", *rule.torch.slots, *rule.torch.scalars}):
        raise ValueError(
            f"PyTorch's state for {entry.name} has {listing(unknown)}; {rule.kind} has not"
        )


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
    counts_matter = hasattr(rule.state, "history_steps") and rule.torch.has_step
    if len(by_steps) > 1 and (counts_matter or rule.settings.get("lr_decay")):
        counts = "; ".join(f"{n} for {listing(paths)}" for n, paths in by_steps.items())
        raise ValueError(
            f"PyTorch's step counts differ within one group ({counts}). "
            "Give each count its own group with param_groups"
        )
    return max(by_steps)
