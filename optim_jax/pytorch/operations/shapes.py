"""Making arrays, and rearranging their elements in ways that no data decides."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax.pytorch.operations.registry import lowering

Array = jax.Array


def scalar(value: Any, dtype: Any) -> Array:
    """``value`` in ``dtype``. A number beyond JAX's 32 bits for int64 becomes the nearest one."""
    if isinstance(value, int) and jnp.issubdtype(dtype, jnp.signedinteger):
        value = min(max(value, jnp.iinfo(dtype).min), jnp.iinfo(dtype).max)
    if isinstance(value, jax.Array):
        return value.astype(dtype)
    with np.errstate(over="ignore"):
        return jnp.asarray(np.asarray(value).astype(dtype))


@lowering("alias", "clone", "lift_fresh_copy", "squeeze", "unsqueeze", "_to_copy", "scalar_tensor")
@lowering("resolve_conj", "resolve_neg")
def same(x: Any, *_: Any, **__: Any) -> Any:
    """All that these change is the dtype, axes of length one, or where the elements are stored."""
    return x


@lowering("view.default", "_unsafe_view", takes_result=True)
def view(x: Array, _: Any, *, result: Any) -> Array:
    return x.reshape(result.shape)


@lowering("view.dtype", takes_result=True)
def bitcast(x: Array, _: Any, *, result: Any) -> Array:
    return x.view(result.dtype)


@lowering("view_as_complex")
def view_as_complex(x: Array) -> Array:
    return jax.lax.complex(*jnp.unstack(x, axis=-1))


@lowering("view_as_real")
def view_as_real(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], axis=-1)


@lowering("expand", takes_result=True)
def expand(x: Array, *_: Any, result: Any, **__: Any) -> Array:
    return jnp.broadcast_to(x, result.shape)


@lowering("copy", "fill", "full_like", takes_result=True)
def fill(x: Array, value: Any, *_: Any, result: Any, **__: Any) -> Array:
    value = scalar(value, result.dtype)
    return jnp.broadcast_to(value.reshape(value.shape[max(value.ndim - x.ndim, 0) :]), x.shape)


@lowering("full", takes_result=True)
def full(_: Any, value: Any, *, result: Any, **__: Any) -> Array:
    return jnp.full(result.shape, scalar(value, result.dtype))


@lowering("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", takes_result=True)
@lowering("new_empty_strided", takes_result=True)
def empty(*_: Any, result: Any, **__: Any) -> Array:
    return jnp.zeros(result.shape, result.dtype)


@lowering("arange.start_step", takes_result=True)
def arange(start: Any, _: Any, step: Any, *, result: Any, **__: Any) -> Any:
    if isinstance(start, int) and isinstance(step, int):
        return start + step * jnp.arange(result.size)
    return (start + step * np.arange(result.size)).astype(result.dtype)


lowering("permute")(jnp.transpose)
lowering("repeat")(jnp.tile)
lowering("tril")(jnp.tril)
lowering("triu")(jnp.triu)
lowering("diagonal")(jnp.diagonal)


@lowering("flip")
def flip(x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(jnp.atleast_1d(x), dims)


@lowering("cat", promotes=True)
def cat(arrays: Sequence[Array], dim: int) -> Array:
    """An empty vector may stand among arrays of any shape."""
    return jnp.concatenate([x for x in arrays if x.shape != (0,)] or arrays[:1], dim)


@lowering("split_with_sizes")
def split(x: Array, sizes: Sequence[int], dim: int) -> list[Array]:
    return jnp.split(x, list(itertools.accumulate(sizes))[:-1], dim) if sizes else []


@lowering("unbind")
def unbind(x: Array, dim: int) -> Sequence[Array]:
    return jnp.unstack(x, axis=dim)


def along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    """The index of ``x`` that has ``index`` on one axis."""
    return (*[slice(None)] * (dim % x.ndim), index)


@lowering("slice")
def slice_along(x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return jax.lax.slice_in_dim(x, start, max(start, end), step, dim)


@lowering("select")
def select(x: Array, dim: int, index: Any) -> Array:
    return x[along(x, dim, index)]


@lowering("slice_scatter")
def slice_scatter(x: Array, source: Array, dim: int, start: Any, end: Any, step: int) -> Array:
    places = range(x.shape[dim])[start:end:step]
    if not places:
        return x
    if step == 1:
        return jax.lax.dynamic_update_slice_in_dim(x, source.astype(x.dtype), places.start, dim)
    return x.at[along(x, dim, slice(places.start, places.stop, step))].set(source.astype(x.dtype))


@lowering("select_scatter")
def select_scatter(x: Array, source: Array, dim: int, index: Any) -> Array:
    return jax.lax.dynamic_update_index_in_dim(x, source.astype(x.dtype), index, dim % x.ndim)


@lowering("diagonal_scatter")
def diagonal_scatter(x: Array, source: Array, offset: int, first: int, second: int) -> Array:
    places = np.arange(x.size).reshape(x.shape).diagonal(offset, first, second)
    return x.ravel().at[places].set(source.astype(x.dtype)).reshape(x.shape)


@lowering("unfold")
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    x = jnp.atleast_1d(x)
    dim %= x.ndim
    places = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, places, dim, mode="clip"), dim + 1, -1)


@lowering("as_strided")
def as_strided(
    x: Array, size: Any, stride: Any, offset: int | None, *, storage: tuple[Any, int]
) -> Array:
    """``storage`` has the strides and the offset with which PyTorch would store ``x``."""

    def addresses(shape: Sequence[int], strides: Sequence[int], start: int) -> np.ndarray:
        steps = zip(np.indices(shape, sparse=True), strides, strict=True)
        return np.broadcast_to(start + sum(index * step for index, step in steps), shape)

    own, places = np.unique(addresses(x.shape, *storage), return_index=True)
    wanted = addresses(size, stride, storage[1] if offset is None else offset)
    if not np.isin(wanted, own).all():
        raise ValueError("it reads memory outside its input")
    return x.ravel()[places[np.searchsorted(own, wanted)]]


def _edges(x: Array, pad: Sequence[int]) -> list[tuple[int, int]]:
    """The padding of each axis. PyTorch lists that of the last axis first."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@lowering("constant_pad_nd")
def constant_pad(x: Array, pad: Sequence[int], value: Any) -> Array:
    return jax.lax.pad(x, scalar(value, x.dtype), [(*edge, 0) for edge in _edges(x, pad)])


def _pad_from_within(mode: Any) -> Any:
    def padded(x: Array, pad: Sequence[int]) -> Array:
        edges = np.array(_edges(x, pad))
        return constant_pad(jnp.pad(x, np.maximum(edges, 0), mode), np.minimum(pad, 0).tolist(), 0)

    return padded


for _axes in "123":
    lowering(f"reflection_pad{_axes}d")(_pad_from_within("reflect"))
    lowering(f"replication_pad{_axes}d")(_pad_from_within("edge"))


@lowering("linspace.default", takes_result=True)
def linspace(start: float, end: float, steps: int, *, result: Any, **_: Any) -> Any:
    return np.linspace(start, end, steps).astype(result.dtype)


@lowering("tril_indices")
def tril_indices(rows: int, columns: int, offset: int, **_: Any) -> Any:
    return np.stack(np.tril_indices(rows, offset, columns))


@lowering("triu_indices")
def triu_indices(rows: int, columns: int, offset: int, **_: Any) -> Any:
    return np.stack(np.triu_indices(rows, offset, columns))
