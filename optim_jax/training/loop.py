"""The engine's way through the epochs, with the records that it makes on the way."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from optim_jax._trees import PyTree
from optim_jax.training.feed import ONE_PASS, Feed
from optim_jax.training.grouping import LOOP_STEPS, SmallSteps, Stack, grouped
from optim_jax.training.handlers import Handlers
from optim_jax.training.policy import new_record, prefixed
from optim_jax.training.run import Run
from optim_jax.training.step import TrainStep


class Plan(NamedTuple):
    """``Engine.train`` documents the fields. ``validate`` scores the run's current state."""

    validate: Callable[[], dict[str, Any]] | None
    log_every: int | None
    steps_per_call: int | None


class Loop:
    """Trains ``run`` to its end. ``steps`` gives the engine's step, which a hook may rebuild."""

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
        self._record_if_due()  # a checkpoint may be from just before that
        if run.stopped:
            return False
        left = max(self._left(), 0)
        is_cut = run.steps and (run.total_batches is None or run.batches + left < run.total_batches)
        for batch in self._grouped(itertools.islice(batches, left) if is_cut else batches):
            if not run.stopped:
                self._take(batch)
            if run.stopped:
                break
        if run.stopped:
            return False
        if is_cut and self._left() <= 0:
            self._record(ends_epoch=False)
            return False
        if not run.batches:
            raise ValueError(f"epoch {run.epoch} has no batches{ONE_PASS}")
        self._feed.end_epoch()
        self._record(ends_epoch=True)
        return True

    def _take(self, batch: Stack | PyTree) -> None:
        run, step = self._run, self._step
        steps = batch.steps if isinstance(batch, Stack) else 1
        if isinstance(batch, Stack):
            run.state, run.metrics, sums = step.scan(run.state, *batch)
            run.totals.add_sums(sums, steps)
        else:
            run.state, run.metrics = step(run.state, batch)
            run.totals.add(run.metrics)
        run.step += steps
        run.batches += steps
        run.seconds = time.perf_counter() - self._began
        if steps > 1 and self._plan.steps_per_call is None:
            self._check_all_but_last()
        self._handlers.fire("update", run, run.step, steps)
        if self._intervals:
            self._record_if_due()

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
        last = run.history[-1] if run.history and run.history[-1]["step"] == run.step else None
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
        batches = min(run.batches, run.step - (run.history[-1]["step"] if run.history else 0))
        record = new_record(run.epoch, run.step, means, seconds, seconds)
        return record | {"seconds_per_batch": seconds / max(batches, 1)}

    def _grouped(self, batches: Iterable[PyTree]) -> Iterator[Stack | PyTree]:
        """The batches, in stacks if that was asked for, or if it pays and nothing can tell."""
        run, size, batches = self._run, self._plan.steps_per_call, self._sampled(batches)
        if size == 1:
            return batches
        if size is not None:
            return grouped(batches, size, lambda: _until(run.step, self._intervals, size))
        is_long = self._feed.is_fixed and (run.total_batches or 0) >= LOOP_STEPS
        if not is_long or jax.process_count() > 1:
            return batches
        is_watched = self._handlers.intervals("sample") or self._room(0) == 1
        room = None if is_watched else lambda: self._room(run.step)
        return self._steps()[1].grouped(run, batches, room)

    def _room(self, step: int) -> int:
        """How many steps can follow ``step`` until an exact hook or a record is due."""
        return _until(step, self._handlers.intervals("update") + self._intervals, LOOP_STEPS + 1)

    def _check_all_but_last(self) -> None:
        """One at a time, a step that is not finite would have raised before this hook is due."""
        run = self._run
        if self._room(run.step - 1) == 1 and 0 < int(run.state.fault.step) < run.step:
            self._step.check(run.state)

    def _sampled(self, batches: Iterable[PyTree]) -> Iterator[PyTree]:
        run, batches = self._run, iter(batches)
        for step in itertools.count(run.step + 1):
            try:
                run.batch = next(batches)
            except StopIteration:
                return
            except Exception:
                if run.stopped:  # the signal that stops the run has ended a loader's workers too
                    return
                raise
            self._handlers.fire("sample", run, step)
            if run.stopped:
                return
            yield run.batch


def _until(step: int, intervals: list[int], most: int) -> int:
    return min((n - step % n for n in intervals), default=most)
