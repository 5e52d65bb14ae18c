"""One pass over a source: marking the place after each batch, and finding a mark again.

To find a position, the source's own state is tried first, then the position's pass from its start,
and then all passes from the first. The batches must match the position's fingerprints.
"""

import contextlib
import itertools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from optim_jax._json import encode
from optim_jax._trees import PyTree
from optim_jax.errors import CheckpointError, log
from optim_jax.loaders.positions import (
    Check,
    Fingerprint,
    Mark,
    Origin,
    Position,
    Randomness,
    Start,
    fingerprint,
    format_4_checksum,
    parts_of,
    randomness_of,
    set_randomness,
)
from optim_jax.loaders.readers import Reader, reader_of
from optim_jax.step.batches import is_foreign, on_host

Batches: TypeAlias = Iterable[PyTree] | Callable[[int], Iterable[PyTree]]
Marked: TypeAlias = tuple[PyTree, Mark]
_END = object()
_CHECK_RATIO = (
    16  # batches 1, 2, 32, 512 and so on are checked, so that checks cost next to nothing
)
_AHEAD = 2  # batches that follow a source's state, and show whether loading it has worked
_REMEDY = (
    "Resume with the source as the run's first launch made it: the same data, batch size and "
    "seeds, and not read from since. Or take this epoch again from its first batch, with "
    'engine.on("start", oj.Run.restart_epoch, training=True)'
)


class Loaded(NamedTuple):
    """What came of loading a state: the next batch, and the states after it.

    A pass that begins in the same way shows that the source applies that state again. ``length`` is
    that of the pass which the state was from.
    """

    check: Check
    after: dict[str, Any]
    first_states: dict[str, Any] | None
    length: int = 0


class Source:
    """An iterable, or a function from the epoch to one whose passes end after ``limit`` batches.

    ``reader`` reads the latest pass, and ``loaded`` is for the one after a state was loaded.
    """

    def __init__(self, batches: Batches, limit: int | None) -> None:
        self.batches = batches
        self.is_function = not isinstance(batches, Iterable)
        self.limit = limit if self.is_function else None
        self.loaded: Loaded | None = None
        self._makers = parts_of(getattr(batches, "__self__", batches), "function")
        self.reader = reader_of(batches, {}) if isinstance(batches, Iterable) else None

    @property
    def parts(self) -> dict[str, Any]:
        return self._makers if self.reader is None else self.reader.parts

    def begin(self, start: Start, call: Randomness | None = None) -> "Pass":
        """The pass of ``start``. ``call`` is the present randomness, unless that is to be set."""
        if not isinstance(self.batches, Iterable):
            if call is None:
                set_randomness(self._makers, start.origin.call)
                call = randomness_of(self._makers)
            previous = self.reader and id(self.reader.source)
            self.reader = None  # its batches may be large
            self.reader = reader_of(self.batches(start.epoch), self._makers)
            start = start._replace(origin=start.origin._replace(call=call))
            if previous not in (None, id(self.reader.source)):
                start = start._replace(states=None)
        assert self.reader is not None
        return Pass(self, self.reader, start)


