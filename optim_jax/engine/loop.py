"""The engine's way through the epochs, which takes a small model's steps in groups."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._sharding import mesh_of
from optim_jax._trees import PyTree
from optim_jax.distributed.workers import common, gather
from optim_jax.engine.records import new_record, prefixed
from optim_jax.engine.run import Handlers, Run
from optim_jax.loaders.iterator import ONE_PASS, EpochIterator
from optim_jax.metrics.measures import Counts
from optim_jax.step.state import TrainState
from optim_jax.step.train_step import TrainStep

# Up to this much memory traffic in a step, a CPU spends more on the call than on the work.
SMALL_BYTES = 2.5e7
LOOP_STEPS = 64
_STACKED_BYTES = 2**24


class Stack(NamedTuple):
    """Batches along a new first axis. The first ``steps`` of them are real."""

    batches: PyTree
    steps: int


def memory_traffic(lowered: jax.stages.Lowered) -> float:
    """The bytes that a program reads and writes, by XLA's estimate."""
    cost = lowered.cost_analysis() or lowered.compile().cost_analysis() or {}
    return cost.get("bytes accessed", math.inf)


def grouped(
    batches: Iterable[PyTree], size: int, room: Callable[[], int]
) -> Iterator[Stack | PyTree]:
    """A stack wherever ``size`` batches have one shape and ``room()``, and else each by itself."""
    batches = iter(batches)
    while group := list(itertools.islice(batches, min(size, room()))):
        stacked = None
        if len(group) == size > 1:
            with contextlib.suppress(ValueError, TypeError):  # their shapes differ
                stacked = jax.tree.map(_stack, *group)
        yield from group if stacked is None else [Stack(stacked, size)]


class SmallSteps:
    """Groups the steps of a small model. One compiled loop takes any number of them.

    XLA may round differently in a loop. Such a step therefore runs in one even when it runs alone,
    so that hooks and resumes, which cut the groups, change no bit.
    """

    def __init__(self, step: TrainStep) -> None:
        self._step = step
        self._is_small: dict[Any, dict[Any, bool]] = {}

    def grouped(
        self, run: Run, batches: Iterable[PyTree], room: Callable[[], int] | None
    ) -> Iterator[Stack | PyTree]:
        """Stack batches with the first one's shapes, up to ``room()`` of them, or else singly."""
        is_small = self._is_small.setdefault(tuple(map(_kind, jax.tree.leaves(run.state))), {})
        group: list[list[Any]] = []
        usual: Any = None
        for batch in batches:
            leaves, structure = jax.tree.flatten(batch)
            form = (structure, tuple(map(_kind, leaves)))
            if form not in is_small:
                is_small[form] = None not in form[1] and self._pays(run.state, batch)
            usual = usual or form
            if is_small[form] and form == usual and room is not None:
                # A source may fill the same arrays again for its next batch.
                group.append(list(map(_kept, leaves)))
                if len(group) == min(room(), LOOP_STEPS):
                    yield _stacked(usual[0], group)
                continue
            if group:
                yield _stacked(usual[0], group)
            alone = (x[None] for x in leaves)
            yield Stack(jax.tree.unflatten(structure, alone), 1) if is_small[form] else batch
        if group:
            yield _stacked(usual[0], group)

    def _pays(self, state: TrainState, batch: PyTree) -> bool:
        """No clock decides, so runs repeat."""
        if state.step.ndim or mesh_of((state, batch)) is not None:
            return False
        if _bytes(state) > SMALL_BYTES / 4 or LOOP_STEPS * _bytes(batch) > _STACKED_BYTES:
            return False
        return memory_traffic(self._step.jitted.lower(state, batch)) < SMALL_BYTES


def _bytes(tree: PyTree) -> int:
    return sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(tree))


def _kept(x: Any) -> Any:
    return x.copy() if isinstance(x, np.ndarray) else x


def _kind(x: Any) -> Any:
    """None for a value such as a Python number, whose weak type a stack would lose."""
    is_array = isinstance(x, np.ndarray | np.generic) or (
        isinstance(x, jax.Array) and not x.weak_type
    )
    return (x.shape, x.dtype) if is_array else None


def _stacked(structure: Any, group: list[list[Any]]) -> Stack:
    """Empty ``group`` into a stack, which its last batch fills up."""
    columns = zip(*group, *group[-1:] * (LOOP_STEPS - len(group)), strict=True)
    stack = Stack(structure.unflatten([_stack(*column) for column in columns]), len(group))
    group.clear()
    return stack


def _stack(*arrays: Any) -> Any:
    return _stack_on_device(arrays) if isinstance(arrays[0], jax.Array) else np.array(arrays)


