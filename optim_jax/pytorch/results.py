"""What a conversion returns.

Programs unpack these tuples, so their lengths are fixed, and further results are attributes.
"""

from typing import Any, NamedTuple, Self

import optax

from optim_jax._trees import PyTree


class _Imported(NamedTuple):
    params: optax.Params
    opt_state: optax.OptState
    model_state: PyTree
    step: int | None


class _Exported(NamedTuple):
    model: dict[str, Any]
    optimizer: Any


class _WithAttributes:
    def _replace(self, **changes: Any) -> Self:
        """As a named tuple's, which would lose the attributes."""
        extra = {name: changes.pop(name, value) for name, value in vars(self).items()}
        result = super()._replace(**changes)  # type: ignore[misc]
        vars(result).update(extra)
        return result


class Imported(_WithAttributes, _Imported):
    """What :func:`from_torch` returns: a tuple of the first four.

    Attributes:
        params: The weights.
        opt_state: The state of ``tx``, or None without an optimizer.
        model_state: The running statistics and other buffers.
        step: The number of updates so far, or None if neither side knows it.
        tx: The optimizer here, whether given or built.
    """

    tx: Any = None


class Exported(_WithAttributes, _Exported):
    """What :func:`to_torch` returns, each for a ``load_state_dict``: a tuple of the first two.

    Attributes:
        model: The model's ``state_dict``.
        optimizer: The optimizer's, or a list of them if a list was given.
        scheduler: The same for the scheduler.
    """

    scheduler: Any = None