class Pass(Iterator[Marked]):
    """The batches of one pass, each with the mark after it. Nothing is read before it is asked for.

    Attributes:
        made: How many batches the source has given, or has been moved past.
        total: How many there will be, if that is known.
        checks: Of the first batch, and of one later one.
        has_ended: Whether the source has no more.
        saw_end: Whether this pass has been asked for a batch after its last.
        has_state: Whether the marks hold the source's own state.
        is_marked: False if the marks will not be used, which saves their cost.
    """

    def __init__(self, source: Source, reader: Reader, start: Start) -> None:
        self._source = source
        self.reader = reader
        length = reader.length()
        self.start = start._replace(length=length)
        self.total = min((n for n in (length, source.limit) if n is not None), default=None)
        self.made = 0
        self.checks: tuple[Check, ...] = ()
        self.has_ended = self.saw_end = False
        self.is_marked = True
        self._iterator: Any = None
        self._is_open = self.has_state = self._has_jumped = False
        self._converts: bool | None = reader.is_loader or None
        self._next_check = sys.maxsize if reader.is_list else 1
        self._left: Randomness = {}  # as the source has left it after the latest batch, if known
        self._shares = False
        self._suspect = range(0)  # lengths that would show a loaded state to be still in force
        self._error: Exception | None = None
        # A source with a state is read ahead. These are the batches that wait, and the latest
        # batches' checks, each with the state after it.
        self._window: deque[Marked] = deque()
        self._trail: deque[tuple[Check, Any]] = deque(maxlen=2 * _AHEAD + 1)

    def __next__(self) -> Marked:
        if not self._is_open:
            self._open()
        if self.has_state:
            return self._next_with_state()
        batch = self._draw()
        if batch is _END:
            self.saw_end = True
            raise StopIteration
        return batch, Mark(self.start, self.made, () if self.reader.is_list else self.checks)

    def following(self, epoch: int, checks: tuple[Check, ...]) -> Start:
        """The start of the pass after this one, which has had those ``checks``."""
        return self.start.following(epoch, 0 if self.reader.is_indexed else self.made, checks)

    def jump(self, mark: Mark) -> None:
        """Open the pass at the source's own state in ``mark``."""
        assert mark.state is not None
        self.made, state = mark.state
        self._open(state)
        self._has_jumped = True
        self._trail.append((Check(self.made, {}, None), state))
        self.checks = tuple(x for x in mark.checks if x.number <= self.made)[:2]
        self._plan_check()

    def reach(self, drawn: int, checks: Iterable[Check], by_index: bool = True) -> bool:
        """Get past ``drawn`` batches, or stop and return False at the first check that fails."""
        if not self._is_open:
            self._open()
        by_index = by_index and self.reader.is_indexed
        for check in checks:
            if check.number <= self.made:
                continue
            self._skip_to(check.number - 1, by_index)
            self._left = self.reader.randomness() if check.before else {}
            self.reader.set_randomness(check.before)
            if self.made != check.number - 1 or not self.matches(self._keep(), check.fingerprint):
                return False
        self._skip_to(drawn, by_index)
        while self._window and self._window[0][1].drawn <= drawn:
            self._window.popleft()
        return self.made >= drawn

    def matches(self, batch: PyTree, expected: Fingerprint | int | None) -> bool:
        """Whether ``batch``, or the end, is what a check expects."""
        if batch is _END or expected is None:
            return batch is _END and expected is None
        if isinstance(expected, int):
            return format_4_checksum(batch) == expected
        # The floats of a sequence that computes its batches may come from another kind of device.
        is_computed = self.reader.is_indexed and not self.reader.is_list
        return expected.matches(fingerprint(batch), by_integers=is_computed)

    def drain(self, most: int | None) -> None:
        """Read on to the end, as an earlier run has, but not past ``most`` batches."""
        if not self.reader.is_indexed:
            self.reach(0, ())
            while not self.has_ended and (most is None or self.made <= most):
                self._draw(is_wanted=False)
        self.close()

    def close(self) -> None:
        """Read no more, and let a loader's workers go."""
        iterator = self._iterator
        self._iterator = None
        self._is_open = self.has_ended = True
        self._window.clear()
        is_ours = self.reader.is_loader and iterator is not self.reader.source
        if is_ours and hasattr(iterator, "close"):
            iterator.close()

    def _open(self, state: Any = None) -> None:
        reader = self.reader
        self._is_open = True
        if not self.is_marked:
            self._next_check = sys.maxsize
            self._iterator = None if reader.is_indexed else reader.open()
            return
        call, origin = self.start.origin
        reader.set_randomness(origin)
        states = reader.states() if self.start.states is None else self.start.states
        self.start = self.start._replace(origin=Origin(call, reader.origin()), states=states)
        if not reader.is_indexed:
            self._iterator = reader.open(state)
            self.has_state = reader.saves(self._iterator)

    def _read(self) -> PyTree:
        """The source's next batch as it is, or ``_END``."""
        if self.made == self.total:
            # It gets to see its end, where it may shuffle, draw a seed or stop its workers.
            is_own = self._iterator is self.reader.source and not self.reader.is_loader
            if self.total == self.start.length and self._iterator is not None and not is_own:
                next(self._iterator, None)
            return _END
        if self._iterator is None:
            return self.reader.source[self.made]
        return next(self._iterator, _END)

    def _draw(self, is_wanted: bool = True, is_checked: bool = False) -> PyTree:
        """The next batch or ``_END``, with the notes that marks need."""
        if self.has_ended:
            return _END
        number = self.made + 1
        is_kept = number >= self._next_check or self._shares or (is_checked and not self.has_state)
        is_noted = is_kept or self.has_state
        draws = is_noted and number > 1 and not self.reader.is_list
        before = self.reader.randomness() if draws else {}
        batch = self._read()
        if is_noted and not self.reader.is_list:
            self._watch_generators(number, before)
        if batch is _END:
            self.has_ended = True
        else:
            self.made = number
            if self._converts is None:
                self._converts = self.has_state or is_foreign(batch)
            if self._converts and (is_wanted or is_noted):
                batch = on_host(batch)
        if is_noted or (self.has_ended and not self.reader.is_list):
            check = Check(number, before, None if batch is _END else fingerprint(batch))
            if self._starts_over(check):
                return self._draw(is_wanted, is_checked)
            self._note(check, is_kept)
        return batch

    def _watch_generators(self, number: int, before: Randomness) -> None:
        """Check every batch from now on if a hook and the source draw from the same generator.

        No replay has the hook's draws, so only the very last batches show that they did no harm.
        """
        moved = [path for path, state in self._left.items() if before.get(path, state) != state]
        if moved or number == 1:
            after = self.reader.randomness()
            self._shares |= any(after.get(path) != before[path] for path in moved)
        self._left = after if number == 1 else {}

    def _note(self, check: Check, is_kept: bool) -> None:
        if self.has_state:
            state = None if self.has_ended else self.reader.state_of(self._iterator)
            self._trail.append((check, state))
        if self._has_jumped:
            self._has_jumped = False
            self.reader.settle()
            self._source.loaded = Loaded(check, self.reader.states(), self.start.states)
        if self.has_ended and self._source.loaded is not None:
            self._source.loaded = self._source.loaded._replace(length=self.made)
        if self.has_ended and self.made in self._suspect:
            raise CheckpointError(
                f"the loader gave only {self.made} batches in the pass after the resumed one: it "
                "applies a loaded state to every pass. Have it use that state only once"
            )
        if is_kept and not self.has_ended:
            recent = self.checks[1:][-_AHEAD:] if self._shares else ()
            self.checks = (*self.checks[:1], *recent, check)
            self._plan_check()

    def _plan_check(self) -> None:
        while self._next_check <= self.made:
            self._next_check = 2 if self._next_check == 1 else self._next_check * _CHECK_RATIO

    def _starts_over(self, check: Check) -> bool:
        """Begin anew if the source has applied the state that the pass before was given."""
        loaded = self._source.loaded
        if check.number > 1 or loaded is None or self._has_jumped:
            return False
        self._source.loaded = None
        if not loaded.after:
            return False
        self._suspect = range(loaded.length - loaded.check.number + 1, loaded.length)[:1]
        # The state of a sampler or a dataset in a loader need not tell one batch from the next.
        is_alike = "source" in loaded.after or check.fingerprint == loaded.check.fingerprint
        if not is_alike or not _are_equal(self.reader.states(), loaded.after):
            return False
        self.reader.rewind(loaded.first_states)
        self.made = 0
        self.has_ended = False
        self._suspect = range(max(loaded.length, 1))
        self._open()
        return True

    def _keep(self, is_checked: bool = True) -> PyTree:
        """Draw a batch, which waits in the window if the source is read ahead."""
        batch = self._draw(is_checked=is_checked)
        if self.has_state and batch is not _END:
            self._window.append((batch, Mark(self.start, self.made, self.checks)))
        return batch

    def _skip_to(self, number: int, by_index: bool) -> None:
        if by_index:
            assert self.total is not None
            self.made = max(self.made, min(number, self.total))
            self._plan_check()
        while self.made < number and not self.has_ended:
            self._draw(is_wanted=False)

    def _next_with_state(self) -> Marked:
        while len(self._window) <= _AHEAD and not self.has_ended and self._error is None:
            try:
                self._keep(is_checked=False)
            except Exception as error:  # it comes in the place of its batch
                self._error = error
        if not self._window:
            self.saw_end = self._error is None
            raise self._error or StopIteration
        batch, mark = self._window.popleft()
        # The last batches have too few after them, so their mark holds an earlier state.
        earliest = mark.drawn if self._window else mark.drawn - _AHEAD
        trail = list(itertools.dropwhile(lambda x: x[0].number < earliest, self._trail))
        (base, state), *later = trail
        if base.number >= self.made:
            return batch, mark
        checks = [x for x in mark.checks if x.number <= base.number] + [x for x, _ in later]
        return batch, Mark(mark.start, mark.drawn, tuple(checks), (base.number, state))


