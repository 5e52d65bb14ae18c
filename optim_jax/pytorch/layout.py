"""How the axes of an array here relate to those of PyTorch's tensor."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from optim_jax import _checks

Rearrange: TypeAlias = Callable[[np.ndarray], np.ndarray]


def is_kernel(path: str) -> bool:
    """Whether a leaf has Flax's order of axes, ``(*window, in, out)``. Others have PyTorch's."""
    return path.rpartition("/")[2] == "kernel"


def torch_axes(path: str, ndim: int) -> tuple[int, ...]:
    """The axes of a leaf, in the order that PyTorch has them: ``(out, in, *window)``."""
    if is_kernel(path) and ndim >= 2:
        return ndim - 1, ndim - 2, *range(ndim - 2)
    return tuple(range(ndim))


def to_kernel(x: np.ndarray) -> np.ndarray:
    """From ``(out, in, *window)`` to ``(*window, in, out)``."""
    return x.transpose(np.argsort(torch_axes("kernel", x.ndim))) if x.ndim else x


def after_flatten(channels: int) -> Rearrange:
    """The layout of a layer that reads a flattened image, whose channels are last here.

    Args:
        channels: The number of the image's channels.

    Returns:
        A function for ``layouts=``: for a linear layer's weight, or a normalization's vectors.

    >>> after_flatten(2)(np.array([[1, 2, 3, 10, 20, 30]])).ravel().tolist()
    [1, 10, 2, 20, 3, 30]
    """
    _checks.counting(channels=channels)
    return lambda x: _by_pixel(x.T, channels)


def before_unflatten(channels: int) -> Rearrange:
    """The layout of a layer whose output becomes an image, whose channels are last here.

    Args:
        channels: The number of the image's channels.

    Returns:
        A function for ``layouts=``: for a linear layer's weight and bias, or a normalization's.

    >>> before_unflatten(2)(np.array([1, 2, 3, 10, 20, 30])).tolist()
    [1, 10, 2, 20, 3, 30]
    """
    _checks.counting(channels=channels)
    return lambda x: _by_pixel(x, channels).T


def conv_transpose(transpose_kernel: bool = False) -> Rearrange:
    """The layout of the weight of ``ConvTranspose1d``, ``2d`` or ``3d``.

    Args:
        transpose_kernel: That argument of Flax's ``ConvTranspose``.

    Returns:
        A function for ``layouts=``.

    >>> conv_transpose()(np.array([[[1, 2, 3]]])).ravel().tolist()
    [3, 2, 1]
    """
    return to_kernel if transpose_kernel else _flipped


def _flipped(x: np.ndarray) -> np.ndarray:
    """From ``(in, out, *window)`` to ``(*window, in, out)``, with the window reversed."""
    if x.ndim < 3:  # a bias, where a pattern names the whole module
        return x
    return to_kernel(np.flip(x, tuple(range(2, x.ndim))).swapaxes(0, 1))


def _by_pixel(x: np.ndarray, channels: int) -> np.ndarray:
    """Reorder the first axis from channel by channel to pixel by pixel."""
    if not x.ndim:
        return x
    return x.reshape(channels, -1, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
