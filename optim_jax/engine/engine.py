"""The engine that trains, evaluates and predicts, with torchnet's hooks."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol, Unpack

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree
from optim_jax.distributed.workers import common
from optim_jax.engine.evaluator import Evaluator
from optim_jax.engine.loop import LOOP_STEPS, Loop, Plan, SmallSteps
from optim_jax.engine.records import warn_if_untrained
from optim_jax.engine.run import Handler, Handlers, Order, Run
from optim_jax.loaders.iterator import Batches, Delivery, EpochIterator, Rest
from optim_jax.loaders.positions import fingerprint, with_present_generators
from optim_jax.pytorch.conversion.results import Imported
from optim_jax.step.events import TracedHook, check_event
from optim_jax.step.options import StepOptions
from optim_jax.step.state import TrainState
from optim_jax.step.train_step import TrainStep, make_train_step

_SAMPLED_WEIGHTS = 4  # the smallest arrays, which cost nothing to fetch


class Hooks(Protocol):
    """A set of hooks that registers itself, as those in ``optim_jax.hooks`` do."""

    def attach(self, engine: "Engine") -> None: ...


class _Ending(NamedTuple):
    """How the latest run ended, apart from its state, so that the next can go on from there.

    ``place`` tells that state from others: it has its counters and a sample of its weights.
    """

    place: Any
    hook_state: dict[str, Any]
    data_position: Callable[[], dict[str, Any] | None]
    rest: Rest | None

    def after_reading(self, batches: Batches) -> "_Ending":
        """A source that is read meanwhile may no longer stand where the run has left it."""
        if self.rest is None or not self.rest.is_of(batches):
            return self
        return self._replace(rest=self.rest._replace(place=None))

    def continue_in(self, run: Run, batches: Batches, is_endless: bool) -> None:
        run.hook_state = copy.deepcopy(self.hook_state)
        is_same = self.rest is not None and self.rest.is_of(batches)
        position = self.data_position()
        if position is not None and (is_same if is_endless else run.batches):
            # The program may have drawn random numbers since, which it must not get again.
            run.data_position = with_present_generators(position).copy


class Engine(Evaluator):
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

    step: TrainStep

    def __init__(
        self,
        fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        *,
        hooks: Iterable[Hooks] = (),
        **options: Unpack[StepOptions],
    ) -> None:
        self.handlers = Handlers()
        self._fn = fn
        self._optimizer = optimizer
        self._options = options
        given = options.get("traced_hooks") or {}
        options["traced_hooks"] = {event: tuple(own) for event, own in given.items()}
        self._iterator: EpochIterator | None = None
        self._ending: _Ending | None = None
        self.configure()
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
        order: int = Order.DEFAULT,
        exact: bool = True,
    ) -> Any:
        """Call ``hook(run)``, which is ordinary Python, at ``event``. Also works as a decorator.

        Args:
            event: ``start``, ``start_epoch``, ``sample``, ``update``, ``end_epoch``, ``record`` or
                ``end``.
            hook: A function of the :class:`Run`.
            every: Call it only for each n-th epoch, record, step or, at ``sample``, batch.
            training: True or False to call it only in training or only in evaluation.
            order: Hooks run from low to high, and otherwise as they were registered. :class:`Order`
                names the places of the ready-made ones.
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
        self.handlers.add(Handler(event, hook, every, training, order, exact))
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
        traced = self._options.get("traced_hooks") or {}
        self.configure(traced_hooks={**traced, event: (*traced.get(event, ()), hook)})
        return hook

    def configure(self, **options: Unpack[StepOptions]) -> None:
        """Build the step anew with more options. A hook may do so when it is attached."""
        self._options.update(options)
        self.step = make_train_step(self._fn, self._optimizer, **self._options)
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
        run.valid_every = valid_every
        ending = self._ending
        self._ending = None
        if isinstance(start, TrainState) and ending and ending.place == self._place(start):
            ending.continue_in(run, batches, is_endless=batches_per_epoch is not None)
        with run.cleanup:
            self.handlers.fire("start", run)
            lookahead = max((steps_per_call or 1) * self.step.accumulate, LOOP_STEPS)
            delivery = Delivery.to(run.state.params, self.step.workers, prefetch)
            delivery = delivery._replace(lookahead=lookahead)
            consumed = common(run.state.run_batches()) if run.restored else 0
            rest = None if ending is None else ending.rest
            iterator = EpochIterator(
                batches, batches_per_epoch, consumed, run.data_position(), delivery, rest
            )
            validate = None if valid is None else partial(self._validate, run, valid, prefetch)
            plan = Plan(validate, log_every, steps_per_call)
            with self._reading(run, iterator):
                Loop(run, iterator, plan, self.handlers, lambda: (self.step, self._small)).train()
                rest = iterator.rest(run.batches)
            self._ending = _Ending(self._place(run.state), run.hook_state, run.data_position, rest)
            self.step.check(run.state)
            warn_if_untrained(None if run.stopped else self.step.why_untrained(run.state))
            self.handlers.fire("end", run)
        return run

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

    def _place(self, state: TrainState) -> Any:
        weights = sorted(jax.tree.leaves(self.step.trainable(state.params)), key=jnp.size)
        return self.step.position(state), fingerprint(weights[:_SAMPLED_WEIGHTS])

    def _begin(
        self, run: Run, weights: Any, model_state: PyTree, batches: Iterable[PyTree]
    ) -> tuple[optax.Params, PyTree]:
        if self._iterator is not None:
            run.cleanup.enter_context(self._iterator.paused())
        if self._ending is not None:
            self._ending = self._ending.after_reading(batches)
        if not isinstance(weights, TrainState):
            return weights, model_state
        run.state = weights
        run.epoch, run.step, _ = self.step.position(weights)
        return self.step.eval_model(weights)

    def _validate(self, run: Run, valid: Iterable[PyTree], prefetch: int | None) -> dict[str, Any]:
        assert self._iterator is not None
        is_extra = run.valid_every and run.step % run.valid_every  # a longer run would not have it
        with self._iterator.aside() if is_extra else contextlib.nullcontext():
            return self.evaluate(run.state, valid, prefetch=prefetch)

    @contextlib.contextmanager
    def _reading(self, run: Run, iterator: EpochIterator) -> Iterator[None]:
        """Afterwards the run keeps its position, and no hold on the source."""
        outer = self._iterator
        self._iterator = iterator
        run.data_position = lambda: iterator.position(run.batches)
        try:
            yield
        finally:
            self._iterator = outer
            with contextlib.closing(iterator):
                run.data_position = partial(copy.copy, iterator.position(run.batches))


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
