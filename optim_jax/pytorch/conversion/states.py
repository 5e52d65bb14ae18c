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
from optim_jax.pytorch.conversion.moments import export_moments, import_moments
from optim_jax.pytorch.conversion.optimizers import Located, locate
from optim_jax.pytorch.conversion.saved import Entry, assign, differences


def import_state(
    entries: list[Entry],
    ignored_paths: Collection[str],
    tx: optax.GradientTransformation,
    params: optax.Params,
    step: int | None,
    may_differ: Patterns,
) -> tuple[optax.OptState, int | None]:
    """The state of ``tx`` that continues PyTorch's run, and the step if it is known."""
    counts = [int(entry.state["step"]) for entry in entries if "step" in entry.state]
    step = max(counts, default=None) if step is None else step
    fresh = tx.init(params)
    state = at_step(fresh, step or 0)
    rules = locate(tx, state, params)
    assigned = assign(rules, entries, ignored_paths)
    if step is None and (any(rule.scheduled for rule in rules) or has_schedule(state)):
        raise ValueError(
            "tx has a schedule, but PyTorch's state has no step count (SGD and LBFGS keep none); "
            "pass step= with the number of steps taken"
        )

    before = locate(tx, at_step(fresh, step - 1), params) if step else rules
    _check_settings(rules, before, assigned, may_differ)
    trained = {path for mine in assigned for path in mine}
    left_over = [e.name for e in entries if e.steps != 0 and e.link.path not in trained]
    if left_over and not any(rule.kind == "LBFGS" for rule in rules):
        warnings.warn(
            f"PyTorch's state for {listing(left_over)} is left over: "
            "no optimizer from optim_jax.pytorch trains them in tx",
            stacklevel=3,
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
    ), step


def export_state(
    saved: Mapping[str, Any],
    entries: list[Entry],
    ignored_paths: Collection[str],
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    example: Any,
) -> dict[str, Any]:
    """A ``state_dict`` with the groups of ``saved``, and our settings and history."""
    _check_structure(state, jax.eval_shape(tx.init, params))
    rules = locate(tx, state, params)
    groups = copy.deepcopy(list(saved["param_groups"]))
    leaders: dict[int, tuple[str, Located]] = {}
    history: dict[int, dict[str, Any]] = {}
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
    return {"state": states, "param_groups": groups}


def _check_settings(
    rules: list[Located],
    before: list[Located],
    assigned: list[dict[str, Entry]],
    may_differ: Patterns,
) -> None:
    changed = select("may_differ", may_differ, {key: 0 for r in rules for key in r.settings})
    problems = []
    for rule, earlier, mine in zip(rules, before, assigned, strict=True):
        for index, group in {entry.group_index: entry.group for entry in mine.values()}.items():
            names = listing(entry.name for entry in mine.values() if entry.group_index == index)
            # A run may be saved before or after scheduler.step().
            stale = differences(group, earlier)
            problems += [
                f"{name} is {theirs!r} in PyTorch and {ours!r} here, for {names}"
                for name, (theirs, ours) in differences(group, rule).items()
                if name in stale and name not in changed
            ]
    if problems:
        advice = "build tx with PyTorch's settings, or name those that you change in may_differ="
        raise ValueError("\n  ".join(["the settings do not match:", *problems, advice]))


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
