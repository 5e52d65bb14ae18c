"""An optimizer's whole state, in both directions."""

import copy
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._patterns import Patterns, listing, select
from optim_jax._trees import leaf_names
from optim_jax.optimizers.states import at_step, has_schedule
from optim_jax.pytorch.conversion import tensors
from optim_jax.pytorch.conversion.curvature import export_curvature, import_curvature
from optim_jax.pytorch.conversion.links import Link, unchanged
from optim_jax.pytorch.conversion.moments import export_moments, import_moments
from optim_jax.pytorch.conversion.optimizers import Located, locate
from optim_jax.pytorch.conversion.saved import (
    Entry,
    assign,
    differences,
    is_ambiguous_adam,
    unknown_settings,
)
from optim_jax.pytorch.conversion.view import view_name
from optim_jax.pytorch.settings import listening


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
    """Link each tensor that a rule sees whole, through a view, to its place in that view."""
    seen = {path for rule in rules for path in leaf_names(rule.params)}
    return [
        entry._replace(link=Link(entry.link.shape, {name: unchanged}, entry.link.is_complex))
        if (name := view_name(entry.link)) in seen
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
    changed, problems, doubtful = select("may_differ", may_differ, known), [], []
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
