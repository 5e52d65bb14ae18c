"""The forms in which users write bounds, read into a lower and an upper tree of arrays."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._trees import PyTree, path_name
from optim_jax.quasi_newton.vectors import is_traced

_FORMS = (
    "(lower, upper), each a number, None, an array or a pytree like x0; or, if x0 is an array or a "
    "sequence of numbers, a list with a (min, max) for each variable"
)


def read_bounds(bounds: Any, x0: PyTree, fit_start: PyTree = None) -> tuple[PyTree, PyTree]:
    """Two trees of arrays like ``x0``. Where their values are known, they are checked.

    A fit gives its start as well. SciPy's fits read two pairs as two sides, if those enclose it.
    """
    sides = _as_sides(bounds, x0, fit_start)
    lower = _side("lower", sides[0], x0, -np.inf)
    upper = _side("upper", sides[1], x0, np.inf)
    for (path, low), high in zip(
        jax.tree.leaves_with_path(lower), jax.tree.leaves(upper), strict=True
    ):
        if _checks.known(low) is not None and _checks.known(high) is not None:
            _require_room(path_name(path) or "x", np.asarray(low).real, np.asarray(high).real)
    return lower, upper


def has_no_room(lower: Any, upper: Any) -> Any:
    """Where no finite number lies between the bounds."""
    return ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))


def _as_sides(bounds: Any, x0: PyTree, fit_start: PyTree) -> Sequence[Any]:
    """``(lower, upper)``, from that, from pairs by name, or from one of SciPy's two forms."""
    if hasattr(bounds, "lb"):
        return [_in_shape(side, x0) for side in (bounds.lb, bounds.ub)]
    if isinstance(bounds, dict) and isinstance(x0, dict):
        for name, pair in bounds.items():
            if name not in x0 or not (_is_sequence(pair) and len(pair) == 2):
                raise ValueError(
                    f"bounds must give a (min, max) for names among {list(x0)}, "
                    f"but has {pair!r} for {name!r}"
                )
        return [{name: bounds.get(name, (None, None))[i] for name in x0} for i in (0, 1)]
    if not _is_sequence(bounds):
        raise ValueError(f"bounds must be {_FORMS}; got {type(bounds).__name__}")
    shape = _shape_of(x0)
    are_pairs = len(bounds) > 0 and all(map(_is_pair, bounds))
    fits = are_pairs and shape is not None and len(bounds) in (1, math.prod(shape))
    are_tuples = are_pairs and all(isinstance(x, tuple) for x in bounds)
    if fits and (len(bounds) != 2 or _are_meant_as_pairs(bounds, fit_start)):
        return [_in_shape([pair[i] for pair in bounds], x0) for i in (0, 1)]
    if not fits and are_tuples and (isinstance(bounds, list) or jax.tree_util.all_leaves([x0])):
        found = "is a pytree" if shape is None else f"has {math.prod(shape)} variables"
        raise ValueError(f"bounds has {len(bounds)} pairs, but x0 {found}. Give {_FORMS}")
    if len(bounds) != 2:
        raise ValueError(f"bounds must be {_FORMS}; got {len(bounds)} entries")
    return bounds


def _are_meant_as_pairs(bounds: Any, fit_start: PyTree) -> bool:
    """Whether two pairs for two variables are one for each variable, or one for each side."""
    if isinstance(bounds, tuple) and all(isinstance(x, list) for x in bounds):
        return False
    if isinstance(bounds, tuple | list) and not any(isinstance(x, tuple | list) for x in bounds):
        return False  # two arrays
    is_list_of_tuples = isinstance(bounds, list) and all(isinstance(x, tuple) for x in bounds)
    (a, b), (c, d) = bounds
    if is_traced(a, b, c, d):
        if is_list_of_tuples:
            return True
    else:
        by_variable = _numbers([a, c], -np.inf), _numbers([b, d], np.inf)
        by_side = _numbers([a, b], -np.inf), _numbers([c, d], np.inf)
        if has_no_room(*by_side).any() or np.array_equal(by_variable, by_side):
            return True
        suits_scipy = _encloses(by_side, fit_start)
        if is_list_of_tuples and not suits_scipy:
            return True
        if has_no_room(*by_variable).any():
            return False
        if suits_scipy and not is_list_of_tuples and not _encloses(by_variable, fit_start):
            return False
    raise ValueError(
        f"these bounds are ambiguous for two variables. For a (min, max) of each, write "
        f"[({a}, {b}), ({c}, {d})]. For (lower, upper), write ([{a}, {b}], [{c}, {d}])"
    )


