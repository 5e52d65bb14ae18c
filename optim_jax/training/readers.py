"""One pass over a source of batches, from any position, for each kind of source."""

import contextlib
import copy
import itertools
import random
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np

from optim_jax._trees import PyTree
from optim_jax.training.batches import checksum, is_foreign, on_host


class Position(NamedTuple):
    """A place in a pass over a source.

    Attributes:
        drawn: The number of batches that the pass has given. It is 0 between passes.
        first: The checksum of its first batch.
        random: The state of the global random generators, if the source draws from them.
        state: What the source needs to get there.
    """

    drawn: int = 0
    first: int | None = None
    random: Any = None
    state: Any = None


def reader_of(source: Iterable[PyTree]) -> "Reader":
    """The reader that suits ``source``."""
    if hasattr(source, "state_dict") and hasattr(source, "load_state_dict"):
        return StatefulReader(source)
    is_torch = isinstance(source, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ()))
    return DataLoaderReader(source) if is_torch else Reader(source)


class Reader:
    """Reads any iterable. If its iterator cannot save its position as Grain's do, it is replayed.

    Attributes:
        is_loader: Whether the source is made to be read ahead of the step, in another thread.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        packages = {kind.__module__.split(".")[0] for kind in type(source).__mro__}
        self.is_loader = type(self) is not Reader or "grain" in packages

    def length(self) -> int | None:
        """The number of batches in a pass, if that is certain."""
        data = sys.modules.get("torch.utils.data")
        if isinstance(getattr(self.source, "dataset", None), getattr(data, "IterableDataset", ())):
            return None
        return len(self.source) if isinstance(self.source, Sized) else None

    def read(self, at: Position) -> Generator[tuple[PyTree, Position], None, None]:
        """The batches after ``at``, each with the position after it."""
        iterator, drawn = self._open(at)
        first, converts = at.first, self.is_loader
        try:
            for batch in map(next, itertools.repeat(iterator)):  # iter() again might reset it
                converts = converts or (drawn in (0, at.drawn) and is_foreign(batch))
                batch = on_host(batch) if converts and not 0 < drawn < at.drawn else batch
                if (drawn := drawn + 1) == 1 and (first := checksum(batch)) != at.first:
                    warn_of_order(at.first is not None)
                if drawn > at.drawn:
                    yield batch, Position(drawn, first, *self._mark(iterator))
        finally:
            if self.is_loader and iterator is not self.source and hasattr(iterator, "close"):
                iterator.close()

    def between(self, last: Position) -> Position:
        """The position now, when no pass is under way, given that after the ``last`` batch."""
        return Position()

    def go_on(self, saved: Position) -> None:
        """Get ready for the pass that follows a position from :meth:`between`."""

    def may_lose_order(self, varies: bool | None, starts_over: bool) -> bool:
        """Whether a pass that follows :meth:`go_on` may be another than in an unbroken run.

        ``varies`` tells whether the earlier passes began with different batches, if there were
        several, and ``starts_over`` whether this one begins as the very first did.
        """
        return bool(varies)

    def _open(self, at: Position) -> tuple[Iterator[PyTree], int]:
        """An iterator, and the number of batches that lie behind it."""
        iterator = iter(self.source)
        self._saves = hasattr(iterator, "get_state") and hasattr(iterator, "set_state")
        if not self._saves or at.state is None:
            return iterator, 0
        iterator.set_state(at.state)
        return iterator, at.drawn

    def _mark(self, iterator: Any) -> tuple[Any, Any]:
        return None, copy.deepcopy(iterator.get_state()) if self._saves else None


class DataLoaderReader(Reader):
    """Replays a pass of PyTorch's ``DataLoader`` from the generators' states at its start."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        inner = getattr(source.batch_sampler, "sampler", source.batch_sampler)
        samplers = source.sampler, inner, getattr(source.sampler, "sampler", None)
        self._samplers = [x for x in samplers if x is not None]
        generators = (getattr(x, "generator", None) for x in (source, *self._samplers))
        self._generators: list[Any] = [x for x in generators if hasattr(x, "get_state")]
        self._counting = [x for x in self._samplers if hasattr(x, "set_epoch")]

    def between(self, last: Position) -> Position:
        state = {
            "generators": [x.get_state() for x in self._generators],
            "epochs": [getattr(x, "epoch", None) for x in self._counting],
            "has_workers": self._has_workers(),
        }
        return Position(0, None, random_state(), state)

    def go_on(self, saved: Position) -> None:
        if not isinstance(state := saved.state, dict) or "has_workers" not in state:
            return
        # A loader draws one more seed when it starts its workers, and persistent ones start once.
        if self.source.persistent_workers and state["has_workers"] != self._has_workers():
            vars(self.source)["_iterator"] = iter(self.source) if state["has_workers"] else None
        for generator, own in zip(self._generators, state["generators"], strict=False):
            generator.set_state(own)
        for sampler, epoch in zip(self._counting, state["epochs"], strict=False):
            if epoch is not None:
                sampler.set_epoch(epoch)
        set_random_state(saved.random)

    def may_lose_order(self, varies: bool | None, starts_over: bool) -> bool:
        is_known = all(type(x).__module__.startswith("torch.") for x in self._samplers)
        return starts_over and (not is_known if varies is None else varies)

    def _open(self, at: Position) -> tuple[Iterator[PyTree], int]:
        self.go_on(at)
        self._start = self.between(at)
        return iter(self.source), 0

    def _mark(self, iterator: Any) -> tuple[Any, Any]:
        return self._start.random, self._start.state

    def _has_workers(self) -> bool:
        return vars(self.source).get("_iterator") is not None


class StatefulReader(Reader):
    """Reads a source that has a ``state_dict``, such as torchdata's ``StatefulDataLoader``."""

    def between(self, last: Position) -> Position:
        return Position(0, None, random_state(), last.state)

    def go_on(self, saved: Position) -> None:
        if saved.state is not None:  # that after a pass's last batch, so let the pass end
            self.source.load_state_dict(saved.state)
            list(itertools.islice(self.source, 1))
        set_random_state(saved.random)

    def may_lose_order(self, varies: bool | None, starts_over: bool) -> bool:
        return starts_over and bool(varies)

    def _open(self, at: Position) -> tuple[Iterator[PyTree], int]:
        if at.state is None:
            return iter(self.source), 0
        self.source.load_state_dict(at.state)
        iterator = iter(self.source)
        set_random_state(at.random)
        return iterator, at.drawn

    def _mark(self, iterator: Any) -> tuple[Any, Any]:
        return random_state(), copy.deepcopy(self.source.state_dict())


def warn_of_order(is_lost: bool) -> None:
    """Say so if a resumed run will not see the batches of an unbroken one."""
    if is_lost:
        warnings.warn(
            "the order of the batches could not be restored, so this run may not see those of an "
            "unbroken one. To resume exactly, give a function from the epoch's number to its "
            "batches, or a loader whose sampler draws from PyTorch's generators or has a state",
            stacklevel=2,
        )


def random_state() -> tuple[Any, ...]:
    """The states of the global generators of Python, NumPy and, if it is in use, PyTorch."""
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch and torch.get_rng_state()


def set_random_state(state: tuple[Any, ...] | None) -> None:
    """Undo :func:`random_state`."""
    if state is not None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        if state[2] is not None:
            sys.modules["torch"].set_rng_state(state[2])


@contextlib.contextmanager
def borrowed_randomness() -> Iterator[None]:
    """Leave the global generators as they were."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)
