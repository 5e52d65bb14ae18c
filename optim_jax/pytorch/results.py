"""What a conversion returns."""

import dataclasses
from typing import Any, NamedTuple

import optax

from optim_jax._trees import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Imported:
    """What :func:`from_torch` returns.

    Attributes:
        params: The weights.
        opt_state: The state of ``tx``, or None without an optimizer.
        model_state: The running statistics and other buffers.
        step: The number of updates so far, or None if neither side knows it.
        tx: The optimizer here, whether given or built, with an ``init`` that gives ``opt_state``.
    """

    params: optax.Params
    opt_state: optax.OptState
    model_state: PyTree
    step: int | None
    tx: Any


class Exported(NamedTuple):
    """What :func:`to_torch` returns, each for a ``load_state_dict``.

    Attributes:
        model: The model's ``state_dict``.
        optimizer: The optimizer's, or a list of them if a list was given.
        scheduler: The same for the scheduler.
    """

    model: dict[str, Any]
    optimizer: Any = None
    scheduler: Any = None
