"""Keeping the sharding that users give their weights, on JAX's Auto and Explicit axes alike.

On Explicit axes the sharding is part of an array's type. On Auto axes traced code cannot see it,
and the compiler derives each array's from those that it is computed from. Without a mesh, nothing
here has any effect.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from optim_jax._trees import PyTree

F = TypeVar("F", bound=Callable[..., Any])


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """The mesh that is set, or else that of ``tree``, unless all its axes are ``shard_map``'s."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
        meshes = (jax.typeof(x).sharding.mesh for x in arrays)
        mesh = next((found for found in meshes if not found.empty), mesh)
    return mesh if mesh.auto_axes or mesh.explicit_axes else None


def is_on_mesh(x: Any) -> bool:
    """Whether ``x`` is a JAX array that lies on a mesh."""
    return isinstance(x, jax.Array) and not jax.typeof(x).sharding.mesh.empty


def sharding_of(x: Any) -> jax.sharding.Sharding | None:
    """Where an array, or the description of one, has been put. None leaves that to JAX."""
    sharding = getattr(x, "sharding", None) if getattr(x, "committed", True) else None
    if not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        return sharding
    assert isinstance(sharding, NamedSharding)  # from jax.eval_shape, which knows no devices
    mesh = jax.sharding.get_mesh()
    if mesh.abstract_mesh == sharding.mesh and not mesh.empty:
        return NamedSharding(mesh, sharding.spec)
    if any(sharding.spec):
        raise ValueError(f"{sharding} names no devices: call this under jax.set_mesh")
    return None


