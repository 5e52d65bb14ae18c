"""The worker axis from inside, where ``vmap`` and ``shard_map`` each have their own traps."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax._sharding import automatically, undivided
from optim_jax._trees import PyTree
from optim_jax.transforms.clipping import global_norm


def size(axis_name: str) -> int:
    try:
        return jax.lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"this optimizer needs the worker axis {axis_name!r}: call it inside over_workers, or "
            "pass workers= to make_train_step or Engine"
        ) from None


def _on_mesh(axis_name: str) -> bool:
    return axis_name in jax.sharding.get_abstract_mesh().manual_axes


def agreed(x: jax.Array, axis_name: str) -> jax.Array:
    """``x``, which all workers have alike, in a form on which ``lax.cond`` really branches.

    Under ``vmap`` a value for each worker would turn the ``cond`` into a select that computes both
    sides. On a mesh nothing is needed, and nothing is sent.
    """
    if _on_mesh(axis_name):
        return x
    highest = partial(jax.lax.pmax, axis_name=axis_name)
    return automatically(highest, x.astype(jnp.int32)).astype(x.dtype)


def own(tree: PyTree, axis_name: str) -> PyTree:
    """Type ``tree`` as each worker's own, as ``shard_map`` demands of loops and branches."""
    if not _on_mesh(axis_name):
        return tree
    checked = axis_name in jax.typeof(jax.lax.axis_index(axis_name)).manual_axis_type.varying

    def leaf(x: Any) -> Any:
        if not checked or axis_name in jax.typeof(x).manual_axis_type.varying:
            return x
        return jax.lax.pcast(x, axis_name, to="varying")

    return jax.tree.map(leaf, tree)


def finite_or_zero(grads: optax.Updates) -> optax.Updates:
    """``grads``, or zeros if any is not finite: a worker cannot skip a step on its own."""
    finite = global_norm(grads).is_finite
    return jax.tree.map(lambda g: jnp.where(finite, g, 0), grads)


def split(x: jax.Array, parts: int) -> jax.Array:
    """``x`` as ``parts`` equal ranges along a new first axis, filled up with zeros.

    A range keeps ``x``'s rank, for optimizers that tell biases from weights by it.
    """
    length = -(-x.size // parts)
    flat = jnp.pad(x.ravel(), (0, parts * length - x.size))
    return flat.reshape(parts, *[1] * max(x.ndim - 1, 0), length)


def join(ranges: jax.Array, like: jax.Array) -> jax.Array:
    """The inverse of :func:`split`."""
    shape = jnp.shape(like)
    return undivided(lambda x: x.ravel()[: math.prod(shape)].reshape(shape), ranges, like)
