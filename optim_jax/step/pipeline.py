"""One batch's way through the traced step, from its gradient to the new weights."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._branches import rarely, when
from optim_jax._patterns import with_frozen
from optim_jax._sharding import like
from optim_jax._trees import PyTree
from optim_jax.distributed.exchange import exchanges
from optim_jax.errors import OptionError
from optim_jax.specs import largest_update_of
from optim_jax.step import guard, optax_support
from optim_jax.step.averaging import Averaged
from optim_jax.step.events import Trace
from optim_jax.step.guard import Weights, apply_if_finite
from optim_jax.step.lazy import UsedRows
from optim_jax.step.mixed_precision import LEAST_SCALE, ScaleState, next_scale
from optim_jax.step.objective import Outcome
from optim_jax.step.options import StepConfig
from optim_jax.step.rates import current_rates
from optim_jax.step.state import Accumulated, TrainState
from optim_jax.transforms.clipping import Norm, clip, global_norm
from optim_jax.transforms.noise import add_noise, as_key
from optim_jax.transforms.penalties import add_l1, add_l2, penalty


class Gradient(NamedTuple):
    """The gradient of the batches since the last update, with the penalties and the noise in it.

    ``loss`` has no ``penalty`` in it. Unless the gradient is ``usable``, ``cause`` tells why.
    """

    grads: optax.Updates
    norm: Norm
    loss: jax.Array
    penalty: jax.Array
    usable: jax.Array
    cause: jax.Array


class Pipeline:
    """What becomes of ``state`` on ``batch``. Frozen weights are None in its gradients.

    Under an optimizer that exchanges, such as ``downpour``, each worker has its own weights and
    runs the whole pipeline. It would miss its sync if it skipped a step, so it goes on with zeros
    in place of a gradient that is not finite. Under any other optimizer, the workers average their
    gradients first.

    A batch that ``is_taken`` has been accumulated already, and only :meth:`flush` is left to do.
    """

    def __init__(
        self, config: StepConfig, state: TrainState, batch: PyTree, is_taken: bool = False
    ) -> None:
        self._rows = UsedRows(config.lazy, state.params, batch)
        self._whole_state = state
        self._state = state = self._rows.cut(state)
        self._config = config
        self._placement = config.placement
        self._l1, self._l2 = config.coefficients(state.params)
        self._params = config.trainable(state.params)
        self._with_frozen = partial(with_frozen, state.params)
        self._trace = Trace(True, state.epoch, state.step + 1, state.params, self._rows.batch)
        self._exchanges = bool(exchanges(state.opt_state))
        has_halted = config.halts & guard.has_halted(state.fault.cause)
        self._is_running = jnp.logical_or(self._exchanges, ~has_halted)
        key = jax.random.fold_in(as_key(state.key), state.run_batches() - is_taken)
        model_key, noise_key = jax.random.split(key)
        self._model_key = self._placement.own_key(model_key)
        self._noise_key = self._placement.own_key(noise_key) if self._exchanges else noise_key

    def run(self) -> tuple[TrainState, dict[str, Any]]:
        """Return the next state and the batch's metrics."""
        state = self._state
        outcome, batch_grads, examples = self._gradient(self._params)
        grads, loss = self._accumulate(batch_grads, outcome.loss, examples)
        gradient = self._prepare(grads, loss, outcome.loss)
        gradient = self._guard_model_state(gradient, outcome.model_state)
        overflows = self._overflows(outcome.loss, gradient.norm)
        accumulated, is_full = self._count_batch(
            (batch_grads, outcome.loss, examples), gradient.usable, overflows
        )
        # So many skipped batches count as a skipped step, or a run of them would never end.
        is_lost = ~gradient.usable & ((state.skipped + 1) % self._config.accumulate == 0)
        if overflows is not None:
            is_lost &= ~overflows
        ends_step = is_full if self._exchanges else is_full | is_lost
        new, metrics = self._conclude(gradient, outcome.model_state, overflows, is_full, ends_step)
        new = new._replace(batch=state.batch + self._is_running, accumulated=accumulated)
        return new, {"loss": outcome.loss, **metrics, **outcome.metrics}

    def flush(self) -> tuple[TrainState, dict[str, Any]]:
        """Update with the batches that wait, if any do. Return the next state and its metrics."""
        state = self._state
        waiting = self._state.accumulated
        assert waiting is not None
        grads = optax.tree.cast_like(waiting.mean(), self._params)
        gradient = self._prepare(grads, waiting.loss, waiting.loss)
        has_batches = self._placement.agreed((waiting.batches > 0) & self._is_running)
        gradient = gradient._replace(usable=gradient.usable | ~has_batches)
        overflows = None if self._state.loss_scale is None else jnp.bool_(False)
        is_full = has_batches & (self._exchanges or self._placement.agreed(gradient.usable))
        new, metrics = self._conclude(gradient, state.model_state, overflows, is_full, has_batches)
        return new._replace(accumulated=like(waiting.cleared(has_batches), waiting)), metrics

    def _prepare(self, grads: optax.Updates, loss: jax.Array, latest_loss: jax.Array) -> Gradient:
        """Add the penalties and the noise to ``grads``, and check the result."""
        penalties = penalty(self._l1, self._l2, self._params).astype(loss.dtype)
        grads = self._add_penalties(grads, self._params)
        grads = self._add_noise(grads)
        norm = global_norm(grads)
        usable, cause = self._guard(latest_loss, grads, norm)
        # Neither is ever negative. But both read the weights, and only an update that waits for
        # them may overwrite those; otherwise XLA works on a copy.
        usable &= ~((cause < 0) | (penalties < 0))
        return Gradient(grads, norm, loss, penalties, usable, cause)

    def _conclude(
        self,
        gradient: Gradient,
        model_state: PyTree,
        overflows: jax.Array | None,
        is_full: Any,
        ends_step: Any,
    ) -> tuple[TrainState, dict[str, Any]]:
        """Update if the step ``is_full`` of batches, and record what has failed."""
        state = self._state
        usable = gradient.usable
        halts = self._config.halts
        due, scale = self._scale_loss(is_full, overflows)
        new, nonfinite = self._update(gradient, due)
        model_state = optax.tree.where(usable & ~nonfinite.any(), model_state, state.model_state)
        new = new._replace(model_state=model_state)
        if overflows is not None:
            new = guard.record(new, overflows, gradient.cause, halts=False)
            usable |= overflows
        new = guard.record(new, ~usable & self._is_running, gradient.cause, halts)
        new = guard.record_update(new, due, usable & nonfinite, halts)

        metrics = {"penalty": gradient.penalty, "grad_norm": gradient.norm.value}
        metrics |= self._settings(new)
        metrics["skipped"] = (new.skipped > state.skipped) | ~self._is_running
        ends_step &= self._is_running
        new = new._replace(step=state.step + ends_step)
        new = like(self._rows.paste(self._whole_state, new), self._whole_state)
        average = self._average(new, ends_step, due & ~nonfinite.any())
        return new._replace(average=average, loss_scale=scale), metrics

    def _gradient(self, params: optax.Params) -> tuple[Outcome, optax.Updates, jax.Array]:
        """Return the batch's outcome, its gradient, and the total weight of its examples."""
        scale = None if self._state.loss_scale is None else self._state.loss_scale.scale
        outcome, grads = self._config.objective.differentiate(
            self._trace, self._state.model_state, self._model_key, params, self._with_frozen, scale
        )
        loss = outcome.loss
        examples = outcome.metrics["examples"]
        if not self._exchanges:
            (loss, grads), examples = self._placement.average((loss, grads), examples)
        return outcome._replace(loss=loss), like(grads, params), examples

    def _accumulate(
        self, grads: optax.Updates, loss: jax.Array, examples: jax.Array
    ) -> tuple[optax.Updates, jax.Array]:
        """Return the gradient and the loss of all batches since the last update, and this one."""
        if self._state.accumulated is None:
            return grads, loss
        whole = self._state.accumulated.add(grads, loss, examples)
        return optax.tree.cast_like((whole.mean(), whole.loss), (grads, loss))

    def _add_penalties(self, grads: optax.Updates, params: optax.Params) -> optax.Updates:
        for tx in (add_l1(self._l1), add_l2(self._l2)):
            grads, _ = tx.update(grads, optax.EmptyState(), params)
        return grads

    def _add_noise(self, grads: optax.Updates) -> optax.Updates:
        noisy = add_noise(grads, self._noise_key, self._config.noise, self._state.epoch)
        return self._rows.without_spares(noisy)

    def _guard(
        self, loss: jax.Array, grads: optax.Updates, norm: Norm
    ) -> tuple[jax.Array, jax.Array]:
        """Return whether the step is usable and, if it is not, the cause."""
        state = self._state
        usable = guard.is_usable(loss, norm, guard.next_rate(self._config.optimizer, state))
        usable &= self._is_running
        diagnose = partial(guard.diagnose, state.params, grads, loss)
        return usable, rarely(self._placement.agreed(~usable), diagnose, jnp.int32(0))

    def _guard_model_state(self, gradient: Gradient, new: PyTree) -> Gradient:
        """A batch that leaves the model state not finite is not usable either."""
        if not jax.tree.leaves(new):
            return gradient
        flags = guard.newly_nonfinite(self._state.model_state, new)
        if not self._exchanges:  # each worker has its own model state, but they skip together
            flags = self._placement.average(flags.astype(jnp.float32), jnp.float32(1))[0] > 0
        own = guard.diagnose_model_state(self._state.params, flags)
        cause = jnp.where(gradient.usable, own, gradient.cause)
        return gradient._replace(usable=gradient.usable & ~flags.any(), cause=cause)

    def _overflows(self, loss: jax.Array, norm: Norm) -> jax.Array | None:
        """With loss scaling, whether the step is not finite and a lower scale may mend that."""
        scaling = self._state.loss_scale
        if scaling is None:
            return None
        may_shrink = (scaling.scale > LEAST_SCALE) & ~guard.has_halted(self._state.fault.cause)
        return may_shrink & ~guard.is_usable(loss, norm, None)

    def _scale_loss(self, is_full: Any, overflows: Any) -> tuple[Any, ScaleState | None]:
        """Return whether to update, as one overflow loses all its batches, and the next scale."""
        old = self._state.loss_scale
        if old is None or self._config.loss_scale is None:
            return is_full, old
        is_sound = self._exchanges or self._placement.agreed(~(overflows | old.has_overflowed))
        return is_full & is_sound, next_scale(self._config.loss_scale, old, overflows, is_full)

    def _count_batch(
        self, batch: PyTree, usable: jax.Array, overflows: jax.Array | None
    ) -> tuple[Accumulated | None, Any]:
        """Return what is left to wait for a later update, and whether one is due now."""
        is_taken = usable if overflows is None else usable | overflows
        counts = self._exchanges or self._placement.agreed(is_taken)
        before = self._state.accumulated
        if before is None:
            return None, counts
        pending = optax.tree.where(counts, before.add(*_or_zeros(usable, batch)), before)
        due = counts & self._placement.agreed(pending.batches >= self._config.accumulate)
        pending = dataclasses.replace(pending, run_batches=before.run_batches + self._is_running)
        return like(pending.cleared(due), before), due

    def _clip(self, grads: optax.Updates, norm: Norm) -> optax.Updates:
        bound = self._config.clip_norm
        return grads if bound is None else clip(grads, norm, bound)

    def _update(self, gradient: Gradient, due: Any) -> tuple[TrainState, jax.Array]:
        """Clip and update if that is ``due``. The flags say what would not have been finite."""
        state = self._state
        config = self._config
        grads = gradient.grads
        norm = gradient.norm
        value = gradient.loss + gradient.penalty
        closures = optax_support.Closures(self._exact_loss_at, self._loss_at, self._gradient_at)
        if self._exchanges:
            grads, scaled = _or_zeros(gradient.usable, (grads, norm.scaled))
            norm = norm._replace(scaled=scaled)

        def apply(
            old: Weights, grads: optax.Updates, value: jax.Array, epoch: jax.Array, factor: Any
        ) -> Weights:
            arguments = grads, old.opt_state, old.params, value, closures, epoch
            call = partial(optax_support.update, config.optimizer, *arguments)
            if self._placement.axis_name and not self._exchanges:
                call = partial(call, replica_axis=self._placement.axis_name)
            updates, opt_state = call() if factor is None else factor.update(call, old.opt_state)
            new = Weights(optax.apply_updates(old.params, updates), opt_state)
            return jax.tree.map(_cast_like, new, old)

        def update(old: Weights, grads: optax.Updates) -> Weights:
            arguments = old, self._clip(grads, norm), value, state.epoch, self._state.rate_factor
            return optax_support.with_any_axes(apply, *arguments, model=old)

        clipped = jnp.minimum(norm.value, jnp.inf if config.clip_norm is None else config.clip_norm)
        is_huge = gradient.usable & jnp.isinf(clipped**2)
        if not self._exchanges:
            is_huge = self._placement.agreed(is_huge)
        is_safe = None
        bound = largest_update_of(config.optimizer)
        if bound is not None:
            factor = 1 if self._state.rate_factor is None else self._state.rate_factor.factor
            arguments = bound, self._params, state.opt_state, clipped, factor
            is_safe = partial(guard.cannot_overflow, *arguments)
        (params, opt_state), nonfinite = apply_if_finite(
            update,
            Weights(self._params, state.opt_state),
            grads,
            due,
            is_huge=is_huge,
            checks=guard.next_rate(config.optimizer, state) is None,
            seldom=config.accumulate > 1,
            is_safe=is_safe,
        )
        flags = jax.tree.unflatten(jax.tree.structure(params), list(nonfinite[:-1]))
        flags = with_frozen(jax.tree.map(lambda _: False, state.params), flags)
        new = state._replace(params=self._with_frozen(params), opt_state=opt_state)
        return new, jnp.array([*jax.tree.leaves(flags), nonfinite[-1]])

    def _average(self, new: TrainState, ends_step: Any, has_updated: Any) -> Averaged | None:
        """Take the new weights into the average, if there is one and that is due."""
        old = self._state.average
        if old is None or (rule := self._config.average) is None:
            return old
        due = self._placement.agreed(ends_step & rule.is_due(new.step, has_updated))

        def add(old: Averaged, due: Any = True) -> Averaged:
            weights = self._config.eval_params(new.opt_state, self._config.trainable(new.params))
            return like(rule.add(old, weights, new.model_state, due), old)

        return add(old, due) if rule.every in (None, 1) else when(due, add, old)

    def _settings(self, new: TrainState) -> dict[str, jax.Array]:
        """The rate and the loss's scale in this step, as far as there are any to tell."""
        settings = {}
        if rates := current_rates(new.opt_state, new.rate_factor):
            settings["learning_rate"] = rates[0]
        elif new.rate_factor is not None:
            settings["learning_rate_factor"] = new.rate_factor.factor
        if new.loss_scale is not None:
            settings["loss_scale"] = new.loss_scale.scale
        return settings

    # For the optimizers that look at the batch again, at other weights.

    def _loss_at(self, params: optax.Params) -> jax.Array:
        if self._placement.workers is not None:
            raise OptionError("L-BFGS, line searches and Sophia run on one worker: omit workers")
        at = dataclasses.replace(self._trace, params=self._with_frozen(params))
        loss = self._config.objective.evaluate(at, self._state.model_state, self._model_key).loss
        return loss + penalty(self._l1, self._l2, params).astype(loss.dtype)

    def _exact_loss_at(self, params: optax.Params) -> jax.Array:
        obstacles = {
            "gradient noise": not _checks.is_off(self._config.noise),
            "clipping": self._config.clip_norm is not None,
            "lazy updates": bool(self._config.lazy),
            "gradient accumulation": self._config.accumulate > 1,
            "a hook that replaces gradients": self._config.objective.replaces_gradients,
        }
        if found := [name for name, present in obstacles.items() if present]:
            raise OptionError(
                f"{' and '.join(found)} cannot be used with L-BFGS or a line search: they evaluate "
                "the loss again, and need the gradient to be that loss's own"
            )
        return self._loss_at(params)

    def _gradient_at(self, params: optax.Params, ascent: int) -> optax.Updates:
        if self._config.accumulate > 1:
            raise OptionError("SAM in opaque mode needs the whole batch again: omit accumulate")
        grads = self._add_noise(self._add_penalties(self._gradient(params)[1], params))
        return self._clip(grads, global_norm(grads))


def _or_zeros(flag: jax.Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(flag, x, jnp.zeros_like(x)), tree)


def _cast_like(new: Any, old: jax.Array) -> jax.Array:
    return new if jnp.result_type(new) == old.dtype else jnp.asarray(new).astype(old.dtype)
