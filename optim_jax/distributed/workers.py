"""The worker axis from outside: laying workers over devices, and moving their arrays."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from optim_jax import _checks
from optim_jax._sharding import (
    automatically,
    axes_of,
    is_on_mesh,
    mesh_of,
    put,
    specs_of,
    under_mesh,
)
from optim_jax._trees import PyTree
from optim_jax.errors import OptionError

MAX_WORKERS = 4096


class Workers:
    """Lays workers over the devices. Their arrays have a leading axis with an entry for each.

    If the user's arrays lie on a mesh that has the worker axis, each worker is a group of its
    devices. On any other mesh, all workers share all of it. Without a mesh they get a device each
    if there are enough, and otherwise share one.
    """

    def __init__(
        self, count: int, axis_name: str = "workers", devices: Sequence[Any] | None = None
    ) -> None:
        _checks.counting(workers=count)
        if count > MAX_WORKERS:
            raise OptionError(f"workers must be at most {MAX_WORKERS:,}, got {count:,}")
        self.count = count
        self.axis_name = axis_name
        self._devices = jax.devices() if devices is None else devices
        fits = 1 < count <= len(self._devices)
        self._own_mesh = Mesh(np.array(self._devices[:count]), (axis_name,)) if fits else None

    def map(self, fn: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
        """``fn`` for each worker. ``in_axes`` is as in :func:`over_workers`."""

        @under_mesh
        def mapped(*args: Any) -> Any:
            axes = tuple(in_axes) if isinstance(in_axes, Sequence) else (in_axes,) * len(args)
            if len(axes) != len(args) or not set(axes) <= {0, None}:
                raise ValueError(f"in_axes must be 0 or None for each of {len(args)} arguments")
            for i, (arg, at) in enumerate(zip(args, axes, strict=True)):
                if at == 0 and any(jnp.shape(x)[:1] != (self.count,) for x in jax.tree.leaves(arg)):
                    raise ValueError(
                        f"argument {i} needs a leading axis of {self.count}, an entry for each "
                        "worker, or None in in_axes"
                    )
            mesh = self._mesh(args)
            args = tuple(map(self._typed, args, axes))
            if mesh is None:
                return jax.vmap(fn, axes, axis_name=self.axis_name, axis_size=self.count)(*args)

            def one(*args: Any) -> Any:
                own = (
                    arg if at is None else jax.tree.map(lambda x: x[0], arg)
                    for arg, at in zip(args, axes, strict=True)
                )
                return jax.tree.map(lambda x: jnp.asarray(x)[None], fn(*own))

            each = PartitionSpec(self.axis_name)
            # With check_vma, the gradient for a shared argument would be summed over the workers.
            return jax.shard_map(
                one,
                mesh=mesh,
                in_specs=tuple(PartitionSpec() if at is None else each for at in axes),
                out_specs=each,
                axis_names={self.axis_name},
                check_vma=False,
            )(*args)

        return mapped

    def put(self, tree: PyTree, beside: PyTree = None) -> PyTree:
        """Give each worker its entry of whole arrays, on the mesh of those in ``beside``."""
        mesh = self._mesh((beside, tree))
        if isinstance(mesh, AbstractMesh):
            arrays = (x for x in jax.tree.leaves(beside) if not isinstance(x, jax.core.Tracer))
            mesh = next((getattr(x.sharding, "mesh", None) for x in arrays), None)
        if mesh is None:
            return tree
        sharding = NamedSharding(mesh, PartitionSpec(self.axis_name))

        def leaf(x: Any) -> jax.Array:
            return x if is_on_mesh(x) or isinstance(x, jax.core.Tracer) else put(x, sharding)

        return jax.tree.map(leaf, tree)

    def deal(self, batch: PyTree, beside: PyTree = None) -> PyTree:
        """Cut each array of ``batch`` along its first axis into a part for each worker."""

        def leaf(x: Any) -> Any:
            x = x if isinstance(x, jax.Array) else np.asarray(x)
            if not x.ndim or len(x) % self.count:
                raise ValueError(
                    f"an array of shape {x.shape} in the batch does not divide among {self.count} "
                    "workers: drop the batch, or fill it up with rows of weight 0"
                )
            shape = self.count, len(x) // self.count, *x.shape[1:]
            return self._reshape(x, shape) if is_on_mesh(x) else x.reshape(shape)

        return self.put(jax.tree.map(leaf, batch), beside)

    def first(self, tree: PyTree) -> PyTree:
        """One copy of values that all workers have alike, sharded as it is within a worker."""
        if jax.sharding.get_abstract_mesh().empty and self._is_own(mesh_of(tree)):
            return jax.tree.map(lambda x: x.addressable_data(0)[0], tree)
        return self._first_entry(tree)

    @partial(jax.jit, static_argnums=0)
    @under_mesh
    def _first_entry(self, tree: PyTree) -> PyTree:
        first = partial(jax.tree.map, lambda x: x[0])
        mesh = self._mesh(tree)
        if mesh is None:
            return first(tree)
        specs = {"in_specs": PartitionSpec(self.axis_name), "out_specs": PartitionSpec()}
        names = {self.axis_name}
        return jax.shard_map(first, mesh=mesh, axis_names=names, check_vma=False, **specs)(tree)

    @partial(jax.jit, static_argnums=(0, 2))
    def _reshape(self, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Each worker's rows stay divided along the mesh's other axes, as far as they can."""
        mesh = jax.typeof(x).sharding.mesh
        (rows, *rest) = self._spec_within(x)
        rows = rows if shape[1] % math.prod(mesh.shape[name] for name in rows or ()) == 0 else None
        spec = PartitionSpec(self._leading(mesh), rows, *rest)
        return automatically(lambda x: x.reshape(shape), x, specs=spec)

    def _mesh(self, tree: PyTree) -> Mesh | AbstractMesh | None:
        """The mesh whose worker axis to map over, or None to use ``vmap``."""
        mesh = mesh_of(tree)
        if mesh is None or self._is_own(mesh):
            if jax.process_count() > 1 and self.count != (devices := len(self._devices)):
                raise OptionError(
                    f"the processes have {devices} devices in all, so workers must be {devices}, "
                    f"not {self.count}"
                )
            return self._own_mesh
        size = mesh.shape.get(self.axis_name)
        if size not in (None, self.count):
            raise OptionError(
                f"workers is {self.count}, but the mesh's axis {self.axis_name!r} has size {size}"
            )
        return mesh if size else None

    def _is_own(self, mesh: AbstractMesh | None) -> bool:
        return mesh is None or (self._own_mesh is not None and mesh == self._own_mesh.abstract_mesh)

    def _typed(self, tree: PyTree, at: int | None) -> PyTree:
        """On Explicit axes, ``shard_map`` and ``vmap`` need arrays to lie as they map them."""
        mesh = mesh_of(tree)
        if mesh is None or not mesh.explicit_axes:
            return tree

        def leaf(x: jax.Array) -> jax.Array:
            spec = self._spec_within(x)
            if at is None:
                return jax.sharding.reshard(x, PartitionSpec(*spec))
            return jax.sharding.reshard(x, PartitionSpec(self._leading(mesh), *spec[1:]))

        return jax.tree.map(leaf, tree)

    def _leading(self, mesh: AbstractMesh) -> str | None:
        return self.axis_name if self.axis_name in mesh.explicit_axes else None

    def _spec_within(self, x: jax.Array) -> list[tuple[str, ...] | None]:
        """How ``x`` lies on the Explicit axes other than the workers'."""
        return axes_of(specs_of(x), without=(self.axis_name,))


