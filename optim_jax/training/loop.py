"""The engine's way through the epochs, with the records that it makes on the way."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.distributed.workers import common, gather
from optim_jax.training.feed import ONE_PASS, Feed
from optim_jax.training.grouping import LOOP_STEPS, SmallSteps, Stack, grouped
from optim_jax.training.handlers import Handlers
from optim_jax.training.measures import Counts
from optim_jax.training.policy import new_record, prefixed
from optim_jax.training.run import Run
from optim_jax.training.step import TrainStep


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
        feed: Feed,
        plan: Plan,
        handlers: Handlers,
        steps: Callable[[], tuple[TrainStep, SmallSteps]],
    ) -> None:
        self._run, self._feed, self._plan, self._handlers = run, feed, plan, handlers
        self._steps, self._began = steps, 0.0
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
        batches, run.total_batches = self._feed.epoch(run.epoch, run.batches)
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
        self._feed.end_epoch()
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
        run, step = self._run, self._step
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
        run, validate = self._run, self._plan.validate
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
            run.totals, run.seconds = self._step.new_totals(), 0.0
        if ends_epoch:
            run.state, run.batches = run.state.next_epoch(), 0
        self._handlers.fire_after(run, record=is_new, epoch=ends_epoch)
        self._began = time.perf_counter() - run.seconds

    def _summary(self) -> dict[str, Any]:
        run = self._run
        means, seconds = run.totals.result(), time.perf_counter() - self._began
        steps = run.step - (run.history[-1]["step"] if run.history else 0)
        batches = min(run.batches, steps * self._step.accumulate)
        record = new_record(run.epoch, run.step, means, seconds, seconds)
        return record | {"seconds_per_batch": seconds / max(batches, 1)}

    def _grouped(self, batches: Iterable[PyTree]) -> Iterator[Stack | PyTree]:
        """The batches, in stacks if that was asked for, or if it pays and nothing can tell."""
        run, size, batches = self._run, self._plan.steps_per_call, self._sampled(batches)
        batches = map(self._step.pad, batches)
        if size == 1:
            return batches
        if size is not None:
            length = size * self._step.accumulate
            return grouped(batches, length, lambda: self._room(self._intervals, size))
        is_long = self._feed.is_fixed and (run.total_batches or 0) >= LOOP_STEPS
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
        run, batches = self._run, iter(batches)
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
