"""One jitted training step for any loss function and any Optax optimizer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._patterns import with_frozen
from optim_jax._sharding import (
    auto_shardings,
    is_on_mesh,
    put,
    sharding_of,
)
from optim_jax._trees import PyTree
from optim_jax._tuning import release_freed_memory
from optim_jax.distributed.exchange import exchanges
from optim_jax.distributed.workers import common, gather
from optim_jax.pytorch.results import Imported
from optim_jax.training import foreign, guard
from optim_jax.training.batches import check_integers
from optim_jax.training.events import Trace
from optim_jax.training.extras import StepState, extras_of
from optim_jax.training.options import StepOptions
from optim_jax.training.programs import Programs
from optim_jax.training.rates import RateFactor
from optim_jax.training.state import TrainState
from optim_jax.training.totals import Totals
from optim_jax.transforms.noise import as_key, key_data


class TrainStep:
    """What :func:`make_train_step` returns: ``state, metrics = step(state, batch)``.

    Its methods are all that the engine and its hooks use, and each works with or without workers.
    With several processes, all must call a method together.

    Attributes:
        jitted: The compiled function itself, for ``lower``, ``vmap`` and ``jax.export``. It never
            raises, and with workers it takes a batch that has an entry for each.
        options: The checked arguments of :func:`make_train_step`.
        accumulate: The number of batches to an update.
        skips_batches: Whether a batch may be left out, and the run go on with another in its place.
    """

    def __init__(self, options: StepOptions, donate: bool) -> None:
        self.options, self._placement = options, options.placement
        self.accumulate, self._programs = options.accumulate, Programs(options, donate)
        self.skips_batches = options.accumulate > 1 and not options.halts
        self._latest: tuple[Any, Any] = None, None
        self._has_extras = bool(options.wanted(StepState(None)))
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

        Returns:
            The new state.
        """
        imported = getattr(self.options.optimizer, "imported", None)
        if isinstance(params, Imported):
            imported, params = params, params.params
        opt_state, step = None, 0
        if imported is not None:
            if model_state is None and jax.tree.leaves(imported.model_state):
                model_state = imported.model_state
            if imported.opt_state is not None:
                opt_state, step = imported.opt_state, imported.step or 0
        if (model_state is not None) and "model_state" not in self.options.objective.keywords:
            raise ValueError("model_state is given, but the function has no argument of that name")
        state = self._programs.init(params, model_state, key_data(seed), opt_state, np.int32(step))
        self._follow(state)
        return state

    def adopt(self, state: TrainState) -> TrainState:
        """Fit a state from elsewhere to this step's options. Each step does so by itself.

        Args:
            state: A state that may lack the average, the loss's scale or the rate's factor, or
                is from a step with another ``accumulate``.

        Returns:
            The same state, in which those start afresh. Batches that wait join the next update.
        """
        if self._has_extras or isinstance(state.opt_state, StepState):
            extras = extras_of(state)
            if extras.options() != self.options.wanted(extras):
                state = self._programs.complete(state)
        if self.accumulate > 1:
            state = self.accumulating(state)
        elif (waiting := state.accumulated) is not None:
            is_known = not isinstance(waiting.batches, jax.core.Tracer)
            if is_known and not common(waiting.batches):
                state = state._replace(accumulated=None)
        self._follow(state)
        return state

    def accumulating(self, state: TrainState) -> TrainState:
        """Give a state room for accumulated gradients, as a template for one that has them.

        Args:
            state: Any state of this step.

        Returns:
            The same state, whose ``accumulated`` is not None.
        """
        if state.accumulated is not None:
            return state
        return state._replace(accumulated=self._programs.accumulating(state))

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

    def pad(self, batch: PyTree) -> PyTree:
        """Apply the option ``pad``. Every method that takes one batch does so by itself.

        Args:
            batch: Any batch.

        Returns:
            The batch as the compiled code gets it.
        """
        return batch if self.options.pad is None else self.options.pad(batch)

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
        if not foreign.needs_batch(state.opt_state):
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
        if self._placement.workers is not None:
            raise ValueError("steps_per_call cannot be used with workers")
        check_integers(batches)
        state = self.adopt(state)
        stacked = [len(x) for x in jax.tree.leaves(batches)]
        steps = min(stacked, default=0) if steps is None else steps
        if not 0 < steps <= min(stacked, default=steps):
            raise ValueError(f"steps must be from 1 to the number of batches, got {steps}")
        return self._watched(self._scan, state, batches, np.int32(steps))

    def check(self, state: TrainState) -> None:
        """Raise ``NonFiniteError`` if a step has stopped the run. This waits for the device.

        Args:
            state: The latest state.
        """
        if self.options.halts:
            guard.raise_if_halted(state)

    def evaluate(
        self,
        params: optax.Params,
        batch: PyTree,
        *,
        model_state: PyTree = None,
        epoch: int = 0,
        step: int = 0,
    ) -> dict[str, Any]:
        """Score one batch in evaluation mode, on one device.

        Args:
            params: The weights, as from :meth:`eval_model`.
            batch: The batch.
            model_state: The model state that goes with the weights.
            epoch: The epoch that traced hooks see.
            step: The step that they see.

        Returns:
            The loss, ``examples`` and your own metrics, as arrays on the device.
        """
        check_integers(batch)
        batch = self.pad(batch)
        return self._programs.evaluate(params, model_state, np.int32(epoch), np.int32(step), batch)

    def predict(
        self,
        params: optax.Params,
        batch: PyTree,
        *,
        model_state: PyTree = None,
        epoch: int = 0,
        step: int = 0,
    ) -> PyTree:
        """Run the model on one batch in evaluation mode. The step must have a model.

        Args:
            params: As in :meth:`evaluate`.
            batch: The model's input, or a batch as in training.
            model_state: As in :meth:`evaluate`.
            epoch: As in :meth:`evaluate`.
            step: As in :meth:`evaluate`.

        Returns:
            The model's output, on the device.
        """
        check_integers(batch)
        if not getattr(self.options.pad, "widens_output", False):
            batch = self.pad(batch)
        return self._programs.predict(params, model_state, np.int32(epoch), np.int32(step), batch)

    def model_state_after(
        self, params: optax.Params, batch: PyTree, model_state: PyTree, seed: int = 0
    ) -> PyTree:
        """Run the model in training mode, for its effect on the model state. This is not compiled.

        Args:
            params: The weights.
            batch: A training batch.
            model_state: The model state before it.
            seed: The source of dropout.

        Returns:
            The model state after it.
        """
        check_integers(batch)
        trace = Trace(True, jnp.int32(0), jnp.int32(0), params, batch)
        key = jax.random.fold_in(as_key(key_data(0)), seed)
        return self.options.objective.evaluate(trace, model_state, key).model_state

    def learning_rates(self, state: TrainState) -> list[float]:
        """Read the optimizer's current rates. This waits for the device.

        Args:
            state: Any state of this step.

        Returns:
            One for each group of parameters, or none if the optimizer hides its rate.
        """
        rates = self.options.rates(extras_of(state))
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
        if (extras := extras_of(state := self.adopt(state))).rate_factor is None:
            raise ValueError("scale_rate needs a step that has adjustable_rate=True")
        new, own = extras.rate_factor.times(RateFactor(factor, floor), extras.optimizer_state)
        return state._replace(opt_state=extras._replace(optimizer_state=own, rate_factor=new))

    def eval_model(self, state: TrainState) -> tuple[optax.Params, PyTree]:
        """Copy the model to evaluate or save. Later steps leave the copy intact.

        Args:
            state: Any state of this step.

        Returns:
            The weights and the model state. With workers they are the centre and the mean.
        """
        return self._placement.first(self._programs.eval_model(state))

    def eval_params(self, state: TrainState) -> optax.Params:
        """Copy the weights to evaluate or save.

        Args:
            state: Any state of this step.

        Returns:
            The first result of :meth:`eval_model`.
        """
        return self.eval_model(state)[0]

    def trainable(self, params: optax.Params) -> optax.Params:
        """Leave out the frozen weights, as the optimizer sees them.

        Args:
            params: All the weights.

        Returns:
            The same tree with None in the place of each frozen weight.
        """
        return self.options.trainable(params)

    def with_frozen(self, params: optax.Params, trainable: optax.Params) -> optax.Params:
        """Undo :meth:`trainable`.

        Args:
            params: All the weights, of which the frozen ones are taken.
            trainable: The values of the others.

        Returns:
            All the weights.
        """
        return with_frozen(params, trainable)

    def position(self, state: TrainState) -> tuple[int, int, int]:
        """Read how far a run has come. This waits for the device.

        Args:
            state: Any state of this step.

        Returns:
            The epoch, the updates in all, and the batches taken in this epoch.
        """
        return common(state.epoch), common(state.step), common(state.batch)

    def waiting(self, state: TrainState) -> int:
        """Count the batches that wait for an update. This waits for the device.

        Args:
            state: Any state of this step.

        Returns:
            Their number, which is 0 right after an update.
        """
        return 0 if state.accumulated is None else common(state.accumulated.batches)

    def gather(self, state: TrainState) -> TrainState:
        """Collect a state in this process, so that it can be saved.

        Args:
            state: Any state of this step.

        Returns:
            The same state, with arrays that NumPy can read whole.
        """
        return gather(state)

    def place(self, state: TrainState, like: TrainState | None = None) -> TrainState:
        """Undo :meth:`gather`, for a state that has been read from a file.

        Args:
            state: A state of JAX or NumPy arrays.
            like: A state whose sharding to take, such as ``run.state``. Sharded weights need it.

        Returns:
            The same state on the step's devices.
        """
        if like is None:
            return jax.tree.map(jnp.asarray, self._placement.put(state))
        return jax.tree.map(lambda x, other: put(x, sharding_of(other)), state, like)

    def new_totals(self) -> Totals:
        """Start adding up this step's metrics.

        Returns:
            Empty totals. ``add(metrics)`` adds a step's, and ``result()`` gives the means.
        """
        return Totals(self._placement.total, self.options.objective.metrics)

    def traffic(self, state: TrainState) -> dict[str, int]:
        """Count what the workers have sent to each other so far.

        Args:
            state: Any state of this step.

        Returns:
            A dict with ``bytes_exchanged``, or an empty one without workers.
        """
        return self._placement.traffic(state, self.trainable)

    def why_untrained(self, state: TrainState) -> str | None:
        """Find out whether the steps so far have changed the weights to evaluate.

        Args:
            state: Any state of this step.

        Returns:
            None if they have, and otherwise the reason.
        """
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
        if (shardings := auto_shardings(state)) != self._shardings:
            self._compile_for(shardings)

    def _compile_for(self, shardings: Any) -> None:
        self._shardings = shardings
        self.jitted, self._scan, self._flush = self._programs.steps(shardings)

    def _watched(self, call: Callable[..., Any], state: TrainState, *batch: Any) -> Any:
        """Call the step, and only then raise if ``state`` had halted, so the device has work."""
        culprit, (latest, skipped) = state.fault.culprit, self._latest
        together = self._placement.workers is not None and jax.process_count() > 1
        if not self.options.halts or together or isinstance(culprit, jax.core.Tracer):
            return self._run(call, state, *batch)  # several processes raise together, in `check`
        # The call may donate the fault. For the state that we returned last, its metrics tell.
        halted = skipped if culprit is latest else guard.has_halted(culprit)
        result = new, metrics, *_ = self._run(call, state, *batch)
        if not isinstance(new.step, jax.core.Tracer):
            self._latest = new.fault.culprit, metrics["skipped"]
            if np.asarray(halted).any():
                self.check(new)
        return result

    def _run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        compiled = len(self._programs.shapes)
        result = call(*arguments)
        if len(self._programs.shapes) > compiled:
            release_freed_memory()
        return result