def gather(tree: PyTree) -> PyTree:
    """All workers' entries, on this process. With several processes, all must call it."""

    def leaf(x: Any) -> Any:
        if not isinstance(x, jax.Array) or x.is_fully_addressable:
            return x
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(
                leaf(jax.random.key_data(x)), impl=jax.random.key_impl(x)
            )
        return multihost_utils.process_allgather(x, tiled=True)

    return jax.tree.map(leaf, tree)


def common(count: jax.Array) -> int:
    """Read a count that all workers have alike, or the one worker's."""
    own = count.addressable_data(0) if isinstance(count, jax.Array) else count
    return int(np.asarray(own).flat[0])


def over_workers(
    fn: Callable[..., Any],
    workers: int,
    *,
    in_axes: int | Sequence[int | None] | None = 0,
    axis_name: str = "workers",
    devices: Sequence[Any] | None = None,
) -> Callable[..., Any]:
    """Compile ``fn``, which is written for one worker, to run on ``workers`` of them.

    With enough ``devices`` each worker has its own, through ``shard_map``; otherwise all share
    one, through ``vmap``. If the arguments lie on a mesh that has the worker axis, each worker is a
    group of that mesh's devices. In each case, a gradient taken in ``fn`` is that worker's alone.

    Results have a leading axis with an entry for each worker. So do the arguments, except those for
    which ``in_axes`` is None, which all workers share.

    Args:
        fn: A function of one worker's arrays.
        workers: The number of workers.
        in_axes: For all arguments or for each, 0 if it has an entry for each worker, or None.
        axis_name: The name of the worker axis.
        devices: The devices to use. Without it, all that JAX has.

    Returns:
        The compiled function.

    >>> total = over_workers(lambda x, k: k * jax.lax.psum(x, "workers"), 2, in_axes=(0, None))
    >>> total(jnp.array([1, 2]), 10).tolist()
    [30, 30]
    """
    return jax.jit(Workers(workers, axis_name, devices).map(fn, in_axes))