def put(x: Any, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Shard an array that every process can read whole. Each reads just its own shards."""
    if isinstance(x, jax.Array) and (jax.process_count() == 1 or not x.is_fully_addressable):
        return jax.device_put(x, sharding)
    if sharding is None:
        return jnp.array(x if isinstance(x, jax.Array) else np.asarray(x))
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def under_mesh(fn: F) -> F:
    """Trace ``fn`` with its arguments' mesh set, which JAX needs for Explicit axes."""

    @wraps(fn)
    def traced(*args: Any) -> Any:
        mesh = mesh_of(args)
        if mesh is None or not mesh.explicit_axes:
            return fn(*args)
        with jax.sharding.use_abstract_mesh(mesh):
            return fn(*args)

    return traced  # type: ignore[return-value]


def like(tree: PyTree, model: PyTree) -> PyTree:
    """Shard each array of ``tree`` as its counterpart in ``model`` is.

    On Auto axes, a traced array also keeps whatever sharding it has already.
    """
    mesh = mesh_of((model, tree))
    if mesh is None:
        return tree

    def leaf(x: jax.Array, other: jax.Array) -> jax.Array:
        x = jnp.asarray(x)
        if x is other or jnp.issubdtype(x.dtype, jax.dtypes.extended):
            return x
        if not isinstance(x, jax.core.Tracer) and not isinstance(other, jax.core.Tracer):
            return jax.device_put(x, other.sharding) if getattr(other, "committed", False) else x
        if specs_of(x) != specs_of(other):
            x = jax.sharding.reshard(x, NamedSharding(mesh, specs_of(other)))
        # The compiler drops this, but only after it has passed the sharding and the devices on.
        return jnp.where(False, jnp.astype(other, x.dtype), x)

    return jax.tree.map(leaf, tree, model)


def zeros_like(x: Any, dtype: Any = None) -> jax.Array:
    """As ``jnp.zeros_like``, which under ``jit`` loses the sharding on Auto axes."""
    zeros = jnp.zeros_like(x, dtype)
    return like(zeros, x) if isinstance(x, jax.core.Tracer) else zeros


def like_weights(state: PyTree, params: PyTree) -> PyTree:
    """Shard each array of an optimizer's new ``state`` as the weight that it belongs to.

    Such an array has the weight's path at the end of its own, and its shape or a stack of those.
    """
    if mesh_of(params) is None:
        return state
    weights = dict(jax.tree.leaves_with_path(params))

    def leaf(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        for w in (weights[path[i:]] for i in range(len(path) + 1) if path[i:] in weights):
            if w.ndim and jnp.shape(x)[-w.ndim :] == w.shape:
                return like(x, jnp.broadcast_to(w, x.shape))
        return x

    return jax.tree.map_with_path(leaf, state)


def automatically(fn: Callable[..., Any], *args: Any, specs: PyTree = None) -> Any:
    """Call ``fn`` with all axes Auto, for operations whose sharding JAX would have us spell out.

    ``specs`` gives the result's sharding on the Explicit axes; the default is to replicate it.
    ``fn`` must not close over sharded arrays, nor call the user's code.
    """
    mesh = mesh_of(args)
    if mesh is None or not mesh.explicit_axes:
        return fn(*args)
    specs = PartitionSpec() if specs is None else specs
    automatic = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=specs)
    return _compiled(under_mesh(automatic), *args)


def specs_of(tree: PyTree) -> PyTree:
    """How each array lies on the Explicit axes, with an entry for each of its dimensions."""
    return jax.tree.map(lambda x: jax.typeof(x).sharding.spec, tree)


def undivided(fn: Callable[[Any], PyTree], flat: PyTree, model: PyTree) -> PyTree:
    """Undo :func:`divided`: ``fn`` gives arrays their shapes back, and ``model`` their sharding."""
    if mesh_of((model, flat)) is None:
        return fn(flat)

    def whole(flat: PyTree) -> PyTree:
        return jax.tree.map(lambda x: _constrained(x, PartitionSpec(), mesh_of(flat)), fn(flat))

    return like(_compiled(partial(automatically, whole, specs=specs_of(model)), flat), model)


def divided(fn: Callable[..., Any], *args: Any, order: Sequence[int] | None = None) -> Any:
    """As :func:`automatically`, with each array of the result divided among all devices.

    This is for arrays that have no weight's shape, such as all weights in one vector. Each axis of
    the mesh goes to the first dimension in ``order`` that it still divides, if there is one. The
    default order is from the last dimension to the first.
    """
    mesh = mesh_of(args)
    if mesh is None:
        return fn(*args)

    def spec(x: Any, axes: tuple[str, ...]) -> PartitionSpec:
        left = list(x.shape)
        names = [list[str]() for _ in x.shape]
        dimensions = range(len(left))[::-1] if order is None else order
        for name in (*mesh.explicit_axes, *mesh.auto_axes):
            for i in [i for i in dimensions if left[i] % mesh.shape[name] == 0][:1]:
                left[i] //= mesh.shape[name]
                names[i] += [name] * (name in axes)
        return PartitionSpec(*(tuple(own) or None for own in names))

    shapes = jax.eval_shape(partial(automatically, fn), *args)
    specs = jax.tree.map(partial(spec, axes=mesh.explicit_axes), shapes)

    def constrained(*args: Any) -> Any:
        axes = *mesh.explicit_axes, *mesh.auto_axes
        return jax.tree.map(lambda x: _constrained(x, spec(x, axes), mesh_of(args)), fn(*args))

    return _compiled(partial(automatically, constrained, specs=specs), *args)


def _compiled(fn: Callable[..., Any], *args: Any) -> Any:
    """Only under ``jit`` do arrays that ``fn`` makes get the devices of its arguments."""
    with jax.disable_jit(False):
        return jax.jit(fn, keep_unused=True)(*args)


def _constrained(x: jax.Array, spec: PartitionSpec, mesh: AbstractMesh | None) -> jax.Array:
    return x if mesh is None else jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def auto_shardings(tree: PyTree) -> list[NamedSharding | None] | None:
    """Read from arrays or their shapes how they lie on Auto axes, if any does, for :func:`pin`."""

    def leaf(x: Any) -> NamedSharding | None:
        sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
        if not isinstance(sharding, NamedSharding) or not sharding.mesh.auto_axes:
            return None
        return NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)

    found = list(map(leaf, jax.tree.leaves(tree)))
    return found if any(found) else None


def pin(tree: PyTree, shardings: list[NamedSharding | None] | None) -> PyTree:
    """Hold traced arrays to :func:`auto_shardings`, if those are for such a tree on its mesh."""
    leaves, structure = jax.tree.flatten(tree)
    if shardings is None or len(shardings) != len(leaves) or (mesh := mesh_of(tree)) is None:
        return tree

    def leaf(x: jax.Array, sharding: NamedSharding | None) -> jax.Array:
        if sharding is None or sharding.mesh != mesh:
            return x
        spec = PartitionSpec(*axes_of(sharding.spec, without=mesh.explicit_axes))
        return _constrained(x, spec, mesh)

    return jax.tree.unflatten(structure, map(leaf, leaves, shardings))


def axes_of(spec: PartitionSpec, without: tuple[str, ...]) -> list[tuple[str, ...] | None]:
    """The entries of ``spec``, less some of the mesh's axes."""
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return [tuple(x for x in entry if x and x not in without) or None for entry in entries]
