"""One jitted training step for any loss function and any Optax optimizer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._patterns import spread, with_frozen
from optim_jax._sharding import (
    auto_shardings,
    is_on_mesh,
    like,
    like_weights,
    pin,
    put,
    sharding_of,
    under_mesh,
)
from optim_jax._trees import PyTree, Scalar
from optim_jax._tuning import release_freed_memory
from optim_jax.distributed.exchange import exchanges
from optim_jax.distributed.workers import common, gather
from optim_jax.errors import OptionError
from optim_jax.metrics.measures import Metric
from optim_jax.metrics.totals import Totals, no_sums, with_batch
from optim_jax.optimizers import states
from optim_jax.pytorch.conversion.results import Continued, Imported, parts_like
from optim_jax.pytorch.modules.forward import Forward
from optim_jax.step import guard, optax_support
from optim_jax.step.averaging import Average
from optim_jax.step.batches import check_integers
from optim_jax.step.eval_step import EvalStep
from optim_jax.step.events import TracedHook
from optim_jax.step.lazy import Select
from optim_jax.step.mixed_precision import LossScale
from optim_jax.step.objective import Objective
from optim_jax.step.options import StepConfig
from optim_jax.step.pipeline import Pipeline
from optim_jax.step.placement import Placement, WorkerAxis
from optim_jax.step.rates import RateFactor, current_rates
from optim_jax.step.state import Accumulated, Fault, TrainState
from optim_jax.transforms.noise import key_data


def make_train_step(
    fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    criterion: Callable[[Any, Any], Any] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    l1: PyTree = 0.0,
    l2: PyTree = 0.0,
    noise: Scalar = 0.0,
    clip_norm: Scalar | None = None,
    frozen: PyTree = (),
    lazy: Mapping[str, Select] | None = None,
    accumulate: int = 1,
    compute_dtype: jax.typing.DTypeLike | None = None,
    nonfinite: Literal["raise", "skip"] = "raise",
    traced_hooks: Mapping[str, Sequence[TracedHook]] | None = None,
    donate: bool = True,
    workers: int | None = None,
    full_precision: PyTree = (),
    eval_params: Callable[[optax.OptState, optax.Params], optax.Params] = states.eval_params,
    target: str | None = None,
    ignore_index: int | None = None,
    average: Average | None = None,
    loss_scale: LossScale | bool = False,
    adjustable_rate: bool = False,
    pad: Callable[[PyTree], PyTree] | Literal[False] | None = None,
) -> "TrainStep":
    """Build a jitted step: gradient, then penalties, noise, clipping and the optimizer.

    The step returns the new state and a dict of device arrays: ``loss``, ``penalty``,
    ``grad_norm`` (before clipping), ``skipped``, ``examples``, your own metrics, and
    ``learning_rate`` if the optimizer is one of ours or uses ``optax.inject_hyperparams``.

    Args:
        fn: ``fn(params, batch)``, which returns the loss or ``(loss, metrics)``. It is also given
            whichever of these it names: ``key``, new for each step; ``training``; and
            ``model_state``, in which case it returns ``(result, new_model_state)``. A loss that
            is a mean over something other than rows, such as tokens, gives their number as the
            metric ``examples``, which is the batch's weight among others. An imported
            PyTorch model that returns its own loss serves as it is.
        optimizer: Any Optax optimizer. One that takes a closure, such as L-BFGS, is given it.
        criterion: ``criterion(output, targets)``, a loss for the batch or for each example. With
            it ``fn(params, inputs)`` is the model, and a batch is ``(inputs, targets)``,
            ``(inputs, targets, weights)``, or a dict with the targets among the inputs.
        metrics: Named functions of ``(output, targets)``, as in ``optim_jax.metrics``.
        l1: The L1 coefficient, or one for each module, as in :func:`add_l2`.
        l2: The same for L2.
        noise: Gradient noise has the standard deviation ``noise / sqrt(state.epoch)``.
        clip_norm: The bound on the joint norm of the gradients.
        frozen: Patterns such as ``["embed", "*/bias"]``, or a pytree prefix of flags. These
            weights get no gradient, penalty, noise or optimizer state.
        lazy: Embedding tables of which a step updates only the rows that its batch uses, as
            ``torch.optim.SparseAdam`` does. It maps a table's path to ``select(batch)``, which
            returns the distinct row ids, padded with -1, and the batch with each id replaced by
            its place among them. The model then sees a table of those rows alone.
        accumulate: Update once for this many batches, with the gradient that they would have as
            one: each counts by its ``examples``. ``step.flush`` updates for fewer, as ``Engine``
            does at the end of each epoch.
        compute_dtype: The type, such as ``jnp.bfloat16``, in which ``fn`` does its matrix products
            and convolutions, forward and backward. As under ``torch.autocast``, all else keeps its
            precision. So does a product that states its own ``precision``. With ``jnp.float32``,
            ``fn`` gets weights of 16 bits widened to that.
        nonfinite: A batch whose loss, gradient, update or new model state is not finite changes
            nothing. ``"skip"`` counts it and goes on. ``"raise"`` stops there, and raises
            ``NonFiniteError`` from the next call, so that the host need not wait;
            ``step.check(state)`` covers the last one.
        traced_hooks: Lists of pure functions by event; see ``Engine.trace``.
        donate: Reuse the memory of the state passed in, which can then no longer be read.
        workers: Deal each batch out among this many workers, along its first axis, as
            :func:`over_workers` places them. With an optimizer such as :func:`downpour` each
            trains its own weights; with any other their gradients are averaged. The state and the
            metrics then have a leading axis with an entry for each worker.
        full_precision: Floating-point inputs of ``fn`` that 16 bits would spoil, such as times.
            ``compute_dtype`` narrows no product that depends on them. They are named as in
            ``frozen``: ``["time"]`` in a dict, or ``(False, True)`` for a pair.
        eval_params: A function of the optimizer's state and the trainable weights that gives the
            weights to validate and save. The default is :func:`optim_jax.eval_params`.
        target: The key of the targets in a batch that is a dict, unless it is ``labels``,
            ``label``, ``targets``, ``target`` or ``y``. The rest of the dict is the model's input,
            or if that is one entry, its value.
        ignore_index: A target, such as -100, that counts in neither the loss nor any metric.
        average: An :class:`EMA` or :class:`SWA` of the weights, which is validated and saved.
        loss_scale: True or a :class:`LossScale` for dynamic loss scaling, which float16 needs. An
            overflow is then a skipped step, whatever ``nonfinite`` says.
        adjustable_rate: Let ``step.scale_rate`` change the optimizer's rate.
        pad: A :class:`Padding`, or another function that gives batches one of a few shapes before
            they reach compiled code. By default an imported model's own ``padding`` is used, unless
            a criterion would see the added tokens. False turns that off.

    Returns:
        A :class:`TrainStep`. Call its ``init`` once, and then the step itself on each batch.

    >>> import optim_jax as oj
    >>> step = make_train_step(lambda w, x: (w - x) ** 2, oj.sgd(0.25), clip_norm=4.0)
    >>> state, metrics = step(step.init(0.0), 3.0)
    >>> float(metrics["loss"]), float(metrics["grad_norm"]), float(state.params)
    (9.0, 6.0, 1.0)
    """
    if nonfinite not in ("raise", "skip"):
        raise OptionError(f"nonfinite must be 'raise' or 'skip', got {nonfinite!r}")
    objective = Objective(
        fn,
        criterion=criterion,
        metrics=metrics,
        target=target,
        ignore_index=ignore_index,
        pad=pad,
        compute_dtype=compute_dtype,
        full_precision=full_precision,
        traced_hooks=traced_hooks,
    )
    if isinstance(fn, Forward):
        chosen = spread("frozen", frozen, dict.fromkeys(fn.parameters, 0), False)
        frozen = chosen | dict.fromkeys(fn.frozen, True)
    config = StepConfig(
        objective=objective,
        optimizer=optimizer,
        placement=Placement() if workers is None else WorkerAxis(workers),
        l1=l1,
        l2=l2,
        noise=noise,
        clip_norm=clip_norm,
        frozen=frozen,
        lazy=lazy or {},
        accumulate=accumulate,
        halts=nonfinite == "raise",
        eval_params=eval_params,
        average=average,
        loss_scale=LossScale() if loss_scale is True else loss_scale or None,
        adjustable_rate=adjustable_rate,
    )
    return TrainStep(config, donate)


class TrainStep(EvalStep):
    """What :func:`make_train_step` returns: ``state, metrics = step(state, batch)``.

    Its methods are all that the engine and its hooks use, and each works with or without workers.
    With several processes, all must call a method together.

    Attributes:
        jitted: The compiled function itself, for ``lower``, ``vmap`` and ``jax.export``. It never
            raises, and with workers it takes a batch that has an entry for each.
        config: The checked arguments of :func:`make_train_step`.
        accumulate: The number of batches to an update.
        skips_batches: Whether a batch may be left out, and the run go on with another in its place.
    """

    def __init__(self, config: StepConfig, donate: bool) -> None:
        super().__init__(config.objective)
        self.config = config
        self.workers = config.placement.workers
        self.needs_model = not config.objective.has_model
        self.accumulate = config.accumulate
        self.skips_batches = config.accumulate > 1 and not config.halts
        self._placement = config.placement
        self._donated = (0,) if donate else ()
        self._latest: tuple[Any, Any] = None, None
        on_each = config.placement.map
        self._init = jax.jit(on_each(self._first_state, None))
        self._complete = jax.jit(on_each(under_mesh(config.completed)))
        self._empty = jax.jit(on_each(self._nothing_accumulated))
        self._eval_model = jax.jit(on_each(self._model_to_evaluate))
        self._compile_for(None)

    def init(
        self,
        params: optax.Params | Imported,
        *,
        model_state: PyTree = None,
        seed: int | jax.Array = 0,
    ) -> TrainState:
        """Build the state before the first step.

        Args:
            params: The initial weights, which are copied, or a run from ``from_torch`` to go on
                with. An optimizer from ``from_torch`` goes on with its run in either case.
            model_state: The model's other initial state, such as batch statistics.
            seed: A number or a JAX key, from which dropout and noise are drawn.
        """
        imported = getattr(self.config.optimizer, "imported", None)
        if isinstance(params, Imported):
            imported = params
            params = params.params
        opt_state = None
        step = 0
        if imported is not None:
            if model_state is None and jax.tree.leaves(imported.model_state):
                model_state = imported.model_state
            if imported.opt_state is not None:
                opt_state = imported.opt_state
                step = imported.step or 0
        if (model_state is not None) and "model_state" not in self.objective.keywords:
            raise ValueError("model_state is given, but the function has no argument of that name")
        state = self._init(params, model_state, key_data(seed), opt_state, np.int32(step))
        self._follow(state)
        return state

    def adopt(self, state: TrainState) -> TrainState:
        """Fit a state from elsewhere to this step's options. Each step does so by itself.

        An average, a loss's scale or a rate's factor that it lacks starts afresh. Batches that wait
        under another ``accumulate`` join the next update.
        """
        if not self.config.is_complete(state):
            state = self._complete(state)
        if self.accumulate > 1:
            state = self.accumulating(state)
        elif (waiting := state.accumulated) is not None:
            is_known = not isinstance(waiting.batches, jax.core.Tracer)
            if is_known and not common(waiting.batches):
                state = state._replace(accumulated=None)
        self._follow(state)
        return state

    def accumulating(self, state: TrainState) -> TrainState:
        """Give a state room for accumulated gradients, as a template for one that has them."""
        if state.accumulated is not None:
            return state
        return state._replace(accumulated=self._empty(state))

    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        """Take one batch, and update unless ``accumulate`` waits for more.

        Args:
            state: The state to step from. Unless ``donate=False``, it cannot be read afterwards.
            batch: The batch. With workers, it is split along its first axis.

        Returns:
            The next state, and the batch's metrics as arrays on the device.
        """
        check_integers(batch)
        state = self.adopt(state)
        return self._watched(self.jitted, state, self._placement.split(self.pad(batch), state))

    def flush(self, state: TrainState, batch: PyTree = None) -> tuple[TrainState, dict[str, Any]]:
        """Update with the batches that wait under ``accumulate``, as at the end of an epoch.

        Args:
            state: The state to step from. If no batch waits, it stays as it is.
            batch: The last of those batches. Only Sophia needs it, for its Hessian.

        Returns:
            The next state, and the metrics of the update itself, such as ``grad_norm``.
        """
        state = self.adopt(state)
        if state.accumulated is None:
            return state, {}
        if not optax_support.needs_batch(state.opt_state):
            return self._watched(self._flush, state, None)
        if batch is None:
            raise ValueError("Sophia needs a batch for its Hessian: give flush the last one")
        return self._watched(self._flush, state, self._placement.split(self.pad(batch), state))

    def scan(
        self, state: TrainState, batches: PyTree, steps: int | None = None
    ) -> tuple[TrainState, PyTree, PyTree]:
        """Take several batches in one compiled loop. This does not work with workers.

        Args:
            state: The state to step from.
            batches: Batches that are stacked along a new first axis.
            steps: How many of them to take; by default all. Another number needs no compilation.

        Returns:
            The state after them, the last one's metrics, and their sums for ``Totals.add_sums``.
        """
        if self.workers is not None:
            raise ValueError("steps_per_call cannot be used with workers")
        check_integers(batches)
        state = self.adopt(state)
        stacked = [len(x) for x in jax.tree.leaves(batches)]
        steps = min(stacked, default=0) if steps is None else steps
        if not 0 < steps <= min(stacked, default=steps):
            raise ValueError(f"steps must be from 1 to the number of batches, got {steps}")
        return self._watched(self._scan, state, batches, np.int32(steps))

    def check(self, state: TrainState) -> None:
        """Raise ``NonFiniteError`` if a step has stopped the run. This waits for the device."""
        if self.config.halts:
            guard.raise_if_halted(state)

    def learning_rates(self, state: TrainState) -> list[float]:
        """The current rate of each group of parameters, or none if the optimizer hides its rate."""
        rates = current_rates(state.opt_state, state.rate_factor)
        return [float(np.ravel(rate)[0]) for rate in gather(rates)]

    def scale_rate(self, state: TrainState, factor: float, floor: float = 0.0) -> TrainState:
        """Multiply the learning rate from now on, on top of any schedule.

        Args:
            state: A state of a step that has ``adjustable_rate=True``.
            factor: A factor from 0 to 1, which joins the earlier ones.
            floor: The rate below which these factors take none.

        Returns:
            The same state with the new rate.
        """
        _checks.up_to_one(factor=factor)
        _checks.non_negative(floor=floor)
        state = self.adopt(state)
        if state.rate_factor is None:
            raise ValueError("scale_rate needs a step that has adjustable_rate=True")
        rate_factor, opt_state = state.rate_factor.times(RateFactor(factor, floor), state.opt_state)
        return state._replace(opt_state=opt_state, rate_factor=rate_factor)

    def eval_model(self, state: TrainState) -> tuple[optax.Params, PyTree]:
        """Copy the weights and the model state to evaluate or save.

        Later steps leave the copy intact. With workers they are the centre and the mean.
        """
        return self._placement.first(self._eval_model(state))

    def eval_params(self, state: TrainState) -> optax.Params:
        """Copy the weights to evaluate or save: the first result of :meth:`eval_model`."""
        return self.eval_model(state)[0]

    def trainable(self, params: optax.Params) -> optax.Params:
        """The weights as the optimizer sees them, with None in the place of each frozen one."""
        return self.config.trainable(params)

    def with_frozen(self, params: optax.Params, trainable: optax.Params) -> optax.Params:
        """Undo :meth:`trainable`, taking the frozen weights from ``params``."""
        return with_frozen(params, trainable)

    def position(self, state: TrainState) -> tuple[int, int, int]:
        """The epoch, the step, and the batches in this epoch. This waits for the device."""
        return common(state.epoch), common(state.step), common(state.batch)

    def waiting(self, state: TrainState) -> int:
        """Count the batches that wait for an update. This waits for the device."""
        return 0 if state.accumulated is None else common(state.accumulated.batches)

    def gather(self, state: TrainState) -> TrainState:
        """Collect a state in this process, in arrays that NumPy can read whole."""
        return gather(state)

    def place(self, state: TrainState, like: TrainState | None = None) -> TrainState:
        """Undo :meth:`gather`, for a state of JAX or NumPy arrays that has been read from a file.

        Sharded weights need a state ``like`` it, such as ``run.state``, whose sharding to take.
        """
        if like is None:
            return jax.tree.map(jnp.asarray, self._placement.put(state))
        return jax.tree.map(lambda x, other: put(x, sharding_of(other)), state, like)

    def new_totals(self) -> Totals:
        """Start adding up metrics: ``add(metrics)`` adds a step's, ``result()`` gives the means."""
        return Totals(self._placement.total, self.objective.metrics)

    def traffic(self, state: TrainState) -> dict[str, int]:
        """A dict with the ``bytes_exchanged`` between workers so far, if there are any."""
        return self._placement.traffic(state, self.trainable)

    def why_untrained(self, state: TrainState) -> str | None:
        """The reason why the steps so far have not changed the weights to evaluate, or None."""
        counts = gather((state.step, state.run_batches(), state.skipped))
        steps, batches, skipped = (int(np.min(x)) for x in counts)
        if batches == skipped:
            return "every step was skipped as not finite"
        if not steps:
            return f"accumulate={self.accumulate}, but it had only {batches - skipped} batch(es)"
        if any(not common(part.syncs) for part in exchanges(state.opt_state)):
            return "it was shorter than the period, so the workers never exchanged"
        return None

    def _follow(self, state: TrainState) -> None:
        """Have the step keep the state's sharding on Auto axes, which only the host can see."""
        if isinstance(state.step, jax.core.Tracer) or not is_on_mesh(state.step):
            return
        shardings = auto_shardings(state)
        if shardings != self._shardings:
            self._compile_for(shardings)

    def _watched(self, call: Callable[..., Any], state: TrainState, *batch: Any) -> Any:
        """Call the step, and only then raise if ``state`` had halted, so the device has work."""
        cause = state.fault.cause
        (latest, skipped) = self._latest
        together = self.workers is not None and jax.process_count() > 1
        if not self.config.halts or together or isinstance(cause, jax.core.Tracer):
            return self._run(call, state, *batch)  # several processes raise together, in `check`
        # The call may donate the fault. For the state that we returned last, its metrics tell.
        halted = skipped if cause is latest else guard.has_halted(cause)
        result = new, metrics, *_ = self._run(call, state, *batch)
        if not isinstance(new.step, jax.core.Tracer):
            self._latest = new.fault.cause, metrics["skipped"]
            if np.asarray(halted).any():
                self.check(new)
        return result

    def _run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        compiled = len(self.shapes)
        result = call(*arguments)
        if len(self.shapes) > compiled:
            release_freed_memory()
        return result

    def _compile_for(self, shardings: Any) -> None:
        """Compile one batch, a loop of them and a flush, which hold the state to ``shardings``."""
        mapped = self._placement.map(self._one_step)

        def step(state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
            state, metrics = mapped(state, batch)
            return pin(state, shardings), metrics

        def flush(state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
            state, metrics = self._placement.map(self._one_flush)(state, batch)
            return pin(state, shardings), metrics

        def loop(state: TrainState, batches: PyTree, count: jax.Array) -> tuple[Any, ...]:
            def take(i: Any, state: TrainState) -> tuple[TrainState, dict[str, Any]]:
                return jitted(state, jax.tree.map(lambda x: x[i], batches))

            def turn(i: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
                state, metrics = take(i, carry[0])
                return state, metrics, with_batch(carry[2], metrics, i)

            metrics = optax.tree.zeros_like(jax.eval_shape(take, 0, state)[1])
            sums = no_sums(metrics, max(map(len, jax.tree.leaves(batches)), default=1))
            state, *results = jax.lax.fori_loop(0, count, turn, (state, metrics, sums))
            return pin(state, shardings), *results

        compiled = partial(jax.jit, donate_argnums=self._donated)
        self._shardings = shardings
        self.jitted = jitted = compiled(under_mesh(step))
        self._scan = compiled(under_mesh(loop))
        self._flush = compiled(under_mesh(flush))

    # The methods from here on are traced. They are written for one worker, and run on each.

    @under_mesh
    def _first_state(
        self,
        params: optax.Params,
        model_state: PyTree,
        key: jax.Array,
        imported: optax.OptState,
        step: jax.Array,
    ) -> TrainState:
        params = _strong(params)
        zero = jnp.zeros([], jnp.int32)
        trainable = self.config.trainable(params)
        self.config.coefficients(params)  # a misspelt module fails here, not at the first step
        opt_state = _first_opt_state(self.config.optimizer, trainable, imported)
        if self.config.eval_params is states.eval_params:
            states.require_last(opt_state, names_are_in_order=True)
        accumulates = self.config.accumulate > 1
        state = TrainState(
            params=params,
            opt_state=like_weights(opt_state, trainable),
            model_state=model_state,
            key=key,
            step=step,
            epoch=zero + 1,
            batch=zero,
            skipped=zero,
            accumulated=Accumulated.empty(trainable, step) if accumulates else None,
            fault=Fault(zero, zero),
        )
        return self._placement.start(_strong(self.config.completed(state)))

    def _one_step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        self.shapes.note("training", batch)
        with optax_support.matmul_precision(state.opt_state):
            return Pipeline(self.config, state, batch).run()

    def _one_flush(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        return Pipeline(self.config, state, batch, is_taken=True).flush()

    @under_mesh
    def _nothing_accumulated(self, state: TrainState) -> Accumulated:
        return _strong(Accumulated.empty(self.config.trainable(state.params), state.step))

    @under_mesh
    def _model_to_evaluate(self, state: TrainState) -> tuple[optax.Params, PyTree]:
        model_state = state.model_state
        trainable = self.config.trainable(state.params)
        weights = self.config.eval_params(state.opt_state, trainable)
        if state.average is not None:
            weights = state.average.eval_params(weights)
            model_state = state.average.eval_model_state(model_state)
        model_state, _ = self._placement.average(model_state, jnp.float32(1))
        model = _strong((with_frozen(state.params, weights), model_state))
        return like(model, (state.params, state.model_state))


def _first_opt_state(
    optimizer: optax.GradientTransformation, params: optax.Params, imported: optax.OptState
) -> optax.OptState:
    """The optimizer's first state. An ``imported`` one is all of it, or its part of a chain."""
    if isinstance(optimizer, Continued) and imported is not None:
        return optax_support.init(partial(optimizer.init_from, imported), params)
    state = optax_support.init(optimizer.init, params)
    if imported is None:
        return state
    parts = parts_like(state, imported)
    if len(parts) != 1:
        raise OptionError(
            "the imported run's optimizer state does not fit this step: give the step run.tx as "
            "its optimizer, and the same frozen= as from_torch. To start afresh, pass run.params"
        )

    def fits(node: Any) -> bool:
        return node is parts[0]

    return jax.tree.map(lambda node: imported if fits(node) else node, state, is_leaf=fits)


def _strong(tree: PyTree) -> PyTree:
    """Copy ``tree`` without weak types, which would cost a second compilation.

    No two leaves of the copy share a buffer, so all of them can be donated.
    """
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), tree)
