"""Reading and writing at places that an array names.

PyTorch raises for an index outside the array, which compiled code cannot. Such a read gives NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optim_jax import layers
from optim_jax.pytorch.operations.registry import lowering
from optim_jax.pytorch.operations.shapes import along, scalar

Array = jax.Array


def _as_index(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@lowering("index", "_unsafe_index")
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[_as_index(indices)].get(mode="fill")


@lowering("take")
def take(x: Array, places: Array) -> Array:
    return jnp.take(x, places)


@lowering("index_select")
def index_select(x: Array, dim: int, places: Array) -> Array:
    return jnp.take(jnp.atleast_1d(x), jnp.atleast_1d(places), dim)


@lowering("index_put", "_unsafe_index_put")
def index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    given = [(axis, own) for axis, own in enumerate(indices) if own is not None]
    values = values.astype(x.dtype)
    if any(own.dtype in (bool, jnp.uint8) for _, own in given):
        if len(given) > 1:
            raise ValueError("a mask cannot stand beside another index here: join them in one mask")
        return _put_by_mask(x, *given[0], values, accumulate)
    target = x.at[_as_index(indices)]
    values = values.reshape(values.shape[max(values.ndim - jax.eval_shape(target.get).ndim, 0) :])
    return target.add(values) if accumulate else target.set(values)


def _put_by_mask(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """``values`` has one entry for all true flags, or on ``axis`` an entry for each."""
    mask = mask.astype(bool)
    flat = x.reshape(*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])
    values = values.reshape((1,) * (flat.ndim - values.ndim) + values.shape[-flat.ndim :])
    if values.shape[axis] > 1:
        values = jnp.take(values, jnp.cumsum(mask) - 1, axis)
    if not values.size:
        return x
    flags = mask.reshape(mask.size, *(1,) * (flat.ndim - axis - 1))
    return jnp.where(flags, flat + values if accumulate else values, flat).reshape(x.shape)


@lowering("masked_scatter", takes_result=True)
def masked_scatter(x: Array, mask: Array, source: Array, *, result: Any) -> Array:
    x, mask = (jnp.broadcast_to(own, result.shape) for own in (x, mask))
    return _put_by_mask(x, 0, mask, source.ravel(), False)


@lowering("gather")
def gather(x: Array, dim: int, places: Array, **_: Any) -> Array:
    x, places = jnp.atleast_1d(x, places)
    if not places.size:
        return places
    within = [slice(None if i == dim % x.ndim else n) for i, n in enumerate(places.shape)]
    return jnp.take_along_axis(x[tuple(within)], places, dim)


def _scattered(x: Array, dim: int, places: Array, source: Any, reduce: str, own: bool) -> Array:
    """Combine ``source`` by ``reduce`` at ``places``, with or without ``x``'s ``own`` values."""
    if not places.size:
        return x
    x, places = jnp.atleast_1d(x, places)
    source = scalar(source, x.dtype)
    if source.ndim:
        source = source[tuple(map(slice, places.shape))]
    grid = list(jnp.indices(places.shape, sparse=True))
    grid[dim] = places
    at = tuple(grid)
    if reduce == "set":
        return x.at[at].set(source)
    if not own:
        limits = (-jnp.inf, jnp.inf) if jnp.issubdtype(x.dtype, jnp.inexact) else (-(2**63), 2**63)
        neutral = {"prod": 1, "amax": limits[0], "amin": limits[1]}.get(reduce, 0)
        x = x.at[at].set(scalar(neutral, x.dtype))
    if reduce == "mean":
        counts = jnp.zeros(x.shape, int).at[at].add(1) + own
        divide = jnp.divide if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.floor_divide
        return divide(x.at[at].add(source), jnp.maximum(counts, 1))
    method = {"sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}.get(reduce, reduce)
    return getattr(x.at[at], method)(source)


@lowering("scatter")
def scatter(x: Array, dim: int, places: Array, source: Any, reduce: str = "set") -> Array:
    return _scattered(x, dim, places, source, reduce, True)


@lowering("scatter_add")
def scatter_add(x: Array, dim: int, places: Array, source: Array) -> Array:
    return _scattered(x, dim, places, source, "sum", True)


@lowering("scatter_reduce")
def scatter_reduce(*args: Any, include_self: bool) -> Array:
    return _scattered(*args, include_self)  # type: ignore[call-arg]


@lowering("index_reduce")
def index_reduce(
    x: Array, dim: int, places: Array, source: Array, reduce: str, *, include_self: bool
) -> Array:
    source = jnp.atleast_1d(source)
    places = jax.lax.broadcast_in_dim(places.ravel(), source.shape, [dim % source.ndim])
    return _scattered(x, dim, places, source, reduce, include_self)


@lowering("index_fill")
def index_fill(x: Array, dim: int, places: Array, value: Any) -> Array:
    x = jnp.atleast_1d(x)
    flags = jnp.zeros(x.shape[dim], bool).at[places].set(True)
    chosen = jax.lax.broadcast_in_dim(flags, x.shape, [dim % x.ndim])
    return jnp.where(chosen, scalar(value, x.dtype), x)


@lowering("index_add")
def index_add(x: Array, dim: int, places: Array, source: Array, *, alpha: Any) -> Array:
    x, source = jnp.atleast_1d(x, source)
    return x.at[along(x, dim, places.ravel())].add(scalar(alpha, x.dtype) * source)


@lowering("embedding")
def embedding(weight: Array, ids: Array, padding_idx: int, by_frequency: bool, _: bool) -> Array:
    rows = layers.embedding(ids, weight, None if padding_idx < 0 else padding_idx)
    if not by_frequency:
        return rows
    counts = jnp.zeros(len(weight), rows.dtype).at[ids].add(1)[ids]
    fixed = jax.lax.stop_gradient(rows)
    return fixed + (rows - fixed) / counts[..., None]


@lowering("embedding_bag", "_embedding_bag", takes_result=True)
def embedding_bag(
    weight: Array,
    ids: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Array | None,
    has_last_offset: bool,
    padding_idx: int | None = None,
    *,
    result: Any,
) -> Array:
    """The ``mode`` is 0 for the sum of each bag, 1 for its mean and 2 for its maximum."""
    rows = embedding(weight, ids, -1, by_frequency, sparse)
    count = result.shape[0]
    bags = jnp.searchsorted(offsets, jnp.arange(len(ids)), side="right") - 1
    if padding_idx is not None:
        bags = jnp.where(ids == padding_idx, count, bags)  # past the last, so in none
    sizes = jax.ops.segment_sum(jnp.ones_like(ids), bags, count)[:, None]
    if mode == 2:
        highest = jax.ops.segment_max(rows, bags, count).at[bags].get(mode="clip")
        numbers = jnp.where(rows == highest, jnp.arange(len(ids))[:, None], len(ids))
        first = jax.ops.segment_min(numbers, bags, count)
        return jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0)
    sums = jax.ops.segment_sum(rows if factors is None else rows * factors[:, None], bags, count)
    return sums / jnp.maximum(sizes, 1) if mode else sums


@lowering("repeat_interleave.Tensor", takes_result=True)
def repeated_numbers(counts: Array, *, result: Any, **_: Any) -> Array:
    return jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=result.size)


@lowering("one_hot", takes_result=True)
def one_hot(ids: Array, _: int, *, result: Any) -> Array:
    return ids[..., None] == jnp.arange(result.shape[-1])


@lowering("searchsorted")
def searchsorted(
    bounds: Array, x: Any, *, right: bool, side: str | None = None, sorter: Any = None, **_: Any
) -> Array:
    if sorter is not None:
        bounds = jnp.take_along_axis(bounds, sorter, -1)

    def within(bounds: Array, x: Array) -> Array:
        return jnp.searchsorted(bounds, x, side or ("right" if right else "left"))

    for _axis in bounds.shape[:-1]:
        within = jax.vmap(within)
    return within(bounds, jnp.asarray(x))


@lowering("bucketize")
def bucketize(x: Any, bounds: Array, **options: Any) -> Array:
    return searchsorted(bounds, x, **options)
