"""Small pytree and dtype helpers shared by the whole library."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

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


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A leaf's path as users write it: ``conv/kernel``."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def leaf_names(tree: PyTree) -> list[str]:
    """The ``path_name`` of each leaf, in the order of ``jax.tree.leaves``."""
    return [path_name(path) for path, _ in jax.tree.leaves_with_path(tree)]


def find(tree: PyTree, matches: Callable[[Any], bool]) -> list[Any]:
    """The outermost nodes of ``tree`` that match."""
    return [node for node in jax.tree.leaves(tree, is_leaf=matches) if matches(node)]


def spread(
    name: str, prefix: PyTree, tree: PyTree, default: Any, owner: str = "the parameters have"
) -> PyTree:
    """Give each leaf of ``tree`` the value of ``prefix`` that stands above it.

    ``prefix`` is a pytree prefix whose mappings may leave out keys; those get ``default``. ``name``
    is the argument that ``prefix`` came from, and ``owner`` says what ``tree`` is, for errors.
    """

    def children(node: PyTree) -> tuple[dict[str, PyTree], Any]:
        pairs, shape = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        return {path_name(path): child for path, child in pairs}, shape

    def is_leaf(node: PyTree) -> bool:
        return jax.tree_util.all_leaves([node])

    def descend(above: PyTree, below: PyTree, where: str) -> PyTree:
        if above is None or is_leaf(above) or not jax.tree.leaves(below):
            return jax.tree.map(lambda _: default if above is None else above, below)
        given, _ = children(above)
        present, shape = ({}, None) if is_leaf(below) else children(below)
        if unknown := [key for key in given if key not in present]:
            choices = ", ".join(where + key for key in present) or "nothing below that"
            raise ValueError(f"{name} names {where + unknown[0]!r}; {owner} {choices}")
        if not isinstance(above, Mapping) and len(given) != len(present):
            raise ValueError(f"{name} has {len(given)} entries for {len(present)} parameter groups")
        if shape is None:
            return default
        return shape.unflatten(
            descend(given.get(key), child, f"{where}{key}/") for key, child in present.items()
        )

    return descend(prefix, tree, "")


def as_prefix(selection: PyTree) -> PyTree:
    """Turn paths such as ``["embed", "conv/bias"]`` into a pytree prefix of flags."""
    paths = [selection] if isinstance(selection, str) else selection
    if not isinstance(paths, list | tuple | set) or not all(isinstance(p, str) for p in paths):
        return selection
    prefix: dict[str, PyTree] = {}
    for path in sorted(paths, key=len, reverse=True):  # a module outranks its own parts
        *modules, last = path.split("/")
        node = prefix
        for module in modules:
            node = node.setdefault(module, {})
        node[last] = True
    return prefix
