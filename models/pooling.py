"""Convolution over time and the max over it, computed once for each distinct word.

A window's score is a sum of one term for each of its positions, and a term depends only on the
word and its offset in the window. So one matrix product over the batch's distinct words gives
every term, and the scores are sums of its rows. In natural text that is several times less
arithmetic than a product over all windows. Going back, only the winning window of each row and
filter has a gradient.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from optim_jax._branches import stored
from optim_jax._trees import widen
from optim_jax.models.packing import CHUNK, Packed

_ROWS_AT_ONCE = 8
_WORDS_PER_ROW = 8  # above this, loops over the winners beat products over all words on a CPU


@jax.custom_vjp
def convolve_and_pool(features: jax.Array, kernel: jax.Array, packed: Packed) -> jax.Array:
    """Each row's highest score for each filter, without the bias.

    ``features`` has a row for each of ``packed.words``, and ``kernel`` the shape
    ``(width, features, filters)``. Of tied windows the first gets the gradient, as in Torch.
    """
    return _forward(features, kernel, packed)[0]


def _take(table: jax.Array, index: jax.Array) -> jax.Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add_at(table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    return table.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _row_max(by_chunk: jax.Array, packed: Packed) -> jax.Array:
    rows = len(packed.lengths)
    owners = jnp.where(packed.counts > 0, packed.owners, rows)  # spare chunks are dropped
    return jax.ops.segment_max(by_chunk, owners, rows, indices_are_sorted=True)


def _first_highest(scores: Iterator[jax.Array]) -> jax.Array:
    best = next(scores)
    best_place = jnp.zeros(best.shape, jnp.int32)
    for place, score in enumerate(scores, 1):
        best_place = jnp.where(score > best, place, best_place)
        best = jnp.maximum(best, score)
    return best_place


def _forward(features: jax.Array, kernel: jax.Array, packed: Packed) -> tuple[jax.Array, tuple]:
    terms = [features @ tap for tap in kernel]
    # A place past a chunk's last real window repeats that window, which changes no max.
    starts = jnp.clip(packed.counts[:, None] - 1, 0, jnp.arange(CHUNK))
    words = [jnp.take_along_axis(packed.chunks, starts + i, axis=1) for i in range(len(kernel))]

    def scores() -> Iterator[jax.Array]:
        """Unrolled over the places, so that XLA fuses the lookups into their use."""
        for place in range(CHUNK):
            parts = (_take(t, w[:, place]) for t, w in zip(terms, words, strict=True))
            yield functools.reduce(jnp.add, parts)

    # A row's max must be one of the very numbers that it is compared with below. The best place has
    # lookups of its own: if the two shared them, XLA would store them all.
    best = stored(lambda: functools.reduce(jnp.maximum, scores()))
    best_place = _first_highest(scores())
    pooled = _row_max(best, packed)

    # Number each window by the place of its first token in `chunks`; the lowest at the max wins.
    chunks, span = packed.chunks.shape
    windows = span * jnp.arange(chunks, dtype=jnp.int32)[:, None] + best_place
    at_max = best >= _take(pooled, packed.owners)
    winner = -_row_max(-jnp.where(at_max, windows, chunks * span), packed)
    pooled = jnp.where(pooled == -jnp.inf, 0, pooled)  # spare rows
    return pooled, (features, kernel, packed, winner)


def _backward(saved: tuple, grad: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    features, kernel, packed, winner = saved
    found = (winner >= 0) & (winner < packed.chunks.size)
    grad = jnp.where(found, widen(grad), 0)
    winner = jnp.where(found, winner, 0)
    # The one place where the form is chosen. Loops of small steps suit only a CPU, and a TPU is
    # slow to gather or scatter single numbers.
    on_cpu = _by_loops if len(features) > _WORDS_PER_ROW * len(grad) else _by_products
    arguments = features, kernel, packed, winner, grad
    grads = jax.lax.platform_dependent(*arguments, cpu=on_cpu, tpu=_dense, default=_by_products)
    return grads[0].astype(features.dtype), grads[1].astype(kernel.dtype), None


convolve_and_pool.defvjp(_forward, _backward)

# Each form takes `winner[row, filter]`, the number of the winning window, and `grad[row, filter]`.
# It gives the gradients of the features and of the kernel in the type of `grad`, which has at least
# float32: in 16 bits the sum for a frequent word would stop growing.


def _winning_words(packed: Packed, winner: jax.Array, width: int) -> jax.Array:
    """``words[offset, row, filter]``, the word at that offset of the winning window."""
    return jnp.stack([_take(packed.chunks.ravel(), winner + offset) for offset in range(width)])


def _dense(
    features: jax.Array, kernel: jax.Array, packed: Packed, winner: jax.Array, grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Give every window a gradient, which is zero for most. Only whole rows are looked up."""
    chunks, span = packed.chunks.shape
    windows = span * jnp.arange(chunks)[:, None] + jnp.arange(CHUNK)
    wins = _take(winner, packed.owners)[:, None] == windows[..., None]
    for_scores = jnp.where(wins, _take(grad, packed.owners)[:, None], 0).reshape(-1, grad.shape[1])
    for_scores = for_scores.astype(features.dtype)
    for_features = jnp.zeros_like(features, grad.dtype)
    for_kernel = []
    for offset, tap in enumerate(kernel):
        words = packed.chunks[:, offset : offset + CHUNK].ravel()
        for_features = _add_at(for_features, words, widen(for_scores @ tap.T))
        for_kernel.append(_take(features, words).T @ for_scores)
    return for_features, widen(jnp.stack(for_kernel))


