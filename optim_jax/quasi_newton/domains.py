"""Where ``minimize`` may go, and how it chooses a direction and a path there.

In a box it follows the two-metric projection method (Bertsekas, 1982). A variable that its gradient
presses against a bound is held there. The others get the L-BFGS direction from their own entries of
the pairs, and the search runs along the path that the box bends. Many bounds can so be met or left
in one step, with no loop over variables and no matrix to factor.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._sharding import automatically, specs_of
from optim_jax._trees import PyTree, path_name
from optim_jax.quasi_newton.history import Change, History, advance, change_between, empty_for
from optim_jax.quasi_newton.line_search import DECREASE, Point
from optim_jax.quasi_newton.vectors import dot, is_traced
from optim_jax.transforms.clipping import global_norm

_NEAR = 0.3  # a variable is held if this share of a plain gradient step would take it to its bound
_KEPT_CURVATURE = 0.1  # a pair serves if the free variables have this share of its curvature
_FIRST_STEP = 0.25  # of the diagonal of a closed box
_SHORT = 256  # under vmap, products of vectors up to this length are faster as plain sums
_FORMS = (
    "(lower, upper), each a number, None, an array or a pytree like x0; or, if x0 is an array or a "
    "sequence of numbers, a list with a (min, max) for each variable"
)


class Place(NamedTuple):
    x: jax.Array
    loss: jax.Array
    grad: jax.Array


class Pair(NamedTuple):
    """The latest step, its change in the gradient, and the curvature that it needs to be stored."""

    s: jax.Array
    change: Change
    min_curvature: jax.Array


class Path(NamedTuple):
    """The points that a line search tries.

    Attributes:
        first: The first step length to try.
        at: From a step length to the point.
        measure: From a step length and what is there to the ``Point`` for the search.
    """

    first: jax.Array
    at: Callable[[jax.Array], jax.Array]
    measure: Callable[[jax.Array, Place], Point]


class Everywhere(NamedTuple):
    """No bounds."""

    def project(self, x: jax.Array) -> jax.Array:
        return x

    def place(self, x: jax.Array, loss: jax.Array, grad: jax.Array) -> Place:
        return Place(x, loss, grad)

    def projected_gradient(self, place: Place) -> jax.Array:
        return place.grad

    def free(self, place: Place) -> jax.Array:
        return jnp.ones_like(place.x, bool)

    def room(self, place: Place) -> jax.Array:
        return jnp.full_like(place.x, jnp.inf)

    def on_bounds(self, x: jax.Array, grad: jax.Array, other: Any) -> jax.Array:
        return jnp.zeros_like(x)

    def first_history(self, size: int, place: Place) -> History:
        """The first trial step has length 1, whatever the scale of the loss."""
        return empty_for(size, place.x)._replace(scale=1 / global_norm(place.grad).value)

    def direction(self, history: History, pair: Pair, here: Place) -> tuple[History, jax.Array]:
        return advance(history, 1, pair.s, pair.change, here.grad, pair.min_curvature)

    def path(self, here: Place, direction: jax.Array, slope: jax.Array, noise: jax.Array) -> Path:
        def measure(step: jax.Array, there: Place) -> Point:
            new_slope = dot(there.grad, direction)
            rise = _rise(there.loss - here.loss, step * (slope + new_slope) / 2, noise)
            return Point(step, rise, new_slope)

        return Path(jnp.ones_like(slope), lambda step: here.x + step * direction, measure)


class Box(NamedTuple):
    """A lower and an upper bound for each entry of the vector."""

    lower: jax.Array
    upper: jax.Array

    def project(self, x: jax.Array) -> jax.Array:
        """The nearest point in the box."""
        return jnp.clip(x, self.lower, self.upper)

    def place(self, x: jax.Array, loss: jax.Array, grad: jax.Array) -> Place:
        """With zero for a fixed variable's gradient, and for an infinite one that a bound holds."""
        is_held = jnp.isinf(grad) & jnp.where(grad > 0, x <= self.lower, x >= self.upper)
        return Place(x, loss, jnp.where(is_held | (self.lower == self.upper), 0, grad))

    def projected_gradient(self, place: Place) -> jax.Array:
        """``x - project(x - grad)``, in a form that does not round a small gradient away."""
        return jnp.clip(place.grad, place.x - self.upper, place.x - self.lower)

    def free(self, place: Place, reach: Any = 0) -> jax.Array:
        """Which variables no bound holds, even after ``reach`` times a step down the gradient."""
        ahead = place.x - reach * place.grad
        grad = place.grad
        return ~(((ahead <= self.lower) & (grad >= 0)) | ((ahead >= self.upper) & (grad <= 0)))

    def room(self, place: Place) -> jax.Array:
        """How far each variable can go down its gradient."""
        return jnp.where(place.grad > 0, place.x - self.lower, self.upper - place.x)

    def on_bounds(self, x: jax.Array, grad: jax.Array, other: "Box") -> jax.Array:
        """For each variable, the entry of ``other`` for the side that holds it."""
        is_low = (x <= self.lower) & (grad >= 0)
        return jnp.where(is_low, other.lower, other.upper)

    def first_history(self, size: int, place: Place) -> History:
        """The first step has length 1. A closed box tells the variables' scale, and so sets it."""
        free = self.free(place)
        norm = global_norm(jnp.where(free, place.grad, 0)).value
        diagonal = global_norm(jnp.where(free, self.upper - self.lower, 0)).value
        in_box = jnp.minimum(_FIRST_STEP * diagonal, jnp.maximum(norm, 1))
        length = jnp.where(jnp.isfinite(diagonal), in_box, 1)
        return empty_for(size, place.x)._replace(scale=length / norm)

    def direction(self, history: History, pair: Pair, here: Place) -> tuple[History, jax.Array]:
        """Store the pair, and give the next direction. It leads out of the box nowhere."""
        specs = specs_of((history, here.grad))
        return automatically(_direction, self, history, pair, here, specs=specs)

    def path(self, here: Place, direction: jax.Array, slope: jax.Array, noise: jax.Array) -> Path:
        """Along ``direction``, with each variable staying at its bound once it is there."""
        ends = jnp.where(direction > 0, self.upper, self.lower)
        arrivals = jnp.where(direction == 0, jnp.inf, (ends - here.x) / direction)
        first_bend = jnp.min(arrivals)
        last = jnp.max(jnp.where(direction == 0, 0, arrivals))

        def at(step: jax.Array) -> jax.Array:
            return jnp.where(step >= arrivals, ends, self.project(here.x + step * direction))

        def measure(step: jax.Array, there: Place) -> Point:
            s = there.x - here.x
            new_slope = _inner(there.grad, jnp.where(step < arrivals, direction, 0))
            predicted = _inner(here.grad, s)
            rise = _rise(there.loss - here.loss, (predicted + _inner(there.grad, s)) / 2, noise)
            # The lowest point may be a bend, where no slope is flat. Past one, a fall is enough.
            falls = rise < DECREASE * jnp.minimum(predicted, 0)
            is_good = (step >= first_bend) & falls & (new_slope >= 0) & jnp.isfinite(new_slope)
            rise = jnp.where(is_good, jnp.minimum(rise, 2 * DECREASE * step * slope), rise)
            return Point(step, rise, jnp.where(is_good, 0, new_slope))

        return Path(jnp.minimum(last, 1), at, measure)


