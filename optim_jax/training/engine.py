"""The engine that trains, evaluates and predicts, with torchnet's hooks."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._sharding import mesh_of
from optim_jax._trees import PyTree
from optim_jax.distributed.workers import common
from optim_jax.pytorch.results import Imported
from optim_jax.training.batches import sender
from optim_jax.training.build import make_train_step
from optim_jax.training.events import TracedHook, check_event
from optim_jax.training.feed import ONE_PASS, Batches, Delivery, Feed
from optim_jax.training.grouping import LOOP_STEPS, SmallSteps
from optim_jax.training.handlers import Handler, Handlers
from optim_jax.training.handover import Handover
from optim_jax.training.loop import Loop, Plan
from optim_jax.training.outputs import joined
from optim_jax.training.policy import warn_if_untrained
from optim_jax.training.run import Run
from optim_jax.training.state import TrainState
from optim_jax.training.statistics import batch_statistics
from optim_jax.training.step import TrainStep
from optim_jax.training.totals import Totals


class Hooks(Protocol):
    """A set of hooks that registers itself, as those in ``optim_jax.hooks`` do."""

    def attach(self, engine: "Engine") -> None: ...


class Engine:
    """Trains and evaluates any model with any Optax optimizer.

    Training fires ``start``; for each epoch ``start_epoch``; for each batch ``sample``,
    ``forward``, ``forward_criterion``, ``backward_criterion`` and ``backward``; after each step
    ``update``; then ``end_epoch``; and at last ``end``. Evaluation fires ``start``, ``sample``,
    ``forward``, ``forward_criterion`` and ``end``. The four events from ``forward`` to ``backward``
    happen inside the jitted step and take pure functions, through :meth:`trace`. The others take
    ordinary Python, through :meth:`on`. So does ``record``, which follows each new record.

    A step is an update. With ``accumulate`` it takes several batches, and an epoch's last step
    takes those that are left.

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
        self._handlers, self._parts, self._options = Handlers(), (fn, optimizer), options
        self._feed: Feed | None = None
        self._previous: Handover | None = None
        self._predictor: tuple[Any, Any] = None, None
        given: Mapping[str, Iterable[TracedHook]] = options.get("traced_hooks") or {}
        self.configure(traced_hooks={event: tuple(own) for event, own in given.items()})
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
            event: ``start``, ``start_epoch``, ``sample``, ``update``, ``end_epoch``, ``record`` or
                ``end``.
            hook: A function of the :class:`Run`.
            every: Call it only for each n-th epoch, record, step or, at ``sample``, batch.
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
        self._handlers.add(Handler(event, hook, every, training, order, exact))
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
        traced = self._options["traced_hooks"]
        self.configure(traced_hooks=traced | {event: (*traced.get(event, ()), hook)})
        return hook

    def configure(self, **options: Any) -> None:
        """Build the step anew with more options. A hook may do so when it is attached.

        Args:
            **options: Any arguments of :func:`make_train_step`.
        """
        self._options |= options
        self.step: TrainStep = make_train_step(*self._parts, **self._options)
        self._small = SmallSteps(self.step)

    def train(
        self,
        start: optax.Params | TrainState | Imported,
        batches: Batches,
        *,
        epochs: int | None = None,
        batches_per_epoch: int | None = None,
        valid: Iterable[PyTree] | None = None,
        model_state: PyTree = None,
        seed: int | jax.Array = 0,
        steps_per_call: int | None = None,
        steps: int | None = None,
        valid_every: int | None = None,
        log_every: int | None = None,
        prefetch: int | None = None,
    ) -> Run:
        """Train up to the end of epoch number ``epochs``, or up to step number ``steps``.

        Args:
            start: Initial weights, or a state or a run from ``from_torch`` to carry on from. It is
                copied.
            batches: An iterable that is gone through once for each epoch, such as a list, PyTorch's
                ``DataLoader`` or a Grain dataset, or a function from the epoch's number to one.
            epochs: The number of the last epoch, counted from the state's first. Without it or
                ``steps`` there is one.
            batches_per_epoch: Ends an epoch after this many batches. An iterable then carries on
                across epochs, so it may be an endless sampler.
            valid: Batches to evaluate after each epoch.
            model_state: The model's initial state, such as batch statistics.
            seed: The source of dropout and noise.
            steps_per_call: Take this many steps in one compiled loop. Their ``sample`` hooks all
                run before, and ``update`` hooks once after. By default a small model's steps are
                grouped only where no hook can tell.
            steps: The number of the last step. With ``epochs`` too, the earlier end holds.
            valid_every: Validate after each so many steps and at the end, and not after each epoch.
            log_every: Also make a record after each so many steps.
            prefetch: How many batches a thread prepares ahead of the step. By default that is 2 for
                a loader, and 0 for any other source.

        Returns:
            The finished :class:`Run`, with the final ``state`` and the ``history``.
        """
        limits = {"epochs": epochs, "steps": steps, "steps_per_call": steps_per_call}
        limits |= {"valid_every": valid_every, "log_every": log_every, "prefetch": prefetch or None}
        _checks.counting(**{name: _checks.optional(value) for name, value in limits.items()})
        if valid_every is not None and valid is None:
            raise ValueError("valid_every needs valid batches")
        run = self._new_run(start, model_state, seed, epochs or int(not steps), steps or 0)
        run.valid_every, previous, self._previous = valid_every, self._previous, None
        if isinstance(start, TrainState) and previous and previous.step is start.step:
            previous.hand_over(run, batches, is_endless=batches_per_epoch is not None)
        with run.cleanup:
            self._handlers.fire("start", run)
            lookahead = (steps_per_call or 1) * self.step.accumulate
            delivery = self._delivery(run.state.params, prefetch, lookahead)
            consumed = common(run.state.run_batches()) if run.restored else 0
            rest = None if previous is None else previous.rest
            feed = Feed(batches, batches_per_epoch, consumed, run.data_position(), delivery, rest)
            validate = None if valid is None else partial(self._validate, run, valid, prefetch)
            plan = Plan(validate, log_every, steps_per_call)
            with self._reading(run, feed):
                Loop(run, feed, plan, self._handlers, lambda: (self.step, self._small)).train()
                rest = feed.rest(run.batches)
            self._previous = Handover(run.state.step, run.hook_state, run.data_position, rest)
            self.step.check(run.state)
            warn_if_untrained(None if run.stopped else self.step.why_untrained(run.state))
            self._handlers.fire("end", run)
        return run

    def evaluate(
        self,
        weights: optax.Params | TrainState,
        batches: Iterable[PyTree],
        *,
        model_state: PyTree = None,
        prefetch: int | None = None,
    ) -> dict[str, Any]:
        """Score a model on batches, in evaluation mode.

        Args:
            weights: The weights, or a state whose ``eval_params`` are to be used.
            batches: The batches to score.
            model_state: The model state that goes with bare weights.
            prefetch: As in :meth:`train`.

        Returns:
            The mean loss and metrics, by name.
        """
        run, model = self._new_evaluation(weights, model_state)
        with run.cleanup:
            sampled = self._sampled(run, model["params"], batches, prefetch)
            self._handlers.fire("start", run)
            for batch in sampled:
                run.metrics = self.step.evaluate(batch=batch, **model)
                run.totals.add(run.metrics)
            result = run.totals.result()
            result.pop("skipped", None)
            run.history.append(result)
            self._handlers.fire("end", run)
        return result

    def predict(
        self,
        weights: optax.Params | TrainState,
        batches: Iterable[PyTree],
        *,
        model_state: PyTree = None,
        model: Callable[..., Any] | None = None,
        prefetch: int | None = None,
    ) -> PyTree:
        """Run the model on batches, in evaluation mode. Of the hooks, ``sample`` is called.

        Args:
            weights: As in :meth:`evaluate`.
            batches: Batches as in training, whose targets may be missing. Of a tuple or a list, the
                first entry is the input.
            model_state: As in :meth:`evaluate`.
            model: ``model(params, inputs)``, if the engine has a loss function in place of one.
            prefetch: As in :meth:`train`.

        Returns:
            The outputs for all rows in order, as a NumPy array or a pytree of them.
        """
        if hasattr(batches, "shape"):
            raise TypeError("batches must yield batches of rows: for one array x, pass [x]")
        run, given = self._new_evaluation(weights, model_state)
        step = self.step if model is None else self._step_for(model)
        with run.cleanup:
            sampled = self._sampled(run, given["params"], batches, prefetch)
            return joined(step.predict(batch=batch, **given) for batch in sampled)

    def batch_statistics(
        self,
        weights: optax.Params | TrainState,
        batches: Iterable[PyTree],
        *,
        model_state: PyTree = None,
    ) -> PyTree:
        """Measure batch normalization's statistics afresh, as averaged weights need.

        Args:
            weights: As in :meth:`evaluate`.
            batches: Training batches.
            model_state: As in :meth:`evaluate`.

        Returns:
            The model state, in which each ``mean`` and ``var`` is the mean of the batches' own.
        """
        run, model = self._new_evaluation(weights, model_state)
        with run.cleanup:
            sampled = self._sampled(run, model["params"], batches, None)
            after = self.step.model_state_after
            return batch_statistics(after, model["params"], model["model_state"], sampled)

    def _new_run(self, start: Any, model_state: PyTree, seed: Any, epochs: int, steps: int) -> Run:
        if isinstance(start, TrainState):
            state = self.step.adopt(_copy(start))
        else:
            state = self.step.init(start, model_state=model_state, seed=seed)
        run = Run(True, state, self.step.new_totals(), epochs, steps=steps)
        run.epoch, run.step, run.batches = self.step.position(state)
        for name, limit, done in ("epochs", epochs, run.epoch - 1), ("steps", steps, run.step):
            if 0 < limit <= done:
                raise ValueError(f"{name}={limit}, but the state has finished {done} already")
        return run

    def _new_evaluation(self, weights: Any, model_state: PyTree) -> tuple[Run, dict[str, Any]]:
        """The run, and the arguments that the step's methods take beside a batch."""
        state: Any = weights if isinstance(weights, TrainState) else None
        run = Run(False, state, Totals())
        if state is not None:
            run.epoch, run.step, _ = self.step.position(state)
            weights, model_state = self.step.eval_model(state)
        place = {"epoch": run.epoch, "step": run.step}
        return run, {"params": weights, "model_state": model_state, **place}

    def _validate(self, run: Run, valid: Iterable[PyTree], prefetch: int | None) -> dict[str, Any]:
        options = {} if prefetch is None else {"prefetch": prefetch}  # a subclass may lack it
        assert self._feed is not None
        is_extra = run.valid_every and run.step % run.valid_every  # a longer run would not have it
        with self._feed.aside() if is_extra else contextlib.nullcontext():
            return self.evaluate(run.state, valid, **options)

    def _step_for(self, model: Callable[..., Any]) -> TrainStep:
        if self._predictor[0] is not model:
            shared = {k: x for k, x in self._options.items() if k == "compute_dtype"}
            step = make_train_step(model, optax.identity(), criterion=optax.l2_loss, **shared)
            self._predictor = model, step
        return self._predictor[1]

    def _delivery(self, params: PyTree, prefetch: int | None, lookahead: int | None) -> Delivery:
        """Batches for a mesh or for workers stay on the host, from where they are divided."""
        delivery = Delivery(prefetch, lookahead=max(lookahead or 1, LOOP_STEPS))
        if self._options.get("workers") is not None or mesh_of(params) is not None:
            return delivery
        arrays = (x for x in jax.tree.leaves(params) if isinstance(x, jax.Array))
        return delivery._replace(send=sender(next((x.device for x in arrays), None)))

    @contextlib.contextmanager
    def _reading(self, run: Run, feed: Feed) -> Iterator[None]:
        """Afterwards the run keeps its position, and no hold on the source."""
        outer, self._feed = self._feed, feed
        run.data_position = lambda: feed.position(run.batches)
        try:
            yield
        finally:
            self._feed = outer
            with contextlib.closing(feed):
                run.data_position = partial(copy.copy, feed.position(run.batches))

    def _sampled(
        self, run: Run, params: PyTree, batches: Iterable[PyTree], prefetch: int | None
    ) -> Iterator[PyTree]:
        """The batches of an evaluation, as its ``sample`` hooks leave them."""
        if self._feed is not None:
            run.cleanup.enter_context(self._feed.paused())
        if self._previous is not None:
            self._previous = self._previous.after_reading(batches)
        feed = Feed(batches, None, 0, None, self._delivery(params, prefetch, None))
        source, run.total_batches = run.cleanup.enter_context(contextlib.closing(feed)).whole()

        def sampled() -> Iterator[PyTree]:
            for run.batch in source:
                self._handlers.fire("sample", run, run.batches + 1)
                if run.stopped:
                    return
                yield run.batch
                run.batches += 1
            if not run.batches and not run.stopped:
                raise ValueError(f"there is nothing to evaluate{ONE_PASS}")

        return sampled()


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
