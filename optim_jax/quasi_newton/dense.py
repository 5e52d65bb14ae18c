"""A dense estimate of the inverse Hessian, and its update by BFGS or by self-scaled Broyden.

For a step ``s`` that changed the gradient by ``y``, the matrix ``H`` becomes::

    v = sqrt(y @ Hy) * (s / (y @ s) - Hy / (y @ Hy))
    H = (H - outer(Hy, Hy) / (y @ Hy) + phi * outer(v, v)) / tau + outer(s, s) / (y @ s)

BFGS has ``tau = phi = 1``. Self-scaled Broyden chooses both anew for each step, as Urbán, Stefanou
and Pons do (doi:10.1016/j.jcp.2024.113656). An iteration reads the matrix once for ``Hy`` and
``Hg``, and passes over it once more to update it in place.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._branches import by_platform
from optim_jax._sharding import automatically, divided, like, specs_of
from optim_jax.quasi_newton.history import Pair, curvature_and_scale
from optim_jax.quasi_newton.vectors import dot, require_memory

_MEMORY = 0.8  # of the running mean of the best step lengths


class Dense(NamedTuple):
    """The matrix, and what its next update must know. It stands where L-BFGS has its history."""

    matrix: jax.Array
    scale: jax.Array  # without pairs, this multiple of the identity is used in place of the matrix
    pairs: jax.Array  # how many it has learned from since it was last given up
    length: jax.Array  # the step length that the next line search tries first
    is_self_scaled: jax.Array
    free: jax.Array  # the variables that the latest direction was for
    is_followed: jax.Array  # whether no bound has changed that direction


def require_room(vector: jax.Array, method: str) -> None:
    """Refuse a matrix for this vector if it cannot be held twice, as the old and the new one."""
    require_memory(
        2 * vector.size**2 * vector.dtype.itemsize,
        f"{method} on {vector.size:,} parameters",
        "Use L-BFGS, which keeps only a few vectors",
    )


def identity_for(vector: jax.Array) -> jax.Array:
    """The matrix that knows nothing yet. On a mesh it is divided among the devices."""
    return divided(lambda x: jnp.diag(like(jnp.ones_like(x), x)), vector)


def from_matrix(matrix: jax.Array, x: jax.Array, is_known: Any, is_self_scaled: Any) -> Dense:
    """Start from a symmetric ``matrix`` if it ``is_known``, and otherwise down the gradient."""
    return Dense(
        matrix=matrix,
        scale=jnp.ones([], matrix.dtype),
        pairs=jnp.asarray(is_known, jnp.int32),
        length=jnp.ones([], matrix.dtype),
        is_self_scaled=jnp.asarray(is_self_scaled, bool),
        free=jnp.ones_like(x, bool),
        is_followed=jnp.bool_(True),
    )


def rescaled(matrix: jax.Array, units: jax.Array, least: Any = 0) -> jax.Array:
    """The matrix for the variables ``x / units``, with its diagonal raised to ``least``."""

    def change(matrix: jax.Array, units: jax.Array, least: Any) -> jax.Array:
        matrix = matrix / units[:, None] / units
        is_raised = _on_diagonal(jnp.broadcast_to(least > 0, units.shape))
        return jnp.where(is_raised, jnp.maximum(matrix, least), matrix)

    return automatically(change, matrix, units, least, specs=specs_of(matrix))


def advance(dense: Dense, pair: Pair, grad: jax.Array, free: jax.Array) -> tuple[Dense, jax.Array]:
    """Learn from the pair, and give the next direction for the ``free`` variables."""
    return automatically(_advance, dense, pair, grad, free, specs=specs_of((dense, grad)))


def _advance(dense: Dense, pair: Pair, grad: jax.Array, free: jax.Array) -> tuple[Dense, jax.Array]:
    s = jnp.where(dense.free, pair.s, 0)
    y = jnp.where(dense.free, pair.change.y, 0)
    g = jnp.where(free, grad, 0)
    curvature, scale = curvature_and_scale(s, y)
    is_curved = (curvature > pair.min_curvature) & (scale > 0) & jnp.isfinite(scale + 1 / curvature)
    is_first = dense.pairs == 0
    scale = jnp.where(is_curved, scale, dense.scale)
    # The updates soon shrink an estimate that is too large, but are slow to enlarge one.
    first = jnp.maximum(scale, dense.scale)

    # A variable that a bound held keeps only its diagonal entry. The block of the others then
    # learns the inverse of their own Hessian, and the whole stays positive definite.
    kept = dense.free & ~is_first
    diagonal = jnp.where(is_first, first, jnp.diagonal(dense.matrix))
    both = jnp.stack([y, g])
    hy, hg = jnp.where(kept, _times(jnp.where(kept, both, 0), dense.matrix), diagonal * both)

    bent = dot(y, hy)
    b = jnp.where(is_first, dense.scale / first, 1) * pair.expected_curvature / curvature
    is_scaled = dense.is_self_scaled & dense.is_followed & (b > 0)
    tau, phi = jnp.where(is_scaled, _self_scaling(b, bent / curvature, dense.free.sum()), 1)
    v = jnp.sqrt(bent) * (s / curvature - hy / bent)
    terms = jnp.stack(
        [hy / jnp.sqrt(bent * tau), v * jnp.sqrt(abs(phi) / tau), s / jnp.sqrt(curvature)]
    )
    learns = is_curved & jnp.isfinite(jnp.sum(terms**2) + jnp.max(diagonal) / tau)
    terms = jnp.where(learns, terms, 0)
    signed = terms * jnp.array([-1, jnp.where(phi < 0, -1, 1), 1], terms.dtype)[:, None]
    growth = jnp.where(learns & dense.free, 1 / tau, 1)

    # Each term is symmetric to the last bit. Nothing would correct an error that is not, and the
    # divisions by tau would magnify it. A matrix that was given up lasts until it is replaced.
    stays = kept | (is_first & ~learns)
    rest = jnp.where(_on_diagonal(~stays), diagonal, 0)
    matrix = growth * jnp.where(stays[:, None] & stays, dense.matrix, rest)
    for left, right in zip(signed, terms, strict=True):
        matrix += left[:, None] * right
    direction = jnp.where(free, -(growth * hg + dot(dot(terms, g), signed)), 0)
    pairs = dense.pairs + learns.astype(jnp.int32)
    # Self-scaling keeps the matrix on the large side, so that a whole step is mostly refused. On a
    # quadratic, the best length of the latest step would have been b.
    length = dense.length**_MEMORY * jnp.clip(b, 0.1, 4) ** (1 - _MEMORY)
    length = jnp.where(is_scaled & learns, jnp.minimum(length, 1), dense.length)
    length = jnp.where(is_first, 1, length)
    dense = dense._replace(matrix=matrix, scale=scale, pairs=pairs, length=length, free=free)
    return dense, direction


def _times(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """``rows @ matrix`` for a symmetric matrix. For a product, a GPU would pad a copy of that."""
    return by_platform(
        lambda: dot(rows, matrix), lambda: jnp.stack([jnp.sum(matrix * row, 1) for row in rows])
    )


def _on_diagonal(flags: jax.Array) -> jax.Array:
    """As ``jnp.diag``. XLA would make a constant identity before the loop, and keep it."""
    places = jnp.arange(flags.size, dtype=jnp.int32)
    return jnp.where(flags, places, -1)[:, None] == places


def _self_scaling(b: jax.Array, h: jax.Array, size: jax.Array) -> jax.Array:
    """``tau`` and ``phi``, for ``b = s @ inv(H) @ s / (y @ s)`` and ``h = y @ H @ y / (y @ s)``."""
    a = jnp.maximum(b * h - 1, jnp.finfo(b.dtype).eps)
    rho = jnp.minimum(1, h * (1 - jnp.sqrt(a / (1 + a))))
    theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
    sigma = 1 + theta * a
    root = jnp.abs(sigma) ** (-1 / jnp.maximum(size - 1, 1).astype(b.dtype))
    share = jnp.minimum(1, 1 / b)
    tau = jnp.where(
        theta <= 0, jnp.minimum(share * root, sigma), share * jnp.minimum(root, 1 / theta)
    )
    return jnp.stack([tau, (1 - theta) / sigma])
