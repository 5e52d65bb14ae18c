"""Each epoch's batches, from any kind of source and from any position in it."""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import jax

from optim_jax import _checks
from optim_jax._sharding import mesh_of
from optim_jax._trees import PyTree
from optim_jax.errors import log
from optim_jax.loaders.passes import (
    Batches,
    Loaded,
    Marked,
    Pass,
    Source,
    check_next,
    seek,
    with_checks,
)
from optim_jax.loaders.positions import (
    Check,
    Mark,
    Position,
    Randomness,
    Start,
    borrowed_randomness,
    fingerprint,
    randomness_of,
    set_randomness,
    unpacked,
)
from optim_jax.step.batches import is_foreign, on_host, sender

ONE_PASS = " (an iterator or generator is used up after one pass: pass a list)"
_LOADER_DEPTH = 2
_UNSAVED = "the run's position in its batches was not saved"
T = TypeVar("T")
_END = object()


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

    @classmethod
    def to(cls, params: PyTree, workers: int | None, prefetch: int | None) -> "Delivery":
        """To the weights' device. For a mesh or workers, batches stay on the host to be divided."""
        if workers is not None or mesh_of(params) is not None:
            return cls(prefetch)
        arrays = (x for x in jax.tree.leaves(params) if isinstance(x, jax.Array))
        return cls(prefetch, sender(next((x.device for x in arrays), None)))


class Rest(NamedTuple):
    """How a run has left its source, so that the next can go on with that very object.

    Attributes:
        owner: Gives the source, or the object whose method it is, while that exists.
        place: Where it stands.
        loaded: As in ``Source``.
        unfinished: The pass that it is in, if that is still open.
        unused: The batches that were drawn from that, but not trained on.
    """

    owner: Callable[[], Any]
    place: Any
    loaded: Loaded | None
    unfinished: Pass | None
    unused: list[Marked]

    def is_of(self, batches: Batches) -> bool:
        return self.owner() is _owner_of(batches)


