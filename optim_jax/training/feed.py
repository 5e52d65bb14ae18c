"""Each epoch's batches, from any kind of source and from any position in it."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

from optim_jax import _checks
from optim_jax._trees import PyTree
from optim_jax.training.batches import checksum, is_foreign, on_host
from optim_jax.training.prefetch import Prefetcher
from optim_jax.training.readers import (
    Position,
    Reader,
    borrowed_randomness,
    reader_of,
    set_random_state,
    warn_of_order,
)

Batches: TypeAlias = Iterable[PyTree] | Callable[[int], Iterable[PyTree]]
_Marked: TypeAlias = Iterator[tuple[PyTree, Position]]
ONE_PASS = " (an iterator or generator is used up after one pass: pass a list)"
_LOADER_DEPTH = 2


class Delivery(NamedTuple):
    """How batches get to the step.

    Attributes:
        prefetch: How many to prepare ahead in a thread. None does so only for a loader.
        send: What that thread does with each.
        lookahead: The most batches that are taken before the first of them is stepped on.
    """

    prefetch: int | None = 0
    send: Callable[[PyTree], PyTree] = lambda batch: batch
    lookahead: int = 1


class Feed:
    """``Engine.train`` documents the sources.

    ``consumed`` is how many batches an endless source had given when the run was saved, and
    ``saved`` is what :meth:`position` gave then. ``is_fixed`` says whether the latest epoch's
    batches are a collection, and not made as the run goes.
    """

    def __init__(
        self,
        source: Batches,
        per_epoch: int | None,
        consumed: int,
        saved: dict[str, Any] | None = None,
        delivery: Delivery = Delivery(),  # noqa: B008
    ) -> None:
        _checks.counting(batches_per_epoch=_checks.optional(per_epoch))
        if not isinstance(source, Iterable) and not callable(source):
            raise TypeError(f"batches must be an iterable or a function of the epoch: {source!r}")
        self._source, self._per_epoch, self._delivery = source, per_epoch, delivery
        self.is_fixed = isinstance(source, Sized)
        self._reader = reader_of(source) if isinstance(source, Iterable) else None
        self._saved = None if saved is None else Position(*saved["at"])
        # The number of passes, and the checksums with which the first and the latest began.
        self._passes: tuple[int, Any, Any] = (0, None, None) if saved is None else saved["passes"]
        self._marks = deque([self._saved or Position()], maxlen=delivery.lookahead + 2)
        self._start: Position | None = self._saved
        self._taken = 0
        self._list: Sequence[PyTree] = ()
        self._ahead: Prefetcher[Any] | None = None
        self._open = contextlib.ExitStack()
        self._endless: Generator[tuple[PyTree, Position], None, None] | None = None
        if per_epoch is not None and self._reader is not None:
            self._endless = self._repeated(self._reader, consumed)

    def epoch(self, epoch: int, start: int) -> tuple[Iterable[PyTree], int | None]:
        """The batches of ``epoch`` from number ``start`` on, and its total if that is known."""
        total, self._taken, self._list = self._per_epoch, start, ()
        if self._endless is not None and total is not None:
            return self._delivered(itertools.islice(self._endless, max(total - start, 0))), total
        saved, self._saved = self._saved, None
        self._start = saved or self._between()
        reader = self._reader = self._reader_for(epoch, None if start else saved)
        self.is_fixed, length = isinstance(reader.source, Sized), reader.length()
        if length is not None:
            total = length if total is None else min(total, length)
        at = saved if saved and saved.drawn == start > 0 else Position(start)
        if isinstance(reader.source, Sequence) and not reader.is_loader and total is not None:
            return self._indexed(reader.source, at, total), total
        self._marks.append(at)
        marked = self._open.enter_context(contextlib.closing(reader.read(at)))
        watched = self._watched(marked, is_resumed=saved is not None and not start)
        # A loader gets to see its end, where it may draw random numbers or stop its workers.
        limit = None if total is None or (reader.is_loader and total == length) else total - start
        return self._delivered(itertools.islice(watched, limit and max(limit, 0))), total

    def whole(self) -> tuple[Iterable[PyTree], int | None]:
        """One pass over an iterable, and its length if that is known."""
        if self._reader is None:
            raise TypeError(f"batches must be an iterable, got {self._source!r}")
        marked = self._open.enter_context(contextlib.closing(self._reader.read(Position())))
        return self._delivered(marked), self._reader.length()

    def end_epoch(self) -> None:
        """Stop reading the epoch's batches."""
        self._open.close()
        self._start = self._ahead = None

    def close(self) -> None:
        """Stop reading altogether."""
        self.end_epoch()
        if self._endless is not None:
            self._endless.close()

    def position(self, batches: int) -> dict[str, Any]:
        """Where to go on after this many of the epoch's batches, or with 0 between epochs."""
        if self._saved is not None:  # nothing has been read since
            at = self._saved
        elif self._endless is None and not batches:
            at = self._start or self._between()
        elif self._list:
            at = Position(batches, _first_of(self._list))
        else:
            at = self._marks[-1 - (self._taken - batches if self._start is not None else 0)]
        return {"at": tuple(at), "passes": self._passes}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let other loaders be read in mid-pass, with no effect on this one's random numbers."""
        if self._ahead is not None:
            self._ahead.wait()
        is_in_pass = self._endless is not None or self._start is not None
        draws = is_in_pass and self._reader is not None and self._reader.is_loader
        with borrowed_randomness() if draws else contextlib.nullcontext():
            yield

    def _between(self) -> Position:
        return Position() if self._reader is None else self._reader.between(self._marks[-1])

    def _reader_for(self, epoch: int, saved: Position | None) -> Reader:
        if not isinstance(self._source, Iterable):
            set_random_state(saved and saved.random)
            return reader_of(self._source(epoch))
        assert self._reader is not None
        if saved is not None:
            self._reader.go_on(saved)
        return self._reader

    def _indexed(self, batches: Sequence[PyTree], at: Position, total: int) -> Iterable[PyTree]:
        self._list = batches
        if at.first is not None:
            warn_of_order(_first_of(batches) not in (at.first, None))
        items: Iterator[PyTree] = map(batches.__getitem__, range(at.drawn, total))
        if self._delivery.prefetch:
            return self._delivered((batch, at) for batch in items)
        return _converted(items)

    def _watched(self, marked: _Marked, is_resumed: bool) -> _Marked:
        """Note how each pass begins, which shows whether a resumed source has lost its order."""
        for batch, at in marked:
            if at.drawn == 1:
                count, opening, latest = self._passes
                if is_resumed and count and isinstance(self._source, Iterable) and self._reader:
                    varies = opening != latest if count > 1 else None
                    warn_of_order(self._reader.may_lose_order(varies, at.first == opening))
                self._passes = count + 1, opening if count else at.first, at.first
            yield batch, at

    def _repeated(
        self, reader: Reader, consumed: int
    ) -> Generator[tuple[PyTree, Position], None, None]:
        at, self._saved = self._saved or Position(), None
        if at.state is None:  # replay all passes, each of which may change the source
            at = Position(first=self._passes[1])
        else:
            consumed = 0
        while True:
            is_empty = not at.drawn
            with contextlib.closing(reader.read(at)) as marked:
                for item in self._watched(marked, is_resumed=False):
                    is_empty, consumed = False, consumed - 1
                    if consumed < 0:
                        yield item
            if is_empty:
                raise ValueError("the batches ran out: with batches_per_epoch they must not end")
            at = Position()

    def _delivered(self, marked: _Marked) -> Iterator[PyTree]:
        depth, send, _ = self._delivery
        if depth is None:
            depth = _LOADER_DEPTH if self._reader is not None and self._reader.is_loader else 0
        self._start = self._start or Position()
        if depth:
            keep = (lambda x: x) if self._reader and self._reader.is_loader else on_host
            self._ahead = Prefetcher(((send(keep(batch)), at) for batch, at in marked), depth)
            marked = self._open.enter_context(contextlib.closing(self._ahead))
        return map(self._take, marked)

    def _take(self, item: tuple[PyTree, Position]) -> PyTree:
        self._marks.append(item[1])
        self._taken += 1
        return item[0]


def _converted(batches: Iterator[PyTree]) -> Iterator[PyTree]:
    for first in batches:
        converts = is_foreign(first)
        yield on_host(first) if converts else first
        yield from map(on_host, batches) if converts else batches


def _first_of(batches: Sequence[PyTree]) -> int | None:
    """Another kind of sequence might have to make that batch again."""
    return checksum(on_host(batches[0])) if isinstance(batches, list | tuple) else None
