"""Reading ``bounds=`` into a lower and an upper bound for each parameter."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._trees import PyTree, path_name


def read_bounds(bounds: Any, x0: PyTree) -> tuple[PyTree, PyTree]:
    """Two trees of arrays like ``x0``. Where their values are known, they are checked."""
    bounds = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds  # SciPy's Bounds
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    is_array = jax.tree_util.all_leaves([x0])
    if not is_pair or (is_array and all(isinstance(x, tuple) and len(x) == 2 for x in bounds)):
        raise ValueError(
            "bounds must be (lower, upper), each a number, None, an array or a pytree like x0. It "
            "is not a pair for each variable, as SciPy's is: write ([0, 0], [1, None])"
        )
    lower, upper = _side("lower", bounds[0], x0, -np.inf), _side("upper", bounds[1], x0, np.inf)
    for (path, low), high in zip(
        jax.tree.leaves_with_path(lower), jax.tree.leaves(upper), strict=True
    ):
        if _checks.known(low) is not None and _checks.known(high) is not None:
            _require_room(path_name(path) or "x", np.asarray(low).real, np.asarray(high).real)
    return lower, upper


def has_no_room(lower: Any, upper: Any) -> Any:
    """Where no finite number lies between the bounds."""
    return ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))


def _side(side: str, given: Any, x0: PyTree, unbounded: float) -> PyTree:
    def leaf(path: Any, x: jax.Array, bound: Any) -> Any:
        name = path_name(path) or "x"
        if jnp.iscomplexobj(x):
            if bound is not None:
                raise ValueError(f"{name} is complex, so its {side} bound must be None")
            return np.full(x.shape, complex(unbounded, unbounded), x.dtype)
        filled = jax.tree.map(lambda b: unbounded if b is None else b, bound, is_leaf=_is_none)
        is_traced = any(isinstance(b, jax.core.Tracer) for b in jax.tree.leaves(filled))
        library: Any = jnp if is_traced else np
        try:
            with np.errstate(over="ignore"):
                return library.broadcast_to(library.asarray(filled, x.dtype), x.shape)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"the {side} bound of {name} must be numbers that fit its shape {x.shape}: {error}"
            ) from error

    def spread(path: tuple[Any, ...], x: PyTree, bound: Any) -> PyTree:
        """``bound`` may end above the leaves of ``x``, or below them, in lists of numbers."""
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
    if (is_empty := has_no_room(lower, upper)).any():
        index = tuple(np.argwhere(np.atleast_1d(is_empty))[0].tolist())[: lower.ndim]
        raise ValueError(
            f"the bounds of {name}{list(index) or ''} leave no room: the lower is {lower[index]}, "
            f"and the upper {upper[index]}"
        )
