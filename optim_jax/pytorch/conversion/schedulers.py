"""PyTorch's schedulers as schedules: their state, and which serves which group."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._patterns import listing
from optim_jax.pytorch import lr_scheduler
from optim_jax.pytorch.conversion import sources
from optim_jax.pytorch.conversion.saved import same_rate
from optim_jax.pytorch.lr_scheduler.base import Gliding, Scheduler, Stretched, traceable
from optim_jax.pytorch.tensors import plain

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
_ASK = (
    "Pass steps_per_epoch= with the number of updates between two steps of the scheduler (1 if it "
    "steps with every update)"
)
_SKIPPED = "If a GradScaler skipped updates, pass step= with a count that includes them"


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
    epochs = set(map(epoch_of, state.get("_schedulers", ())))
    if len(epochs) != 1:
        raise UnreadableScheduler(f"the schedulers are not at one last_epoch; {_ADVICE}")
    return epochs.pop()


def usual_pace(state: Mapping[str, Any]) -> int | None:
    """1 for a live schedule from Transformers, all of which count updates. Others do not tell."""
    functions = [getattr(x, "func", x) for x in state.get("lr_lambdas", [None])]
    modules = {getattr(x, "__module__", None) for x in functions}
    return 1 if modules == {"transformers.optimization"} else None


def fractional_epoch(state: Mapping[str, Any]) -> float | None:
    """The epoch of a scheduler that the loop moves as in ``step(epoch + i / n)``, or else None."""
    epoch = plain(state.get("last_epoch"))
    if isinstance(epoch, float):
        return epoch
    since = plain(state.get("T_cur"))
    if not isinstance(since, float):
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
    traced = functools.cache(lambda key: traceable("lr_lambda", functions[key]))
    functions: dict[int, Any] = {}

    def once(function: Any) -> Any:
        """Groups usually share their function, and its table is costly."""
        functions[id(function)] = function
        return traced(id(function))

    return [_schedule(state, plain(group), index, once) for index, group in enumerate(groups)]


def moved(state: Mapping[str, Any], epoch: float, rates: Sequence[float]) -> dict[str, Any]:
    """A copy of a ``state_dict`` after ``epoch`` steps, or at -1 before its turn has come."""
    kind = _kind(state)
    result = copy.deepcopy(dict(state))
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
    kind = state.get("class")
    if kind in (*_SAVED, "MultiplicativeLR"):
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
        function = state["lr_lambdas"][index]
        if not callable(function):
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
    phases = state["_schedule_phases"]
    start = group["initial_lr"]
    peak = group["max_lr"]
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


class Progress(NamedTuple):
    """What is known of how far a run is.

    Attributes:
        step: The number of updates, with any that a loss scaler skipped if those are known.
        counted: The number that the optimizer has counted, which leaves those out.
        steps_per_epoch: The updates for each step of the scheduler, if they are known.
        epoch_length: The updates in an epoch, as a checkpoint gives them.
        batches: The number of batches that a batch normalization has counted.
    """

    step: int | None
    counted: int | None
    steps_per_epoch: int | None
    epoch_length: int | None
    batches: int | None


def import_schedules(
    given: Sequence[Any],
    optimizers: Sequence[Any],
    saved: Sequence[Mapping[str, Any]],
    progress: Progress,
    has_no_scale_fn: bool,
) -> tuple[dict[int, optax.Schedule], int | None]:
    """The schedule over updates of each group that has one, and the step if it is known."""
    indices = sources.group_indices(saved)
    result: dict[int, optax.Schedule] = {}
    if given and all(map(callable, given)):
        if len(given) not in (1, count := indices[-1].stop):
            raise ValueError(f"scheduler lists {len(given)} schedules for {count} groups")
        own = [_stretched(schedule, progress.steps_per_epoch or 1, 0) for schedule in given]
        return {index: own[index % len(own)] for index in range(count)}, progress.step
    for owner, members in _by_optimizer(given, optimizers).items():
        state = _as_one([describe(member) for member in members.values()])
        state = without_scale_fn(state) if has_no_scale_fn else state
        found = schedules(state, saved[owner]["param_groups"])
        epoch = fractional_epoch(state)
        if epoch is None:
            step, steps, lead = _pace(state, progress)
            own = [_stretched(schedule, steps, lead) for schedule in found]
        else:
            step, steps, lead = _fractional_pace(epoch, progress)
            own = [_gliding(schedule, steps, lead) for schedule in found]
        progress = progress._replace(step=step)
        result |= dict(zip(indices[owner], own, strict=True))
    return result, progress.step


def export_schedulers(
    given: Sequence[Any],
    optimizers: Sequence[Any],
    exported: Sequence[Mapping[str, Any]],
    epochs: Mapping[int, float],
) -> list[dict[str, Any] | None]:
    """Each scheduler's ``state_dict`` at the epoch that ``epochs`` gives for its groups.

    This also moves the rate of any group in ``exported`` that has no epoch, as nothing trains it.
    """
    indices = sources.group_indices(exported)
    result = {}
    for owner, members in _by_optimizer(given, optimizers).items():
        groups = exported[owner]["param_groups"]
        own = {epochs[i] for i in indices[owner] if i in epochs}
        if len(own) != 1:
            raise ValueError(f"a scheduler has one epoch, but tx has {sorted(own)} for its groups")
        state = _as_one([describe(x) for x in members.values()])
        epoch = own.pop()
        with contextlib.suppress(UnreadableScheduler):
            found = schedules(state, groups)
            for index, group, schedule in zip(indices[owner], groups, found, strict=True):
                rate = float(schedule(epoch))
                if index not in epochs:
                    group["lr"] = rate
                elif not same_rate(rate, group["lr"], group):
                    raise ValueError(
                        f"after {epoch} steps the scheduler has lr={rate}, but tx {group['lr']}. "
                        "Pass the scheduler that tx follows. If it steps once an epoch, tx needs "
                        "a schedule from lr_scheduler.per_epoch"
                    )
        for place, member in members.items():
            saved = member if isinstance(member, Mapping) else member.state_dict()
            result[place] = moved(saved, epoch, [plain(x["lr"]) for x in groups])
    return [result.get(place) for place in range(len(given))]


def _by_optimizer(given: Sequence[Any], optimizers: Sequence[Any]) -> dict[int, dict[int, Any]]:
    """For the index of each optimizer, its schedulers by their places in ``given``."""
    result: dict[int, dict[int, Any]] = {}
    for place, source in enumerate(given):
        scheduler = sources.unwrapped(sources.opened(source), "scheduler")
        if scheduler is None:
            continue
        own = sources.unwrapped(getattr(scheduler, "optimizer", None), "optimizer")
        owners = [index for index, optimizer in enumerate(optimizers) if optimizer is own]
        if not owners and own is not None and all(hasattr(x, "step") for x in optimizers):
            raise ValueError("the scheduler belongs to another optimizer")
        if not owners and len(optimizers) not in (1, len(given)):
            raise ValueError(
                f"saved schedulers do not name their optimizers: pass scheduler= with one, or "
                f"None, for each of the {len(optimizers)}"
            )
        result.setdefault(owners[0] if owners else place % len(optimizers), {})[place] = scheduler
    return result


def _as_one(states: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Schedulers that step one optimizer in turn act as a ``ChainedScheduler`` of them does."""
    return states[0] if len(states) == 1 else {"_schedulers": states}