class EpochIterator:
    """``Engine.train`` documents the sources.

    ``saved`` is what :meth:`position` gave when the run was saved. Without it, an endless source
    had given ``consumed`` batches. ``is_fixed`` says whether the latest epoch's batches are a
    collection, and not made as the run goes.
    """

    def __init__(
        self,
        source: Batches,
        per_epoch: int | None = None,
        consumed: int = 0,
        saved: dict[str, Any] | None = None,
        delivery: Delivery = Delivery(),  # noqa: B008
        rest: Rest | None = None,
    ) -> None:
        _checks.counting(batches_per_epoch=_checks.optional(per_epoch))
        if not isinstance(source, Iterable) and not callable(source):
            raise TypeError(f"batches must be an iterable or a function of the epoch: {source!r}")
        self._source = Source(source, per_epoch)
        self._per_epoch = None if self._source.is_function else per_epoch
        self._delivery = delivery
        self._consumed = consumed
        self.is_fixed = False
        self._rest = rest if rest is not None and rest.is_of(source) else None
        self._source.loaded = None if self._rest is None else self._rest.loaded
        # Until the source has been brought to the saved position, that is where the run stands.
        self._has_arrived = False
        self._saved = saved
        self._pass: Pass | None = None
        self._unused: deque[Marked] = deque()
        self._marks: deque[Mark | None] = deque([None], maxlen=delivery.lookahead + 2)
        self._latest: Marked | None = None
        self._taken = 0
        self._listed: int | None = None  # an epoch's length, if it is read straight from a list
        self._before: Position | None = None
        self._is_in_epoch = False
        self._ahead: Prefetcher[Marked] | None = None

    def epoch(self, epoch: int, start: int) -> tuple[Iterable[PyTree], int | None]:
        """The batches of ``epoch`` from number ``start`` on, and its total if that is known."""
        self._taken = start
        self._is_in_epoch = True
        position = None if self._has_arrived else self._saved_position(epoch, start)
        reader = self._source.reader
        if position is not None and reader is not None and (start or self._per_epoch):
            # The way there may be long, and the run may need no more batches.
            reader.set_randomness(position.now)
            length = reader.length()
            self.is_fixed = length is not None
            return self._after_arrival(position, epoch), self._per_epoch or length
        if position is not None:
            self._arrive(position, epoch)
        self._has_arrived = True
        if not start:
            self._begin(epoch, randomness_of(self._source.parts))
        assert self._pass is not None
        self.is_fixed = self._pass.start.length is not None
        return self._batches(epoch), self._per_epoch or self._pass.total

    def whole(self) -> tuple[Iterable[PyTree], int | None]:
        """One pass over an iterable, and its length if that is known."""
        if self._source.is_function:
            raise TypeError(f"batches must be an iterable, got {self._source.batches!r}")
        self._pass = self._source.begin(Start())
        self._pass.is_marked = False
        return self._batches(1), self._pass.total

    def end_epoch(self) -> None:
        """Stop reading the epoch's batches."""
        if self._ahead is not None:
            self._ahead.close()
        if self._pass is not None and self._per_epoch is None:
            self._pass.close()
            self._unused.clear()
        self._ahead = self._before = self._latest = None
        self._is_in_epoch = False

    def close(self) -> None:
        """Stop reading altogether."""
        if self._ahead is not None:
            self._ahead.close()
        if self._pass is not None and not self._pass.reader.can_wait:
            self._pass.close()

    def position(self, batches: int) -> dict[str, Any] | None:
        """Where to go on after this many of the epoch's batches, or with 0 between epochs."""
        return self._position(batches).packed() if self._has_arrived else self._saved

    def rest(self, batches: int) -> Rest | None:
        """How the source is left after this many of the epoch's batches."""
        if not self._has_arrived:
            return self._rest
        current = self._pass
        owner = _owner_of(self._source.batches)
        if current is None or (self._listed is not None and not self._source.is_function):
            return None
        position = self._position(batches)
        unused = self._untrained(batches)
        place = _place(position)
        if position.has_ended and self._before is not None:  # the next pass has been begun
            place = None
        elif not position.has_ended:
            can_wait = current.reader.can_wait and not current.has_state
            if can_wait and unused is not None:
                return Rest(lambda: owner, place, self._source.loaded, current, unused)
            place = None
        try:
            return Rest(weakref.ref(owner), place, self._source.loaded, None, [])
        except TypeError:
            return None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let other sources be read in mid-pass, with no effect on this one's random numbers."""
        if self._ahead is not None:
            self._ahead.wait()
        is_in_pass = self._is_in_epoch or self._per_epoch is not None
        with self.aside() if is_in_pass else contextlib.nullcontext():
            yield

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Do something that another launch might not, with no effect on the random numbers."""
        return borrowed_randomness(self._source.parts)

    def _saved_position(self, epoch: int, start: int) -> Position | None:
        """The position to go to, unless the source is to be read from its beginning."""
        is_endless = self._per_epoch is not None
        position = unpacked(self._saved, is_endless)
        mark = position and position.mark
        if position is not None and mark and not mark.start.epoch:  # format 4 did not save it
            own = epoch if start else epoch - 1
            position = position._replace(mark=mark._replace(start=mark.start._replace(epoch=own)))
        if is_endless:
            return position or (_counted(epoch, self._consumed) if self._consumed else None)
        if position is not None and (0 if position.has_ended else mark and mark.drawn) == start:
            return position
        return _counted(epoch, start) if start else None

    def _after_arrival(self, position: Position, epoch: int) -> Iterator[PyTree]:
        def batches() -> Iterator[Iterable[PyTree]]:
            present = randomness_of(self._source.parts)  # hooks may have drawn meanwhile
            now = {path: present.get(path, state) for path, state in position.now.items()}
            self._arrive(position._replace(now=now), epoch)
            self._has_arrived = True
            if not self._taken:
                self._begin(epoch, position.now)
            yield self._batches(epoch)

        return itertools.chain.from_iterable(batches())

    def _arrive(self, position: Position, epoch: int) -> None:
        """Bring the source to ``position``."""
        source = self._source
        rest = self._rest
        mark = position.mark
        self._rest = None
        self._marks.append(mark)
        if mark is None:
            pass
        elif rest is not None and rest.place == _place(position):
            self._pass = rest.unfinished
            self._unused.extend(rest.unused)
            if self._pass is not None:
                source.reader = self._pass.reader
                if self._per_epoch is None:  # a list may have been read past the pass
                    self._pass.reach(mark.drawn, ())
        elif position.doubt == _UNSAVED:
            self._skip(mark.drawn, epoch)
        else:
            self._pass = seek(source, position)
            if position.ahead and not self._pass.reader.is_list:
                if position.following is not None:
                    self._pass.reader.set_randomness(position.following.before)
                ahead = itertools.islice(self._drawn(epoch), position.ahead)
                self._unused.extend([(on_host(batch), at) for batch, at in ahead])
                check_next(self._pass, position, [batch for batch, _ in self._unused])
        if source.reader is None:
            set_randomness(source.parts, position.now)
        else:
            source.reader.set_randomness(position.now)

    def _skip(self, count: int, epoch: int) -> None:
        """Go to a position of which only the number of batches is known."""
        self._pass = self._source.begin(Start(epoch=epoch))
        if not self._pass.reader.is_indexed:
            log.warning("%s, so %d are discarded, and their order is not checked", _UNSAVED, count)
        if self._per_epoch is None:
            self._pass.reach(count, ())
            self._marks.append(Mark(self._pass.start, count, self._pass.checks))
        else:
            self._marks.extend(mark for _, mark in itertools.islice(self._drawn(epoch), count))

    def _begin(self, epoch: int, now: Randomness) -> None:
        """Note where the run stands before the epoch, and begin a pass if that needs one."""
        has_ended = self._per_epoch is None
        mark = self._mark(0)
        if self._source.is_function:  # now, so that its batches can be let go
            mark = self._checked(mark)
        self._before = Position(mark, has_ended, 0, now)
        if self._pass is not None and not has_ended:
            return
        if mark is None:
            start = Start(epoch=epoch)
        elif self._pass is None:
            start = mark.start.following(epoch, mark.drawn, mark.checks)
        else:
            start = self._pass.following(epoch, mark.checks)
        self._pass = self._listed = None
        self._pass = self._source.begin(start, now)

    def _drawn(self, epoch: int) -> Iterator[Marked]:
        """The rest of the pass, and of an endless source all later ones too."""
        while True:
            assert self._pass is not None
            for item in self._pass:  # noqa: UP028  # to yield from it would close it with this
                yield item
            if self._per_epoch is None:
                return
            if not self._pass.made:
                raise ValueError("the batches ran out: with batches_per_epoch they must not end")
            self._pass.close()
            self._pass = self._source.begin(self._pass.following(epoch, self._pass.checks))

    def _batches(self, epoch: int) -> Iterator[PyTree]:
        current = self._pass
        assert current is not None
        reader = current.reader
        depth, send, _ = self._delivery
        if depth is None:
            depth = _LOADER_DEPTH if reader.is_loader else 0
        if reader.is_list and not depth and self._per_epoch is None:
            self._listed = self._taken if current.has_ended else current.total
            numbers = range(self._taken, self._listed or 0)
            return _converted(map(reader.source.__getitem__, numbers))
        unused = (self._unused.popleft() for _ in range(len(self._unused)))
        marked: Iterator[Marked] = itertools.chain(unused, self._drawn(epoch))
        if self._per_epoch is not None:
            marked = itertools.islice(marked, max(self._per_epoch - self._taken, 0))
        if depth:
            keep = (lambda x: x) if reader.is_loader else on_host
            marked = self._ahead = Prefetcher(((send(keep(x)), at) for x, at in marked), depth)
        return map(self._take, marked)

    def _take(self, item: Marked) -> PyTree:
        self._latest = item
        self._marks.append(item[1])
        self._taken += 1
        return item[0]

    def _position(self, batches: int) -> Position:
        if not batches and self._before is not None:
            mark = self._before.mark
            return self._before._replace(
                mark=mark if self._source.is_function else self._checked(mark)
            )
        waiting = self._waiting()
        now = randomness_of(self._source.parts)
        mark = self._checked(self._mark(batches))
        if not batches or self._listed is not None:
            return Position(mark, not batches and self._per_epoch is None, 0, now)
        untrained = self._taken - batches
        saw_end = self._per_epoch is None and self._pass is not None and self._pass.saw_end
        ahead = untrained + len(waiting or ()) + saw_end
        return Position(mark, False, ahead, now, self._following(ahead) if untrained == 1 else None)

    def _mark(self, batches: int) -> Mark | None:
        """The one after this many of the epoch's batches, or with 0 after all that were taken."""
        if self._listed is not None and self._pass is not None:
            return Mark(self._pass.start, batches or self._listed, ())
        return self._marks[-1 - (self._taken - batches if batches else 0)]

    def _checked(self, mark: Mark | None) -> Mark | None:
        reader = self._source.reader
        if mark is None or mark.checks or reader is None or not reader.is_list:
            return mark
        return with_checks(mark, reader.source)

    def _following(self, ahead: int) -> Check:
        """The batch that was taken last, with the randomness before the source's latest draw."""
        assert self._latest is not None
        assert self._pass is not None
        batch, mark = self._latest
        latest = [x.before for x in mark.checks if x.number == self._pass.made and ahead == 1]
        return Check(mark.drawn, latest[0] if latest else {}, fingerprint(batch))

    def _waiting(self) -> list[Marked] | None:
        """The batches that are drawn but not yet taken, or None if drawing has failed."""
        ready = [] if self._ahead is None else self._ahead.ready()
        return None if ready is None else [*ready, *self._unused]

    def _untrained(self, batches: int) -> list[Marked] | None:
        """The batches that are drawn but not trained on, if all are at hand."""
        waiting = self._waiting()
        untrained = self._taken - batches if self._is_in_epoch else 0
        if waiting is None or untrained > 1:
            return None
        return [self._latest, *waiting] if untrained and self._latest else waiting


