"""Pooling, one axis after another."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import widen
from optim_jax.layers.forms import layer
from optim_jax.layers.windows import Sizes, Window, for_each_axis, require_room, taps

_MOST_TAPS = 8  # along one axis; a wider window would make the program too long


@layer
def max_pool(
    x: jax.Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    channels_last: bool = False,
) -> jax.Array:
    """Take each window's maximum, as ``torch.nn.functional.max_pool1d`` to ``max_pool3d`` do.

    Of equal maxima, the first gets the gradient.

    Args:
        x: Rows, channels and then the spatial axes.
        kernel_size: The window's size, for all spatial axes or for each.
        stride: The distance between windows; by default their size.
        padding: The places on either side of an axis that a window may cover, and ignores.
        dilation: The distance between a window's elements.
        ceil_mode: Keep a last window that reaches past the end.
        channels_last: The channels come last.

    Returns:
        The maxima, with their axes in the order of ``x``'s.

    >>> max_pool(jnp.array([[[1.0, 4.0, 3.0, 2.0]]]), 2).tolist()
    [[[4.0, 3.0]]]
    """
    x = _to_last(x, channels_last)
    windows = _windows(x, kernel_size, stride, padding, dilation, ceil_mode)
    # From the last axis to the first, so that the first maximum is that of a row-major scan.
    for axis, window in reversed(list(enumerate(windows, 1))):
        x = _maximum_along(x, axis, window)
    return _from_last(x, channels_last)


@layer
def avg_pool(
    x: jax.Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    channels_last: bool = False,
) -> jax.Array:
    """Take each window's mean, as ``torch.nn.functional.avg_pool1d`` to ``avg_pool3d`` do.

    Args:
        x: Rows, channels and then the spatial axes.
        kernel_size: The window's size, for all spatial axes or for each.
        stride: The distance between windows; by default their size.
        padding: The zeros on either side of an axis.
        ceil_mode: Keep a last window that reaches past the end.
        count_include_pad: The zeros count towards the mean.
        channels_last: The channels come last.

    Returns:
        The means, with their axes in the order of ``x``'s.
    """
    y = widen(_to_last(x, channels_last))
    for axis, window in enumerate(_windows(y, kernel_size, stride, padding, 1, ceil_mode), 1):
        length = y.shape[axis]
        margin = window.before * count_include_pad
        starts = np.arange(window.count(length)) * window.stride - window.before
        counts = np.minimum(starts + window.size, length + margin) - np.maximum(starts, -margin)
        y = _sum_along(y, axis, window) / _along(counts, axis, y)
    return _from_last(y, channels_last).astype(x.dtype)


@layer
def adaptive_avg_pool(
    x: jax.Array, output_size: Sizes, *, channels_last: bool = False
) -> jax.Array:
    """Average to a given size, as ``torch.nn.functional.adaptive_avg_pool1d`` to ``3d`` do.

    Args:
        x: Rows, channels and then the spatial axes.
        output_size: The result's size, for all spatial axes or for each.
        channels_last: The channels come last.

    Returns:
        The means, with their axes in the order of ``x``'s.
    """
    y = widen(_to_last(x, channels_last))
    for axis, size in enumerate(for_each_axis("output_size", output_size, x.ndim - 2), 1):
        length = y.shape[axis]
        if length % size == 0:
            y = y.reshape(*y.shape[:axis], size, -1, *y.shape[axis + 1 :]).mean(axis + 1)
        else:
            bounds = ((i * length // size, -(-(i + 1) * length // size)) for i in range(size))
            means = [jax.lax.slice_in_dim(y, *own, axis=axis).mean(axis) for own in bounds]
            y = jnp.stack(means, axis)
    return _from_last(y, channels_last).astype(x.dtype)


def _to_last(x: jax.Array, channels_last: bool) -> jax.Array:
    if x.ndim < 3:
        raise ValueError(f"pooling needs rows, channels and a spatial axis, got shape {x.shape}")
    return x if channels_last else jnp.moveaxis(x, 1, -1)


def _from_last(x: jax.Array, channels_last: bool) -> jax.Array:
    return x if channels_last else jnp.moveaxis(x, -1, 1)


def _along(values: np.ndarray, axis: int, x: jax.Array) -> np.ndarray:
    return values.astype(x.dtype).reshape([-1 if i == axis else 1 for i in range(x.ndim)])


def _windows(
    x: jax.Array, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> Sequence[Window]:
    lengths = x.shape[1:-1]
    settings = (
        for_each_axis("kernel_size", size, len(lengths)),
        for_each_axis("stride", size if stride is None else stride, len(lengths)),
        for_each_axis("dilation", dilation, len(lengths)),
        sides := for_each_axis("padding", padding, len(lengths), least=0),
        sides,
    )
    windows = list(map(Window, *settings))
    if any(window.before > window.size // 2 for window in windows):
        raise ValueError(f"padding must be at most half of kernel_size, got {padding} and {size}")
    if ceil:  # but no window starts in the padding after the end
        extra = (min(w.after + w.stride - 1, w.reach - 1) for w in windows)
        windows = [w._replace(after=after) for w, after in zip(windows, extra, strict=True)]
    require_room(windows, lengths)
    return windows


def _sum_along(x: jax.Array, axis: int, window: Window) -> jax.Array:
    each = [window if i == axis else Window(1, 1, 1, 0, 0) for i in range(x.ndim)]
    sizes, strides, _, before, after = zip(*each, strict=True)
    edges = list(zip(before, after, strict=True))
    return jax.lax.reduce_window(x, 0.0, jax.lax.add, sizes, strides, edges)


def _maximum_along(x: jax.Array, axis: int, window: Window) -> jax.Array:
    """XLA's own maximum over windows has no derivative with dilation, and a slow one on a CPU."""
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    if window.size <= _MOST_TAPS:
        return functools.reduce(_first_maximum, taps(x, axis, window, lowest))
    edges = [(window.before, window.after) if i == axis else (0, 0) for i in range(x.ndim)]
    starts = np.arange(window.count(x.shape[axis]))[:, None] * window.stride
    places = starts + np.arange(0, window.reach, window.dilation)
    seen = jnp.take(jnp.pad(x, edges, constant_values=lowest), places, axis, mode="clip")
    best = jnp.argmax(seen, axis + 1, keepdims=True)
    return jnp.take_along_axis(seen, best, axis + 1, mode="clip").squeeze(axis + 1)


def _first_maximum(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where((b > a) | jnp.isnan(b), b, a)
