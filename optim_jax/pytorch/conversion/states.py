"""An optimizer's state, in both directions.

Both sides keep vectors over all parameters, but in different orders and layouts. PyTorch's vectors
also have zeros for its frozen parameters, and are stored under its first parameter.
"""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._patterns import Patterns, listing, select
from optim_jax._trees import leaf_names, path_name
from optim_jax.optimizers.states import at_step, has_schedule
from optim_jax.pytorch import tensors
from optim_jax.pytorch.conversion.building import view_name
from optim_jax.pytorch.conversion.mapping import TensorMapping, unchanged
from optim_jax.pytorch.conversion.saved import (
    Entry,
    assign,
    differences,
    is_ambiguous_adam,
    unknown_settings,
)
from optim_jax.pytorch.rules import Located, listening, locate
from optim_jax.quasi_newton.state import FlatState, LBFGSState, from_flat, to_flat

_KEYS = ("old_stps", "old_dirs", "d", "t", "H_diag", "prev_flat_grad", "prev_loss", "func_evals")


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
        values = {float(entry.state[key]) for entry in started.values()}
        if len(values) > 1:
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
            if entry.mapping.is_complex:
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
            pieces = {
                path: np.asarray(leaves[path]) + _offset(rule) for path in entry.mapping.paths
            }
            if entry.mapping.is_complex:
                pieces = {path: x[..., 0] + 1j * x[..., 1] for path, x in pieces.items()}
            result[entry.key][key] = entry.mapping_of(rule.torch.reduced.get(key)).to_torch(pieces)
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
        kept = reduced if len(entry.mapping.shape) > 1 else kept - reduced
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


def import_curvature(rule: Located, entries: list[Entry], mine: Mapping[str, Entry]) -> LBFGSState:
    """``rule.state``, whose count is already set, with PyTorch's history in it."""
    positions, size = _positions(rule, entries, mine)
    saved = entries[0].state
    if not saved.get("n_iter"):
        return rule.state._replace(func_evals=jnp.int32(saved.get("func_evals", 0)))
    if missing := [key for key in _KEYS if saved.get(key) is None]:
        raise ValueError(f"PyTorch's L-BFGS state lacks {listing(missing)}")

    def vector(key: str, value: Any) -> np.ndarray:
        whole = tensors.to_numpy(value)
        if whole.shape != (size,):
            raise ValueError(f"{key} has shape {whole.shape}, but the parameters need ({size},)")
        part = whole[positions]
        if np.count_nonzero(part) != np.count_nonzero(whole):
            others = listing(entry.name for entry in entries if not entry.is_in(mine))
            raise ValueError(f"PyTorch's L-BFGS history also moves some of {others}; tx must too")
        return part

    flat = FlatState(
        steps=np.array([vector("old_stps", s) for s in saved["old_stps"]]),
        grad_changes=np.array([vector("old_dirs", y) for y in saved["old_dirs"]]),
        direction=vector("d", saved["d"]),
        step_length=float(saved["t"]),
        scale=float(saved["H_diag"]),
        previous_grad=vector("prev_flat_grad", saved["prev_flat_grad"]),
        previous_loss=float(saved["prev_loss"]),
        n_iter=int(saved["n_iter"]),
        func_evals=int(saved["func_evals"]),
        count=int(rule.state.count),
    )
    return from_flat(flat, rule.state)


def export_curvature(
    rule: Located, entries: list[Entry], mine: Mapping[str, Entry]
) -> dict[Any, dict[str, Any]]:
    """PyTorch's state, in NumPy arrays."""
    positions, size = _positions(rule, entries, mine)
    flat = to_flat(rule.state)
    state: dict[str, Any] = {"func_evals": flat.func_evals, "n_iter": flat.n_iter}

    def vector(part: Any) -> np.ndarray:
        whole = np.zeros(size, part.dtype)
        whole[positions] = part
        return whole

    if flat.n_iter:
        steps = [vector(s) for s in np.asarray(flat.steps)]
        grad_changes = [vector(y) for y in np.asarray(flat.grad_changes)]
        state |= {
            "d": vector(flat.direction),
            "t": np.asarray(flat.step_length).item(),
            "old_dirs": grad_changes,
            "old_stps": steps,
            "ro": [np.array(1 / (y @ s)) for y, s in zip(grad_changes, steps, strict=True)],
            "H_diag": np.asarray(flat.scale).item(),
            "prev_flat_grad": vector(flat.previous_grad),
            "prev_loss": np.asarray(flat.previous_loss).item(),
        }
    return {entries[0].key: state}


