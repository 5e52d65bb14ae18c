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

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._trees import Scalar
from optim_jax.lbfgs.vectors import dot
from optim_jax.transforms.clipping import global_norm

# `S @ y` is `S @ g - S @ previous g`, at no cost, unless `y` is this many times shorter than `g`.
_CANCELLATION = 16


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


def empty(capacity: int, size: int, dtype: jnp.dtype) -> History:
    """Room for ``capacity`` pairs of vectors of length ``size``."""
    return History(
        steps=jnp.zeros((capacity, size), dtype),
        grad_changes=jnp.zeros((capacity, size), dtype),
        inverse=jnp.zeros((capacity, capacity), dtype),
        curvatures=jnp.zeros(capacity, dtype),
        projections=jnp.zeros(capacity, dtype),
        scale=jnp.ones([], dtype),
        pairs=jnp.zeros([], jnp.int32),
        next_row=jnp.zeros([], jnp.int32),
    )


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
    history: History, s: jax.Array, y: jax.Array, grad: jax.Array, min_curvature: Scalar
) -> tuple[History, jax.Array]:
    """Store the pair if ``s @ y > min_curvature``, and return the direction for ``grad``.

    ``y`` must be ``grad`` less the gradient of the previous call, unless ``s`` is zero.
    """
    capacity = len(history.steps)
    curvature, y_norm = dot(s, y), global_norm(y).value
    store = (curvature > min_curvature) & jnp.isfinite(curvature) & jnp.isfinite(1 / curvature)

    # A write past the end is dropped. A `cond` or `where` around the history would copy it.
    row = jnp.where(store, history.next_row, capacity)
    steps = history.steps.at[row].set(s, mode="drop")
    grad_changes = history.grad_changes.at[row].set(y, mode="drop")
    pairs = jnp.where(store, jnp.minimum(history.pairs + 1, capacity), history.pairs)
    scale = jnp.where(store, curvature / y_norm / y_norm, history.scale)

    projections = dot(steps, grad)
    overlaps = jax.lax.cond(
        store & (_CANCELLATION * y_norm < global_norm(grad).value),
        lambda: dot(steps, y),
        lambda: projections - history.projections,
    )
    is_new = jnp.arange(capacity, dtype="i4") == row
    kept = jnp.where(is_new[:, None] | is_new, 0, history.inverse)
    column = jnp.where(is_new, 1, -dot(kept, overlaps)) / curvature
    inverse = jnp.where(is_new, column[:, None], kept)
    curvatures = jnp.where(is_new, curvature, history.curvatures)

    a = dot(inverse, projections)
    q = scale * (dot(a, grad_changes) - grad)
    direction = q - dot(dot(curvatures * a + dot(grad_changes, q), inverse), steps)

    next_row = jnp.where(store, (history.next_row + 1) % capacity, history.next_row)
    history = History(steps, grad_changes, inverse, curvatures, projections, scale, pairs, next_row)
    return history, direction
