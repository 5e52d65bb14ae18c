"""What a training framework's checkpoint tells of a run, beside the weights."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple


class Checkpoint(NamedTuple):
    """The parts of a run. A plain optimizer fills only the first.

    Attributes:
        optimizers: Each a live optimizer or a ``state_dict``.
        schedulers: Gives the schedulers' states. It is called only if they are needed.
        step: The number of updates, with those that a loss scaler skipped.
        scheduler_step: How often the scheduler has stepped, if it does so with each true update.
        steps_per_epoch: The number of updates in an epoch.
        max_norm: The bound to which the gradients' norm is clipped.
        orders: From the live model or None, the orders in which the framework may have given its
            parameters to the optimizer.
        respelled: From names of parameters and the ``state_dict``, those names as it has them.
        keeps_order: Whether the ``state_dict`` lists the parameters as the module does, and an
            optimizer usually has them in that order.
    """

    optimizers: Sequence[Any] = ()
    schedulers: Callable[[], Sequence[Mapping[str, Any]]] = tuple
    step: int | None = None
    scheduler_step: int | None = None
    steps_per_epoch: int | None = None
    max_norm: float | None = None
    orders: Callable[[Any], list[list[str]]] = lambda model: []
    respelled: Callable[[list[str], Collection[str]], list[str]] = lambda names, saved: names
    keeps_order: bool = False
