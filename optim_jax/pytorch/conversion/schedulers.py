"""A PyTorch scheduler's state, read into a schedule and moved to another epoch."""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from optim_jax._patterns import listing
from optim_jax.pytorch import lr_scheduler
from optim_jax.pytorch.conversion.tensors import plain
from optim_jax.pytorch.lr_scheduler import tables
from optim_jax.pytorch.lr_scheduler.base import Scheduler

# A state_dict names no class, so each is known by what it saves: its arguments, and then the rest.
_SAVED = {
    "StepLR": ("step_size gamma", ""),
    "MultiStepLR": ("milestones gamma", ""),
    "ConstantLR": ("factor total_iters", ""),
    "LinearLR": ("start_factor end_factor total_iters", ""),
    "ExponentialLR": ("gamma", ""),
    "PolynomialLR": ("total_iters power", ""),
    "CosineAnnealingLR": ("T_max eta_min", ""),
    "CosineAnnealingWarmRestarts": ("T_0 T_mult eta_min", "T_i T_cur"),
    "LambdaLR": ("", "lr_lambdas"),
    "SequentialLR": ("", "_schedulers _milestones"),
    "ChainedScheduler": ("", "_schedulers"),
    "OneCycleLR": ("total_steps cycle_momentum", "_schedule_phases _anneal_func_type"),
    "CyclicLR": ("mode gamma scale_mode cycle_momentum", "max_lrs total_size step_ratio"),
}
_INCIDENTAL = {
    *"base_lrs last_epoch _step_count _last_lr _is_initial _get_lr_called_within_step".split(),
    *"verbose use_beta1 base_momentums max_momentums _scale_fn_ref _scale_fn_custom".split(),
}
_ADVICE = "pass scheduler= with the schedule itself, or with a list of one for each group"


class UnreadableScheduler(ValueError):
    """A scheduler's state does not tell its rates."""


def describe(scheduler: Any) -> Mapping[str, Any]:
    """A scheduler's state. A live one also tells its ``class`` and its functions."""
    if isinstance(scheduler, Mapping):
        return scheduler
    if not hasattr(scheduler, "optimizer"):
        raise ValueError(f"scheduler must be or have a state_dict, got {type(scheduler).__name__}")
    kind = type(scheduler)
    own = next((x for x in kind.__mro__ if x.__module__ == "torch.optim.lr_scheduler"), None)
    is_own = all(getattr(kind, x, None) is getattr(own, x, None) for x in ("get_lr", "step"))
    state = {**vars(scheduler), "class": (own if own and is_own else kind).__name__}
    if own and not is_own:
        state["class"] += ", which has rates of its own,"
    if "_schedulers" in state:
        state["_schedulers"] = list(map(describe, state["_schedulers"]))
    return state


def epoch_of(state: Mapping[str, Any]) -> int:
    """How often the scheduler has stepped."""
    if "last_epoch" in state:
        return int(state["last_epoch"])
    if len(epochs := set(map(epoch_of, state.get("_schedulers", ())))) != 1:
        raise UnreadableScheduler(f"the schedulers are not at one last_epoch; {_ADVICE}")
    return epochs.pop()


def usual_pace(state: Mapping[str, Any]) -> int | None:
    """1 for a live schedule from Transformers, all of which count updates. Others do not tell."""
    functions = [getattr(x, "func", x) for x in state.get("lr_lambdas", [None])]
    modules = {getattr(x, "__module__", None) for x in functions}
    return 1 if modules == {"transformers.optimization"} else None


def fractional_epoch(state: Mapping[str, Any]) -> float | None:
    """The epoch of a scheduler that the loop moves as in ``step(epoch + i / n)``, or else None."""
    if isinstance(epoch := plain(state.get("last_epoch")), float):
        return epoch
    if not isinstance(since := plain(state.get("T_cur")), float):
        return None
    if not since % 1 and state["T_mult"] > 1 and epoch >= state["T_0"]:  # it divides there
        raise UnreadableScheduler(
            f"the scheduler was given the epoch {epoch}, which does not tell whether the loop also "
            f"gives it fractions; {_ADVICE}, as in lr_scheduler.per_epoch(schedule, n), or for "
            "step(epoch + i / n), lambda step: schedule(jnp.maximum(step - 1, 0) / n)"
        )
    return epoch + since % 1


