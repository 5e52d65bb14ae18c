"""The geometry of windows that slide over an array, for convolution and pooling."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Sizes: TypeAlias = int | Sequence[int]


class Window(NamedTuple):
    """A window along one axis, which is padded by ``before`` and ``after``."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        """The number of places from its first element to its last."""
        return self.dilation * (self.size - 1) + 1

    def count(self, length: int) -> int:
        """The number of windows in an axis that has ``length`` places before padding."""
        return (length + self.before + self.after - self.reach) // self.stride + 1


def for_each_axis(name: str, value: Sizes, axes: int, least: int = 1) -> tuple[int, ...]:
    """One whole number for each of so many ``axes``, from as many or from one for all."""
    values = np.atleast_1d(value)
    if values.shape not in ((1,), (axes,)) or values.dtype.kind not in "iu" or values.min() < least:
        raise ValueError(f"{name} must be 1 or {axes} whole numbers from {least} up, got {value!r}")
    return tuple(np.broadcast_to(values, axes).tolist())


def require_room(windows: Sequence[Window], lengths: Sequence[int]) -> None:
    if any(window.count(n) < 1 for window, n in zip(windows, lengths, strict=True)):
        reach = tuple(window.reach for window in windows)
        raise ValueError(f"a window of {reach} does not fit into an input of {tuple(lengths)}")


def taps(x: jax.Array, axis: int, window: Window, fill: float = 0) -> list[jax.Array]:
    """For each place in the window, what it sees as the window slides along ``axis``."""
    count = window.count(x.shape[axis])
    stride = window.stride
    turns = count + (window.reach - 1) // stride
    edge = window.before, turns * stride - x.shape[axis] - window.before, 0
    edges = [edge if i == axis else (0, 0, 0) for i in range(x.ndim)]
    padded = jax.lax.pad(x, np.array(fill, x.dtype), edges)
    # The gradient of a slice with a stride is slow, so each remainder gets an array of its own.
    shape = *x.shape[:axis], turns, stride, *x.shape[axis + 1 :]
    phases = [padded] if stride == 1 else jnp.unstack(padded.reshape(shape), axis=axis + 1)
    starts = (divmod(i, stride) for i in range(0, window.reach, window.dilation))
    return [jax.lax.slice_in_dim(phases[j], i, i + count, axis=axis) for i, j in starts]