def _positions(
    rule: Located, entries: list[Entry], mine: Mapping[str, Entry]
) -> tuple[np.ndarray, int]:
    """Where each element of our vector lies in PyTorch's, and the length of PyTorch's."""
    paths = leaf_names(rule.params)
    if len(mine) != len(paths) or len(entries) != len(entries[0].group["params"]):
        raise ValueError("L-BFGS keeps one history for all of its parameters: none can be ignored")
    places = {}
    size = 0
    for entry in entries:
        parts = 2 if entry.mapping.is_complex else 1
        for path, own in entry.mapping.positions().items() if entry.is_in(mine) else ():
            places[path] = size + parts * own.reshape(-1, 1) + np.arange(parts)
        size += parts * math.prod(entry.mapping.shape)
    return np.concatenate([places[path].ravel() for path in paths]), size


def import_state(
    entries: list[Entry],
    ignored_paths: Collection[str],
    tx: optax.GradientTransformation,
    params: optax.Params,
    step: int | None,
    may_differ: Patterns,
    advice: str,
) -> optax.OptState:
    """The state of ``tx`` that continues PyTorch's run after ``step`` updates.

    ``advice`` ends the error about settings that differ.
    """
    with listening():  # the tx of an earlier conversion then starts afresh too
        fresh = tx.init(params)
    state = at_step(fresh, step or 0)
    rules = locate(tx, state, params)
    entries = _as_seen(entries, rules)
    assigned = assign(rules, entries, ignored_paths)
    if step is None and (any(rule.scheduled for rule in rules) or has_schedule(state)):
        raise ValueError(
            "tx has a schedule, but PyTorch's state has no step count (SGD, Muon and LBFGS keep "
            "none); pass step= with the number of steps taken"
        )

    before = locate(tx, at_step(fresh, step - 1), params) if step else rules
    _check_settings(rules, before, assigned, may_differ, advice)
    trained = {path for mine in assigned for path in mine}
    left_over = [e.name for e in entries if e.steps != 0 and not e.is_in(trained)]
    if left_over and not any(rule.kind == "LBFGS" for rule in rules):
        warnings.warn(
            f"PyTorch's state for {listing(left_over)} is left over: "
            "no optimizer from optim_jax.pytorch trains them in tx",
            stacklevel=4,
        )

    resumed = any(entry.steps != 0 for entry in entries)
    filled = {}
    for rule, earlier, mine in zip(rules, before, assigned, strict=True):
        if rule.kind == "LBFGS":
            part = import_curvature(rule, entries, mine)
        else:
            part = import_moments(rule, mine, resumed)
        if step:
            rate = earlier.settings["lr"] / (1 + (step - 1) * rule.settings.get("lr_decay", 0))
            part = part._replace(last_rate=jnp.full_like(part.last_rate, rate))
        filled[id(rule.state)] = part
    return jax.tree.map(
        lambda node: filled.get(id(node), node), state, is_leaf=lambda node: id(node) in filled
    )