Domain = Everywhere | Box


def first_pair(place: Place) -> Pair:
    """A pair that is not stored."""
    zero = jnp.zeros([], place.x.dtype)
    return Pair(jnp.zeros_like(place.x), change_between(place.grad, place.grad), zero)


def _rise(measured: jax.Array, from_slopes: jax.Array, noise: jax.Array) -> jax.Array:
    """Near a minimum the loss drowns in rounding long before the gradient does.

    There the slopes give the rise (the approximate Wolfe conditions of Hager and Zhang, 2005).
    """
    drowned = (jnp.abs(measured) <= noise) & (jnp.abs(from_slopes) <= 2 * noise)
    return jnp.where(drowned, from_slopes, measured)


def _direction(box: Box, history: History, pair: Pair, here: Place) -> tuple[History, jax.Array]:
    history = _stored(history, pair)
    free = box.free(here, _NEAR * history.scale)
    (x, _, grad) = here
    to_bound = jnp.clip(-history.scale * grad, box.lower - x, box.upper - x)
    direction = jnp.where(free, _two_loops(history, free, -grad), to_bound)
    leaves = ((x <= box.lower) & (direction < 0)) | ((x >= box.upper) & (direction > 0))
    return history, jnp.where(leaves, 0, direction)


def _stored(history: History, pair: Pair) -> History:
    capacity = len(history.steps)
    s = pair.s
    y = pair.change.y
    curvature, scale = _curvature_and_scale(s, jnp.where(s == 0, 0, y))
    store = (curvature > pair.min_curvature) & (scale > 0) & jnp.isfinite(scale + 1 / curvature)
    row = jnp.where(store, history.next_row, capacity)  # a write past the end is dropped
    return history._replace(
        steps=history.steps.at[row].set(s, mode="drop"),
        grad_changes=history.grad_changes.at[row].set(y, mode="drop"),
        curvatures=jnp.where(
            jnp.arange(capacity, dtype="i4") == row, curvature, history.curvatures
        ),
        scale=jnp.where(store, scale, history.scale),
        pairs=jnp.where(store, jnp.minimum(history.pairs + 1, capacity), history.pairs),
        next_row=jnp.where(store, (history.next_row + 1) % capacity, history.next_row),
    )


def _curvature_and_scale(s: jax.Array, y: jax.Array, unit: Any = None) -> tuple[jax.Array, ...]:
    """``s @ y`` and ``s @ y / (y @ y)``. ``unit * y`` is near 1 or ``s``, to stay in range."""
    unit = 1 / jnp.max(jnp.abs(y)) if unit is None else unit
    curvature = _inner(s, y)
    return curvature, unit * (unit * curvature / _inner(unit * y, unit * y))