def _by_products(
    features: jax.Array, kernel: jax.Array, packed: Packed, winner: jax.Array, grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Scatter ``grad`` into the gradient of each word's terms, then multiply."""
    words = _winning_words(packed, winner, len(kernel))
    filters = grad.shape[1]
    cells = words * filters + jnp.arange(filters, dtype=words.dtype)
    # Each array has a length of its own, or XLA would fill one with zeros and copy it for each.
    size = len(features) * filters
    empty = [jnp.zeros(size + i, grad.dtype) for i in range(len(cells))]
    pairs = zip(empty, cells, strict=True)
    terms = [_add_at(x, at.ravel(), grad.ravel())[:size].reshape(-1, filters) for x, at in pairs]
    terms = [x.astype(features.dtype) for x in terms]
    for_features = functools.reduce(
        jnp.add, (t @ tap.T for t, tap in zip(terms, kernel, strict=True))
    )
    return widen(for_features), widen(jnp.stack([features.T @ t for t in terms]))


def _by_loops(
    features: jax.Array, kernel: jax.Array, packed: Packed, winner: jax.Array, grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Touch only the winners' features, a cache's worth at a time."""
    (width, size, filters) = kernel.shape
    rows = len(grad)
    words = _winning_words(packed, winner, width)
    spare = (0, -rows % _ROWS_AT_ONCE), (0, 0)
    groups = (
        jnp.pad(words.swapaxes(0, 1).reshape(rows, -1), spare).reshape(
            -1, _ROWS_AT_ONCE, width * filters
        ),
        jnp.pad(jnp.tile(grad, width), spare).reshape(-1, _ROWS_AT_ONCE, width * filters),
    )

    def gather(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        parts = (_take(features, at) * g[:, None] for at, g in zip(*group, strict=True))
        return sum(parts, total), None

    total, _ = jax.lax.scan(gather, jnp.zeros((width * filters, size), grad.dtype), groups)
    for_kernel = total.reshape(width, filters, size).swapaxes(1, 2)

    def scatter(total: jax.Array, one: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        at, g, taps = one  # of one filter
        return _add_at(total, at, g[None, :, None] * taps[:, None, :]), None

    by_filter = words.transpose(2, 0, 1), grad.T, kernel.transpose(2, 0, 1)
    return jax.lax.scan(scatter, jnp.zeros_like(features, grad.dtype), by_filter)[0], for_kernel