def with_checks(mark: Mark, listed: Sequence[PyTree]) -> Mark:
    """A mark in a list, whose batches are still there to be checked when that is needed."""
    numbers = sorted({1, (mark.drawn + 1) // 2, mark.drawn})
    inside = (n for n in numbers if 0 < n <= min(mark.drawn, len(listed)))
    return mark._replace(checks=tuple(Check(n, {}, fingerprint(listed[n - 1])) for n in inside))


def _are_equal(one: Any, other: Any) -> bool:
    """Whether two states are the same. Those that hold objects are never loaded from a file."""
    try:
        return bool(encode(one) == encode(other))
    except TypeError:
        return False


def seek(source: Source, position: Position) -> Pass:
    """The pass that stands at ``position``. If it has ended there, so has the result."""
    mark = position.mark
    assert mark is not None
    current, is_found = _by_state(source, position) or _by_replay(source, position)
    if not is_found:
        _go_on_anyway(source, current, position)
    elif _changed_size(current, mark) is not None:
        _warn(_difference(current, mark), "goes on at the same batch")
    if position.has_ended:
        current.drain(mark.drawn or None)
    return current


def check_next(current: Pass, position: Position, batches: list[PyTree]) -> None:
    """Say so if the first of the ``batches`` that follow a position is not what it was."""
    check = position.following
    if batches and check is not None and not current.matches(batches[0], check.fingerprint):
        _warn("the next batch is not as it was before the stop", "goes on with it as it is now")


def _by_state(source: Source, position: Position) -> tuple[Pass, bool] | None:
    mark = position.mark
    assert mark is not None
    if mark.state is not None:
        current = source.begin(mark.start)
        # A source may reject the state in any way. An error in its data comes again in the replay.
        with contextlib.suppress(Exception):
            current.jump(mark)
            if _reaches(current, position):
                return current, True
        current.close()
        source.loaded = None
    if source.reader is not None:
        source.reader.rewind(mark.start.states)
    return None


def _by_replay(source: Source, position: Position) -> tuple[Pass, bool]:
    assert position.mark is not None
    start = position.mark.start
    earlier = start.earlier
    # A source that shuffles its own list in place would be disordered by a pass with later
    # randomness.
    is_plain = source.reader is not None and source.reader.is_plain
    must_be_in_order = not is_plain and any(x != start.origin for x in earlier or ())
    done = 0
    if not must_be_in_order:
        current = source.begin(start)
        if _reaches(current, position):
            return current, True
        if start.number == 1 or (earlier is None and not _begins_with(current, start.opening)):
            return current, False
        current.drain(start.cost or None)  # the source has taken it for its first
        done = 1
    if earlier is None:
        log.warning("reading %d earlier passes again, to restore the order", start.number - 1)
    for index in range(done, start.number - 1):
        origin = Origin({}, {}) if earlier is None else earlier[index]
        epoch = start.epoch - (start.number - 1 - index)
        source.begin(start._replace(epoch=epoch, origin=origin)).drain(start.cost or None)
    current = source.begin(start)
    return current, _reaches(current, position)


def _reaches(current: Pass, position: Position) -> bool:
    mark = position.mark
    assert mark is not None
    checks = mark.checks
    if position.has_ended and mark.drawn:
        checks = (*checks, Check(mark.drawn + 1, {}, None))
    # A sequence that draws random numbers needs them to flow on into the batches that were ahead.
    start = mark.start.origin.start
    has_drawn = any(start.get(path, state) != state for path, state in position.now.items())
    return current.reach(mark.drawn, checks, by_index=not (position.ahead and has_drawn))


def _begins_with(current: Pass, opening: Fingerprint | int | None) -> bool:
    """Whether the source has started over. Format 4's checksum cannot tell, so that may be."""
    first = current.checks[0].fingerprint if current.checks else None
    if isinstance(opening, Fingerprint) and isinstance(first, Fingerprint):
        return opening.matches(first)
    return isinstance(opening, int)


def _go_on_anyway(source: Source, current: Pass, position: Position) -> None:
    """Say how the run will differ, or refuse it if rows would be lost or doubled."""
    mark = position.mark
    assert mark is not None
    difference = _difference(current, mark)
    if position.has_ended or mark.drawn in (mark.start.length, source.limit):
        _warn(difference, "has finished that pass, but may get other batches than an unbroken one")
        current.close()
        return
    if position.doubt is not None:
        outcome = f"may see some rows twice in this epoch and others not, as {position.doubt}"
    elif _changed_size(current, mark) is None and current.reader.differs_in_noise():
        outcome = "has the samplers' order, but the dataset's own random numbers are others"
    else:
        current.close()
        raise CheckpointError(
            f"the run stopped after {mark.drawn} batches of a pass, but {difference}, so some rows "
            f"would be trained on twice and others never. {_REMEDY}"
        )
    _warn(difference, outcome)
    current.reach(mark.drawn, ())


def _difference(current: Pass, mark: Mark) -> str:
    return _changed_size(current, mark) or "the order of the batches could not be restored"


def _changed_size(current: Pass, mark: Mark) -> str | None:
    old, new = (
        getattr(checks[0].fingerprint, "rows", None) if checks else None
        for checks in (mark.checks, current.checks)
    )
    if None not in (old, new) and old != new:
        return f"the batch size was {old} and is now {new}"
    old = mark.start.length
    new = current.start.length
    if None not in (old, new) and old != new:
        return f"a pass had {old} batches and now has {new}, as with another batch size"
    return None


def _warn(difference: str, outcome: str) -> None:
    warnings.warn(f"{difference}. The resumed run {outcome}", stacklevel=2)