def _two_loops(history: History, free: jax.Array, vector: jax.Array) -> jax.Array:
    """The inverse Hessian of the free variables, times ``vector``.

    Its first guess is the mean of the pairs' scales, which needs fewer evaluations than the latest.
    """
    capacity = len(history.steps)
    zero = jnp.zeros_like(history.scale)
    ages = jnp.arange(capacity, dtype="i4")

    def pair(age: jax.Array) -> tuple[jax.Array, ...]:
        row = (history.next_row - 1 - age) % capacity
        return history.steps[row], history.grad_changes[row], history.curvatures[row]

    def newest_first(age: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (q, weights, inverses, scales) = carry
        (s, y, whole) = pair(age)
        y = jnp.where(free, y, 0)
        curvature, scale = _curvature_and_scale(s, y, history.scale)
        serves = (curvature > _KEPT_CURVATURE * whole) & jnp.isfinite(scale)
        inverse = jnp.where(serves, 1 / curvature, 0)
        weight = inverse * _inner(s, q)
        is_own = ages == age
        notes = jnp.where(is_own, weight, weights), jnp.where(is_own, inverse, inverses)
        return q - weight * y, *notes, scales + jnp.where(serves, scale, 0)

    def oldest_first(i: jax.Array, q: jax.Array) -> jax.Array:
        age = history.pairs - 1 - i
        s, y, _ = pair(age)
        return q + (weights[age] - inverses[age] * _inner(y, q)) * jnp.where(free, s, 0)

    start = jnp.where(free, vector, 0), *[jnp.zeros_like(history.curvatures)] * 2, zero
    q, weights, inverses, scales = jax.lax.fori_loop(
        jnp.int32(0), history.pairs, newest_first, start
    )
    count = jnp.sum(inverses > 0, dtype=q.dtype)
    scale = jnp.where(count > 0, scales / count, history.scale)
    return jax.lax.fori_loop(jnp.int32(0), history.pairs, oldest_first, scale * q)


def _inner(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a * b) if a.size <= _SHORT else dot(a, b)


def read_bounds(bounds: Any, x0: PyTree) -> tuple[PyTree, PyTree]:
    """Two trees of arrays like ``x0``. Where their values are known, they are checked."""
    sides = _as_sides(bounds, x0)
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


def _as_sides(bounds: Any, x0: PyTree) -> Sequence[Any]:
    """``(lower, upper)``, from that or from one of SciPy's two forms."""
    if hasattr(bounds, "lb"):
        return [_in_shape(side, x0) for side in (bounds.lb, bounds.ub)]
    if not _is_sequence(bounds):
        raise ValueError(f"bounds must be {_FORMS}; got {type(bounds).__name__}")
    shape = _shape_of(x0)
    are_pairs = len(bounds) > 0 and all(map(_is_pair, bounds))
    fits = are_pairs and shape is not None and len(bounds) in (1, math.prod(shape))
    are_tuples = are_pairs and all(isinstance(x, tuple) for x in bounds)
    if fits and (len(bounds) != 2 or _are_meant_as_pairs(bounds)):
        return [_in_shape([pair[i] for pair in bounds], x0) for i in (0, 1)]
    if not fits and are_tuples and (isinstance(bounds, list) or jax.tree_util.all_leaves([x0])):
        found = "is a pytree" if shape is None else f"has {math.prod(shape)} variables"
        raise ValueError(f"bounds has {len(bounds)} pairs, but x0 {found}. Give {_FORMS}")
    if len(bounds) != 2:
        raise ValueError(f"bounds must be {_FORMS}; got {len(bounds)} entries")
    return bounds


def _are_meant_as_pairs(bounds: Any) -> bool:
    """Whether two pairs for two variables are one for each variable, or one for each side."""
    if isinstance(bounds, list) and all(isinstance(x, tuple) for x in bounds):
        return True
    if isinstance(bounds, tuple) and all(isinstance(x, list) for x in bounds):
        return False
    if isinstance(bounds, tuple | list) and not any(isinstance(x, tuple | list) for x in bounds):
        return False  # two arrays
    (a, b), (c, d) = bounds
    if not is_traced(a, b, c, d):
        by_variable = _numbers([a, c], -np.inf), _numbers([b, d], np.inf)
        by_side = _numbers([a, b], -np.inf), _numbers([c, d], np.inf)
        if has_no_room(*by_side).any() or np.array_equal(by_variable, by_side):
            return True
        if has_no_room(*by_variable).any():
            return False
    raise ValueError(
        f"these bounds are ambiguous for two variables. For a (min, max) of each, write "
        f"[({a}, {b}), ({c}, {d})]. For (lower, upper), write ([{a}, {b}], [{c}, {d}])"
    )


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