_stack_on_device = jax.jit(jnp.stack)


class Plan(NamedTuple):
    """``Engine.train`` documents the fields. ``validate`` scores the run's current state."""

    validate: Callable[[], dict[str, Any]] | None
    log_every: int | None
    steps_per_call: int | None


class Loop:
    """Trains ``run`` to its end. ``steps`` gives the engine's step, which a hook may rebuild.

    A step is an update. The loop counts the batches that wait for one, so that it knows the step
    without asking the device.
    """

    def __init__(
        self,
        run: Run,
        iterator: EpochIterator,
        plan: Plan,
        handlers: Handlers,
        steps: Callable[[], tuple[TrainStep, SmallSteps]],
    ) -> None:
        self._run = run
        self._iterator = iterator
        self._plan = plan
        self._handlers = handlers
        self._steps = steps
        self._began = 0.0
        self._intervals = [n for n in (run.valid_every, plan.log_every) if n]
        self._waiting = self._step.waiting(run.state)
        self._run_batches = common(run.state.run_batches())

    @property
    def _step(self) -> TrainStep:
        return self._steps()[0]

    def train(self) -> None:
        run = self._run
        for epoch in itertools.count(self._step.position(run.state)[0]):
            is_over = 0 < run.epochs < epoch or (self._left() <= 0 and not run.batches)
            if run.stopped or is_over:
                break
            run.epoch = epoch
            if not self._epoch():
                break

    def _epoch(self) -> bool:
        """Return whether the epoch has ended."""
        run = self._run
        batches, run.total_batches = self._iterator.epoch(run.epoch, run.batches)
        if run.batches == 0:
            self._handlers.fire("start_epoch", run, run.epoch)
        self._began = time.perf_counter() - run.seconds
        if not self._waiting:
            self._record_if_due()  # a checkpoint may be from just before that
        is_exhausted = self._take_all(iter(batches))
        if is_exhausted and self._waiting and run.batches:
            self._flush()
        if run.stopped:
            return False
        if not is_exhausted:
            self._record(ends_epoch=False)
            return False
        if not run.batches:
            raise ValueError(f"epoch {run.epoch} has no batches{ONE_PASS}")
        self._iterator.end_epoch()
        self._record(ends_epoch=True)
        return True

    def _take_all(self, batches: Iterator[PyTree]) -> bool:
        """Take the epoch's batches up to the run's end, and return whether that was all of them."""
        run = self._run
        while not run.stopped:
            needed = self._batches_for(self._left())
            goal = run.batches + needed
            is_cut = run.steps and (run.total_batches is None or goal < run.total_batches)
            for batch in self._grouped(itertools.islice(batches, needed) if is_cut else batches):
                if not run.stopped:
                    self._take(batch)
                if run.stopped:
                    break
            if not is_cut or run.batches < goal:
                return not run.stopped
            if self._left() <= 0:
                break
        return False

    def _take(self, batch: Stack | PyTree) -> None:
        run = self._run
        step = self._step
        batches = batch.steps if isinstance(batch, Stack) else 1
        if isinstance(batch, Stack):
            run.state, run.metrics, sums = step.scan(run.state, *batch)
            run.totals.add_sums(sums, batches)
        else:
            run.state, run.metrics = step(run.state, batch)
            run.totals.add(run.metrics)
        run.batches += batches
        self._run_batches += batches
        run.seconds = time.perf_counter() - self._began
        if step.skips_batches:  # only the device knows whether they counted
            steps = common(run.state.step) - run.step
            self._waiting = step.waiting(run.state)
        else:
            waiting = min(self._waiting, step.accumulate - 1)
            steps, self._waiting = divmod(waiting + batches, step.accumulate)
        if not steps:
            return
        if batches > 1 and self._plan.steps_per_call is None:
            self._check_all_but_last(steps)
        self._count(steps)

    def _flush(self) -> None:
        """End the epoch with an update for the batches that are left over."""
        run = self._run
        run.state, metrics = self._step.flush(run.state, run.batch)
        run.metrics = run.metrics | metrics
        run.totals.add_on_host({"skipped": Counts(np.sum(gather(metrics["skipped"])))})
        self._step.check(run.state)
        self._waiting = 0
        self._count(1)

    def _count(self, steps: int) -> None:
        """Count so many updates, and call what is due after them."""
        run = self._run
        run.step += steps
        self._handlers.fire("update", run, run.step, steps)
        if self._intervals:
            self._record_if_due()

    def _batches_for(self, steps: int) -> int:
        """The fewest batches that can make so many more steps."""
        accumulate = self._step.accumulate
        skipped = accumulate - 1 if self._step.skips_batches else 0
        ahead = min(self._waiting, accumulate - 1) + skipped
        return max(steps * accumulate - ahead, 1) if steps > 0 else 0

    def _left(self) -> int:
        """The steps that the run may still take, or if they are not limited 1."""
        return self._run.steps - self._run.step if self._run.steps else 1

    def _record_if_due(self) -> None:
        """The end of an epoch, or of the run, makes a record anyway."""
        run = self._run
        is_inside = run.batches not in (0, run.total_batches) and self._left() > 0
        if is_inside and not run.stopped and any(run.step % n == 0 for n in self._intervals):
            self._record(ends_epoch=False)

    def _record(self, ends_epoch: bool) -> None:
        """Add a record, unless this step has one that says it all, and call the hooks."""
        run = self._run
        validate = self._plan.validate
        self._step.check(run.state)
        is_last = self._left() <= 0 or (ends_epoch and run.epoch == run.epochs)
        is_scheduled = run.step % run.valid_every == 0 if run.valid_every else ends_epoch
        validates = validate is not None and (is_scheduled or is_last)
        last = run.history[-1] if run.history else None
        if last is not None and (last["epoch"], last["step"]) != (run.epoch, run.step):
            last = None
        is_new = last is None or (validates and "valid_loss" not in last)
        if is_new:
            record = dict(last or self._summary())
            if validate is not None and validates:
                record |= prefixed("valid", validate())
            is_due = ends_epoch or any(run.step % n == 0 for n in self._intervals)
            if not (is_scheduled if validates else is_due):
                record["unscheduled"] = True
            run.history.append(record | self._step.traffic(run.state))
            run.totals = self._step.new_totals()
            run.seconds = 0.0
        if ends_epoch:
            run.state = run.state.next_epoch()
            run.batches = 0
        self._handlers.fire_after(run, record=is_new, epoch=ends_epoch)
        self._began = time.perf_counter() - run.seconds

    def _summary(self) -> dict[str, Any]:
        run = self._run
        means = run.totals.result()
        seconds = time.perf_counter() - self._began
        steps = run.step - (run.history[-1]["step"] if run.history else 0)
        batches = min(run.batches, steps * self._step.accumulate)
        record = new_record(run.epoch, run.step, means, seconds, seconds)
        return record | {"seconds_per_batch": seconds / max(batches, 1)}

    def _grouped(self, batches: Iterable[PyTree]) -> Iterator[Stack | PyTree]:
        """The batches, in stacks if that was asked for, or if it pays and nothing can tell."""
        run = self._run
        size = self._plan.steps_per_call
        batches = self._sampled(batches)
        batches = map(self._step.pad, batches)
        if size == 1:
            return batches
        if size is not None:
            length = size * self._step.accumulate
            return grouped(batches, length, lambda: self._room(self._intervals, size))
        is_long = self._iterator.is_fixed and (run.total_batches or 0) >= LOOP_STEPS
        if not is_long or jax.process_count() > 1:
            return batches
        intervals = self._update_intervals
        is_watched = self._handlers.intervals("sample") or (
            self._step.accumulate == 1 and 1 in intervals()
        )
        room = None if is_watched else lambda: self._room(intervals(), LOOP_STEPS)
        return self._steps()[1].grouped(run, batches, room)

    def _update_intervals(self) -> list[int]:
        """The steps between two calls of each exact hook, and between two records."""
        return self._handlers.intervals("update") + self._intervals

    def _room(self, intervals: list[int], most: int) -> int:
        """How many batches can follow until one of ``intervals`` ends, or else ``most`` steps."""
        return self._batches_for(min((n - self._run.step % n for n in intervals), default=most))

    def _check_all_but_last(self, steps: int) -> None:
        """One at a time, a batch that is not finite would have raised before a hook is due."""
        run = self._run
        step = run.step + steps
        if any(step % n == 0 for n in self._update_intervals()):
            fault = int(run.state.fault.step)
            if 0 < fault < step or (fault and self._step.accumulate > 1):
                self._step.check(run.state)

    def _sampled(self, batches: Iterable[PyTree]) -> Iterator[PyTree]:
        run = self._run
        batches = iter(batches)
        for number in itertools.count(self._run_batches + 1):
            try:
                run.batch = next(batches)
            except StopIteration:
                return
            except Exception:
                if run.stopped:  # the signal that stops the run has ended a loader's workers too
                    return
                raise
            if not run.stopped:  # a signal may have come meanwhile
                self._handlers.fire("sample", run, number)
            if run.stopped:
                return
            yield run.batch
