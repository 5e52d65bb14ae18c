"""What a run leaves for the next call of ``Engine.train``, if that goes on from its state."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from optim_jax.training.feed import Batches
from optim_jax.training.readers import Position
from optim_jax.training.run import Run


class Handover(NamedTuple):
    """What a run's state does not hold.

    ``step`` is the very array of that state, and ``iterator`` the run's source, if it was one.
    """

    step: jax.Array
    hook_state: dict[str, Any]
    data_position: Callable[[], dict[str, Any] | None]
    iterator: Iterator[Any] | None

    @classmethod
    def of(cls, run: Run, batches: Batches) -> "Handover":
        iterator = batches if isinstance(batches, Iterator) else None
        return cls(run.state.step, run.hook_state, run.data_position, iterator)

    def hand_over(self, run: Run, batches: Batches, is_endless: bool) -> Batches:
        """Let ``run`` go on where this one ended, and return the batches for it to read."""
        run.hook_state = copy.deepcopy(self.hook_state)
        if is_endless or not run.batches or (position := self.data_position()) is None:
            return batches
        if batches is self.iterator and Position(*position["at"]).state is None:
            # It stands at the next batch already, so the run gets blanks to discard.
            return itertools.chain(itertools.repeat(None, run.batches), batches)
        run.data_position = self.data_position
        return batches
