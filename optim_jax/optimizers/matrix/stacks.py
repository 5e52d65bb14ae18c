"""Matrices of one shape in one array, and the work on them divided among the devices."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from optim_jax._sharding import divided, mesh_of
from optim_jax._trees import PyTree
from optim_jax.optimizers.matrix.layouts import Layout

# Arrays of shape (matrices, rows, columns), with no more rows than columns, by their kind.
Stacks: TypeAlias = dict[str, jax.Array]


def stack(weights: Sequence[jax.Array], layouts: Sequence[Layout]) -> Stacks:
    """Gather the matrices in ``weights`` by their shape and dtype. A tall one is transposed."""
    groups: dict[str, list[jax.Array]] = {}
    for w, layout in zip(weights, layouts, strict=True):
        order, shape = _arrangement(layout)
        groups.setdefault(_key(w, shape), []).append(w.transpose(order).reshape(shape))
    return {key: jnp.concatenate(group) for key, group in groups.items()}


def unstack(
    stacks: Stacks, like: Sequence[jax.Array], layouts: Sequence[Layout]
) -> list[jax.Array]:
    """Undo :func:`stack` of the arrays ``like``."""
    taken = dict.fromkeys(stacks, 0)
    weights = []
    for w, layout in zip(like, layouts, strict=True):
        order, shape = _arrangement(layout)
        key = _key(w, shape)
        own = stacks[key][taken[key] : taken[key] + shape[0]]
        taken[key] += shape[0]
        weights.append(own.reshape([w.shape[i] for i in order]).transpose(np.argsort(order)))
    # The compiler passes a sharding through a sum only after it has done so through elementwise
    # operations. So an update takes that of its weight, and not that of the stack.
    return [w[None].sum(0) for w in weights]


def by_matrix(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Call ``fn``, and deal out the matrices of its stacks among the devices of the mesh.

    Where their number does not divide, each is cut by columns.
    """
    return divided(fn, *args, order=(0, 2, 1))


def shared_out(fn: Callable[..., PyTree], *stacks: jax.Array, replica_axis: str | None) -> PyTree:
    """Call a function of stacks so that each device, and each replica, does only its own part."""
    if replica_axis is None:
        return _on_devices(fn, stacks)
    replicas = jax.lax.axis_size(replica_axis)
    me = jax.lax.axis_index(replica_axis)
    own = [_filled(x, replicas).reshape(replicas, -1, *x.shape[1:])[me] for x in stacks]

    def joined(x: jax.Array) -> jax.Array:
        return jax.lax.all_gather(x, replica_axis, tiled=True)[: len(stacks[0])]

    return jax.tree.map(joined, _on_devices(fn, own))


def on_own_device(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Call a function of a stack on each device's own matrices, if it has whole ones.

    This is for a function that the compiler cannot divide by itself, such as a loop over them.
    """
    axes = _free_axes(x)
    if not axes or len(x) % math.prod(axes.values()):
        return fn(x)
    spec = PartitionSpec(tuple(axes))
    return jax.shard_map(
        fn, mesh=mesh_of(x), in_specs=spec, out_specs=spec, axis_names=set(axes), check_vma=False
    )(x)


def _free_axes(tree: PyTree) -> dict[str, int]:
    """The sizes of the mesh's axes that no ``shard_map`` has taken."""
    mesh = mesh_of(tree)
    return {x: mesh.shape[x] for x in (*mesh.explicit_axes, *mesh.auto_axes)} if mesh else {}


def _on_devices(fn: Callable[..., PyTree], stacks: Sequence[jax.Array]) -> PyTree:
    count = len(stacks[0])
    devices = math.prod(_free_axes(stacks).values())
    # Whole matrices need no traffic while they are worked on, so a few devices may rather idle.
    multiple = devices if 2 * count > devices else 1
    dealt = by_matrix(lambda stacks: [_filled(x, multiple) for x in stacks], stacks)
    return jax.tree.map(lambda x: x[:count], by_matrix(fn, *dealt))


def _filled(x: jax.Array, multiple: int) -> jax.Array:
    """A stack with matrices of zeros added, up to a multiple."""
    return jnp.pad(x, [(0, -len(x) % multiple), (0, 0), (0, 0)])


def _arrangement(layout: Layout) -> tuple[tuple[int, ...], tuple[int, int, int]]:
    """The order of the axes in a stack, and the shape there."""
    sides = sorted(("in", "out"), key=lambda role: (layout.size(role), layout.axes(role)))
    order = tuple(i for role in ("stack", *sides) for i in layout.axes(role))
    return order, (layout.size("stack"), layout.size(sides[0]), layout.size(sides[1]))


def _key(w: jax.Array, shape: tuple[int, int, int]) -> str:
    return f"{shape[1]}x{shape[2]}_{w.dtype.name}"