def export_state(
    saved: Mapping[str, Any],
    entries: list[Entry],
    ignored_paths: Collection[str],
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    example: Any,
) -> tuple[dict[str, Any], dict[int, float]]:
    """A ``state_dict`` with the groups of ``saved``, and our settings and history.

    The second result has the scheduler's epoch for the index of each group that ``tx`` trains.
    """
    _check_structure(state, jax.eval_shape(tx.init, params))
    rules = locate(tx, state, params)
    entries = _as_seen(entries, rules)
    groups = copy.deepcopy(list(saved["param_groups"]))
    leaders: dict[int, tuple[str, Located]] = {}
    history: dict[Any, dict[str, Any]] = {}
    for rule, mine in zip(rules, assign(rules, entries, ignored_paths), strict=True):
        for entry in mine.values():
            name, leader = leaders.setdefault(entry.group_index, (entry.name, rule))
            if split := differences(leader.settings, rule):
                raise ValueError(
                    f"{name} and {entry.name} share a group in PyTorch, "
                    f"but differ here in {listing(split)}"
                )
        if rule.kind == "LBFGS":
            history |= export_curvature(rule, entries, mine)
        else:
            history |= export_moments(rule, mine)
    for index, (name, rule) in leaders.items():
        # AdamW overrules this setting when it loads a state.
        if "decoupled_weight_decay" in differences(groups[index], rule):
            raise ValueError(
                f"{name} has coupled decay (Adam) on one side and AdamW's on the other"
            )
        groups[index].update(rule.settings)

    def tensor(x: Any) -> Any:
        return tensors.from_numpy(x, example) if isinstance(x, np.ndarray) else x

    states = {key: jax.tree.map(tensor, history[key]) for key in sorted(history)}
    epochs = {index: rule.epoch for index, (_, rule) in leaders.items()}
    return {"state": states, "param_groups": groups}, epochs


def _as_seen(entries: list[Entry], rules: list[Located]) -> list[Entry]:
    """Map each tensor that a rule sees whole, through a view, to its place in that view."""
    seen = {path for rule in rules for path in leaf_names(rule.params)}
    return [
        entry._replace(
            mapping=TensorMapping(entry.mapping.shape, {name: unchanged}, entry.mapping.is_complex)
        )
        if (name := view_name(entry.mapping)) in seen
        else entry
        for entry in entries
    ]


def _check_settings(
    rules: list[Located],
    before: list[Located],
    assigned: list[dict[str, Entry]],
    may_differ: Patterns,
    advice: str,
) -> None:
    groups = (entry.group for mine in assigned for entry in mine.values())
    known = {str(key): 0 for own in (*(rule.settings for rule in rules), *groups) for key in own}
    changed = select("may_differ", may_differ, known)
    problems = []
    doubtful = []
    for rule, earlier, mine in zip(rules, before, assigned, strict=True):
        for index, group in {entry.group_index: entry.group for entry in mine.values()}.items():
            names = listing({e.name: 0 for e in mine.values() if e.group_index == index})
            # A run may be saved before or after scheduler.step().
            stale = differences(group, earlier)
            problems += [
                f"{name} is {theirs!r} in PyTorch and {ours!r} here, for {names}"
                for name, (theirs, ours) in differences(group, rule).items()
                if name in stale and name not in changed
            ]
            problems += [
                f"{name} is {value!r} in PyTorch, and {rule.kind} here has no such setting"
                for name, value in unknown_settings(group, rule).items()
                if name not in changed
            ]
            if is_ambiguous_adam(group) and "decoupled_weight_decay" not in changed:
                doubtful.append(names)
    if problems:
        raise ValueError("\n  ".join(["the settings do not match:", *problems, advice]))
    if doubtful:
        warnings.warn(
            f"this older file does not tell Adam from AdamW for {listing(doubtful)}, whose decays "
            "differ. Check tx, and say so with may_differ='decoupled_weight_decay'",
            stacklevel=5,
        )


def _check_structure(state: optax.OptState, fresh: optax.OptState) -> None:
    given, wanted = (
        dict(zip(leaf_names(tree), map(jnp.shape, jax.tree.leaves(tree)), strict=True))
        for tree in (state, fresh)
    )
    shapes: list[Any] = [jax.tree.structure(state), jax.tree.structure(fresh)]
    odd = [name for name in given | wanted if given.get(name) != wanted.get(name)]
    if odd or shapes[0] != shapes[1]:
        where = f" at {listing(odd)}" if odd else ""
        raise ValueError(f"opt_state does not fit tx, params and frozen{where}")
