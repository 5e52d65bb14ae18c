"""Finding a saved position in a source again, and making sure of it.

The source's own state is tried first, then the position's pass from its start, and then all passes
from the first. Whichever is used must give the batches that the position has fingerprints of.
"""

import contextlib
import warnings

from optim_jax._trees import PyTree
from optim_jax.errors import CheckpointError, log
from optim_jax.training.fingerprints import Fingerprint
from optim_jax.training.passes import Pass, Source
from optim_jax.training.positions import Check, Mark, Origin, Position

_REMEDY = (
    "Resume with the source as the run's first launch made it: the same data, batch size and "
    "seeds, and not read from since. Or take this epoch again from its first batch, with "
    'engine.on("start", oj.Run.restart_epoch, training=True)'
)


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
    # A source that shuffles its own list in place would be spoilt by a pass with later randomness.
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
    old, new = mark.start.length, current.start.length
    if None not in (old, new) and old != new:
        return f"a pass had {old} batches and now has {new}, as with another batch size"
    return None


def _warn(difference: str, outcome: str) -> None:
    warnings.warn(f"{difference}. The resumed run {outcome}", stacklevel=2)
