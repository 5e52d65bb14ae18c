"""Sums, extremes, norms and orders along axes. A number counts as a vector of length one."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_jax._trees import squared
from optim_jax.pytorch.operations.elementwise import absolute
from optim_jax.pytorch.operations.registry import lowering

Array = jax.Array


def _axes(x: Array, dim: Any) -> tuple[int, ...]:
    """No axes stand for all."""
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(i % x.ndim for i in dims) if dims and x.ndim else tuple(range(x.ndim))


def _over_axes(reduce: Any) -> Callable[..., Array]:
    return lambda x, dim=None, *_, **__: reduce(x, _axes(x, dim))


def _along_axis(function: Any) -> Callable[..., Any]:
    return lambda x, dim, *_, **__: function(jnp.atleast_1d(x), axis=dim % max(x.ndim, 1))


for _names, _reduce in {
    ("sum",): jnp.sum,
    ("nansum",): jnp.nansum,
    ("mean",): jnp.mean,
    ("prod",): jnp.prod,
    ("amax", "max.default"): jnp.max,
    ("amin", "min.default"): jnp.min,
    ("logsumexp",): jax.nn.logsumexp,
}.items():
    lowering(*_names, promotes=True)(_over_axes(_reduce))

for _names, _function in {
    ("cumsum",): jnp.cumsum,
    ("cumprod",): jnp.cumprod,
    ("logcumsumexp",): jax.lax.cumlogsumexp,
    ("softmax", "_softmax"): jax.nn.softmax,
    ("log_softmax", "_log_softmax"): jax.nn.log_softmax,
}.items():
    lowering(*_names, promotes=True)(_along_axis(_function))


@lowering("any")
def any_of(x: Array, dim: Any = None, *_: Any) -> Array:
    return x != 0 if dim == () else jnp.any(x, _axes(x, dim))


@lowering("argmax")
def argmax(x: Array, dim: int | None, *_: Any) -> Array:
    return jnp.argmax(jnp.atleast_1d(x), dim)


@lowering("argmin")
def argmin(x: Array, dim: int | None, *_: Any) -> Array:
    return jnp.argmin(jnp.atleast_1d(x), dim)


def _with_places(x: Array, places: Array, dim: int) -> tuple[Array, Array]:
    return jnp.take_along_axis(jnp.atleast_1d(x), places, dim, mode="clip"), places


@lowering("max.dim")
def max_along(x: Array, dim: int, *_: Any) -> tuple[Array, Array]:
    """Of equal maxima, the first gets the gradient."""
    return _with_places(x, jnp.expand_dims(argmax(x, dim), dim), dim)


@lowering("min.dim")
def min_along(x: Array, dim: int, *_: Any) -> tuple[Array, Array]:
    return _with_places(x, jnp.expand_dims(argmin(x, dim), dim), dim)


def _running(extreme: Callable[..., Array]) -> Callable[[Array, int], tuple[Array, Array]]:
    def with_places(x: Array, dim: int) -> tuple[Array, Array]:
        x = jnp.atleast_1d(x)
        axis = dim % x.ndim
        fixed = jax.lax.stop_gradient(x)
        is_new = (fixed == extreme(fixed, axis)) | jnp.isnan(fixed)
        places = jnp.where(is_new, jax.lax.broadcasted_iota(int, x.shape, axis), 0)
        return _with_places(x, jax.lax.cummax(places, axis), axis)

    return with_places


lowering("cummax")(_running(jax.lax.cummax))
lowering("cummin")(_running(jax.lax.cummin))


@lowering("sort")
def sort(x: Array, dim: int = -1, descending: bool = False, **_: Any) -> tuple[Array, Array]:
    return _with_places(x, jnp.argsort(jnp.atleast_1d(x), dim, descending=descending), dim)


@lowering("topk")
def topk(x: Array, k: int, dim: int, largest: bool, _: bool) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    if largest:
        return jax.lax.top_k(x, k, axis=dim % x.ndim)
    return _with_places(x, jax.lax.slice_in_dim(jnp.argsort(x, dim), 0, k, axis=dim), dim)


@lowering("kthvalue")
def kthvalue(x: Array, k: int, dim: int, *_: Any) -> tuple[Array, Array]:
    order = jnp.argsort(jnp.atleast_1d(x), dim)
    return _with_places(x, jax.lax.slice_in_dim(order, k - 1, k, axis=dim), dim)


@lowering("median.dim")
def median_along(x: Array, dim: int, *_: Any) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    places = kthvalue(x, (x.shape[dim] + 1) // 2, dim)[1]
    first_nan = jnp.argmax(jnp.isnan(x), dim, keepdims=True)
    return _with_places(x, jnp.where(jnp.isnan(x).any(dim, keepdims=True), first_nan, places), dim)


@lowering("median.default")
def median(x: Array) -> Array:
    """Equal medians share the gradient."""
    value = jax.lax.stop_gradient(median_along(x.ravel(), 0)[0][0])
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return value
    return value + jnp.mean(x - jax.lax.stop_gradient(x), where=x == value)


def root(x: Array, degree: float = 2) -> Array:
    """A root whose gradient at zero is zero, as it is for PyTorch's norms."""
    positive = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(positive) if degree == 2 else positive ** (1 / degree))


@lowering("var_mean.correction", promotes=True)
def var_mean(x: Array, dim: Any, *, correction: float | None, **_: Any) -> tuple[Array, Array]:
    axes = _axes(x, dim)
    mean = x.mean(axes, keepdims=True)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return squared(x - mean).real.sum(axes) / max(count, 0), mean


@lowering("std_mean.correction", promotes=True)
def std_mean(*args: Any, **options: Any) -> tuple[Array, Array]:
    variance, mean = var_mean(*args, **options)
    return root(variance), mean


lowering("var.correction", promotes=True)(lambda *args, **options: var_mean(*args, **options)[0])
lowering("std.correction", promotes=True)(lambda *args, **options: std_mean(*args, **options)[0])


@lowering("linalg_vector_norm", promotes=True)
def norm(x: Array, order: float, dim: Any = None, *_: Any, **__: Any) -> Array:
    axes = _axes(x, dim)
    if order == 2:
        return root(squared(x).real.sum(axes))
    if order == 0:
        return (x != 0).sum(axes)
    if math.isinf(order):
        return absolute(x).max(axes, initial=-1) if order > 0 else absolute(x).min(axes)
    if order < 0:
        has_zero = (x == 0).any(axes, keepdims=True)
        sums = (absolute(jnp.where(has_zero, 1, x)) ** order).sum(axes, keepdims=True)
        return jnp.where(has_zero, 0, sums ** (1 / order))
    powers = jnp.where(x == 0, 0, absolute(jnp.where(x == 0, 1, x)) ** order)
    return root(powers.sum(axes), order)
