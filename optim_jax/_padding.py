"""Padding rows to one of a few lengths, since each shape of batch is compiled anew."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._patterns import listing
from optim_jax._sharding import is_on_mesh
from optim_jax._trees import PyTree

_SHORTEST = 16


@dataclasses.dataclass(frozen=True)
class Padding:
    """For the step's ``pad=``: lengthens the second axis of a batch's arrays at its end.

    The lengths are 16, 32, 48, 64, 96, 128, 192, 256 and so on, two for each doubling. The model
    and the loss must ignore the padding, as they do that which the loader adds.

    Attributes:
        values: What to pad with: one number for all arrays, or a dict or a tuple like the batch,
            with None or nothing for those that stay as they are. Vectors always do.
        longest: The most that the model takes. No row is padded beyond it.

    >>> tokens, tags = Padding((0, -100))((np.ones((8, 40), int), np.ones((8, 40), int)))
    >>> tokens.shape, int(tags[0, -1])
    ((8, 48), -100)
    """

    values: PyTree
    longest: int | None = None

    def __post_init__(self) -> None:
        _checks.counting(longest=_checks.optional(self.longest))

    def __call__(self, batch: PyTree) -> PyTree:
        """Pad a batch. It may lack some of the entries that have values, such as its targets.

        Args:
            batch: A pytree of arrays.

        Returns:
            The batch with longer rows.
        """
        return self._padded(self.values, batch)

    def _padded(self, values: PyTree, batch: PyTree) -> PyTree:
        if isinstance(values, Mapping) and isinstance(batch, Mapping):
            if not any(key in batch for key in values):
                keys = [listing(map(str, x)) for x in (values, batch)]
                raise ValueError(f"Padding has values for {keys[0]}, but the batch has {keys[1]}")
            return {key: self._padded(values.get(key), x) for key, x in batch.items()}
        if isinstance(values, tuple | list) and isinstance(batch, tuple | list):
            parts = map(self._padded, [*values, *[None] * len(batch)], batch)
            return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
        if isinstance(values, tuple | list):  # the inputs, without their targets
            return self._padded(values[0], batch)
        if isinstance(values, Mapping):
            raise ValueError(f"Padding has values by key, but the batch is no dict: {type(batch)}")
        return batch if values is None else jax.tree.map(lambda x: self._array(x, values), batch)

    def _array(self, x: Any, value: Any) -> Any:
        if jnp.ndim(x) < 2:
            return x
        length = x.shape[1]
        step = max(2 ** ((length - 1).bit_length() - 2), _SHORTEST)
        wanted = -(-length // step) * step
        return padded_to(x, min(wanted, self.longest or wanted), value)


def padded_to(x: Any, length: int, value: Any) -> Any:
    """``x`` with at least ``length`` places on its second axis. NumPy compiles nothing."""
    if x.shape[1] >= length:
        return x
    edges = [(0, length - n if axis == 1 else 0) for axis, n in enumerate(x.shape)]
    pad = jnp.pad if isinstance(x, jax.core.Tracer) or is_on_mesh(x) else np.pad
    return pad(x, edges, constant_values=value)