def _counted(epoch: int, batches: int) -> Position:
    return Position(Mark(Start(epoch=epoch), batches, ()), False, 0, {}, doubt=_UNSAVED)


def _place(position: Position) -> Any:
    mark = position.mark
    if mark is None:
        return ()
    return mark.start.number, mark.drawn, position.has_ended, [x.fingerprint for x in mark.checks]


def _owner_of(batches: Batches) -> Any:
    return getattr(batches, "__self__", batches)


def _converted(batches: Iterator[PyTree]) -> Iterator[PyTree]:
    for first in batches:
        converts = is_foreign(first)
        yield on_host(first) if converts else first
        yield from map(on_host, batches) if converts else batches


class Prefetcher(Iterator[T]):
    """Gives ``items`` in order. An error comes in the place of its item, with its traceback.

    Nothing is drawn before the first item is asked for.
    """

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._items = items
        self._depth = depth
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._pending: deque[Future[Any]] = deque()

    def __next__(self) -> T:
        while len(self._pending) <= self._depth:
            self._pending.append(self._thread.submit(next, self._items, _END))
        item = self._pending.popleft().result()
        if item is _END:
            raise StopIteration
        return item

    def wait(self) -> None:
        """Let the thread get as far ahead as it may. It then rests until an item is taken."""
        wait(self._pending)

    def ready(self) -> list[T] | None:
        """The items that wait, once the thread rests, or None if an error is among them."""
        self.wait()
        if any(future.exception() is not None for future in self._pending):
            return None
        return [item for item in map(Future.result, self._pending) if item is not _END]

    def close(self) -> None:
        """Draw no more. This waits for an item that is being drawn."""
        self._thread.shutdown(cancel_futures=True)
        self._pending.clear()
