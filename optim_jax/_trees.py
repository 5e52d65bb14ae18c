"""Small pytree and dtype helpers shared by the whole library."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

T = TypeVar("T")
PyTree: TypeAlias = Any
Scalar: TypeAlias = float | jax.Array


def wide_dtype(x: Any) -> jnp.dtype:
    """The dtype in which to do arithmetic on ``x``: its own, but at least float32."""
    dtype = jnp.result_type(x)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4 else jnp.dtype("f4")


def widen(x: Any) -> jax.Array:
    """``x`` in its ``wide_dtype``."""
    return jnp.asarray(x).astype(wide_dtype(x))


def squared(x: jax.Array) -> jax.Array:
    """The squared magnitude of each element, in ``x``'s dtype."""
    return x * jnp.conj(x)


def rough_norm(tree: PyTree) -> jax.Array:
    """The joint L2 norm of all leaves in one pass, and infinite if their squares overflow."""
    return jnp.sqrt(sum(jnp.sum(squared(widen(x)).real) for x in jax.tree.leaves(tree)))


def are_finite(arrays: Sequence[Any]) -> jax.Array:
    """For each array, whether all its elements are finite.

    Scaled down, finite elements have a finite sum. A CPU takes that with a library's kernel, where
    it would compile three of its own for each shape to test the elements.
    """
    sums = [jnp.sum(widen(x) * 2.0**-100) for x in arrays]
    return jnp.isfinite(jnp.array(sums))


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A leaf's path as users write it: ``conv/kernel``."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def variable_name(path: jax.tree_util.KeyPath) -> str:
    """A leaf's path, less the last step, ``value``, that a Flax variable adds to it."""
    in_variable = bool(path) and path[-1] == jax.tree_util.GetAttrKey("value")
    return path_name(path[:-1] if in_variable else path)


def leaf_names(tree: PyTree) -> list[str]:
    """The ``path_name`` of each leaf, in the order of ``jax.tree.leaves``."""
    return [path_name(path) for path, _ in jax.tree.leaves_with_path(tree)]


def find(tree: PyTree, matches: Callable[[Any], bool]) -> list[Any]:
    """The outermost nodes of ``tree`` that match."""
    return [node for node in jax.tree.leaves(tree, is_leaf=matches) if matches(node)]


def is_masked(node: Any) -> bool:
    """Whether ``node`` stands for a weight that is frozen, or masked from an optimizer."""
    return node is None or isinstance(node, optax.MaskedNode)


def mean_of(trees: list[PyTree]) -> PyTree:
    """Average trees on the host. Of arrays that hold whole numbers, the first tree's is taken."""

    def leaf(first: Any, *others: Any) -> Any:
        is_inexact = jnp.issubdtype(first.dtype, jnp.inexact)
        return np.asarray(sum(others, first) / len(trees) if is_inexact else first, first.dtype)

    return jax.tree.map(leaf, *trees)


def one_behind(results: Iterable[T]) -> Iterator[T]:
    """Yield each result only once the next has been begun, so that the device is never idle."""
    waiting: list[T] = []
    for result in results:
        yield from waiting
        waiting = [result]
    yield from waiting
