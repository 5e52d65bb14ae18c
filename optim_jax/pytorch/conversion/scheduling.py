"""Which scheduler serves which of the optimizers' groups, and how its steps relate to theirs."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import optax

from optim_jax.pytorch.conversion import schedulers, sources
from optim_jax.pytorch.conversion.saved import same_rate
from optim_jax.pytorch.conversion.tensors import plain
from optim_jax.pytorch.lr_scheduler.base import Gliding, Stretched

_ASK = (
    "Pass steps_per_epoch= with the number of updates between two steps of the scheduler (1 if it "
    "steps with every update)"
)
_SKIPPED = "If a GradScaler skipped updates, pass step= with a count that includes them"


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
        state = _as_one([schedulers.describe(member) for member in members.values()])
        state = schedulers.without_scale_fn(state) if has_no_scale_fn else state
        found = schedulers.schedules(state, saved[owner]["param_groups"])
        if (epoch := schedulers.fractional_epoch(state)) is None:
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
    indices, result = sources.group_indices(exported), {}
    for owner, members in _by_optimizer(given, optimizers).items():
        groups = exported[owner]["param_groups"]
        if len(own := {epochs[i] for i in indices[owner] if i in epochs}) != 1:
            raise ValueError(f"a scheduler has one epoch, but tx has {sorted(own)} for its groups")
        state, epoch = _as_one([schedulers.describe(x) for x in members.values()]), own.pop()
        with contextlib.suppress(schedulers.UnreadableScheduler):
            found = schedulers.schedules(state, groups)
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
            result[place] = schedulers.moved(saved, epoch, [plain(x["lr"]) for x in groups])
    return [result.get(place) for place in range(len(given))]


def _by_optimizer(given: Sequence[Any], optimizers: Sequence[Any]) -> dict[int, dict[int, Any]]:
    """For the index of each optimizer, its schedulers by their places in ``given``."""
    result: dict[int, dict[int, Any]] = {}
    for place, source in enumerate(given):
        if (scheduler := sources.unwrapped(sources.opened(source), "scheduler")) is None:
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
    epoch = schedulers.epoch_of(state)
    if not (epoch or progress.step or progress.steps_per_epoch):
        progress = progress._replace(steps_per_epoch=schedulers.usual_pace(state))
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
    steps, batches = progress.steps_per_epoch, progress.batches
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
