"""Convolution over time and the max over it, computed once for each distinct word.

A window's score is a sum of one term for each of its positions, and a term depends only on the
word and its offset in the window. So one matrix product over the batch's distinct words gives
every term, and the scores are sums of its rows. In natural text that is several times less
arithmetic than a product over all windows.
"""

import jax
import jax.numpy as jnp

from optim_jax.models.packing import CHUNK, Packed


def convolve_and_pool(features: jax.Array, kernel: jax.Array, packed: Packed) -> jax.Array:
    """Each row's highest score for each filter, without the bias.

    ``features`` has a row for each of ``packed.words``, and ``kernel`` the shape
    ``(width, features, filters)``. Of tied windows the first gets the gradient, as in Torch.
    """
    return _pool([features @ tap for tap in kernel], packed)


def _rows(table: jax.Array, index: jax.Array) -> jax.Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _chunk_scores(terms: list[jax.Array], packed: Packed) -> list[jax.Array]:
    """For each place in a chunk, the scores there. Unrolled, so that XLA fuses what follows."""
    scores = []
    for place in range(CHUNK):
        # A place past the chunk's last real window repeats that window, which changes no max.
        start = jnp.clip(packed.counts - 1, 0, place)[:, None]
        words = jnp.take_along_axis(packed.chunks, start + jnp.arange(len(terms)), axis=1)
        first, *rest = (_rows(term, words[:, offset]) for offset, term in enumerate(terms))
        scores.append(sum(rest, first))
    return scores


def _row_max(chunk_max: jax.Array, packed: Packed) -> jax.Array:
    rows = len(packed.lengths)
    owners = jnp.where(packed.counts > 0, packed.owners, rows)  # spare chunks are dropped
    return jax.ops.segment_max(chunk_max, owners, rows, indices_are_sorted=True)


def _finish(pooled: jax.Array) -> jax.Array:
    return jnp.where(pooled == -jnp.inf, 0, pooled)  # spare rows


@jax.custom_vjp
def _pool(terms: list[jax.Array], packed: Packed) -> jax.Array:
    best, *others = _chunk_scores(terms, packed)
    for score in others:
        best = jnp.maximum(best, score)
    return _finish(_row_max(best, packed))


def _pool_forward(terms: list[jax.Array], packed: Packed) -> tuple[jax.Array, tuple]:
    scores = _chunk_scores(terms, packed)
    best = scores[0]
    for score in scores[1:]:
        best = jnp.maximum(best, score)
    pooled = _row_max(best, packed)

    # Number each window by the place of its first token in `chunks`; the lowest at the max wins.
    chunks, span = packed.chunks.shape
    target, nowhere = _rows(pooled, packed.owners), chunks * span
    starts = span * jnp.arange(chunks, dtype=jnp.int32)[:, None]
    winner = jnp.full(best.shape, nowhere, jnp.int32)
    for place in reversed(range(CHUNK)):
        winner = jnp.where(scores[place] == target, starts + place, winner)
    winner = -_row_max(-winner, packed)
    return _finish(pooled), (winner, packed)


def _pool_backward(saved: tuple, grad: jax.Array) -> tuple[list[jax.Array], None]:
    """Only the winning window of each row and filter gets a gradient."""
    winner, packed = saved
    words, filters = len(packed.words), grad.shape[1]
    tokens = packed.chunks.ravel()
    found = (winner >= 0) & (winner < len(tokens))
    grad, winner = jnp.where(found, grad, 0).ravel(), jnp.where(found, winner, 0)
    grads = []
    for offset in range(packed.chunks.shape[1] - CHUNK + 1):
        cells = _rows(tokens, winner + offset) * filters + jnp.arange(filters, dtype=jnp.int32)
        flat = jnp.zeros(words * filters, grad.dtype).at[cells.ravel()]
        summed = flat.add(grad, mode="promise_in_bounds", wrap_negative_indices=False)
        grads.append(summed.reshape(words, filters))
    return grads, None


_pool.defvjp(_pool_forward, _pool_backward)
