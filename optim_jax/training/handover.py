"""What a run leaves for the next call of ``Engine.train``."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from optim_jax.training.feed import Batches, Rest
from optim_jax.training.positions import with_present_generators
from optim_jax.training.run import Run


class Handover(NamedTuple):
    """What a run's state does not hold. ``step`` is the very array of that state."""

    step: jax.Array
    hook_state: dict[str, Any]
    data_position: Callable[[], dict[str, Any] | None]
    rest: Rest | None

    def after_reading(self, batches: Batches) -> "Handover":
        """A source that is read meanwhile may no longer stand where the run has left it."""
        if self.rest is None or not self.rest.is_of(batches):
            return self
        return self._replace(rest=self.rest._replace(place=None))

    def hand_over(self, run: Run, batches: Batches, is_endless: bool) -> None:
        """Let ``run``, which starts from that state, go on where this one ended."""
        run.hook_state = copy.deepcopy(self.hook_state)
        is_same = self.rest is not None and self.rest.is_of(batches)
        position = self.data_position()
        if position is not None and (is_same if is_endless else run.batches):
            # The program may have drawn random numbers since, which it must not get again.
            run.data_position = with_present_generators(position).copy
