"""What a conversion returns."""

from typing import Any, NamedTuple

import optax

from optim_jax._trees import PyTree
from optim_jax._tuples import WithAttributes


class _Imported(NamedTuple):
    params: optax.Params
    opt_state: optax.OptState
    model_state: PyTree
    step: int | None


class _Exported(NamedTuple):
    model: dict[str, Any]
    optimizer: Any


class Imported(WithAttributes, _Imported):
    """What :func:`from_torch` returns: a tuple of the first four.

    Attributes:
        params: The weights.
        opt_state: The state of ``tx``, or None without an optimizer.
        model_state: The running statistics and other buffers.
        step: The number of updates so far, or None if neither side knows it.
        tx: The optimizer here, whether given or built, with an ``init`` that gives ``opt_state``.
    """

    tx: Any = None


class Exported(WithAttributes, _Exported):
    """What :func:`to_torch` returns, each for a ``load_state_dict``: a tuple of the first two.

    Attributes:
        model: The model's ``state_dict``.
        optimizer: The optimizer's, or a list of them if a list was given.
        scheduler: The same for the scheduler.
    """

    scheduler: Any = None