def without_scale_fn(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A saved state, with the knowledge that no ``CyclicLR`` in it had a ``scale_fn``."""
    if "_schedulers" in state:
        return {**state, "_schedulers": list(map(without_scale_fn, state["_schedulers"]))}
    return {**state, "class": "CyclicLR"} if "step_ratio" in state else state


def schedules(state: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> list[Scheduler]:
    """The schedule of each group, over the scheduler's own steps."""
    _kind(state)
    if any("initial_lr" not in x for x in groups) or len(state.get("_last_lr", groups)) != len(
        groups
    ):
        raise ValueError("the scheduler was not made for this optimizer's groups")
    traceable = functools.cache(lambda key: tables.traceable("lr_lambda", functions[key]))
    functions: dict[int, Any] = {}

    def once(function: Any) -> Any:
        """Groups usually share their function, and its table is costly."""
        functions[id(function)] = function
        return traceable(id(function))

    return [_schedule(state, plain(group), index, once) for index, group in enumerate(groups)]


def moved(state: Mapping[str, Any], epoch: float, rates: Sequence[float]) -> dict[str, Any]:
    """A copy of a ``state_dict`` after ``epoch`` steps, or at -1 before its turn has come."""
    kind, result = _kind(state), copy.deepcopy(dict(state))
    result.pop("class", None)
    place = {"last_epoch": epoch, "_step_count": int(max(epoch, 0)) + 1, "_last_lr": list(rates)}
    result |= {key: value for key, value in place.items() if key in state}
    if kind == "CosineAnnealingWarmRestarts":
        restarts = lr_scheduler.CosineAnnealingWarmRestarts(1.0, state["T_0"], state["T_mult"])
        since, length = restarts.period(jnp.asarray(int(max(epoch, 0))))
        result |= {"T_cur": int(since) + epoch % 1, "T_i": int(length), "last_epoch": int(epoch)}
    elif "_schedulers" in state:
        members = state["_schedulers"]
        starts = [0, *state["_milestones"]] if kind == "SequentialLR" else [0] * len(members)
        ends = [*starts[1:], math.inf] if kind == "SequentialLR" else [math.inf] * len(members)
        result["_schedulers"] = [
            moved(member, int(max(min(epoch, end - 1) - start, -1)), rates)
            for member, start, end in zip(members, starts, ends, strict=True)
        ]
    return result


def _kind(state: Mapping[str, Any]) -> str:
    if "patience" in state:
        raise UnreadableScheduler(
            "ReduceLROnPlateau follows a metric, and so is no schedule. Leave out scheduler=, or "
            "for a framework's checkpoint pass may_differ='lr', and give the engine the hook "
            "optim_jax.hooks.ReduceLROnPlateau.from_torch(scheduler)"
        )
    if (kind := state.get("class")) in (*_SAVED, "MultiplicativeLR"):
        return kind
    keys = state.keys() - _INCIDENTAL
    for name, own in _SAVED.items() if kind is None else ():
        if keys == set(" ".join(own).split()):
            return name
    what = kind or f"with {listing(sorted(map(str, keys)))}"
    raise UnreadableScheduler(
        f"the scheduler {what} is none of torch.optim.lr_scheduler's; {_ADVICE}"
    )


def _schedule(
    state: Mapping[str, Any], group: Mapping[str, Any], index: int, once: Callable[[Any], Any]
) -> Scheduler:
    kind = _kind(state)
    lr = plain(state["base_lrs"][index]) if "base_lrs" in state else group["initial_lr"]
    arguments = {name: plain(state[name]) for name in _SAVED.get(kind, [""])[0].split()}
    if "_schedulers" in state:
        arguments["schedulers"] = [_schedule(x, group, index, once) for x in state["_schedulers"]]
        arguments |= {"milestones": state["_milestones"]} if kind == "SequentialLR" else {}
    elif "lr_lambdas" in state:
        if not callable(function := state["lr_lambdas"][index]):
            raise UnreadableScheduler(
                "a saved LambdaLR or MultiplicativeLR lacks its lr_lambda. Pass the live "
                f"scheduler, or {_ADVICE}, as in lr_scheduler.LambdaLR({lr}, lr_lambda)"
            )
        arguments["lr_lambda"] = once(function) if kind == "LambdaLR" else function
    elif kind == "OneCycleLR":
        arguments |= _one_cycle(state, group)
    elif kind == "CyclicLR":
        arguments |= _cyclic(state, index)
    return getattr(lr_scheduler, kind)(lr=lr, **arguments)


def _one_cycle(state: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    phases, start, peak = state["_schedule_phases"], group["initial_lr"], group["max_lr"]
    momenta = ("base_momentum", "max_momentum") if state["cycle_momentum"] else ()
    return {name: group[name] for name in momenta} | {
        "max_lr": peak,
        "pct_start": (phases[0]["end_step"] + 1) / state["total_steps"],
        "anneal_strategy": state["_anneal_func_type"],
        "div_factor": peak / start if start else math.inf,
        "final_div_factor": start / group["min_lr"] if group["min_lr"] else math.inf,
        "three_phase": len(phases) == 3,
    }


def _cyclic(state: Mapping[str, Any], index: int) -> dict[str, Any]:
    function = state.get("_scale_fn_custom")
    usual_mode = "iterations" if state["mode"] == "exp_range" else "cycle"
    if not callable(function) and (function is not None or state["scale_mode"] != usual_mode):
        raise UnreadableScheduler(
            f"a saved CyclicLR lacks its scale_fn. Pass the live scheduler, or {_ADVICE}"
        )
    # A plain function leaves no trace in the saved state, except that no mode was chosen.
    if "class" not in state and state["mode"] == "triangular":
        raise UnreadableScheduler(
            "a saved CyclicLR does not tell whether it had a scale_fn. If it had none, say so "
            f"with may_differ='scale_fn'. Otherwise pass the live scheduler, or {_ADVICE}"
        )
    up = state["step_ratio"] * state["total_size"]
    lists = ["base_lr", "max_lr"] + ["base_momentum", "max_momentum"] * state["cycle_momentum"]
    sizes = {"step_size_up": up, "step_size_down": state["total_size"] - up, "scale_fn": function}
    return {name: plain(state[f"{name}s"][index]) for name in lists} | sizes
