"""Products, distances, systems of equations and Fourier transforms."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import layers
from optim_jax.layers.products import dot_general
from optim_jax.pytorch.operations.reductions import norm
from optim_jax.pytorch.operations.registry import lowering

Array = jax.Array


@lowering("linear")
def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    if weight.ndim == 2 and (bias is None or bias.ndim <= 1):
        return layers.linear(x, weight, bias)
    return x @ weight.T + (0 if bias is None else bias)


@lowering("matmul", "mm", "bmm", "mv", "dot")
def matmul(a: Array, b: Array) -> Array:
    if a.ndim < 2 or b.ndim != 2:
        return a @ b
    return dot_general(a, b, (((a.ndim - 1,), (0,)), ((), ())))


@lowering("addmm", "baddbmm", "addmv")
def addmm(term: Array, a: Array, b: Array, *, beta: Any, alpha: Any) -> Array:
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    if beta == 0:  # the term is not read, and may hold anything
        return product
    return product + (term if beta == 1 else term * beta)


@lowering("addbmm")
def addbmm(term: Array, a: Array, b: Array, **factors: Any) -> Array:
    return addmm(term, jnp.concatenate(a, axis=1), jnp.concatenate(b), **factors)


@lowering("einsum")
def einsum(equation: str, operands: Sequence[Array], **_: Any) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *operands)


@lowering("bilinear")
def bilinear(a: Array, b: Array, weight: Array, bias: Array | None) -> Array:
    y = jnp.einsum("...i,oij,...j->...o", a, weight, b)
    return y if bias is None else y + bias


@lowering("dist", promotes=True)
def dist(a: Array, b: Array, order: float) -> Array:
    return norm(a - b, order)


@lowering("cdist", "_cdist_forward", promotes=True)
def cdist(a: Array, b: Array, order: float, _: Any) -> Array:
    return norm(a[..., :, None, :] - b[..., None, :, :], order, -1)


@lowering("pdist", "_pdist_forward", promotes=True)
def pdist(x: Array, order: float) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return norm(x[first] - x[second], order, -1)


lowering("linalg_inv")(jnp.linalg.inv)
lowering("linalg_det")(lambda x: jnp.linalg.det(x) if x.size else jnp.ones(x.shape[:-2]))
lowering("linalg_slogdet")(jnp.linalg.slogdet)
lowering("linalg_matrix_exp")(jax.scipy.linalg.expm)
lowering("linalg_svdvals")(lambda x, **_: jnp.linalg.svdvals(x))


@lowering("logdet")
def logdet(x: Array) -> Array:
    sign, magnitude = jnp.linalg.slogdet(x)
    return jnp.where(sign < 0, jnp.nan, magnitude)


@lowering("linalg_eigvalsh")
def eigvalsh(x: Array, triangle: str) -> Array:
    return jnp.linalg.eigvalsh(_from_triangle(x, triangle.upper() == "U"))


@lowering("linalg_cholesky")
def cholesky(x: Array, *, upper: bool) -> Array:
    return jnp.linalg.cholesky(_from_triangle(x, upper), upper=upper)


def _from_triangle(x: Array, upper: bool) -> Array:
    """The Hermitian matrix of one triangle, though the gradient is that of the whole."""
    half = jnp.triu(x, 1) if upper else jnp.tril(x, -1)
    whole = half + half.mT.conj() + x * jnp.eye(x.shape[-1], dtype=x.dtype)
    return x + jax.lax.stop_gradient(whole - x)


@lowering("linalg_solve")
def solve(a: Array, b: Array, *, left: bool) -> Array:
    if not left:
        return jnp.linalg.solve(a.mT, b.mT).mT
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    return jnp.linalg.solve(a, b[..., None] if is_vector else b)


@lowering("linalg_solve_triangular")
def solve_triangular(a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool) -> Array:
    leading = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, leading + x.shape[-2:]) for x in (a, b))
    options = {"left_side": left, "lower": not upper, "unit_diagonal": unitriangular}
    return jax.lax.linalg.triangular_solve(a, b, **options)


# PyTorch's numbers for no division, one by the root of the size, and one by the size.
_FORWARD = ("backward", "ortho", "forward")
_INVERSE = ("forward", "ortho", "backward")


@lowering("_fft_r2c")
def fft_of_real(x: Array, dims: Sequence[int], division: int, is_one_sided: bool) -> Array:
    transform = jnp.fft.rfftn if is_one_sided else jnp.fft.fftn
    return transform(x, axes=dims, norm=_FORWARD[division])


@lowering("_fft_c2c")
def fft(x: Array, dims: Sequence[int], division: int, is_forward: bool) -> Array:
    if is_forward:
        return jnp.fft.fftn(x, axes=dims, norm=_FORWARD[division])
    return jnp.fft.ifftn(x, axes=dims, norm=_INVERSE[division])


@lowering("_fft_c2r")
def fft_to_real(x: Array, dims: Sequence[int], division: int, last_size: int) -> Array:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), last_size]
    return jnp.fft.irfftn(x, sizes, dims, _INVERSE[division])
