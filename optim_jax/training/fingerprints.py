"""A few numbers that tell one batch from another, also on a machine that rounds differently."""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.training.batches import is_foreign, on_host

_SAMPLE = 1024  # elements of each array that a fingerprint covers
_SPREAD = np.arange(_SAMPLE) * (5**0.5 - 1) / 2 % 1  # no stride, which might keep to one column
_WEIGHTS = np.cos(np.arange(_SAMPLE) ** 2.0)
_ROUNDING = 1e-5


class Fingerprint(NamedTuple):
    """What is kept of a batch.

    Attributes:
        rows: The length of its first array, for messages.
        checksum: Of its shapes, and of all that is not floating point.
        has_integers: Whether there are integers among that.
        sums: A weighted sum and the norm of each floating-point array.
        shards: A checksum of which parts this process holds of arrays that span several, or 0.
    """

    rows: int | None
    checksum: int
    has_integers: bool
    sums: tuple[tuple[float, float], ...]
    shards: int = 0

    def matches(self, other: "Fingerprint", by_integers: bool = False) -> bool:
        """Whether two batches are the same. ``by_integers`` lets those decide, if there are any."""
        if self.shards != other.shards:  # on another mesh, the process sees other rows
            return self.rows == other.rows
        if self.checksum != other.checksum or len(self.sums) != len(other.sums):
            return False
        pairs = zip(self.sums, other.sums, strict=True)
        are_close = (abs(one - two) <= _ROUNDING * norm for (one, norm), (two, _) in pairs)
        return (by_integers and self.has_integers) or all(are_close)


def fingerprint(batch: PyTree) -> Fingerprint:
    """Of a sample of each array, number and text in ``batch``."""
    leaves = _leaves(batch)
    rows = next((len(x) for x in leaves if np.ndim(x)), None)
    checksum = 0
    has_integers = False
    sums = []
    for array in map(_local, leaves):
        checksum = zlib.crc32(repr(array.shape).encode(), checksum)
        is_small = array.size <= _SAMPLE
        sample = array.ravel() if is_small else array.flat[(_SPREAD * array.size).astype(int)]
        if array.dtype.kind in "fcV" and jnp.issubdtype(array.dtype, jnp.inexact):
            sums.append(_sums(sample))
            continue
        if array.dtype.kind in "iu":
            has_integers = True
            sample = sample.astype(np.int64)
        checksum = zlib.crc32(sample.tobytes(), checksum)
    spanning = (x for x in leaves if isinstance(x, jax.Array) and not x.is_fully_addressable)
    parts = "".join(str(shard.index) for x in spanning for shard in x.addressable_shards)
    return Fingerprint(rows, checksum, has_integers, tuple(sums), zlib.crc32(parts.encode()))


def format_4_checksum(batch: PyTree) -> int:
    """What format 4 stored in the place of a fingerprint."""
    total = 0
    for array in map(_local, _leaves(batch)):
        total = zlib.crc32(array.flat[:: array.size // 4096 + 1].tobytes(), total)
    return total


def _sums(sample: np.ndarray) -> tuple[float, float]:
    values = (sample.real + sample.imag if sample.dtype.kind == "c" else sample).astype(float)
    values[~(abs(values) < 1e100)] = 0
    return float(values @ _WEIGHTS[: len(values)]), float(values @ values) ** 0.5


def _leaves(batch: PyTree) -> list[Any]:
    batch = on_host(batch) if is_foreign(batch) else batch
    kinds = np.ndarray, np.generic, jax.Array, int, float, str, bytes
    leaves = (x for x in jax.tree.leaves(batch) if isinstance(x, kinds))
    return [x for x in leaves if isinstance(x, jax.Array) or np.asarray(x).dtype != object]


def _local(x: Any) -> np.ndarray:
    """As much of ``x`` as this process holds."""
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if x.is_fully_addressable:
        return np.asarray(x)
    shards = {str(shard.index): shard.data for shard in x.addressable_shards}
    return np.concatenate([np.atleast_1d(shard) for shard in shards.values()])
