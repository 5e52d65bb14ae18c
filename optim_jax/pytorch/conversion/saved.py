"""Reading an optimizer's ``state_dict``: which parameter each entry is, and its settings."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optim_jax._patterns import listing
from optim_jax._trees import leaf_names
from optim_jax.pytorch.conversion import tensors
from optim_jax.pytorch.conversion.matching import Link, Matching
from optim_jax.pytorch.conversion.optimizers import Located
from optim_jax.specs import SPECS


class Entry(NamedTuple):
    """One parameter of a PyTorch optimizer."""

    key: int
    name: str
    link: Link
    group_index: int
    group: Mapping[str, Any]
    state: Mapping[str, Any]

    @property
    def steps(self) -> int | None:
        """How often PyTorch updated the parameter, or None if it did but kept no count."""
        if "step" in self.state:
            return int(self.state["step"])
        return None if any(value is not None for value in self.state.values()) else 0

    def read(self, key: str) -> np.ndarray:
        """An array of the parameter's state, in the layout here."""
        array = tensors.to_numpy(self.state[key])
        if array.shape != self.link.shape:
            raise ValueError(
                f"{key} of parameter {self.key} has shape {array.shape}, "
                f"but {self.name} has shape {self.link.shape}"
            )
        return self.link.to_jax(array)


def read_entries(
    saved: Mapping[str, Any], names: Sequence[str] | None, matching: Matching
) -> list[Entry]:
    """The parameters of ``saved`` that are not ignored, in its order."""
    groups = saved["param_groups"]
    keys = [(key, i) for i, group in enumerate(groups) for key in group["params"]]
    if names is None:
        if not all("param_names" in group for group in groups):
            raise ValueError(
                "the optimizer's state_dict numbers its parameters and does not name them. Pass "
                "the live model and optimizer, or names= with their names in the optimizer's "
                "order: for model.parameters(), [name for name, _ in model.named_parameters()]"
            )
        names = [name for group in groups for name in group["param_names"]]
    if isinstance(names, str | set | frozenset) or len(names := list(names)) != len(keys):
        raise ValueError(f"names must list the optimizer's {len(keys)} parameters, got {names!r}")
    if unknown := [n for n in names if n not in matching.links and n not in matching.ignored_names]:
        raise ValueError(
            f"the optimizer has {listing(map(str, unknown))}, which the model's state_dict lacks; "
            "pass names= with the names that the model uses"
        )
    if stray := set(saved["state"]) - {key for key, _ in keys}:
        raise ValueError(f"the optimizer has state for {listing(map(repr, stray))} in no group")
    entries = [
        Entry(key, name, matching.links[name], i, groups[i], saved["state"].get(key, {}))
        for (key, i), name in zip(keys, names, strict=True)
        if name in matching.links
    ]
    for path, count in Counter(entry.link.path for entry in entries).items():
        if count > 1:
            twins = (entry.name for entry in entries if entry.link.path == path)
            raise ValueError(f"the optimizer has {path} more than once, as {listing(twins)}")
    return entries


def assign(
    rules: list[Located], entries: list[Entry], ignored_paths: Collection[str]
) -> list[dict[str, Entry]]:
    """For each rule, the entries of its parameters by path. Ignored parameters have none."""
    by_path = {entry.link.path: entry for entry in entries}
    owned = [leaf_names(rule.params) for rule in rules]
    owners = Counter(path for paths in owned for path in paths)
    if shared := [path for path, count in owners.items() if count > 1]:
        raise ValueError(f"several optimizers in tx update {listing(shared)}")
    if missing := [path for path in owners if path not in by_path and path not in ignored_paths]:
        raise ValueError(
            f"tx trains {listing(missing)}, missing from PyTorch's optimizer; "
            "list what is not trained in frozen="
        )
    assigned = [{path: by_path[path] for path in paths if path in by_path} for paths in owned]
    for rule, mine in zip(rules, assigned, strict=True):
        for entry in mine.values():
            if (kind := _kind(entry.group)) != rule.kind:
                raise ValueError(f"PyTorch trains {entry.name} with {kind}, tx with {rule.kind}")
    return assigned


def differences(group: Mapping[str, Any], rule: Located) -> dict[str, tuple[Any, Any]]:
    """PyTorch's value and ours, for each setting in which they disagree."""
    theirs = {"maximize": False, **group}  # older versions lack some settings
    pairs = {
        name: (_plain(theirs[name]), ours) for name, ours in rule.settings.items() if name in theirs
    }
    if pairs.get("weight_decay") == (0, 0):
        pairs.pop("decoupled_weight_decay", None)

    def agree(name: str, a: Any, b: Any) -> bool:
        if a is None or b is None or isinstance(a, str) or isinstance(b, str):
            return bool(a == b)
        if name == "lr":  # a schedule in float32 drifts, most of all near zero
            floor = 1e-6 * float(group.get("initial_lr", 0))
            return math.isclose(a, b, rel_tol=1e-4, abs_tol=floor)
        return bool(np.allclose(a, b, rtol=1e-6, atol=0))

    return {name: pair for name, pair in pairs.items() if not agree(name, *pair)}


def _kind(group: Mapping[str, Any]) -> str:
    for spec in SPECS.values():
        if (signs := spec.torch) and signs.present <= set(group) and signs.absent.isdisjoint(group):
            return spec.build.__name__
    return "an optimizer that has no equivalent here"


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_plain(item) for item in value)
    return value.item() if tensors.is_tensor(value) else value
