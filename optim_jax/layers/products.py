"""Matrix products, with derivatives whose operands lie as a CPU multiplies them best."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from optim_jax.layers.forms import WithDerivative, by_device, has_known_sizes, layer

# From this ratio of a matrix's sides on, storing the transpose of the narrow operand pays.
_LOPSIDED = 16
_MANY_ROWS = 512
_MANY_FEATURES = 128
_MANY_WEIGHTS = 2**20  # from which transposing the gradient costs more than any order gains


@layer
def linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """Compute ``x @ weight.T + bias``, as ``torch.nn.functional.linear`` does.

    Args:
        x: Any array with the input features along its last axis.
        weight: A matrix of outputs by inputs. For a Flax kernel, pass ``kernel.T``.
        bias: A vector to add to each row.

    Returns:
        ``x`` with the output features in place of the input features.

    >>> linear(jnp.ones((4, 7, 3)), jnp.ones((5, 3))).shape
    (4, 7, 5)
    """
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"weight must be a matrix of outputs by inputs, but has shape {weight.shape} for an "
            f"input of shape {x.shape}"
        )
    y = dot_general(x, weight.T, (((x.ndim - 1,), (0,)), ((), ())))
    return y if bias is None else y + bias.reshape((1,) * (y.ndim - 1) + bias.shape)


def dot_general(lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any, **options: Any) -> Any:
    """As ``jax.lax.dot_general``, and tuned if it sums over the axes at which the two meet."""
    (left, right), (batch, _) = dimension_numbers
    axes = len(left)
    meet = [*left, *right] == [*range(lhs.ndim - axes, lhs.ndim), *range(axes)]
    if len(batch) or not meet or not is_ordinary(lhs, rhs, **options):
        return jax.lax.dot_general(lhs, rhs, dimension_numbers, **options)
    if lhs.ndim <= rhs.ndim == 2 and _is_small(lhs, rhs):  # this is also quicker to trace
        return jax.lax.dot_general(lhs, rhs, dimension_numbers)
    return _tensordot(lhs, rhs, axes)


def _is_small(rows: jax.Array, matrix: jax.Array) -> bool:
    """Whether no order of the operands gains as much as transposing the gradient costs."""
    return math.prod(rows.shape[:-1]) < _MANY_ROWS or max(matrix.shape) < _MANY_FEATURES


def is_ordinary(lhs: jax.Array, rhs: jax.Array, **options: Any) -> bool:
    """Whether the operands are real numbers of one type, and no option asks for anything."""
    is_real = lhs.dtype == rhs.dtype and jnp.issubdtype(lhs.dtype, jnp.floating)
    has_elements = has_known_sizes((lhs, rhs)) and lhs.size > 0 and rhs.size > 0
    return is_real and has_elements and all(x is None for x in options.values())


@partial(jax.jit, static_argnums=2)
def _tensordot(lhs: jax.Array, rhs: jax.Array, axes: int) -> jax.Array:
    def flat(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        # With more axes than two, XLA copies both operands of the weights' gradient.
        inner = math.prod(rhs.shape[:axes])
        y = matmul(lhs.reshape(-1, inner), rhs.reshape(inner, -1))
        return y.reshape(lhs.shape[: lhs.ndim - axes] + rhs.shape[axes:])

    sums = tuple(range(lhs.ndim - axes, lhs.ndim)), tuple(range(axes))
    plain = partial(jax.lax.dot_general, dimension_numbers=(sums, ((), ())))
    return by_device(plain, lhs, rhs, cpu=flat)


@WithDerivative
def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """``a @ b`` on a CPU, for two matrices or two equal stacks of them."""
    return a @ b


@partial(matmul.defjvp, symbolic_zeros=True)
def _matmul_jvp(primals: tuple[jax.Array, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    (a, b) = primals
    (da, db) = tangents
    terms = [] if isinstance(da, SymbolicZero) else [da @ b]
    if not isinstance(db, SymbolicZero):
        terms.append(times_tangent(a, db))
    return matmul(a, b), sum(terms[1:], terms[0])


def times_tangent(a: jax.Array, db: jax.Array) -> jax.Array:
    """``a @ db``, written so that its transpose, ``a.T @ gradient``, is fast on a CPU.

    That product is fastest with the narrower of ``a`` and the gradient on the left. XLA's fast
    kernel also needs that one stored transposed, which pays for a stack or beside a far wider
    operand. The barriers keep XLA from undoing either.
    """
    barrier: Callable[[jax.Array], jax.Array] = jax.lax.optimization_barrier
    narrow, wide = sorted(db.shape[-2:])
    if a.ndim == 2 and (_is_small(a, db) or narrow == wide or db.size >= _MANY_WEIGHTS):
        return a @ db
    stores = a.ndim > 2 or wide >= _LOPSIDED * narrow
    if db.shape[-2] == narrow:
        return (barrier(a.mT).mT if stores else a) @ barrier(db)
    transposed = barrier(db.mT)
    return barrier(transposed @ a.mT).mT if stores else a @ transposed.mT
