"""Pooling, interpolation and other ways to move between an image's resolutions."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import layers
from optim_jax.layers.windows import Window, for_each_axis, taps
from optim_jax.pytorch.operations.registry import lowering

Array = jax.Array
_LARGEST_MATRIX = 2**20  # up to which a product interpolates faster than a lookup does


def _for_each_rank(*names: str, **traits: bool) -> Callable[[Any], Any]:
    """Register a function for 1, 2 and 3 spatial axes. It is given that number, and rows."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def with_rows(axes: int, x: Array, *args: Any, **options: Any) -> Any:
            return function(axes, x if x.ndim == axes + 2 else x[None], *args, **options)

        for name, axes in itertools.product(names, (1, 2, 3)):
            lowering(name.format(axes), **traits)(functools.partial(with_rows, axes))
        return function

    return register


@_for_each_rank("max_pool{}d")
def max_pool(_: int, x: Array, size: Any, stride: Any, *settings: Any) -> Array:
    return layers.max_pool(x, size, stride or None, *settings)


@_for_each_rank("avg_pool{}d")
def avg_pool(
    axes: int,
    x: Array,
    size: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Array:
    settings = size, stride or None, padding, ceil
    if divisor is None:
        return layers.avg_pool(x, *settings, counts_padding)
    means = layers.avg_pool(x, *settings, False)
    strides = for_each_axis("stride", stride or size, axes)
    sides = for_each_axis("padding", padding, axes, least=0)
    for axis, width in enumerate(for_each_axis("kernel_size", size, axes)):
        starts = np.arange(means.shape[2 + axis]) * strides[axis] - sides[axis]
        counts = np.minimum(starts + width, x.shape[2 + axis]) - np.maximum(starts, 0)
        means *= _on_axis(counts, 2 + axis, means)
    return means / divisor


def _on_axis(values: np.ndarray, axis: int, x: Array) -> np.ndarray:
    return values.astype(x.dtype).reshape(-1, *(1,) * (x.ndim - axis - 1))


@_for_each_rank("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")
def adaptive_avg_pool(_: int, x: Array, size: Sequence[int]) -> Array:
    return layers.adaptive_avg_pool(x, size)


def _maxima(x: Array, windows: Sequence[np.ndarray]) -> tuple[Array, Array]:
    """The first maximum of each window, and its flat place in the image.

    For each spatial axis, ``windows`` has a row of places for each window.
    """
    places = jnp.broadcast_to(jnp.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]), x.shape)
    for axis, own in reversed(list(enumerate(windows, 2))):
        x, places = (jnp.take(values, own, axis, mode="clip") for values in (x, places))
        best = jnp.argmax(x, axis + 1, keepdims=True)
        x, places = (jnp.take_along_axis(y, best, axis + 1).squeeze(axis + 1) for y in (x, places))
    return x, places


@_for_each_rank("max_pool{}d_with_indices", takes_result=True)
def max_pool_with_indices(
    axes: int,
    x: Array,
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    _: bool,
    *,
    result: Any,
) -> tuple[Array, Array]:
    windows = []
    each = (
        for_each_axis("size", own, axes, 0) for own in (size, stride or size, padding, dilation)
    )
    for length, count, width, step, side, gap in zip(
        x.shape[2:], result.shape[-axes:], *each, strict=True
    ):
        places = np.arange(count)[:, None] * step - side + np.arange(width) * gap
        is_inside = (places >= 0) & (places < length)
        first = np.take_along_axis(places, is_inside.argmax(1, keepdims=True), 1)
        windows.append(np.where(is_inside, places, first))
    return _maxima(x, windows)


