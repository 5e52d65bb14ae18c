"""Linear least squares by orthogonal factors, which do not square the condition number.

A matrix is given by its columns, as the rows of an array. For a few columns, modified Gram-Schmidt
is written out here, and so works on a whole batch at once under ``vmap``. With the right-hand side
as one more column, it is as stable as Householder's method (Björck, 1967). More columns go to
LAPACK or cuSOLVER.
"""

from functools import partial

import jax
import jax.numpy as jnp

from optim_jax._sharding import automatically
from optim_jax.quasi_newton.vectors import dot

_FEW = 16
_ROUNDINGS = 32  # by which a column may miss the others' span, and still count as lying in it


def rank_tolerance(x: jax.Array) -> float:
    """The singular value below which columns of length 1 count as dependent."""
    return _ROUNDINGS * float(jnp.finfo(x.dtype).eps)


def normalized(columns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The columns with length 1, or 0 if they are zero, and the lengths that they had."""
    top = jax.lax.stop_gradient(jnp.max(jnp.abs(columns), -1, keepdims=True))
    is_zero = top == 0
    tame = columns / jnp.where(is_zero, 1, top)  # whose squares stay in range
    length = jnp.sqrt(jnp.where(is_zero, 1, _squares(tame)[..., None]))
    return tame / length, (top * length)[..., 0]


def compressed(columns: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A square ``A`` and a ``b`` with the same least-squares problem, for columns of length 1.

    What lies below the rank's tolerance is dropped from both, so that no step follows rounding.
    """
    n = len(columns)
    tolerance = rank_tolerance(columns)
    both = jnp.concatenate([columns, right[None]])
    if n > _FEW:
        r = jnp.linalg.qr(both.T, mode="r")[:n]
        u, values, vt = jnp.linalg.svd(r[:, :n], full_matrices=False)
        counts = values > tolerance * values[0]
        return jnp.where(counts, vt.T * values, 0), jnp.where(counts, dot(r[:, n], u), 0)

    def project_out_the_longest(both: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        squares = _squares(both)[:n]
        longest = jnp.argmax(squares)
        square = jnp.max(squares)
        unit = both[longest] * jnp.where(square > tolerance**2, jax.lax.rsqrt(square), 0)
        row = dot(both, unit)
        return both - row[:, None] * unit, row

    rows = jax.lax.scan(project_out_the_longest, both, length=n)[1]
    return rows[:, :n].T, rows[:, n]


def damped(columns: jax.Array, right: jax.Array, damping: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The ``z`` with the least ``|A z + right|**2 + |damping * z|**2``, and a matrix ``T``.

    ``T.T @ T`` is the inverse of ``A.T @ A + diag(damping**2)``.
    """
    (n, m) = columns.shape
    below = jnp.eye(n + 1, n, dtype=columns.dtype) * damping
    both = jnp.concatenate([jnp.concatenate([columns, right[None]]), below], 1)
    if n > _FEW:
        r = jnp.linalg.qr(both.T, mode="r")
        solve = partial(jax.scipy.linalg.solve_triangular, r[:n, :n])
        return -solve(r[:n, n]), solve(jnp.eye(n, dtype=r.dtype)).T

    def project_out(both: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        unit = both[i] * jax.lax.rsqrt(_squares(both[i]))
        return both - dot(both, unit)[:, None] * unit, unit[m:]

    # The damping's rows record how each column was combined from the first ones.
    both, units = jax.lax.scan(project_out, both, jnp.arange(n))
    return both[n, m:] / damping, units / damping


def _squares(rows: jax.Array) -> jax.Array:
    """Each row's squared length. On a CPU, many short products are faster than as many sums."""
    return automatically(partial(jnp.vecdot, precision=jax.lax.Precision.HIGHEST), rows, rows)
