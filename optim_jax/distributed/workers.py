"""The worker axis from outside: laying workers over devices, and moving their arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from optim_jax import _checks
from optim_jax._trees import PyTree
from optim_jax.errors import OptionError

MAX_WORKERS = 4096


class Workers:
    """Workers on a device each if there are enough, or else all on one.

    Their arrays have a leading axis with an entry for each worker.
    """

    def __init__(
        self, count: int, axis_name: str = "workers", devices: Sequence[Any] | None = None
    ) -> None:
        _checks.counting(workers=count)
        if count > MAX_WORKERS:
            raise OptionError(f"workers must be at most {MAX_WORKERS:,}, got {count:,}")
        devices = jax.devices() if devices is None else devices
        if jax.process_count() > 1 and count != len(devices):
            raise OptionError(
                f"the processes have {len(devices)} devices in all, so workers must be "
                f"{len(devices)}, not {count}"
            )
        self.count, self.axis_name = count, axis_name
        self._sharding = None
        if 1 < count <= len(devices):
            mesh = Mesh(np.array(devices[:count]), (axis_name,))
            self._sharding = NamedSharding(mesh, PartitionSpec(axis_name))

    def map(self, fn: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
        """``fn`` for each worker. ``in_axes`` is as in :func:`over_workers`."""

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
            if self._sharding is None:
                return jax.vmap(fn, axes, axis_name=self.axis_name, axis_size=self.count)(*args)

            def one(*args: Any) -> Any:
                own = (
                    arg if at is None else jax.tree.map(lambda x: x[0], arg)
                    for arg, at in zip(args, axes, strict=True)
                )
                return jax.tree.map(lambda x: jnp.asarray(x)[None], fn(*own))

            each = self._sharding.spec
            # With check_vma, the gradient for a shared argument would be summed over the workers.
            return jax.shard_map(
                one,
                mesh=self._sharding.mesh,
                in_specs=tuple(PartitionSpec() if at is None else each for at in axes),
                out_specs=each,
                check_vma=False,
            )(*args)

        return mapped

    def put(self, tree: PyTree) -> PyTree:
        """Give each worker its entry of arrays that every process has whole."""
        if (sharding := self._sharding) is None:
            return tree
        if jax.process_count() == 1:
            return jax.device_put(tree, sharding)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
        )

    def deal(self, batch: PyTree) -> PyTree:
        """Cut each array of ``batch`` along its first axis into a part for each worker."""

        def leaf(x: Any) -> Any:
            x = x if isinstance(x, jax.Array) else np.asarray(x)
            if not x.ndim or len(x) % self.count:
                raise ValueError(
                    f"an array of shape {x.shape} in the batch does not divide among {self.count} "
                    "workers: drop the batch, or fill it up with rows of weight 0"
                )
            return x.reshape(self.count, -1 if x.size else len(x) // self.count, *x.shape[1:])

        return self.put(jax.tree.map(leaf, batch))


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


def local(tree: PyTree) -> PyTree:
    """The entries of this process's first worker, for what all workers have alike."""
    return jax.tree.map(lambda x: x.addressable_data(0)[0], tree)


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
    one, through ``vmap``. Either way, a gradient taken in ``fn`` is that worker's alone.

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
