"""Where ``minimize`` may go, and how it chooses a direction and a path there.

In a box it follows the two-metric projection method (Bertsekas, 1982). A variable that its gradient
presses against a bound is held there. The others get the quasi-Newton direction from their own
entries of the pairs, and the search runs along the path that the box bends. Many bounds can so be
met or left in one step, with no loop over variables and no matrix to factor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._sharding import automatically, specs_of
from optim_jax.quasi_newton import dense
from optim_jax.quasi_newton.dense import Dense
from optim_jax.quasi_newton.history import (
    History,
    Pair,
    advance,
    change_between,
    curvature_and_scale,
)
from optim_jax.quasi_newton.line_search import DECREASE, Point
from optim_jax.quasi_newton.vectors import dot, inner
from optim_jax.transforms.clipping import global_norm

Curvature = History | Dense
_NEAR = 0.3  # a variable is held if this share of a plain gradient step would take it to its bound
_KEPT_CURVATURE = 0.1  # a pair serves if the free variables have this share of its curvature
_FIRST_STEP = 0.25  # of the diagonal of a closed box


class Place(NamedTuple):
    x: jax.Array
    loss: jax.Array
    grad: jax.Array


class Path(NamedTuple):
    """The points that a line search tries.

    Attributes:
        first: The first step length to try.
        straight: The step length up to which no bound bends it.
        at: From a step length to the point.
        measure: From a step length and what is there to the ``Point`` for the search.
    """

    first: jax.Array
    straight: jax.Array | float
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

    def first_scale(self, place: Place) -> jax.Array:
        """The first trial step has length 1, whatever the scale of the loss."""
        return 1 / global_norm(place.grad).value

    def direction(self, known: Curvature, pair: Pair, here: Place) -> tuple[Curvature, jax.Array]:
        if isinstance(known, Dense):
            return dense.advance(known, pair, here.grad, self.free(here))
        return advance(known, 1, pair.s, pair.change, here.grad, pair.min_curvature)

    def path(self, here: Place, direction: jax.Array, slope: jax.Array, noise: jax.Array) -> Path:
        def measure(step: jax.Array, there: Place) -> Point:
            new_slope = dot(there.grad, direction)
            rise = rise_of(there.loss - here.loss, step * (slope + new_slope) / 2, noise)
            return Point(step, rise, new_slope)

        return Path(jnp.ones_like(slope), jnp.inf, lambda step: here.x + step * direction, measure)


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

    def first_scale(self, place: Place) -> jax.Array:
        """The first step has length 1. A closed box tells the variables' scale, and so sets it."""
        free = self.free(place)
        norm = global_norm(jnp.where(free, place.grad, 0)).value
        diagonal = global_norm(jnp.where(free, self.upper - self.lower, 0)).value
        in_box = jnp.minimum(_FIRST_STEP * diagonal, jnp.maximum(norm, 1))
        length = jnp.where(jnp.isfinite(diagonal), in_box, 1)
        return length / norm

    def direction(self, known: Curvature, pair: Pair, here: Place) -> tuple[Curvature, jax.Array]:
        """Store the pair, and give the next direction. It leads out of the box nowhere."""
        specs = specs_of((known, here.grad))
        return automatically(_direction, self, known, pair, here, specs=specs)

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
            new_slope = inner(there.grad, jnp.where(step < arrivals, direction, 0))
            predicted = inner(here.grad, s)
            rise = rise_of(there.loss - here.loss, (predicted + inner(there.grad, s)) / 2, noise)
            # The lowest point may be a bend, where no slope is flat. Past one, a fall is enough.
            falls = rise < DECREASE * jnp.minimum(predicted, 0)
            is_good = (step >= first_bend) & falls & (new_slope >= 0) & jnp.isfinite(new_slope)
            rise = jnp.where(is_good, jnp.minimum(rise, 2 * DECREASE * step * slope), rise)
            return Point(step, rise, jnp.where(is_good, 0, new_slope))

        return Path(jnp.minimum(last, 1), first_bend, at, measure)


Domain = Everywhere | Box


def first_pair(place: Place) -> Pair:
    """A pair that is not stored."""
    zero = jnp.zeros([], place.x.dtype)
    return Pair(jnp.zeros_like(place.x), change_between(place.grad, place.grad), zero, zero)


def rise_of(measured: jax.Array, from_slopes: jax.Array, noise: jax.Array) -> jax.Array:
    """Near a minimum the loss drowns in rounding long before the gradient does.

    There the slopes give the rise (the approximate Wolfe conditions of Hager and Zhang, 2005).
    """
    drowned = (jnp.abs(measured) <= noise) & (jnp.abs(from_slopes) <= 2 * noise)
    return jnp.where(drowned, from_slopes, measured)


def _direction(box: Box, known: Curvature, pair: Pair, here: Place) -> tuple[Curvature, jax.Array]:
    (x, _, grad) = here
    if isinstance(known, Dense):
        free = box.free(here, _NEAR * known.scale)
        known, own = dense.advance(known, pair, grad, free)
    else:
        known = _stored(known, pair)
        free = box.free(here, _NEAR * known.scale)
        own = _two_loops(known, free, -grad)
    to_bound = jnp.clip(-known.scale * grad, box.lower - x, box.upper - x)
    direction = jnp.where(free, own, to_bound)
    leaves = ((x <= box.lower) & (direction < 0)) | ((x >= box.upper) & (direction > 0))
    direction = jnp.where(leaves, 0, direction)
    if isinstance(known, Dense):
        known = known._replace(is_followed=jnp.all(direction == own))
    return known, direction


def _stored(history: History, pair: Pair) -> History:
    capacity = len(history.steps)
    s = pair.s
    y = pair.change.y
    curvature, scale = curvature_and_scale(s, jnp.where(s == 0, 0, y))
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
        curvature, scale = curvature_and_scale(s, y, history.scale)
        serves = (curvature > _KEPT_CURVATURE * whole) & jnp.isfinite(scale)
        inverse = jnp.where(serves, 1 / curvature, 0)
        weight = inverse * inner(s, q)
        is_own = ages == age
        notes = jnp.where(is_own, weight, weights), jnp.where(is_own, inverse, inverses)
        return q - weight * y, *notes, scales + jnp.where(serves, scale, 0)

    def oldest_first(i: jax.Array, q: jax.Array) -> jax.Array:
        age = history.pairs - 1 - i
        s, y, _ = pair(age)
        return q + (weights[age] - inverses[age] * inner(y, q)) * jnp.where(free, s, 0)

    start = jnp.where(free, vector, 0), *[jnp.zeros_like(history.curvatures)] * 2, zero
    q, weights, inverses, scales = jax.lax.fori_loop(
        jnp.int32(0), history.pairs, newest_first, start
    )
    count = jnp.sum(inverses > 0, dtype=q.dtype)
    scale = jnp.where(count > 0, scales / count, history.scale)
    return jax.lax.fori_loop(jnp.int32(0), history.pairs, oldest_first, scale * q)
