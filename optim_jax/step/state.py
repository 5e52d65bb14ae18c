"""Everything that one training step hands to the next."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._sharding import zeros_like
from optim_jax._trees import PyTree, widen
from optim_jax.optimizers.arithmetic import zeros
from optim_jax.step.averaging import Averaged
from optim_jax.step.mixed_precision import ScaleState
from optim_jax.step.rates import RateFactor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Accumulated:
    """The batches since the last update.

    Attributes:
        batches: Their number.
        grads: Their gradients' sum, weighted by examples with weights whose mean is 1.
        examples: Their examples' total weight. It is -1 in a state from before format 3.
        loss: Their mean loss.
        run_batches: The number of batches in the whole run, skipped ones included.
    """

    batches: jax.Array
    grads: optax.Updates
    examples: jax.Array
    loss: jax.Array
    run_batches: jax.Array

    @classmethod
    def empty(cls, params: optax.Params, run_batches: jax.Array) -> "Accumulated":
        """No batch waits."""
        return cls(jnp.int32(0), zeros(params), jnp.float32(0), jnp.zeros([], float), run_batches)

    def cleared(self, flag: Any) -> "Accumulated":
        """The same, but if ``flag`` holds with no batch waiting."""
        empty = jax.tree.map(lambda x: jnp.where(flag, zeros_like(x), x), self)
        return dataclasses.replace(empty, run_batches=self.run_batches)

    def add(self, grads: optax.Updates, loss: jax.Array, examples: jax.Array) -> "Accumulated":
        """Add one more batch, given its mean gradient, its mean loss and its examples' weight."""
        batches = self.batches + 1
        unknown = self.examples < 0
        earlier = jnp.where(unknown, self.batches * examples, self.examples)
        total = earlier + examples

        def over_total(x: jax.Array, times: Any = 1) -> jax.Array:
            return x / jnp.where(times * total == 0, 1, times * total)

        old = over_total(batches * earlier, self.batches)
        new = over_total(batches * examples)
        summed = jax.tree.map(
            lambda sum_, g: old.astype(sum_.dtype) * sum_ + new.astype(sum_.dtype) * widen(g),
            self.grads,
            grads,
        )
        share = jnp.where(unknown, 1, over_total(examples))
        mean_loss = (1 - share) * self.loss + share * loss.astype(float)
        return Accumulated(batches, summed, total, mean_loss, self.run_batches)

    def mean(self) -> optax.Updates:
        """The gradient of all the batches taken as one."""
        return optax.tree.scale(1 / (jnp.maximum(self.batches, 1) + 0.0), self.grads)


class Fault(NamedTuple):
    """The first non-finite step, or 0, and what was not finite (see ``guard.describe``)."""

    step: jax.Array
    cause: jax.Array


class TrainState(NamedTuple):
    """A run's whole state, as a pytree of plain arrays. ``make_train_step(...).init`` builds it.

    Attributes:
        params: The weights at which gradients are taken. Evaluate and save
            ``step.eval_params(state)``, which differs under look-ahead and with many workers.
        opt_state: The optimizer's state. Frozen parameters have none.
        model_state: What the model carries besides weights, such as batch statistics.
        key: Raw data of the key from which each step's dropout and noise are derived.
        step: Updates so far, skipped ones included.
        epoch: The current epoch, from 1. It anneals the noise.
        batch: Batches taken in this epoch.
        skipped: Batches left out because something in their step was not finite.
        accumulated: Gradients that wait for an update, if the step accumulates.
        fault: The first non-finite step.
        rate_factor: What ``step.scale_rate`` has done to the rate, with ``adjustable_rate``.
        average: The average of the weights, with the option of that name.
        loss_scale: The loss's scale, with the option of that name.
    """

    params: optax.Params
    opt_state: optax.OptState
    model_state: PyTree
    key: jax.Array
    step: jax.Array
    epoch: jax.Array
    batch: jax.Array
    skipped: jax.Array
    accumulated: Accumulated | None
    fault: Fault
    rate_factor: RateFactor | None = None
    average: Averaged | None = None
    loss_scale: ScaleState | None = None

    def run_batches(self) -> jax.Array:
        """Count the batches of the whole run, skipped ones included. A step may take several."""
        return self.step if self.accumulated is None else self.accumulated.run_batches

    def next_epoch(self) -> "TrainState":
        """The same state at the start of the next epoch. ``Engine`` calls this for you."""
        return self._replace(epoch=self.epoch + 1, batch=self.batch * 0)
