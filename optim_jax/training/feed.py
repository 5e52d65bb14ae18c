"""Each epoch's batches, from any kind of source and from any position in it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import TypeAlias

from optim_jax import _checks
from optim_jax._trees import PyTree

Batches: TypeAlias = Iterable[PyTree] | Callable[[int], Iterable[PyTree]]
ONE_PASS = " (an iterator or generator is used up after one pass: pass a list)"


class Feed:
    """``Engine.train`` documents the sources.

    ``consumed`` is how many batches an endless source had given when the run was saved.
    ``is_fixed`` says whether the latest epoch's are a collection, and not made as the run goes.
    """

    def __init__(self, source: Batches, per_epoch: int | None, consumed: int) -> None:
        _checks.counting(batches_per_epoch=_checks.optional(per_epoch))
        if not isinstance(source, Iterable) and not callable(source):
            raise TypeError(f"batches must be an iterable or a function of the epoch: {source!r}")
        self._source, self._per_epoch = source, per_epoch
        self.is_fixed = isinstance(source, Sized)
        self._endless: Iterator[PyTree] | None = None
        if per_epoch is not None and isinstance(source, Iterable):
            self._endless = itertools.islice(_repeated(source), consumed, None)

    def epoch(self, epoch: int, start: int) -> tuple[Iterable[PyTree], int | None]:
        """The batches of ``epoch`` from number ``start`` on, and its total if that is known."""
        source, total = self._source, self._per_epoch
        if self._endless is not None and total is not None:
            return itertools.islice(self._endless, max(total - start, 0)), total
        batches = source if isinstance(source, Iterable) else source(epoch)
        self.is_fixed = isinstance(batches, Sized)
        if isinstance(batches, Sized):
            total = len(batches) if total is None else min(total, len(batches))
        if isinstance(batches, Sequence) and total is not None:
            return map(batches.__getitem__, range(start, total)), total
        return itertools.islice(batches, start, total), total


def _repeated(source: Iterable[PyTree]) -> Iterator[PyTree]:
    while True:
        empty = True
        for batch in source:
            empty = False
            yield batch
        if empty:
            raise ValueError("the batches ran out: with batches_per_epoch they must not end")
