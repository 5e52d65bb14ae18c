"""Everything that one training step hands to the next."""

from typing import NamedTuple

import jax
import optax

from optim_jax._trees import PyTree
from optim_jax.training.accumulation import Accumulated
from optim_jax.training.averaging import Averaged
from optim_jax.training.rates import RateFactor
from optim_jax.training.scaling import ScaleState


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
        """Count the batches of the whole run, of which a step that accumulates takes several.

        Returns:
            Their number, skipped ones included.
        """
        return self.step if self.accumulated is None else self.accumulated.run_batches

    def next_epoch(self) -> "TrainState":
        """Count an epoch as finished. ``Engine`` calls this for you.

        Returns:
            The same state at the start of the next epoch.
        """
        return self._replace(epoch=self.epoch + 1, batch=self.batch * 0)
