"""The training and evaluation loop, with torchnet's ten hooks."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree
from optim_jax.training.build import make_train_step
from optim_jax.training.events import TracedHook, check_event
from optim_jax.training.feed import ONE_PASS, Batches, Feed
from optim_jax.training.grouping import LOOP_STEPS, SmallSteps, Stack, grouped
from optim_jax.training.policy import new_record, prefixed, warn_if_untrained
from optim_jax.training.run import Run
from optim_jax.training.state import TrainState
from optim_jax.training.step import TrainStep
from optim_jax.training.totals import Totals


class Hooks(Protocol):
    """A set of hooks that registers itself, as those in ``optim_jax.hooks`` do."""

    def attach(self, engine: "Engine") -> None: ...


class _Handler(NamedTuple):
    order: int
    hook: Callable[[Run], Any]
    every: int
    training: bool | None
    exact: bool


class Engine:
    """Trains and evaluates any model with any Optax optimizer.

    Training fires ``start``; for each epoch ``start_epoch``; for each batch ``sample``,
    ``forward``, ``forward_criterion``, ``backward_criterion``, ``backward`` and ``update``; then
    ``end_epoch``; and at last ``end``. Evaluation fires ``start``, ``sample``, ``forward``,
    ``forward_criterion`` and ``end``. The four events from ``forward`` to ``backward`` happen
    inside the jitted step and take pure functions, through :meth:`trace`. The others take ordinary
    Python, through :meth:`on`.

    Args:
        fn: The loss function or, with ``criterion=``, the model.
        optimizer: Any Optax optimizer.
        hooks: Ready-made hooks from ``optim_jax.hooks``.
        **options: Any other argument of :func:`make_train_step`.

    >>> import optim_jax as oj
    >>> engine = Engine(lambda w, x: (w - x) ** 2, oj.sgd(0.25))
    >>> @engine.on("end_epoch")
    ... def report(run):
    ...     print(run.epoch, run.history[-1]["loss"])
    >>> run = engine.train(0.0, [4.0, 4.0], epochs=2)
    1 10.0
    2 0.625
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        *,
        hooks: Iterable[Hooks] = (),
        **options: Any,
    ) -> None:
        self._handlers: dict[str, list[_Handler]] = defaultdict(list)
        given: Mapping[str, Iterable[TracedHook]] = options.pop("traced_hooks", None) or {}
        self._traced = {event: tuple(functions) for event, functions in given.items()}
        self._build = lambda: make_train_step(fn, optimizer, traced_hooks=self._traced, **options)
        self.step: TrainStep = self._build()
        self._small = SmallSteps(self.step)
        for hook in hooks:
            if not hasattr(hook, "attach"):
                raise TypeError(f"{hook!r} has no attach(engine); a function goes to engine.on")
            hook.attach(self)

    def on(
        self,
        event: str,
        hook: Callable[[Run], Any] | None = None,
        *,
        every: int = 1,
        training: bool | None = None,
        order: int = 0,
        exact: bool = True,
    ) -> Any:
        """Call ``hook(run)``, which is ordinary Python, at ``event``. Also works as a decorator.

        Args:
            event: ``start``, ``start_epoch``, ``sample``, ``update``, ``end_epoch`` or ``end``.
            hook: A function of the :class:`Run`.
            every: Call it only for each n-th epoch or batch.
            training: True or False to call it only in training or only in evaluation.
            order: Hooks run from low to high, and otherwise as they were registered.
            exact: False lets an ``update`` hook be called once for several steps of a small model,
                which can then be taken in one compiled loop.

        Returns:
            ``hook`` itself or, without one, a decorator that registers a function.
        """
        check_event(event, traced=False)
        _checks.counting(every=every)
        if every != 1 and event in ("start", "end"):
            raise ValueError(f"{event!r} happens once, so every={every} has no meaning")
        if hook is None:
            return partial(self.on, event, every=every, training=training, order=order, exact=exact)
        self._handlers[event].append(_Handler(order, hook, every, training, exact))
        self._handlers[event].sort(key=lambda handler: handler.order)
        return hook

    def trace(self, event: str, hook: TracedHook | None = None) -> Any:
        """Compile the pure function ``hook(trace)`` into the step. Also works as a decorator.

        Its Python runs only while the step is traced. It takes a :class:`Trace` and returns None,
        a dict of metrics, or ``Replace(value)`` to swap the event's value: the model's output at
        ``forward``, the loss at ``forward_criterion``, the loss's gradient for the output at
        ``backward_criterion``, and its gradient for the weights at ``backward``.

        Args:
            event: ``forward``, ``forward_criterion``, ``backward_criterion`` or ``backward``.
            hook: A pure function of the :class:`Trace`.

        Returns:
            ``hook`` itself or, without one, a decorator that registers a function.
        """
        check_event(event, traced=True)
        if hook is None:
            return lambda hook: self.trace(event, hook)
        self._traced = self._traced | {event: (*self._traced.get(event, ()), hook)}
        self.step = self._build()
        self._small = SmallSteps(self.step)
        return hook

    def train(
        self,
        start: optax.Params | TrainState,
        batches: Batches,
        *,
        epochs: int = 1,
        batches_per_epoch: int | None = None,
        valid: Iterable[PyTree] | None = None,
        model_state: PyTree = None,
        seed: int | jax.Array = 0,
        steps_per_call: int | None = None,
    ) -> Run:
        """Train up to the end of epoch number ``epochs``.

        Args:
            start: Initial weights, or a state to carry on from. It is copied.
            batches: An iterable that is gone through once for each epoch, or a function from the
                epoch's number to such an iterable.
            epochs: The number of the last epoch, counted from the state's first.
            batches_per_epoch: Ends an epoch after this many batches. An iterable then carries on
                across epochs, so it may be an endless sampler.
            valid: Batches to evaluate after each epoch.
            model_state: The model's initial state, such as batch statistics.
            seed: The source of dropout and noise.
            steps_per_call: Take this many steps in one compiled loop. Their ``sample`` hooks all
                run before, and ``update`` hooks once after. By default a small model's steps are
                grouped only where no hook can tell.

        Returns:
            The finished :class:`Run`, with the final ``state`` and the ``history``.
        """
        _checks.counting(epochs=epochs, steps_per_call=_checks.optional(steps_per_call))
        if isinstance(start, TrainState):
            state = _copy(start)
            if (done := self.step.position(state)[0] - 1) >= epochs:
                raise ValueError(f"epochs={epochs}, but the state has finished {done} already")
        else:
            state = self.step.init(start, model_state=model_state, seed=seed)
        run = Run(True, state, self.step.new_totals(), epochs)
        run.epoch, run.step, run.batches = self.step.position(state)
        del state  # a hook that replaces it frees its memory
        with run.cleanup:
            self._fire("start", run)
            feed = Feed(batches, batches_per_epoch, run.step if run.restored else 0)
            first = self.step.position(run.state)[0]
            for epoch in range(first, epochs + 1):
                if run.stopped:
                    break
                run.epoch = epoch
                self._train_epoch(run, feed, valid, steps_per_call)
            self.step.check(run.state)
            warn_if_untrained(None if run.stopped else self.step.why_untrained(run.state))
            self._fire("end", run)
        return run

    def evaluate(
        self,
        weights: optax.Params | TrainState,
        batches: Iterable[PyTree],
        *,
        model_state: PyTree = None,
    ) -> dict[str, Any]:
        """Score a model on batches, in evaluation mode.

        Args:
            weights: The weights, or a state whose ``eval_params`` are to be used.
            batches: The batches to score.
            model_state: The model state that goes with bare weights.

        Returns:
            The mean loss and metrics, by name.
        """
        state: Any = weights if isinstance(weights, TrainState) else None
        run = Run(False, state, Totals())
        if state is not None:
            run.epoch, run.step, _ = self.step.position(state)
            weights, model_state = self.step.eval_model(state)
        run.total_batches = len(batches) if isinstance(batches, Sized) else None
        with run.cleanup:
            self._fire("start", run)
            for run.batch in batches:
                self._fire("sample", run, run.batches + 1)
                if run.stopped:
                    break
                run.metrics = self.step.evaluate(
                    weights, run.batch, model_state=model_state, epoch=run.epoch, step=run.step
                )
                run.totals.add(run.metrics)
                run.batches += 1
            if not run.batches and not run.stopped:
                raise ValueError(f"there is nothing to evaluate{ONE_PASS}")
            result = run.totals.result()
            result.pop("skipped", None)
            run.history.append(result)
            self._fire("end", run)
        return result

    def _train_epoch(
        self, run: Run, feed: Feed, valid: Iterable[PyTree] | None, steps_per_call: int | None
    ) -> None:
        batches, run.total_batches = feed.epoch(run.epoch, run.batches)
        if run.batches == 0:
            self._fire("start_epoch", run, run.epoch)
        if run.stopped:
            return
        began = time.perf_counter() - run.seconds
        for batch in self._grouped(run, batches, steps_per_call, feed.is_fixed):
            if run.stopped:
                break
            steps = batch.steps if isinstance(batch, Stack) else 1
            if isinstance(batch, Stack):
                run.state, run.metrics, sums = self.step.scan(run.state, *batch)
                run.totals.add_sums(sums, steps)
            else:
                run.state, run.metrics = self.step(run.state, batch)
                run.totals.add(run.metrics)
            run.step += steps
            run.batches += steps
            run.seconds = time.perf_counter() - began
            if steps > 1 and steps_per_call is None:
                self._check_all_but_last(run)
            self._fire("update", run, run.step, steps)
            if run.stopped:
                break
        if run.stopped:
            return
        if not run.batches:
            raise ValueError(f"epoch {run.epoch} has no batches{ONE_PASS}")

        self.step.check(run.state)
        means, seconds = run.totals.result(), time.perf_counter() - began
        record = new_record(run.epoch, run.step, means, seconds, seconds)
        record["seconds_per_batch"] = seconds / run.batches
        if valid is not None:
            record |= prefixed("valid", self.evaluate(run.state, valid))
        run.history.append(record | self.step.traffic(run.state))
        run.state, run.totals = run.state.next_epoch(), self.step.new_totals()
        run.batches, run.seconds = 0, 0.0
        self._fire("end_epoch", run, run.epoch)

    def _grouped(
        self, run: Run, batches: Iterable[PyTree], steps_per_call: int | None, is_fixed: bool
    ) -> Iterator[Stack | PyTree]:
        """The batches, in stacks if that was asked for, or if it pays and nothing can tell."""
        batches = self._sampled(run, batches)
        if steps_per_call is not None:
            return batches if steps_per_call == 1 else grouped(batches, steps_per_call)
        if not is_fixed or (run.total_batches or 0) < LOOP_STEPS or jax.process_count() > 1:
            return batches
        is_watched = any(x.training is not False for x in self._handlers["sample"])
        room = None if is_watched or self._room(0) == 1 else lambda: self._room(run.step)
        return self._small.grouped(run, batches, room)

    def _room(self, step: int) -> int:
        """How many steps can follow ``step`` until an exact hook is due."""
        handlers = (x for x in self._handlers["update"] if x.exact and x.training is not False)
        return min((x.every - step % x.every for x in handlers), default=LOOP_STEPS + 1)

    def _check_all_but_last(self, run: Run) -> None:
        """One at a time, a step that is not finite would have raised before this hook is due."""
        if self._room(run.step - 1) == 1 and 0 < int(run.state.fault.step) < run.step:
            self.step.check(run.state)

    def _sampled(self, run: Run, batches: Iterable[PyTree]) -> Iterator[PyTree]:
        for step, batch in enumerate(batches, run.step + 1):
            run.batch = batch
            self._fire("sample", run, step)
            if run.stopped:
                return
            yield run.batch

    def _fire(self, event: str, run: Run, count: int = 0, advance: int = 1) -> None:
        """Call the hooks whose ``every`` divides one of the ``advance`` numbers up to ``count``."""
        for handler in self._handlers[event]:
            if count % handler.every < advance and handler.training in (None, run.training):
                handler.hook(run)


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