def _encloses(sides: tuple[np.ndarray, np.ndarray], start: PyTree) -> bool:
    if start is None or is_traced(start):
        return False
    x = np.ravel(start)
    return bool(np.all((sides[0] <= x) & (x <= sides[1])))


def _numbers(bounds: list[Any], unbounded: float) -> np.ndarray:
    return np.array([unbounded if x is None else x for x in bounds], float)


def _shape_of(x0: PyTree) -> tuple[int, ...] | None:
    """The shape of an array or of a sequence of numbers. Other variables have no evident order."""
    if jax.tree_util.all_leaves([x0]):
        return x0.shape
    if isinstance(x0, tuple | list) and all(getattr(x, "shape", None) == () for x in x0):
        return (len(x0),)
    return None


def _in_shape(side: Any, x0: PyTree) -> Any:
    """SciPy has one entry for all variables, or one for each in row-major order."""
    if not _is_sequence(side):
        return side
    if len(side) == 1:
        return side[0]
    shape = _shape_of(x0)
    if shape is None or len(shape) < 2 or len(side) != math.prod(shape):
        return side
    return np.fromiter(side, object).reshape(shape).tolist()


def _is_sequence(node: Any) -> bool:
    return isinstance(node, tuple | list) or getattr(node, "ndim", 0) > 0


def _is_pair(node: Any) -> bool:
    if not _is_sequence(node) or len(node) != 2 or hasattr(node, "_fields"):
        return False
    return all(x is None or isinstance(x, Real) or getattr(x, "ndim", None) == 0 for x in node)


def _side(side: str, given: Any, x0: PyTree, unbounded: float) -> PyTree:
    def leaf(path: Any, x: jax.Array, bound: Any) -> Any:
        name = path_name(path) or "x"
        if jnp.iscomplexobj(x):
            if bound is not None:
                raise ValueError(f"{name} is complex, so its {side} bound must be None")
            return np.full(x.shape, complex(unbounded, unbounded), x.dtype)
        filled = jax.tree.map(lambda b: unbounded if b is None else b, bound, is_leaf=_is_none)
        library: Any = jnp if is_traced(filled) else np
        try:
            with np.errstate(over="ignore"):
                return library.broadcast_to(library.asarray(filled, x.dtype), x.shape)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"the {side} bound of {name} must be numbers that fit its shape {x.shape}: {error}"
            ) from error

    def spread(path: tuple[Any, ...], x: PyTree, bound: Any) -> PyTree:
        """``bound`` may end above the leaves of ``x``, or below them, in lists of numbers."""
        if isinstance(x, tuple | list) and _shape_of(x) and _is_sequence(bound):
            if len(bound) != len(x):
                raise ValueError(f"the {side} bounds must be shaped like x0: {len(x)} numbers")
            bound = jax.tree.unflatten(jax.tree.structure(x), bound)
        if jax.tree_util.all_leaves([x]) or bound is None or jax.tree_util.all_leaves([bound]):
            return jax.tree.map_with_path(lambda rest, x: leaf((*path, *rest), x, bound), x)
        below, structure = jax.tree.flatten_with_path(x, is_leaf=lambda node: node is not x)
        try:
            parts = structure.flatten_up_to(bound)  # type: ignore[attr-defined]
        except ValueError as error:
            raise ValueError(f"the {side} bounds must be shaped like x0: {error}") from error
        pairs = zip(below, parts, strict=True)
        return jax.tree.unflatten(structure, [spread((*path, *k), x, b) for (k, x), b in pairs])

    return spread((), x0, given)


def _is_none(node: Any) -> bool:
    return node is None


def _require_room(name: str, lower: np.ndarray, upper: np.ndarray) -> None:
    is_empty = has_no_room(lower, upper)
    if is_empty.any():
        index = tuple(np.argwhere(np.atleast_1d(is_empty))[0].tolist())[: lower.ndim]
        raise ValueError(
            f"the bounds of {name}{list(index) or ''} leave no room: the lower is {lower[index]}, "
            f"and the upper {upper[index]}"
        )
