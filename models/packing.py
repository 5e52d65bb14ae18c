"""Batches of token rows without padding, and with each distinct token listed once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

BEGIN = 0
END = 1
UNKNOWN = 2
RESERVED = 3
CHUNK = 8  # windows to a chunk


class Packed(NamedTuple):
    """Rows of token ids in the form that ``TextCNN`` computes on. :func:`pack` builds it.

    A row's convolution windows are cut into chunks of equal size. Its last chunk is filled with
    the end token, and ``counts`` says how many of the windows are real.

    Attributes:
        words: The distinct token ids, the reserved ones first; spare places hold ``BEGIN``.
        chunks: For each chunk, its run of tokens as positions in ``words``.
        counts: For each chunk, its number of real windows; 0 for a spare chunk.
        owners: For each chunk, its row, in ascending order.
        lengths: For each row, its number of tokens; 0 for a spare row.
    """

    words: Any
    chunks: Any
    counts: Any
    owners: Any
    lengths: Any


class Capacity(NamedTuple):
    """The sizes of a :class:`Packed`. Each new capacity costs a compilation."""

    rows: int
    words: int
    chunks: int


def pack(rows: Sequence[Sequence[int]] | np.ndarray, width: int = 2) -> Packed:
    """Pack rows of token ids for a convolution of ``width``.

    Every position counts. Rows shorter than ``width`` are filled up with the end token. The sizes
    are rounded up to powers of two, or halfway between, so that batches share compilations.

    Args:
        rows: The token ids of each text.
        width: The number of tokens in a convolution window.

    Returns:
        A :class:`Packed` batch of NumPy arrays.

    >>> packed = pack([[0, 7, 9, 7, 1], [0, 9, 1]])
    >>> packed.words[:5].tolist(), packed.counts.tolist()
    ([0, 1, 2, 7, 9], [4, 2])
    """
    arrays = [np.asarray(row) for row in rows]
    if not arrays or any(a.ndim != 1 or (a.size and a.dtype.kind not in "iu") for a in arrays):
        raise ValueError("pack takes one or more rows of integer token ids")
    tokens = np.concatenate([a.astype(np.int64) for a in arrays])
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < 2**31:
        raise ValueError(f"token ids run from {tokens.min()} to {tokens.max()}")
    packed = pack_flat(tokens, np.array([len(a) for a in arrays]), width)
    rows_, words, chunks = size_of(packed)
    return pad(packed, Capacity(rows_, round_up(words), round_up(chunks)))


def pack_flat(tokens: np.ndarray, lengths: np.ndarray, width: int) -> Packed:
    """Pack rows that lie end to end in ``tokens``, with no room to spare."""
    words, slots = np.unique(np.append(tokens, np.arange(RESERVED)), return_inverse=True)
    windows = np.maximum(lengths - width + 1, 1)
    per_row = -(-windows // CHUNK)
    owners = np.repeat(np.arange(len(lengths)), per_row)
    first = (np.arange(len(owners)) - (np.cumsum(per_row) - per_row)[owners]) * CHUNK
    within = first[:, None] + np.arange(CHUNK + width - 1)
    positions = (np.cumsum(lengths) - lengths)[owners, None] + within
    chunks = np.where(within < lengths[owners, None], slots.take(positions, mode="clip"), END)
    counts = np.minimum(windows[owners] - first, CHUNK)
    return Packed(*(x.astype(np.int32) for x in (words, chunks, counts, owners, lengths)))


def size_of(packed: Packed) -> Capacity:
    return Capacity(len(packed.lengths), len(packed.words), len(packed.chunks))


def pad(packed: Packed, capacity: Capacity) -> Packed:
    """Add spare rows, words and chunks, which change no result."""

    def grown(x: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
        out = np.full((size, *x.shape[1:]), fill, np.int32)
        out[: len(x)] = x
        return out

    return Packed(
        grown(packed.words, capacity.words, BEGIN),
        grown(packed.chunks, capacity.chunks),
        grown(packed.counts, capacity.chunks),
        grown(packed.owners, capacity.chunks, capacity.rows - 1),
        grown(packed.lengths, capacity.rows),
    )


def round_up(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return -(-size // step) * step
