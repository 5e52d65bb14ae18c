"""Choosing parameters by their paths, in the one grammar that every argument uses.

A path names a leaf, as in ``conv/kernel``. A pattern is a path or a module's path, in which ``*``,
``?`` and ``[...]`` work as in a shell. A module stands for everything below it.
"""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from optim_jax._trees import PyTree, path_name

Patterns: TypeAlias = str | Iterable[str]


def as_tuple(argument: str, patterns: Patterns) -> tuple[str, ...]:
    """Return one pattern or several as a tuple. ``argument`` is where they came from."""
    many = isinstance(patterns, Iterable) and not isinstance(patterns, str | Mapping)
    result = tuple(patterns) if many else (patterns,)
    if not all(isinstance(pattern, str) for pattern in result):
        raise ValueError(f"{argument} takes strings such as 'embed' or '*/bias', got {patterns!r}")
    return tuple(map(str, result))


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern names a parameter, or a module above it."""
    literally = f"{name}/".startswith(f"{pattern}/")
    return literally or fnmatchcase(name, pattern) or fnmatchcase(name, pattern + "[/.]*")


def select(argument: str, patterns: Patterns, names: Iterable[str]) -> set[str]:
    """Return the names that match. A pattern that matches none is a mistake."""
    names = list(names)
    chosen = set()
    for pattern in as_tuple(argument, patterns):
        found = {name for name in names if matches(name, pattern)}
        if not found:
            raise ValueError(f"{argument} has {pattern!r}, which matches none of {listing(names)}")
        chosen |= found
    return chosen


def listing(names: Iterable[str]) -> str:
    """Join names for an error message."""
    return ", ".join(names) or "nothing"


def trainable(params: PyTree, frozen: PyTree) -> PyTree:
    """Return ``params`` as an optimizer gets them, with None for frozen weights and integers."""

    def leaf(is_frozen: Any, w: Any) -> Any:
        return None if is_frozen or not jnp.issubdtype(jnp.result_type(w), jnp.inexact) else w

    return jax.tree.map(leaf, spread("frozen", frozen, params, False), params)


def with_frozen(params: PyTree, trained: PyTree) -> PyTree:
    """Undo :func:`trainable`: fill each None in ``trained`` from ``params``."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, trained)


def spread(argument: str, choice: PyTree, tree: PyTree, default: Any, above: str = "") -> PyTree:
    """Give each leaf of ``tree`` its value in ``choice``, or ``default`` if it has none.

    ``choice`` is one value for all, or patterns, whose leaves get True, or a tree like the top of
    ``tree``. There a mapping may leave out keys, or have patterns, of which the first that matches
    counts. ``above`` is the path of ``tree`` itself.
    """
    paths = [choice] if isinstance(choice, str) else choice
    if isinstance(paths, list | tuple | set) and all(isinstance(x, str) for x in paths):
        choice = dict.fromkeys(paths, True)
    if choice is None or _is_leaf(choice) or not jax.tree.leaves(tree):
        return jax.tree.map(lambda _: default if choice is None else choice, tree)
    given = _children(choice)[0]
    (present, shape) = _children(tree)
    if unknown := [key for key in given if key not in present]:
        is_flat = isinstance(choice, Mapping) and all(map(_is_leaf, choice.values()))
        nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not jax.tree.leaves(node))
        names = [path_name(path) for path, _ in nodes] if is_flat else []
        if unknown := [key for key in unknown if not any(matches(name, key) for name in names)]:
            choices = listing(above + key for key in present)
            owner = "the batch has" if argument == "full_precision" else "the parameters have"
            raise ValueError(f"{argument} names {above + unknown[0]!r}; {owner} {choices}")

        def value(path: Any, _: Any) -> Any:
            return next(
                (x for key, x in choice.items() if matches(path_name(path), str(key))), default
            )

        return jax.tree.map_with_path(value, tree)
    if not isinstance(choice, Mapping) and len(given) != len(present):
        raise ValueError(f"{argument} has {len(given)} entries for {len(present)} parameter groups")
    parts = (spread(argument, given.get(k), x, default, f"{above}{k}/") for k, x in present.items())
    return default if _is_leaf(tree) else shape.unflatten(parts)


def _is_leaf(node: PyTree) -> bool:
    return jax.tree_util.all_leaves([node])


def _children(node: PyTree) -> tuple[dict[str, PyTree], Any]:
    pairs, shape = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return {path_name(path): child for path, child in pairs if path}, shape
