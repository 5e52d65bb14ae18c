"""Convolution, which on a CPU is one matrix product between two passes of shifted copies."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from optim_jax._trees import widen
from optim_jax.layers.forms import by_device, layer
from optim_jax.layers.products import is_ordinary, matmul
from optim_jax.layers.windows import Sizes, Window, for_each_axis, require_room, taps

# Past these, the copies cost too much memory and the program gets too long.
_MOST_COPIES = 8
_MOST_TAPS = 64
# With up to so many places for each output channel, the kernel is the costlier array to rearrange.
_FEW_PLACES = 2


@layer
def conv(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> jax.Array:
    """Convolve as ``torch.nn.functional.conv1d``, ``conv2d`` or ``conv3d`` does.

    Args:
        x: Rows, channels and then the spatial axes. The axis of rows may be missing.
        weight: Output channels, input channels of one group, and then the spatial axes.
        bias: A term for each output channel.
        stride: The distance between windows, for all spatial axes or for each.
        padding: The zeros on either side of an axis, or ``"same"`` or ``"valid"``.
        dilation: The distance between a window's elements.
        groups: The number of parts into which the input and output channels are divided.
        channels_last: The channels of ``x`` and of the result come last.

    Returns:
        The result, with its axes in the order of ``x``'s.

    >>> conv(jnp.ones((8, 3, 32, 32)), jnp.ones((16, 3, 3, 3)), stride=2, padding=1).shape
    (8, 16, 16, 16)
    """
    axes = weight.ndim - 2
    if axes < 1 or x.ndim not in (axes + 1, axes + 2):
        raise ValueError(f"a weight of shape {weight.shape} cannot convolve shape {x.shape}")
    images = x if x.ndim == axes + 2 else x[None]
    images = images if channels_last else jnp.moveaxis(images, 1, -1)
    if images.shape[-1] != groups * weight.shape[1] or len(weight) % groups:
        raise ValueError(
            f"a weight of shape {weight.shape} with groups={groups} does not fit an input of "
            f"{images.shape[-1]} channels"
        )
    windows = _windows(weight.shape[2:], stride, padding, dilation)
    require_room(windows, images.shape[1:-1])
    dtype = jnp.result_type(x, weight)
    kernel = jnp.moveaxis(weight, (0, 1), (-1, -2)).astype(dtype)
    y = _convolve(images.astype(dtype), kernel, windows, groups, outputs_first=True)
    if bias is not None:
        y += bias.reshape((1,) * (axes + 1) + (len(weight),))
    y = y if channels_last else jnp.moveaxis(y, -1, 1)
    return y if x.ndim == axes + 2 else y[0]


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    **options: Any,
) -> jax.Array:
    """As ``jax.lax.conv_general_dilated``, and tuned for the layout that Flax has."""
    arguments = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    general = partial(jax.lax.conv_general_dilated, lhs, rhs, *arguments, feature_group_count)
    is_usual = dimension_numbers == _layout(lhs.ndim) and set(lhs_dilation or [1]) == {1}
    if not is_usual or not is_ordinary(lhs, rhs, **options):
        return general(**options)
    sizes = rhs.shape[:-2]
    dilations = rhs_dilation or [1] * len(window_strides)
    if isinstance(padding, str):
        reach = [Window(n, 1, gap, 0, 0).reach for n, gap in zip(sizes, dilations, strict=True)]
        padding = jax.lax.padtype_to_pads(lhs.shape[1:-1], reach, window_strides, padding)
    settings = zip(sizes, window_strides, dilations, *zip(*padding, strict=True), strict=True)
    windows = tuple(Window(*map(int, own)) for own in settings)
    return _convolve(lhs, rhs, windows, feature_group_count)


def _windows(
    sizes: tuple[int, ...], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> tuple[Window, ...]:
    strides = for_each_axis("stride", stride, len(sizes))
    dilations = for_each_axis("dilation", dilation, len(sizes))
    if padding == "same":
        if set(strides) != {1}:
            raise ValueError(f"padding='same' needs a stride of 1, got {stride}")
        totals = [gap * (size - 1) for size, gap in zip(sizes, dilations, strict=True)]
    else:
        sides: Any = 0 if padding == "valid" else padding
        totals = [2 * side for side in for_each_axis("padding", sides, len(sizes), least=0)]
    before = [n // 2 for n in totals]
    after = [n - n // 2 for n in totals]
    return tuple(map(Window, sizes, strides, dilations, before, after))


def _layout(ndim: int) -> jax.lax.ConvDimensionNumbers:
    """Channels last, and a kernel of spatial axes, inputs and outputs."""
    images = (0, ndim - 1, *range(1, ndim - 1))
    return jax.lax.ConvDimensionNumbers(images, (ndim - 1, ndim - 2, *range(ndim - 2)), images)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _convolve(
    x: jax.Array,
    kernel: jax.Array,
    windows: tuple[Window, ...],
    groups: int,
    outputs_first: bool = False,
) -> jax.Array:
    """``outputs_first`` says that ``kernel`` is the transpose of an array in PyTorch's layout."""
    plain = partial(
        jax.lax.conv_general_dilated,
        window_strides=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=_layout(x.ndim),
        feature_group_count=groups,
    )
    result = jax.eval_shape(plain, x, kernel)
    if not is_ordinary(x, kernel) or not result.size or math.prod(kernel.shape[:-2]) > _MOST_TAPS:
        return plain(x, kernel)
    copied = {shifts: _copied(x, kernel, result, shifts) for shifts in (False, True)}
    shifts = windows[0].stride == 1 and copied[True] < copied[False]
    if groups == 1 and outputs_first and result.size <= _FEW_PLACES * kernel.shape[-1] ** 2:
        form = partial(_with_stored_kernel, windows=windows)
    elif groups == 1 and copied[shifts] <= _MOST_COPIES * (x.size + result.size):
        form = partial(_as_product, windows=windows, shifts=shifts)
    elif groups == x.shape[-1]:
        form = partial(_depthwise, windows=windows)
    else:
        return plain(x, kernel)
    return by_device(plain, x, kernel, cpu=lambda x, w: form(widen(x), widen(w)).astype(x.dtype))