def _stretched(schedule: optax.Schedule, steps: int, lead: int) -> optax.Schedule:
    return schedule if (steps, lead) == (1, 0) else Stretched(schedule, steps, lead)


def _gliding(schedule: optax.Schedule, steps: int, lead: int) -> optax.Schedule:
    if math.isnan(jax.jit(schedule)(1.5)):
        raise ValueError(
            "the loop gives the scheduler fractions of an epoch, and JAX cannot trace its "
            "function. Pass scheduler= with a schedule over updates, as in "
            f"lr_scheduler.LambdaLR(lr, lambda step: lr_lambda(max(step{lead:+}, 0) / {steps}))"
        )
    return Gliding(schedule, steps, lead)


def _pace(state: Mapping[str, Any], progress: Progress) -> tuple[int, int, int]:
    """The step, the updates for each of the scheduler's steps, and by how many it is ahead."""
    epoch = epoch_of(state)
    if not (epoch or progress.step or progress.steps_per_epoch):
        progress = progress._replace(steps_per_epoch=usual_pace(state))
    step = _step_without_count(epoch, progress) if progress.step is None else progress.step
    steps = progress.steps_per_epoch or _evident_pace(epoch, step, progress)
    # A run may be saved before or after scheduler.step().
    fits = steps is not None and epoch in (step // steps, (step - 1) // steps)
    if steps == 1:
        return step, 1, 0 if fits else epoch - step
    if steps is None or not fits:
        raise ValueError(
            f"the scheduler has stepped {epoch} times and the optimizer {step} times. {_ASK}"
            + (f", which {steps} is not" if steps else "")
            + f". {_SKIPPED}"
        )
    if epoch < step // steps and state.get("_step_count", 0) > epoch + 1:
        raise ValueError(
            f"the loop has called scheduler.step({epoch}) after {step // steps} epochs, which "
            "does not tell the next rate. Pass scheduler= with the schedule itself"
        )
    return step, steps, 0


def _evident_pace(epoch: int, step: int, progress: Progress) -> int | None:
    """The updates for each step of the scheduler, if the counts leave only one answer."""
    if not epoch:
        return None
    if epoch == step:
        return 1
    if progress.epoch_length and epoch == step // progress.epoch_length:
        return progress.epoch_length
    return 1 if epoch > 1 and epoch in (step - 1, progress.counted) else None


def _step_without_count(epoch: int, progress: Progress) -> int:
    """SGD, Muon and LBFGS count no steps. Batch normalization does, if the model has any."""
    steps = progress.steps_per_epoch
    batches = progress.batches
    if steps is not None:
        fits = steps > 1 and batches and epoch in (batches // steps, (batches - 1) // steps)
        return batches if fits and batches else epoch * steps
    if batches is None or not epoch <= batches <= 1.5 * epoch:
        raise ValueError(
            f"the scheduler has stepped {epoch} times, and the optimizer has no count of its own "
            f"steps. {_ASK}, and in the middle of an epoch also step= with the updates so far"
        )
    return epoch


def _fractional_pace(epoch: float, progress: Progress) -> tuple[int, int, int]:
    """As :func:`_pace`, for ``scheduler.step(epoch + i / n)``. The lead is in updates."""
    steps = progress.steps_per_epoch or progress.epoch_length
    if steps:
        done = round(epoch * steps)
        step = done + 1 if progress.step is None else progress.step  # i starts at 0
        if math.isclose(epoch * steps, done, rel_tol=1e-6) and done in (step, step - 1):
            return step, steps, done - step
    raise ValueError(
        f"the loop has called scheduler.step({epoch:g}). Pass steps_per_epoch= with the number of "
        "updates in an epoch" + (f", which {steps} is not. {_SKIPPED}" if steps else "")
    )
