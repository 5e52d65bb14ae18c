"""Layer norm, RMS norm and batch norm, with their derivative in closed form."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._trees import widen
from optim_jax.layers.forms import layer


class BatchNormResult(NamedTuple):
    """The normalized array, and the running statistics for the next call."""

    output: jax.Array
    running_mean: jax.Array | None
    running_var: jax.Array | None


@layer
def layer_norm(
    x: jax.Array,
    normalized_shape: int | tuple[int, ...],
    weight: jax.Array | None = None,
    bias: jax.Array | None = None,
    eps: float = 1e-5,
) -> jax.Array:
    """Standardize over the last axes, as ``torch.nn.functional.layer_norm`` does.

    Args:
        x: The input. Its statistics are taken in at least float32.
        normalized_shape: The sizes of the last axes, over which the statistics are taken.
        weight: A factor of that shape.
        bias: A term of that shape.
        eps: What is added to the variance.

    Returns:
        An array like ``x``.

    >>> layer_norm(jnp.array([1.0, 3.0]), 2, eps=0.0).tolist()
    [-1.0, 1.0]
    """
    axes = _last_axes(x, normalized_shape)
    y = _standardized(widen(x), jnp.asarray(eps), None, None, axes, True)[0]
    return _affine(y, weight, bias, axes).astype(x.dtype)


@layer
def rms_norm(
    x: jax.Array,
    normalized_shape: int | tuple[int, ...],
    weight: jax.Array | None = None,
    eps: float | None = None,
) -> jax.Array:
    """Divide by the root mean square of the last axes, as ``torch.nn.functional.rms_norm`` does.

    Args:
        x: The input. Its statistics are taken in at least float32.
        normalized_shape: The sizes of the last axes, over which the mean is taken.
        weight: A factor of that shape.
        eps: What is added to the mean square; by default the machine epsilon of its type.

    Returns:
        An array like ``x``.
    """
    axes = _last_axes(x, normalized_shape)
    wide = widen(x)
    floor = jnp.asarray(jnp.finfo(wide.dtype).eps if eps is None else eps)
    return _affine(
        _standardized(wide, floor, None, None, axes, False)[0], weight, None, axes
    ).astype(x.dtype)


@layer
def batch_norm(
    x: jax.Array,
    running_mean: jax.Array | None,
    running_var: jax.Array | None,
    weight: jax.Array | None = None,
    bias: jax.Array | None = None,
    training: bool = False,
    momentum: float | jax.Array = 0.1,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
) -> BatchNormResult:
    """Standardize each channel, as ``torch.nn.functional.batch_norm`` does.

    Args:
        x: The input, with the channels along its second axis.
        running_mean: Each channel's mean so far. In training it may be None.
        running_var: Each channel's unbiased variance so far, or None likewise.
        weight: A factor for each channel.
        bias: A term for each channel.
        training: Use the batch's statistics, and move the running ones towards them.
        momentum: The batch's share in the new running statistics.
        eps: What is added to the variance.
        channels_last: The channels lie along the last axis.

    Returns:
        ``(output, running_mean, running_var)``. PyTorch overwrites the last two instead.

    >>> _, mean, var = batch_norm(jnp.array([[1.0], [3.0]]), jnp.zeros(1), jnp.ones(1),
    ...                           training=True, momentum=0.5)
    >>> mean.tolist(), var.tolist()
    ([1.0], [1.5])
    """
    if x.ndim < 2:
        raise ValueError(f"batch_norm needs an axis of rows and one of channels, got {x.shape}")
    wide = widen(x if channels_last else jnp.moveaxis(x, 1, -1))
    last = (x.ndim - 1,)
    count = math.prod(wide.shape[:-1])
    if training:
        if count < 2:
            raise ValueError(f"training needs more than one value for each channel, got {x.shape}")
        axes = tuple(range(x.ndim - 1))
        y, mean, variance = _standardized(wide, jnp.asarray(eps), weight, bias, axes, True)
        running_mean = _moved(running_mean, mean, momentum)
        running_var = _moved(running_var, variance * (count / (count - 1)), momentum)
    elif running_mean is None or running_var is None:
        raise ValueError("batch_norm needs running_mean and running_var unless it is training")
    else:
        centred = _affine(wide, None, -running_mean, last)
        y = _affine(centred, jax.lax.rsqrt(widen(running_var) + eps), None, last)
        y = _affine(y, weight, bias, last)
    y = y.astype(x.dtype)
    return BatchNormResult(
        y if channels_last else jnp.moveaxis(y, -1, 1), running_mean, running_var
    )


def _moved(running: jax.Array | None, own: jax.Array, share: float | jax.Array) -> jax.Array | None:
    if running is None:
        return None
    own = jax.lax.stop_gradient(own).reshape(running.shape)
    return ((1 - share) * widen(running) + share * own).astype(running.dtype)


def _last_axes(x: jax.Array, shape: int | tuple[int, ...]) -> tuple[int, ...]:
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    if not sizes or x.shape[-len(sizes) :] != sizes:
        raise ValueError(f"the input has shape {x.shape}, which does not end in {sizes}")
    return tuple(range(x.ndim - len(sizes), x.ndim))


def _affine(
    y: jax.Array, weight: jax.Array | None, bias: jax.Array | None, axes: tuple[int, ...]
) -> jax.Array:
    """Scale and shift ``y`` along its last ``axes``."""
    shape = y.shape[axes[0] :]
    for values, apply in (weight, jnp.multiply), (bias, jnp.add):
        if values is not None:
            if values.shape != shape:
                raise ValueError(f"the norm needs parameters of shape {shape}, got {values.shape}")
            y = apply(y, jnp.expand_dims(widen(values), range(axes[0])))
    return y


@partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _standardized(
    x: jax.Array,
    eps: jax.Array,
    weight: jax.Array | None,
    bias: jax.Array | None,
    axes: tuple[int, ...],
    centres: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """``x`` standardized over ``axes``, with its mean and variance there.

    ``weight`` and ``bias`` are batch norm's, for a last axis that is not among the ``axes``.
    """
    mean = x.mean(axes, keepdims=True) if centres else jnp.zeros([], x.dtype)
    centred = x - mean
    variance = jnp.mean(centred * centred, axes, keepdims=True)
    y = centred * jax.lax.rsqrt(variance + eps.astype(x.dtype))
    return _affine(y, weight, bias, (x.ndim - 1,)), mean, variance


@_standardized.defjvp
def _standardized_jvp(
    axes: tuple[int, ...], centres: bool, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    """In this form the weight's and the bias's gradients are the two sums that ``x``'s needs."""
    (x, eps, weight, _) = primals
    (dx, _, dweight, dbias) = tangents
    results = _, mean, variance = _standardized(x, eps, *primals[2:], axes, centres)
    last = (x.ndim - 1,)
    centred = x - mean
    factor = jax.lax.rsqrt(variance + eps.astype(x.dtype))
    scaled = dx * _affine(factor, weight, None, last)
    slope = _affine(-factor * jnp.mean(scaled * centred, axes, keepdims=True), None, dweight, last)
    dy = scaled + centred * (factor * slope)
    dmean = jnp.zeros_like(mean)
    if centres:
        dy += _affine(-scaled.mean(axes, keepdims=True), None, dbias, last)
        dmean = dx.mean(axes, keepdims=True)
    return results, (dy, dmean, 2 * jnp.mean(dx * centred, axes, keepdims=True))
