"""Reading an optimizer's ``state_dict``: which parameter each entry is, and its settings."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optim_jax._patterns import listing
from optim_jax._trees import leaf_names
from optim_jax.pytorch import tensors
from optim_jax.pytorch.conversion.files import Checkpoint
from optim_jax.pytorch.conversion.layers import is_recurrent_bias, twin
from optim_jax.pytorch.conversion.mapping import TensorMapping
from optim_jax.pytorch.conversion.naming import bare
from optim_jax.pytorch.conversion.weights import Matching
from optim_jax.pytorch.rules import KERNEL_CHOICES, Located
from optim_jax.specs import SPECS, OptimizerSpec

# What a group holds beside its settings: its parameters, a label, and what schedulers note there.
_NOT_SETTINGS = re.compile(
    r"params|(\w+_)?names?|label|tag|(initial|max|min|swa)_lr|(base|max)_momentum"
)
Shape = tuple[int, ...]


class Entry(NamedTuple):
    """One parameter of a PyTorch optimizer."""

    key: Hashable
    name: str
    mapping: TensorMapping
    group_index: int
    group: Mapping[str, Any]
    state: Mapping[str, Any]

    @property
    def steps(self) -> int | None:
        """How often PyTorch updated the parameter, or None if it did but kept no count."""
        if "step" in self.state:
            return int(self.state["step"])
        return None if any(value is not None for value in self.state.values()) else 0

    def is_in(self, paths: Collection[str]) -> bool:
        """Whether any of the parameter's leaves is among ``paths``."""
        return any(path in paths for path in self.mapping.paths)

    def suits(self, spec: OptimizerSpec) -> bool:
        """Whether that optimizer steps on the leaves as PyTorch's does on the tensor."""
        is_elementwise = spec.torch is not None and spec.torch.is_elementwise
        return not self.mapping.sums and (is_elementwise or self.mapping.is_usual())

    def mapping_of(self, reduced: int | None) -> TensorMapping:
        """The mapping of an array of the state, which may be a mean over one of its axes."""
        if reduced is None:
            return self.mapping
        shape = list(self.mapping.shape)
        shape[reduced] = 1
        return self.mapping.as_usual()._replace(shape=tuple(shape))

    def read(self, key: str, reduced: int | None) -> dict[str, np.ndarray]:
        """An array of the parameter's state, as a piece for each of its leaves."""
        array = tensors.to_numpy(self.state[key])
        mapping = self.mapping_of(reduced)
        if array.shape != mapping.shape:
            raise ValueError(
                f"{key} of parameter {self.key} has shape {array.shape}, "
                f"but {self.name} has shape {self.mapping.shape}"
            )
        return mapping.to_jax(array)


def read_entries(saved: Mapping[str, Any], names: Sequence[str], matching: Matching) -> list[Entry]:
    """The parameters of ``saved`` that are not ignored, in its order."""
    groups = saved["param_groups"]
    keys = [(key, i) for i, group in enumerate(groups) for key in group["params"]]
    if isinstance(names, str | set | frozenset) or len(names := list(names)) != len(keys):
        raise ValueError(f"names must list the optimizer's {len(keys)} parameters, got {names!r}")
    known = [*matching.mappings, *matching.ignored_names]
    spelled = {bare(name): name for name in known} | {name: name for name in known}
    names = [spelled.get(name) or spelled.get(bare(str(name)), name) for name in names]
    if unknown := [name for name in names if name not in spelled]:
        raise ValueError(
            f"the optimizer has {listing(map(str, unknown))}, which the model's state_dict lacks; "
            "pass names= with the names that the model uses"
        )
    if stray := set(saved["state"]) - {key for key, _ in keys}:
        raise ValueError(f"the optimizer has state for {listing(map(repr, stray))} in no group")
    entries = [
        Entry(key, name, matching.mappings[name], i, groups[i], saved["state"].get(key, {}))
        for (key, i), name in zip(keys, names, strict=True)
        if name in matching.mappings
    ]
    uses = Counter((path, e.mapping.is_addend) for e in entries for path in e.mapping.paths)
    for (path, _), count in uses.items():
        if count > 1:
            twins = (entry.name for entry in entries if entry.is_in([path]))
            raise ValueError(f"the optimizer has {path} more than once, as {listing(twins)}")
    for name in (e.name for e in entries if is_recurrent_bias(e.name)):
        if twin(name) in matching.ignored_names and twin(name) in names:
            raise ValueError(
                f"PyTorch trains both {name} and {twin(name)}, so their sum moves twice as fast "
                "as either. Ignore neither and leave out tx=, for one that trains them both"
            )
    return entries


def assign(
    rules: list[Located], entries: list[Entry], ignored_paths: Collection[str]
) -> list[dict[str, Entry]]:
    """For each rule, the entries of its parameters by path. Ignored parameters have none."""
    by_path = {path: entry for entry in entries for path in entry.mapping.paths}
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
            _check_pair(rule, entry, mine)
    return assigned


def _check_pair(rule: Located, entry: Entry, paths: Collection[str]) -> None:
    name = entry.name
    leaves = listing(entry.mapping.paths)
    spec = spec_of(entry.group)
    if spec is not rule.spec:
        kind = spec.build.__name__ if spec else "an optimizer that has no equivalent here"
        raise ValueError(f"PyTorch trains {name} with {kind}, tx with {rule.kind}")
    if not all(path in paths for path in entry.mapping.paths):
        raise ValueError(f"{name} is one tensor in PyTorch, so {leaves} need one optimizer here")
    if entry.mapping.sums:
        one_call = "" if rule.spec.needs_closure else "leave out tx=, for one that trains both, or "
        raise ValueError(
            f"PyTorch trains {name} and {twin(name)}, and Flax's cell has only their sum, which "
            f"would move half as fast. To be exact, {one_call}give the cell's layers both biases"
        )
    if not entry.suits(rule.spec):
        raise ValueError(
            f"{rule.kind} depends on the axes of {name}, which {leaves} does not show. "
            "Leave out tx=, for one that steps on PyTorch's tensor"
        )


