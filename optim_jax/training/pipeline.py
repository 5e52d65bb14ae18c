"""One batch's way through the traced step, from its gradient to the new weights."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._patterns import with_frozen
from optim_jax._trees import PyTree
from optim_jax.distributed.exchange import exchanges
from optim_jax.errors import OptionError
from optim_jax.optimizers.states import last_rate
from optim_jax.training import foreign, guard
from optim_jax.training.events import Trace
from optim_jax.training.lazy import UsedRows
from optim_jax.training.objective import Outcome
from optim_jax.training.options import StepOptions
from optim_jax.training.state import TrainState
from optim_jax.transforms.clipping import Norm, clip, global_norm
from optim_jax.transforms.noise import add_noise, as_key
from optim_jax.transforms.penalties import add_l1, add_l2, penalty


class Pipeline:
    """One step from ``state`` on ``batch``. Frozen weights are None in its gradients.

    Under an optimizer that exchanges, such as ``downpour``, each worker has its own weights and
    runs the whole pipeline. Under any other, the workers average their gradients first.
    """

    def __init__(self, options: StepOptions, state: TrainState, batch: PyTree) -> None:
        self._rows, self._whole_state = UsedRows(options.lazy, state.params, batch), state
        self._state = state = self._rows.cut(state)
        self._options, self._placement = options, options.placement
        self._l1, self._l2 = options.coefficients(state.params)
        self._params = options.trainable(state.params)
        self._with_frozen = partial(with_frozen, state.params)
        self._trace = Trace(True, state.epoch, state.step + 1, state.params, self._rows.batch)
        self._exchanges = bool(exchanges(state.opt_state))
        model_key, noise_key = jax.random.split(jax.random.fold_in(as_key(state.key), state.step))
        self._model_key = self._placement.own_key(model_key)
        self._noise_key = self._placement.own_key(noise_key) if self._exchanges else noise_key

    def run(self) -> tuple[TrainState, dict[str, Any]]:
        """Return the next state and the batch's metrics."""
        state, params = self._state, self._params
        outcome, batch_grads, examples = self._gradient(params)
        grads, loss = self._accumulate(batch_grads, outcome.loss, examples)
        penalties = penalty(self._l1, self._l2, params).astype(loss.dtype)
        grads = self._add_penalties(grads, params)
        grads = self._add_noise(grads)
        norm = global_norm(grads)

        def proceed(keep: Callable[[PyTree, PyTree], PyTree]) -> TrainState:
            def update() -> TrainState:
                scaled = keep(norm.scaled, jnp.zeros_like(norm.scaled))
                clipped = self._clip(keep(grads, zeros), norm._replace(scaled=scaled))
                return self._update(clipped, loss + penalties, model_state)

            zeros = optax.tree.zeros_like(grads)
            model_state = keep(outcome.model_state, state.model_state)
            if state.accumulated is None:
                return update()
            batch = batch_grads, outcome.loss, examples
            pending = state.accumulated.add(*keep(batch, optax.tree.zeros_like(batch)))
            waiting = state._replace(model_state=model_state, accumulated=pending)
            is_due = self._placement.agreed(pending.batches >= self._options.accumulate)
            return jax.lax.cond(is_due, update, lambda: waiting)

        new = self._guard(outcome.loss, grads, norm, proceed)

        metrics = {"loss": outcome.loss, "penalty": penalties, "grad_norm": norm.value}
        if (rate := last_rate(new.opt_state)) is not None:
            metrics["learning_rate"] = rate
        metrics |= {"skipped": new.skipped > state.skipped, **outcome.metrics}
        new = new._replace(step=state.step + 1, batch=state.batch + 1)
        return self._rows.paste(self._whole_state, new), metrics

    def _gradient(self, params: optax.Params) -> tuple[Outcome, optax.Updates, jax.Array]:
        """Return the batch's outcome, its gradient, and the total weight of its examples."""
        outcome, grads = self._options.objective.differentiate(
            self._trace, self._state.model_state, self._model_key, params, self._with_frozen
        )
        loss, examples = outcome.loss, outcome.metrics["examples"]
        if not self._exchanges:
            (loss, grads), examples = self._placement.average((loss, grads), examples)
        return outcome._replace(loss=loss), grads, examples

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
        noisy = add_noise(grads, self._noise_key, self._options.noise, self._state.epoch)
        return self._rows.without_spares(noisy)

    def _guard(
        self, loss: jax.Array, grads: optax.Updates, norm: Norm, proceed: Callable[..., TrainState]
    ) -> TrainState:
        """Go on with ``proceed`` if the step is finite, and otherwise count it as skipped.

        A worker that exchanges would miss its sync if it skipped, so it always proceeds. It passes
        its values through ``keep(value, fallback)``, which picks the fallback on a bad step.
        """
        state, halts, agreed = self._state, self._options.halts, self._placement.agreed
        usable = guard.is_usable(loss, norm, guard.next_rate(self._options.optimizer, state))

        def skip() -> TrainState:
            return guard.record(state, True, guard.diagnose(state.params, grads, loss), halts)

        if not self._exchanges:
            usable &= ~(halts & guard.has_halted(state.fault.culprit))
            return jax.lax.cond(agreed(usable), lambda: proceed(lambda value, _: value), skip)
        new = proceed(partial(optax.tree.where, usable))
        fault = jax.lax.cond(agreed(~usable), lambda: skip().fault, lambda: state.fault)
        skipped = jnp.where(usable, new.skipped, state.skipped + 1)
        return new._replace(skipped=skipped, fault=optax.tree.where(usable, new.fault, fault))

    def _clip(self, grads: optax.Updates, norm: Norm) -> optax.Updates:
        bound = self._options.clip_norm
        return grads if bound is None else clip(grads, norm, bound)

    def _update(self, grads: optax.Updates, value: jax.Array, model_state: PyTree) -> TrainState:
        state, optimizer = self._state, self._options.optimizer
        closures = foreign.Closures(self._exact_loss_at, self._loss_at, self._gradient_at)
        updates, opt_state = foreign.update(
            optimizer, grads, state.opt_state, self._params, value, closures, state.epoch
        )
        new = state._replace(
            params=self._with_frozen(optax.apply_updates(self._params, updates)),
            opt_state=jax.tree.map(_cast_like, opt_state, state.opt_state),
            model_state=model_state,
            accumulated=optax.tree.zeros_like(state.accumulated),
        )
        is_bounded = guard.next_rate(optimizer, state) is not None
        return new if is_bounded else guard.commit(state, new, self._options.halts)

    # For the optimizers that look at the batch again, at other weights.

    def _loss_at(self, params: optax.Params) -> jax.Array:
        if self._placement.workers is not None:
            raise OptionError("L-BFGS, line searches and Sophia run on one worker: omit workers")
        at = dataclasses.replace(self._trace, params=self._with_frozen(params))
        loss = self._options.objective.evaluate(at, self._state.model_state, self._model_key).loss
        return loss + penalty(self._l1, self._l2, params).astype(loss.dtype)

    def _exact_loss_at(self, params: optax.Params) -> jax.Array:
        obstacles = {
            "gradient noise": not _checks.is_off(self._options.noise),
            "clipping": self._options.clip_norm is not None,
            "lazy updates": bool(self._options.lazy),
            "gradient accumulation": self._options.accumulate > 1,
            "a hook that replaces gradients": self._options.objective.replaces_gradients,
        }
        if found := [name for name, present in obstacles.items() if present]:
            raise OptionError(
                f"{' and '.join(found)} cannot be used with L-BFGS or a line search: they evaluate "
                "the loss again, and need the gradient to be that loss's own"
            )
        return self._loss_at(params)

    def _gradient_at(self, params: optax.Params, ascent: int) -> optax.Updates:
        if self._options.accumulate > 1:
            raise OptionError("SAM in opaque mode needs the whole batch again: omit accumulate")
        grads = self._add_noise(self._add_penalties(self._gradient(params)[1], params))
        return self._clip(grads, global_norm(grads))


def _cast_like(new: Any, old: jax.Array) -> jax.Array:
    return new if jnp.result_type(new) == old.dtype else jnp.asarray(new).astype(old.dtype)