@_for_each_rank("adaptive_max_pool{}d")
def adaptive_max_pool(axes: int, x: Array, size: Sequence[int]) -> tuple[Array, Array]:
    windows = []
    for length, count in zip(x.shape[2:], for_each_axis("output_size", size, axes), strict=True):
        numbers = np.arange(count)[:, None]
        starts = numbers * length // count
        ends = -(-(numbers + 1) * length // count)
        windows.append(np.minimum(starts + np.arange((ends - starts).max()), ends - 1))
    return _maxima(x, windows)


@_for_each_rank("max_unpool{}d")
def max_unpool(_: int, x: Array, places: Array, size: Sequence[int], *__: Any) -> Array:
    """Where windows overlap, each of the values that meet at one place gets its gradient."""
    flat = x.reshape(math.prod(x.shape[:2]), -1)
    at = jnp.arange(len(flat))[:, None], places.reshape(flat.shape)
    zeros = jnp.zeros((len(flat), math.prod(size)), x.dtype)
    fixed = jax.lax.stop_gradient(flat)
    return zeros.at[at].set(fixed).at[at].add(flat - fixed).reshape(*x.shape[:2], *size)


@lowering("im2col")
def im2col(x: Array, size: Any, dilation: Any, padding: Any, stride: Any) -> Array:
    parts = [x]
    each = (for_each_axis("size", own, 2, 0) for own in (size, stride, dilation, padding, padding))
    for axis, window in enumerate(map(Window, *each), x.ndim - 2):
        parts = [tap for part in parts for tap in taps(part, axis, window)]
    return jnp.stack(parts, -3).reshape(*x.shape[:-3], x.shape[-3] * len(parts), -1)


@lowering("col2im", takes_result=True)
def col2im(x: Array, _: Any, *settings: Any, result: Any) -> Array:
    return jax.linear_transpose(lambda image: im2col(image, *settings), result)(x)[0]


def _cubic(distance: Any, a: float) -> Any:
    """The weight of a sample in Keys's cubic convolution, up to a distance of 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return (distance <= 1) * near + (distance > 1) * (distance < 2) * far


def _samples(
    mode: str, length: int, count: int, factor: float | None, aligns: bool, dtype: Any
) -> tuple[np.ndarray, np.ndarray]:
    """For each of ``count`` results along an axis, a row of places and one of their weights.

    The arithmetic is in ``dtype``, as PyTorch's is, since its rounding moves the places.
    """
    numbers = np.arange(count, dtype=dtype)[:, None]
    scale = dtype(1 / factor) if factor else dtype(length) / dtype(count)
    if aligns:
        scale = dtype(length - 1) / dtype(max(count - 1, 1)) * (count > 1)
    if mode.startswith("nearest"):
        places = (numbers + 0.5 * (mode == "nearest_exact")) * scale
        return np.minimum(places.astype(int), length - 1), np.ones((count, 1))
    radius = 2 if mode.startswith("cubic") else 1
    if mode.endswith("antialiased"):
        stretch = max(scale, 1)
        centres = scale * (numbers + 0.5)
        places = np.floor(centres - radius * stretch + 0.5) + np.arange(2 * radius * stretch + 1)
        distances = np.abs(places + 0.5 - centres) / stretch
        weights = _cubic(distances, -0.5) if radius == 2 else np.maximum(1 - distances, 0)
        weights *= (places >= 0) & (places < length)
        weights /= weights.sum(1, keepdims=True)
    elif count == length and radius == 1:
        places = numbers
        weights = np.ones((count, 1))
    else:
        centres = scale * numbers if aligns else scale * (numbers + 0.5) - 0.5
        places = np.floor(centres) + np.arange(1 - radius, 1 + radius)
        distances = np.abs(places - centres)
        weights = _cubic(distances, -0.75) if radius == 2 else 1 - distances
    return np.clip(places, 0, length - 1).astype(int), weights


def interpolate(mode: str, x: Array, _: Any, *settings: Any, result: Any) -> Array:
    """``settings`` has ``align_corners``, except in the nearest modes, and then the factors."""
    aligns = len(settings) > 1 and settings[0]
    factors = settings[-1]
    dtype = np.float64 if x.dtype == jnp.float64 and not mode.startswith("nearest") else np.float32
    for axis in range(2, x.ndim):
        length = x.shape[axis]
        count = result.shape[axis]
        places, weights = _samples(
            mode, length, count, factors and factors[axis - 2], aligns, dtype
        )
        if np.array_equal(places.ravel(), np.arange(length).repeat(count // length)):
            x = jnp.repeat(x, count // length, axis)
        elif places.shape[1] > 1 and length * count <= _LARGEST_MATRIX:
            matrix = np.zeros((length, count), x.dtype)
            np.add.at(matrix, (places, np.arange(count)[:, None]), weights)
            product = jnp.matmul(jnp.moveaxis(x, axis, -1), matrix, precision="highest")
            x = jnp.moveaxis(product, -1, axis)
        else:
            columns = zip(places.T, weights.T, strict=True)
            x = sum(jnp.take(x, i, axis) * _on_axis(w, axis, x) for i, w in columns)  # type: ignore[assignment]
    return x


for _mode, _names in {
    "nearest": [f"upsample_nearest{axes}d" for axes in "123"],
    "nearest_exact": [f"_upsample_nearest_exact{axes}d" for axes in "123"],
    "linear": ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
    "cubic": ["upsample_bicubic2d"],
    "linear_antialiased": ["_upsample_bilinear2d_aa"],
    "cubic_antialiased": ["_upsample_bicubic2d_aa"],
}.items():
    _register = lowering(*(f"{name}.vec" for name in _names), promotes=True, takes_result=True)
    _register(functools.partial(interpolate, _mode))


@lowering("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", promotes=True)
def grid_sample(x: Array, grid: Array, mode: int, padding: int, aligns: bool) -> Array:
    """``mode`` is 0 for linear, 1 for nearest and 2 for cubic.

    ``padding`` is 0 for zeros, 1 for the border's values and 2 for a reflection.
    """

    def within(place: Array, length: int) -> Array:
        if padding == 2:
            start, span = (0, length - 1) if aligns else (-0.5, length)
            place = start + span - jnp.abs((place - start) % max(2 * span, 1) - span)
        if padding:
            place = jnp.where(place <= 0, 0, jnp.where(place >= length - 1, length - 1, place))
        return place

    def samples(coordinate: Array, length: int) -> list[tuple[Array, Array]]:
        place = (coordinate + 1) / 2 * (length - aligns) - 0.5 * (not aligns)
        place = place if mode == 2 else within(place, length)
        low = jnp.floor(place)
        share = place - low
        if mode == 2:
            distances = share + 1, share, 1 - share, 2 - share
            pairs = [
                (within(low + i, length), _cubic(d, -0.75)) for i, d in enumerate(distances, -1)
            ]
        else:
            pairs = [(jnp.round(place), 1)] if mode else [(low, 1 - share), (low + 1, share)]
        return [(i.astype(int), weight * ((i >= 0) & (i < length))) for i, weight in pairs]

    axes = map(samples, jnp.unstack(grid, axis=-1)[::-1], x.shape[2:])
    rows = jnp.arange(len(x)).reshape(-1, *(1,) * (x.ndim - 2))
    pixels = jnp.moveaxis(x, 1, -1)
    total = jnp.zeros([], x.dtype)
    for corner in itertools.product(*axes):
        places, weights = zip(*corner, strict=True)
        total += pixels.at[rows, *places].get(mode="clip") * jnp.expand_dims(math.prod(weights), -1)
    return jnp.moveaxis(total, -1, 1)