def differences(group: Mapping[str, Any], rule: Located) -> dict[str, tuple[Any, Any]]:
    """PyTorch's value and ours, for each setting in which they disagree."""
    theirs = tensors.plain({"maximize": False, **group})  # older versions lack some settings
    pairs = {name: (theirs[name], ours) for name, ours in rule.settings.items() if name in theirs}
    if pairs.get("weight_decay") == (0, 0):
        pairs.pop("decoupled_weight_decay", None)

    def agree(a: Any, b: Any) -> bool:
        if isinstance(a, tuple) and isinstance(b, tuple):
            return len(a) == len(b) and all(map(agree, a, b))
        if isinstance(a, int | float) and isinstance(b, int | float):
            return math.isclose(a, b, rel_tol=1e-6)
        return bool(a == b)

    return {
        name: (a, b)
        for name, (a, b) in pairs.items()
        if not (same_rate(a, b, theirs) if name == "lr" else agree(a, b))
    }


def same_rate(a: float, b: float, group: Mapping[str, Any]) -> bool:
    """A schedule in float32 drifts, most of all near zero."""
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6 * float(group.get("initial_lr", 0)))


def unknown_settings(group: Mapping[str, Any], rule: Located) -> dict[str, Any]:
    """The settings that the rule lacks, unless they are switched off."""
    return {
        str(name): value
        for name, value in group.items()
        if name not in (*rule.settings, *KERNEL_CHOICES) and not _NOT_SETTINGS.fullmatch(str(name))
        if value is not None and value is not False
    }


def is_ambiguous_adam(group: Mapping[str, Any]) -> bool:
    """Older versions of PyTorch save the same settings for Adam and for AdamW."""
    decays = "amsgrad" in group and bool(group.get("weight_decay"))
    return decays and "decoupled_weight_decay" not in group


def spec_of(group: Mapping[str, Any]) -> OptimizerSpec | None:
    """The optimizer that has these settings."""
    for spec in SPECS.values():
        signs = spec.torch
        if signs and signs.present <= set(group) and signs.absent.isdisjoint(group):
            return spec
    return None


def parameter_names(
    model: Any,
    checkpoint: Checkpoint,
    saved: Mapping[str, Any],
    shapes: Mapping[str, Shape],
    frozen: Collection[str],
) -> Sequence[str]:
    """The names of the parameters of ``saved``, in its order, as far as anything tells them.

    ``shapes`` has the model's parameters, in the order of its ``state_dict``.
    """
    groups = saved["param_groups"]
    if names := _of_live_objects(model, checkpoint.optimizers):
        return names
    if all("param_names" in group for group in groups):
        return checkpoint.respelled([x for group in groups for x in group["param_names"]], shapes)

    wanted = [_shape(saved["state"].get(key, {})) for group in groups for key in group["params"]]
    counts = Counter(shapes.values())
    if all(shape is not None and counts[shape] == 1 for shape in wanted):
        return [next(name for name in shapes if shapes[name] == shape) for shape in wanted]
    if len(groups) == 1 and len(wanted) == len(shapes) and not saved["state"]:
        return list(shapes)  # in any order, they have the same settings and no history

    def fitting(order: Sequence[str]) -> Sequence[str] | None:
        for names in order, [name for name in order if name not in frozen]:
            pairs = zip(wanted, map(shapes.get, names), strict=False)
            if len(names) == len(wanted) and all(
                x in (None, y) and y is not None for x, y in pairs
            ):
                return names
        return None

    spelled = {bare(name): name for name in shapes}
    for order in checkpoint.orders(model) if len(groups) == 2 else ():
        names = checkpoint.respelled(order, shapes)
        if found := fitting([spelled.get(bare(name), name) for name in names]):
            return found
    if checkpoint.keeps_order and len(groups) == 1 and (found := fitting(list(shapes))):
        alike = (name for name in found if counts[shapes[name]] > 1)
        warnings.warn(
            "the checkpoint does not name the optimizer's parameters. Their shapes fit the order "
            f"of parameters(), which is taken, but cannot tell apart {listing(alike)}. "
            "Pass names= to be sure",
            stacklevel=4,
        )
        return found
    raise ValueError(
        "the optimizer's state_dict numbers its parameters and does not name them. Pass "
        "the live model and optimizer, or names= with their names in the optimizer's "
        "order: for model.parameters(), [name for name, _ in model.named_parameters()]"
    )


def _of_live_objects(model: Any, optimizers: Sequence[Any]) -> list[str]:
    if not (hasattr(model, "named_parameters") and all(hasattr(x, "step") for x in optimizers)):
        return []
    known = {id(tensor): name for name, tensor in model.named_parameters()}
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    found = [known.get(id(tensor), "") for group in groups for tensor in group["params"]]
    if not all(found):
        raise ValueError("the optimizer has parameters that are not the model's")
    return found


def _shape(state: Mapping[str, Any]) -> Shape | None:
    """A parameter's shape, from its arrays. Those of L-BFGS are for all parameters at once."""
    arrays = [tuple(x.shape) for x in state.values() if hasattr(x, "shape")]
    return np.broadcast_shapes(*arrays) if arrays and "n_iter" not in state else None
