"""A place in a source's batches, with the evidence that a resumed run has found it again.

A batch is known by a fingerprint, which allows for another machine's rounding. The order of the
batches follows from the source's epoch and from random generators: the global ones of Python, NumPy
and PyTorch, and whichever are attributes of the source or of its parts, such as its sampler.
"""

import contextlib
import random
import sys
import zlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.step.batches import is_foreign, on_host

_SAMPLE = 1024  # elements of each array that a fingerprint covers
_SPREAD = np.arange(_SAMPLE) * (5**0.5 - 1) / 2 % 1  # no stride, which might keep to one column
_WEIGHTS = np.cos(np.arange(_SAMPLE) ** 2.0)
_ROUNDING = 1e-5
# The state of each generator and each epoch, by its path. A global one goes by its library.
Randomness: TypeAlias = dict[str, Hashable]
_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset", "transform", "collate_fn")
_EPOCHS = ("epoch", "_epoch", "iteration")  # where a set_epoch may keep its argument
# Up to these numbers, a resume may repeat all passes from the first. Beyond, it needs a reason.
_FEW_PASSES = 64
_FEW_BATCHES = 2000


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


def parts_of(whole: Any, path: str, depth: int = 5) -> dict[str, Any]:
    """``whole`` and the loaders, samplers, datasets and transforms inside it, by their paths."""
    parts = {path: whole}
    attributes = getattr(whole, "__dict__", {})
    for name in _PARTS if depth else ():
        if attributes.get(name) is not None:
            parts |= parts_of(attributes[name], f"{path}.{name}", depth - 1)
    return parts


def randomness_of(parts: dict[str, Any]) -> Randomness:
    """The present state of the global generators, and of those in ``parts``."""
    states = {path: _state_of(generator) for path, generator in _generators(parts).items()}
    return states | {path: epoch for path, (_, epoch) in _epochs(parts).items()}


def set_randomness(parts: dict[str, Any], saved: Randomness) -> None:
    """Undo :func:`randomness_of`, as far as ``saved`` goes."""
    for path, (part, epoch) in _epochs(parts).items():
        if saved.get(path, epoch) != epoch:
            part.set_epoch(saved[path])
    for path, generator in _generators(parts).items():
        if path in saved:
            _set_state(generator, saved[path])


@contextlib.contextmanager
def borrowed_randomness(parts: dict[str, Any]) -> Iterator[None]:
    """Leave the global generators, and those in ``parts``, as they were."""
    saved = randomness_of(parts)
    try:
        yield
    finally:
        set_randomness(parts, saved)


def _generators(parts: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"random": random, "numpy": np.random}
    kinds: tuple[type, ...] = random.Random, np.random.RandomState, np.random.Generator
    torch = sys.modules.get("torch")
    if torch is not None:
        found["torch"] = torch.default_generator
        kinds = (*kinds, torch.Generator)
    for path, part in parts.items():
        for name, x in list(getattr(part, "__dict__", {}).items()):
            if issubclass(type(x), kinds) and not isinstance(x, random.SystemRandom):
                found[f"{path}.{name}"] = x
    return found


def _epochs(parts: dict[str, Any]) -> dict[str, tuple[Any, int]]:
    found = {}
    for path, part in parts.items():
        for name in _EPOCHS if hasattr(part, "set_epoch") else ():
            epoch = getattr(part, name, None)
            if isinstance(epoch, int | np.integer):
                found[f"{path}.set_epoch"] = part, int(epoch)
                break
    return found


def _state_of(generator: Any) -> Hashable:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return frozen(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return frozen(generator.get_state(legacy=False))
    return generator.get_state().numpy().tobytes()


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _thawed(state)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_thawed(state))
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def frozen(state: Any) -> Hashable:
    """The state of one of NumPy's generators, in a form that can be compared and hashed."""
    if isinstance(state, dict):
        return "dict", tuple((key, frozen(value)) for key, value in state.items())
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _thawed(state: Any) -> Any:
    if not isinstance(state, tuple):
        return state
    kind, content = state
    if kind == "dict":
        return {key: _thawed(value) for key, value in content}
    return np.frombuffer(content, kind)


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