def _copied(x: jax.Array, kernel: jax.Array, result: Any, shifts: bool) -> int:
    """The size of the product's input and output in :func:`_as_product`."""
    *sizes, inputs, outputs = kernel.shape
    places = result.size // outputs
    if not shifts:
        return places * (math.prod(sizes) * inputs + outputs)
    places = places // result.shape[1] * x.shape[1]
    return places * (math.prod(sizes[1:]) * inputs + sizes[0] * outputs)


def _as_product(
    x: jax.Array, kernel: jax.Array, windows: tuple[Window, ...], shifts: bool
) -> jax.Array:
    """Lay each window's elements side by side, and multiply them by the kernel.

    With ``shifts``, the first axis is left out of that. Each of the kernel's rows then gives its
    own result, and these are shifted and added. A 3 by 3 kernel so copies 3 times and not 9.
    """
    parts = [x]
    for axis, window in list(enumerate(windows, 1))[shifts:]:
        parts = [tap for part in parts for tap in taps(part, axis, window)]
    patches = jnp.stack(parts, axis=-2)
    rows = patches.reshape(-1, len(parts) * x.shape[-1])
    matrix = (jnp.moveaxis(kernel, 0, -2) if shifts else kernel).reshape(rows.shape[1], -1)
    y = matmul(rows, matrix).reshape(*patches.shape[:-2], -1)
    if not shifts:
        return y
    first, *rest = (
        taps(part, 1, windows[0])[i] for i, part in enumerate(jnp.split(y, len(kernel), -1))
    )
    return sum(rest, first)


def _with_stored_kernel(x: jax.Array, kernel: jax.Array, windows: tuple[Window, ...]) -> jax.Array:
    """As :func:`_as_product`, with each window's elements in the order of PyTorch's weight."""
    weight = jnp.moveaxis(kernel, (-1, -2), (0, 1))
    parts = [x]
    for axis, window in enumerate(windows, 1):
        parts = [tap for part in parts for tap in taps(part, axis, window)]
    patches = jnp.stack(parts, axis=-1)
    y = patches.reshape(-1, len(parts) * x.shape[-1]) @ weight.reshape(len(weight), -1).T
    return y.reshape(*patches.shape[:-2], -1)


def _depthwise(x: jax.Array, kernel: jax.Array, windows: tuple[Window, ...]) -> jax.Array:
    """Each output channel reads one input channel, so it is a weighted sum of shifted copies."""
    parts = [jnp.repeat(x, kernel.shape[-1] // x.shape[-1], axis=-1)]
    for axis, window in enumerate(windows, 1):
        parts = [tap for part in parts for tap in taps(part, axis, window)]
    weights = jnp.unstack(kernel.reshape(len(parts), *(1,) * (x.ndim - 1), -1))
    first, *rest = map(jnp.multiply, parts, weights)
    return sum(rest, first)
