"""Where ``minimize`` may go, and how it chooses a direction and a path there.

In a box it follows the two-metric projection method (Bertsekas, 1982). A variable that its gradient
presses against a bound is held there. The others get the L-BFGS direction from their own entries of
the pairs, and the search runs along the path that the box bends. Many bounds can so be met or left
in one step, with no loop over variables and no matrix to factor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._sharding import automatically, specs_of
from optim_jax.lbfgs.history import Change, History, advance, change_between, empty_for
from optim_jax.lbfgs.line_search import DECREASE, Point
from optim_jax.lbfgs.vectors import dot
from optim_jax.transforms.clipping import global_norm

_NEAR = 0.3  # a variable is held if this share of a plain gradient step would take it to its bound
_KEPT_CURVATURE = 0.1  # a pair serves if the free variables have this share of its curvature
_FIRST_STEP = 0.25  # of the diagonal of a closed box
_SHORT = 256  # under vmap, products of vectors up to this length are faster as plain sums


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
        ahead, grad = place.x - reach * place.grad, place.grad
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
        first_bend, last = jnp.min(arrivals), jnp.max(jnp.where(direction == 0, 0, arrivals))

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
    free, (x, _, grad) = box.free(here, _NEAR * history.scale), here
    to_bound = jnp.clip(-history.scale * grad, box.lower - x, box.upper - x)
    direction = jnp.where(free, _two_loops(history, free, -grad), to_bound)
    leaves = ((x <= box.lower) & (direction < 0)) | ((x >= box.upper) & (direction > 0))
    return history, jnp.where(leaves, 0, direction)


def _stored(history: History, pair: Pair) -> History:
    capacity, s, y = len(history.steps), pair.s, pair.change.y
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
    capacity, zero = len(history.steps), jnp.zeros_like(history.scale)
    ages = jnp.arange(capacity, dtype="i4")

    def pair(age: jax.Array) -> tuple[jax.Array, ...]:
        row = (history.next_row - 1 - age) % capacity
        return history.steps[row], history.grad_changes[row], history.curvatures[row]

    def newest_first(age: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (q, weights, inverses, scales), (s, y, whole) = carry, pair(age)
        curvature, scale = _curvature_and_scale(s, y := jnp.where(free, y, 0), history.scale)
        serves = (curvature > _KEPT_CURVATURE * whole) & jnp.isfinite(scale)
        inverse = jnp.where(serves, 1 / curvature, 0)
        weight, is_own = inverse * _inner(s, q), ages == age
        notes = jnp.where(is_own, weight, weights), jnp.where(is_own, inverse, inverses)
        return q - weight * y, *notes, scales + jnp.where(serves, scale, 0)

    def oldest_first(i: jax.Array, q: jax.Array) -> jax.Array:
        s, y, _ = pair(age := history.pairs - 1 - i)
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
