"""The latest steps and gradient changes, and the direction that they give.

With the pairs as the rows of ``S`` and ``Y``, oldest first, and ``R`` the upper triangle of
``S @ Y.T``, each loop of the two-loop recursion is a triangular system in ``R``::

    a = inv(R) @ (S @ g)
    q = scale * (a @ Y - g)
    d = q - (diag(R) * a + Y @ q) @ inv(R) @ S

This is the compact form of Byrd, Nocedal and Schnabel (1994), left in factors. It reads ``S`` and
``Y`` twice each, as the usual form does, and does without ``Y @ Y.T``, whose rounding errors grow
with the square of the condition of ``Y``.

Rows never move: a new pair overwrites the oldest. ``inv(R)`` is kept in the order of the rows.
Dropping the oldest pair drops its row and column, and a new pair adds one column.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._branches import by_platform, rarely
from optim_jax._sharding import automatically, divided, mesh_of, specs_of
from optim_jax._trees import Scalar
from optim_jax.quasi_newton.vectors import dot, inner, largest

# `S @ y` is `S @ g - S @ previous g`, at no cost, unless `y` is this many times shorter than `g`.
_CANCELLATION = 16
_FEW_ROWS = 16  # up to this many, a weighted sum of rows is written out
_LONG_ROW = 2**14  # from this length, rows not yet in use are worth skipping
_ROW_LOOP_COST = 3  # of a row in a loop, against a row in a matrix product


class History(NamedTuple):
    """A ring of pairs. Rows not in use have zeros in ``inverse``, whatever they hold."""

    steps: jax.Array  # S
    grad_changes: jax.Array  # Y
    inverse: jax.Array  # inv(R)
    curvatures: jax.Array  # diag(R)
    projections: jax.Array  # S @ g, for the latest g
    scale: jax.Array  # the first guess at the inverse Hessian, a multiple of the identity
    pairs: jax.Array  # how many rows are in use
    next_row: jax.Array


class Change(NamedTuple):
    """The difference of two gradients, and its squared norm."""

    y: jax.Array
    squared: jax.Array


class Pair(NamedTuple):
    """The latest step of ``minimize``, and its change in the gradient.

    Attributes:
        min_curvature: What ``s @ y`` must exceed for the pair to be stored.
        expected_curvature: What the estimate predicted for ``s @ y``, or 0 if a bound bent ``s``.
    """

    s: jax.Array
    change: Change
    min_curvature: jax.Array
    expected_curvature: jax.Array


def curvature_and_scale(s: jax.Array, y: jax.Array, unit: Any = None) -> tuple[jax.Array, ...]:
    """``s @ y`` and ``s @ y / (y @ y)``. ``unit * y`` is near 1 or ``s``, to stay in range."""
    unit = 1 / jnp.max(jnp.abs(y)) if unit is None else unit
    curvature = inner(s, y)
    return curvature, unit * (unit * curvature / inner(unit * y, unit * y))


def change_between(before: jax.Array, after: jax.Array) -> Change:
    y = after - before
    return Change(y, dot(y, y))


def empty(capacity: int, size: int, dtype: jnp.dtype) -> History:
    """Room for ``capacity`` pairs of vectors of length ``size``."""
    return History(
        steps=jnp.zeros((capacity, size), dtype),
        # The other zero: the compiler would make two equal arrays by copying the first.
        grad_changes=jnp.full((capacity, size), -0.0, dtype),
        inverse=jnp.zeros((capacity, capacity), dtype),
        curvatures=jnp.zeros(capacity, dtype),
        projections=jnp.zeros(capacity, dtype),
        scale=jnp.ones([], dtype),
        pairs=jnp.zeros([], jnp.int32),
        next_row=jnp.zeros([], jnp.int32),
    )


def empty_for(capacity: int, vector: jax.Array) -> History:
    """As :func:`empty`, for vectors like this one. On a mesh its rows are divided up as well."""

    def rows(vector: jax.Array) -> tuple[jax.Array, ...]:
        return empty(capacity, vector.size, vector.dtype)[:2]

    steps, grad_changes = divided(rows, vector)
    return empty(capacity, 0, vector.dtype)._replace(steps=steps, grad_changes=grad_changes)


def from_pairs(
    capacity: int, steps: jax.Array, grad_changes: jax.Array, scale: jax.Array, grad: jax.Array
) -> History:
    """The history that holds these rows, oldest first, and whose latest gradient was ``grad``."""
    pairs, size = steps.shape
    history = empty(capacity, size, steps.dtype)._replace(scale=scale)
    if pairs == 0:
        return history
    overlaps = dot(steps, grad_changes.T)
    inverse = jax.scipy.linalg.solve_triangular(overlaps, jnp.eye(pairs, dtype=steps.dtype))
    return history._replace(
        steps=history.steps.at[:pairs].set(steps),
        grad_changes=history.grad_changes.at[:pairs].set(grad_changes),
        inverse=history.inverse.at[:pairs, :pairs].set(inverse),
        curvatures=history.curvatures.at[:pairs].set(jnp.diag(overlaps)),
        projections=history.projections.at[:pairs].set(dot(steps, grad)),
        pairs=jnp.int32(pairs),
        next_row=jnp.int32(pairs % capacity),
    )


def to_pairs(history: History) -> tuple[jax.Array, jax.Array]:
    """The rows of ``S`` and ``Y`` that are in use, oldest first. Not for use under ``jit``."""
    rows = (history.next_row + jnp.arange(-int(history.pairs), 0, dtype="i4")) % len(history.steps)
    return history.steps[rows], history.grad_changes[rows]


def forget(history: History, when: jax.Array, scale: Scalar) -> History:
    """Drop all pairs and start again from ``scale``, if ``when`` holds."""
    return history._replace(
        inverse=jnp.where(when, 0, history.inverse),
        scale=jnp.where(when, scale, history.scale),
        pairs=jnp.where(when, 0, history.pairs),
        next_row=jnp.where(when, 0, history.next_row),
    )


def advance(
    history: History,
    length: Scalar,
    along: jax.Array,
    change: Change,
    grad: jax.Array,
    min_curvature: Scalar,
) -> tuple[History, jax.Array]:
    """Store ``s = length * along`` and ``y`` if ``s @ y > min_curvature``; give the next direction.

    ``change`` holds ``y``: ``grad`` less the gradient of the previous call, unless ``s`` is zero.
    """
    arguments = history, length, along, change, grad, min_curvature
    return automatically(_advance, *arguments, specs=specs_of((history, grad)))


def _advance(
    history: History,
    length: Scalar,
    along: jax.Array,
    change: Change,
    grad: jax.Array,
    min_curvature: Scalar,
) -> tuple[History, jax.Array]:
    capacity = len(history.steps)
    y, y_squared = change
    curvature = length * dot(along, y)
    store = (curvature > min_curvature) & jnp.isfinite(curvature) & jnp.isfinite(1 / curvature)

    # A write past the end is dropped. A `cond` or `where` around the history would copy it.
    row = jnp.where(store, history.next_row, capacity)
    steps = history.steps.at[row].set(length * along, mode="drop")
    grad_changes = history.grad_changes.at[row].set(y, mode="drop")
    pairs = jnp.where(store, jnp.minimum(history.pairs + 1, capacity), history.pairs)

    def carefully() -> tuple[jax.Array, jax.Array]:
        tame = y / largest(y)  # products with it stay in range where `y @ y` does not
        return dot(steps, y), length * dot(along, tame) / dot(y, tame)

    projections = _project(steps, pairs, grad)
    in_range = jnp.isfinite(y_squared) & (y_squared > jnp.finfo(y.dtype).tiny ** 0.5)
    overlaps, scale = rarely(
        store & ~(in_range & (_CANCELLATION**2 * y_squared >= dot(grad, grad))),
        carefully,
        (projections - history.projections, curvature / y_squared),
    )
    scale = jnp.where(store, scale, history.scale)

    inverse = history.inverse.at[row].set(0, mode="drop")
    is_new = jnp.arange(capacity, dtype="i4") == row
    column = jnp.where(is_new, 1, -dot(inverse, overlaps)) / curvature
    inverse = inverse.at[:, row].set(column, mode="drop")
    curvatures = jnp.where(is_new, curvature, history.curvatures)

    a = dot(inverse, projections)
    q = _combine(grad_changes, pairs, scale * a, -scale, grad)
    b = dot(curvatures * a + _project(grad_changes, pairs, q), inverse)
    direction = _combine(steps, pairs, -b, 1, q)

    next_row = jnp.where(store, (history.next_row + 1) % capacity, history.next_row)
    history = History(steps, grad_changes, inverse, curvatures, projections, scale, pairs, next_row)
    return history, direction


def _project(rows: jax.Array, used: jax.Array, vector: jax.Array) -> jax.Array:
    """``rows @ vector``, of which only the first ``used`` entries matter."""

    def put(i: jax.Array, products: jax.Array) -> jax.Array:
        return products.at[i].set(dot(rows[i], vector))

    return _whole_or_by_row(
        rows, used, lambda: dot(rows, vector), put, lambda: jnp.zeros(len(rows), rows.dtype)
    )


def _combine(
    rows: jax.Array, used: jax.Array, weights: jax.Array, factor: Scalar, vector: jax.Array
) -> jax.Array:
    """``factor * vector + weights @ rows``, where all but the first ``used`` weights are zero."""

    def whole() -> jax.Array:
        if len(rows) > _FEW_ROWS or vector.size < _LONG_ROW:
            return factor * vector + dot(weights, rows)
        # Written out, the whole sum is one pass over memory.
        return sum((weights[i] * rows[i] for i in range(len(rows))), factor * vector)

    def add(i: jax.Array, partial: jax.Array) -> jax.Array:
        return partial + weights[i] * rows[i]

    return _whole_or_by_row(rows, used, whole, add, lambda: factor * vector)


def _whole_or_by_row(
    rows: jax.Array,
    used: jax.Array,
    whole: Callable[[], jax.Array],
    include: Callable[[jax.Array, jax.Array], jax.Array],
    start: Callable[[], jax.Array],
) -> jax.Array:
    """A product over all rows or, on one CPU, a loop over those in use while that is cheaper."""
    if rows.shape[1] < _LONG_ROW or mesh_of(rows) is not None:
        return whole()
    few = used <= len(rows) // _ROW_LOOP_COST
    turns = jnp.where(few, used, 0)  # under `vmap` both branches run

    def by_row() -> jax.Array:
        return jax.lax.fori_loop(jnp.int32(0), turns, include, start())

    return by_platform(lambda: jax.lax.cond(few, by_row, whole), whole)
