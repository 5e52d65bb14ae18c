"""A place in a source's batches, with the evidence that a resumed run has found it again."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from optim_jax.training.fingerprints import Fingerprint
from optim_jax.training.randomness import Randomness, randomness_of

# Up to these numbers, a resume may repeat all passes from the first. Beyond, it needs a reason.
_FEW_PASSES = 64
_FEW_BATCHES = 2000


class Check(NamedTuple):
    """A batch that a resumed run must get too, by its number from 1.

    ``before`` held when it was drawn. The fingerprint is None for the pass's end, and a checksum in
    format 4.
    """

    number: int
    before: Randomness
    fingerprint: Fingerprint | int | None


class Origin(NamedTuple):
    """The randomness at the call of a function of the epoch, and when its batches were begun."""

    call: Randomness
    start: Randomness


class Start(NamedTuple):
    """How a pass began.

    Attributes:
        number: Which pass of the run it is, from 1.
        epoch: What a function of the epoch was given.
        length: Its number of batches, if that is known.
        origin: Its randomness.
        earlier: That of all earlier passes, while they are few and short.
        cost: How many batches it would take to repeat those.
        opening: The first batch of the first pass.
        states: Each ``state_dict`` that the source had before it was first read, by its path.
    """

    number: int = 1
    epoch: int = 1
    length: int | None = None
    origin: Origin = Origin({}, {})
    earlier: tuple[Origin, ...] | None = ()
    cost: int = 0
    opening: Fingerprint | int | None = None
    states: dict[str, Any] | None = None

    def following(self, epoch: int, cost: int, checks: tuple[Check, ...]) -> "Start":
        """The start of the next pass, after this one has had that ``cost`` and those ``checks``."""
        cost += self.cost
        earlier = None
        if self.earlier is not None and self.number <= _FEW_PASSES and cost <= _FEW_BATCHES:
            earlier = (*self.earlier, self.origin)
        opening = checks[0].fingerprint if checks and self.number == 1 else self.opening
        empty = Origin({}, {})
        return Start(self.number + 1, epoch, None, empty, earlier, cost, opening, self.states)


class Mark(NamedTuple):
    """The place after ``drawn`` batches of a pass.

    ``state`` is a number of batches, at most that many, and the source's own state after them.
    """

    start: Start
    drawn: int
    checks: tuple[Check, ...]
    state: tuple[int, Any] | None = None


class Position(NamedTuple):
    """Where a run stands in its batches.

    Attributes:
        mark: The place after the last batch that was trained on, if there is one.
        has_ended: Whether the pass has ended with it.
        ahead: How many more times the source had been asked for a batch.
        now: The randomness after that.
        following: The next batch, if the run had taken that.
        doubt: A reason why the order may be beyond restoring, through no fault of the source.
    """

    mark: Mark | None
    has_ended: bool
    ahead: int
    now: Randomness
    following: Check | None = None
    doubt: str | None = None

    def packed(self) -> dict[str, Any]:
        """As plain containers. All that the source itself has made is under ``states``."""
        table: dict[Hashable, int] = {}

        def indices(saved: Randomness) -> dict[str, int]:
            return {path: table.setdefault(state, len(table)) for path, state in saved.items()}

        def plain(check: Check) -> tuple[Any, ...]:
            return check.number, indices(check.before), _plain(check.fingerprint)

        data: dict[str, Any] = {
            "has_ended": self.has_ended,
            "ahead": self.ahead,
            "now": indices(self.now),
            "doubt": self.doubt,
        }
        if self.mark is not None:
            start, drawn, checks, state = self.mark
            origins = [*(start.earlier or ()), start.origin]
            data |= {
                "pass": start.number,
                "epoch": start.epoch,
                "length": start.length,
                "origins": [list(map(indices, origin)) for origin in origins],
                "cost": start.cost,
                "opening": _plain(start.opening),
                "drawn": drawn,
                "checks": list(map(plain, checks)),
                "following": self.following and plain(self.following),
                "states": (start.states, state),
            }
        return data | {"randomness": list(table)}


def unpacked(data: dict[str, Any] | None, is_endless: bool) -> Position | None:
    """Undo :meth:`Position.packed`. Empty data mean that the source is to be read afresh."""
    if data is None or (is_endless and not data.get("suits_endless", True)):
        return None

    def states(indices: dict[str, int]) -> Randomness:
        return {path: data["randomness"][index] for path, index in indices.items()}

    def check(number: int, before: dict[str, int], fingerprint: Any) -> Check:
        return Check(number, states(before), _named(fingerprint))

    now = states(data.get("now", {}))
    if "pass" not in data:
        return Position(None, True, 0, now)
    *origins, origin = (Origin(*map(states, pair)) for pair in data["origins"])
    earlier = tuple(origins) if len(origins) == data["pass"] - 1 else None
    first_states, state = data.get("states", (None, None))
    where = data["pass"], data["epoch"], data["length"]
    start = Start(*where, origin, earlier, data["cost"], _named(data["opening"]), first_states)
    checks = tuple(check(*x) for x in data["checks"])
    mark = Mark(start, data["drawn"], checks, state)
    following = data["following"] and check(*data["following"])
    return Position(mark, data["has_ended"], data["ahead"], now, following, data.get("doubt"))


def with_present_generators(data: dict[str, Any]) -> dict[str, Any]:
    """A packed position that will leave the global generators as they are now."""
    position = unpacked(data, is_endless=False)
    assert position is not None
    return data | position._replace(now=position.now | randomness_of({})).packed()


def _plain(fingerprint: Any) -> Any:
    return tuple(fingerprint) if isinstance(fingerprint, tuple) else fingerprint


def _named(fingerprint: Any) -> Any:
    return Fingerprint(*fingerprint) if isinstance(fingerprint, tuple) else fingerprint
