"""Eigenvectors and QR for a stack of square matrices, in forms that are safe inside a step.

On a CPU, JAX calls LAPACK, which has two traps. Its kernels for a batch wait for the thread pool on
which they run, so as many of them at once as there are cores hang for ever. It therefore gets one
matrix at a time. And after a call it slows XLA's next steps, by more than it saves on a small QR.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from optim_jax._branches import by_platform

_PANEL = 16
_LARGE = 768  # the side from which LAPACK's QR is worth calling


def eigenvectors(x: jax.Array) -> jax.Array:
    """Those of symmetric matrices as columns, the largest eigenvalue's first."""

    def one(x: jax.Array) -> jax.Array:
        vectors = jnp.linalg.eigh(x)[1][:, ::-1]
        return jnp.where(jnp.isfinite(vectors).all(), vectors, jnp.eye(len(x), dtype=x.dtype))

    return _for_each(one, x)


def orthonormalize(x: jax.Array) -> jax.Array:
    """The Q of the QR decomposition, up to each column's sign. No entry of ``x`` may be huge."""
    if x.shape[-1] >= _LARGE:
        return _for_each(lambda x: jnp.linalg.qr(x)[0], x)
    return by_platform(lambda: jax.vmap(_householder)(x), lambda: jnp.linalg.qr(x)[0])


def _for_each(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return by_platform(lambda: jax.lax.map(sequential_vmap(fn), x), lambda: jax.vmap(fn)(x))


def _householder(x: jax.Array) -> jax.Array:
    """Reflect a panel of columns one by one, and then all the rest with two matrix products."""
    n = len(x)
    places = jnp.arange(n)
    info = jnp.finfo(x.dtype)

    def panel(number: jax.Array, rows: jax.Array) -> jax.Array:
        first = number * _PANEL

        def reflect(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            own, v, w = carry  # the reflections so far are I - w.T @ v
            column = jnp.where(places >= first + i, own[i], 0)
            square = jnp.sum(column**2)
            head = column[jnp.minimum(first + i, n - 1)]
            norm = jnp.where(head < 0, -1, 1).astype(x.dtype) * jnp.sqrt(square)
            normal = jnp.where(places == first + i, head + norm, column)
            scale = jax.lax.rsqrt(square + head * norm)  # to a length of the root of 2
            normal = jnp.where(square > info.tiny / info.eps, normal * scale, 0)
            own -= jnp.sum(own * normal, 1, keepdims=True) * normal
            reflected = normal - jnp.sum(jnp.sum(v * normal, 1, keepdims=True) * w, 0)
            return own, v.at[i].set(normal), w.at[i].set(reflected)

        own = jax.lax.dynamic_slice_in_dim(rows, n + first, _PANEL)
        _, v, w = jax.lax.fori_loop(0, _PANEL, reflect, (own, 0 * own, 0 * own))
        return rows - jnp.matmul(jnp.matmul(rows, w.T), v)

    # Both Q's rows and x's columns are multiplied by the reflections from the right.
    rows = jnp.concatenate([jnp.eye(n, dtype=x.dtype), jnp.pad(x.T, [(0, -n % _PANEL), (0, 0)])])
    return jax.lax.fori_loop(0, -(-n // _PANEL), panel, rows)[:n]
