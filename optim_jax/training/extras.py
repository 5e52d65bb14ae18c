"""What some of the step's options keep from step to step.

``TrainState`` has no field to spare, so with such an option its ``opt_state`` is a ``StepState``.
"""

from collections.abc import Collection
from typing import NamedTuple

import optax

from optim_jax.training.averaging import Averaged
from optim_jax.training.rates import RateFactor
from optim_jax.training.scaling import ScaleState
from optim_jax.training.state import TrainState


class StepState(NamedTuple):
    """The optimizer's own state, and that of each option which is on."""

    optimizer_state: optax.OptState
    rate_factor: RateFactor | None = None
    weight_average: Averaged | None = None
    loss_scale: ScaleState | None = None

    def packed(self) -> optax.OptState:
        """What goes into ``opt_state``: without any option, the optimizer's state as it is."""
        return self if self.options() else self.optimizer_state

    def options(self) -> set[str]:
        """The names of the fields that are in use, other than the first."""
        return {name for name in self._fields[1:] if getattr(self, name) is not None}

    def only(self, options: Collection[str]) -> "StepState":
        """The same without any other options."""
        return self._replace(**dict.fromkeys(self.options().difference(options)))


def extras_of(state: TrainState) -> StepState:
    """Undo :meth:`StepState.packed`."""
    own = state.opt_state
    return own if isinstance(own, StepState) else StepState(own)
