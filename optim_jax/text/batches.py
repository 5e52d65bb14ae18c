"""Packed batches of a corpus, in few enough shapes to compile only a few times."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from optim_jax.models.packing import Capacity, Packed, pack_flat, pad, size_of
from optim_jax.text.objective import Weighted

_PROBES = 100
_LONG_EPOCH = 128  # batches, from which padding less repays one more compilation


class Texts(Protocol):
    """Rows of token ids, as a ``Corpus`` has them."""

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

    def table_ids(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

    def inputs(self, packed: Packed) -> Any: ...


class Batcher:
    """Makes ``(packed, label ids, mask)`` batches, whose mask hides the spare rows.

    With ``weights`` for the rows, the ids come as ``Weighted``. As part of the mask, a weight would
    count only against the others in its batch.

    A batch's shape depends only on the corpus and the batch itself. A resumed run therefore sees
    the shapes, and so the rounding, of an unbroken one.
    """

    def __init__(
        self,
        corpus: Texts,
        labels: np.ndarray,
        size: int,
        width: int,
        seed: int,
        workers: int = 1,
        weights: np.ndarray | None = None,
    ) -> None:
        self._weights = weights
        self.corpus = corpus
        self._labels = labels
        self._width = width
        self._seed = seed
        self._workers = workers
        self._rows = min(size, -(-len(labels) // workers))
        self.size = self._rows * workers
        rng = np.random.default_rng(0)
        probes = [
            size_of(self._pack(rng.choice(len(labels), self._rows, replace=False)))
            for _ in range(min(_PROBES, 2 * len(self) * workers - 1))
        ]
        # The usual capacity is one that hardly any batch exceeds. Where lengths vary widely, its
        # half, quarter and so on are used too, each if a tenth of the batches fit no smaller one.
        sizes = np.array(probes)[:, 1:]
        self._usual = np.maximum(sizes.mean(0) + 4 * sizes.std(0), sizes.max(0))
        # Most batches also fit a snug number of words, and the products' cost goes by that number.
        snug = 8 * np.ceil((sizes[:, 0].mean() + sizes[:, 0].std()) / 8)
        self._snug = int(snug) if len(self) >= _LONG_EPOCH and snug < 0.9 * self._usual[0] else 0
        counts = Counter(self._level(probe) for probe in probes)
        self._lower = sorted(level for level, n in counts.items() if 10 * n >= len(probes))

    def __len__(self) -> int:
        return -(-len(self._labels) // self.size)

    def epoch(self, number: int, only: np.ndarray | None = None) -> Sequence[Any]:
        """All rows, in an order that depends only on the seed and ``number``.

        If ``only`` numbers some of the rows, these fill as many batches by coming round again.
        """
        rows = len(self._labels)
        rng = np.random.default_rng([self._seed, number])
        return _Epoch(self, np.resize(rng.permutation(rows if only is None else only), rows))

    def batch(self, rows: np.ndarray) -> tuple[Any, Any, np.ndarray]:
        """The workers' batches of ``rows``, joined along the axis on which the step cuts them."""
        shares = np.array_split(rows, self._workers)
        packs = [self._pack(share) for share in shares]
        needed = max(self._level(size_of(packed)) for packed in packs)
        level = next((level for level in self._lower if level >= needed), max(needed, 0))
        capacity = self._capacity(level)
        if level == 0 and max(len(packed.words) for packed in packs) <= self._snug:
            capacity = capacity._replace(words=self._snug)
        padded = [pad(packed, capacity) for packed in packs]
        real = np.concatenate([np.arange(self._rows) < len(share) for share in shares])
        labels = np.full((self.size, self._labels.shape[1]), -1, np.int32)
        labels[real] = self._labels[rows]
        targets: Any = labels
        if self._weights is not None:
            targets = Weighted(labels, np.zeros(self.size, np.float32))
            targets.weights[real] = self._weights[rows]
        packed = Packed(*map(np.concatenate, zip(*padded, strict=True)))
        return self.corpus.inputs(packed), targets, real.astype(np.float32)

    def _pack(self, rows: np.ndarray) -> Packed:
        return pack_flat(*self.corpus.take(rows), self._width)

    def _level(self, size: Capacity) -> int:
        return int(np.ceil(np.log2(np.max(size[1:] / self._usual))))

    def _capacity(self, level: int) -> Capacity:
        words, chunks = (8 * np.ceil(self._usual * 2.0**level / 8)).astype(int).tolist()
        return Capacity(self._rows, words, chunks)


class _Epoch(Sequence[Any]):
    """Packs a batch only when it is asked for, so that resuming skips the earlier ones for free."""

    def __init__(self, batcher: Batcher, order: np.ndarray) -> None:
        self._batcher = batcher
        self._order = order

    def __len__(self) -> int:
        return len(self._batcher)

    def __getitem__(self, index: Any) -> Any:
        start = range(len(self))[index] * self._batcher.size
        return self._batcher.batch(self._order[start : start + self._batcher.size])
