"""The work that the driver gives the actors: the run's description, and its batches."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import optax

from optim_jax._json import decode
from optim_jax._patterns import trainable, with_frozen
from optim_jax._trees import PyTree
from optim_jax.distributed.equations import Method
from optim_jax.engine.run import encoded_position
from optim_jax.loaders.iterator import ONE_PASS, Batches, Delivery, EpochIterator


class Job(NamedTuple):
    """``fn`` and ``options`` are ``make_train_step``'s, and ``params`` to ``key`` the run's start.

    If the job ``accumulates``, an update may have several batches.
    """

    fn: Callable[..., Any]
    options: dict[str, Any]
    method: Method
    synchronous: bool
    workers: int
    params: optax.Params
    model_state: PyTree
    key: Any
    accumulates: bool = False

    def trainable(self, params: optax.Params) -> optax.Params:
        """Return ``params`` with None for the frozen weights, which never travel."""
        return trainable(params, self.options.get("frozen", ()))

    def with_frozen(self, trained: optax.Params) -> optax.Params:
        """Undo :meth:`trainable`."""
        return with_frozen(self.params, trained)


class Update(NamedTuple):
    """The batches of one update, its number in the run from 0, and its epoch."""

    number: int
    epoch: int
    batches: Sequence[PyTree]


class Position(NamedTuple):
    """How far the deal has come. ``(n, 3, 0)`` is the end of epoch 2, after ``n`` updates.

    ``batches`` counts those of the epoch's finished rounds. Within a round, ``round`` has the
    number of its batches, of its updates, and of those that have been dealt.
    """

    step: int = 0
    epoch: int = 1
    batches: int = 0
    round: Sequence[int] | None = None


class BatchQueue:
    """Deals each batch once, and again if its worker dies.

    With ``accumulate``, a round of batches is dealt out in turn, as on a mesh, to an update for
    each worker. An epoch's last round may have fewer updates, and fewer batches in them.
    """

    def __init__(
        self,
        source: Batches,
        epochs: int,
        position: Position,
        workers: int = 1,
        accumulate: int = 1,
        source_position: Any = None,
    ) -> None:
        self.position = position
        self.returned: deque[Update] = deque()
        self._accumulate = accumulate
        self._round_length = workers * accumulate if accumulate > 1 else 1
        longest = max(self._round_length, position.round[0] if position.round else 1)
        self._iterator = EpochIterator(
            source, None, 0, decode(source_position), Delivery(lookahead=longest)
        )
        self._updates = self._deal(epochs)
        self._next: tuple[Update, Position] | None = None
        self.prepare()

    def prepare(self) -> Update | None:
        """Make the next update, best while the workers are busy. It also finds an epoch's end."""
        if self._next is None:
            self._next = next(self._updates, None)
        return None if self._next is None else self._next[0]

    def take(self, fresh: bool) -> Update | None:
        """An update that was given back, or else, if ``fresh``, the next one."""
        if self.returned:
            return self.returned.popleft()
        self.prepare()
        if not fresh or self._next is None:
            return None
        update, self.position = self._next
        self._next = None
        return update

    def give_back(self, updates: Iterable[Update]) -> None:
        self.returned.extend(updates)

    def source_position(self) -> Any:
        """JSON data with which a later queue brings the source to ``position``, in its order."""
        return encoded_position(self._iterator.position(self.position.batches))

    @property
    def empty(self) -> bool:
        return self.prepare() is None and not self.returned

    def _deal(self, epochs: int) -> Iterator[tuple[Update, Position]]:
        """Each update, and the position after it."""
        while (epoch := self.position.epoch) <= epochs:
            source = iter(self._iterator.epoch(epoch, self.position.batches)[0])
            while True:
                length, updates, dealt = self.position.round or (self._round_length, 0, 0)
                batches = list(itertools.islice(source, length))
                if not batches:
                    break
                yield from self._round(batches, updates, dealt)
            if not self.position.batches:
                raise ValueError(f"epoch {epoch} has no batches{ONE_PASS}")
            self._iterator.end_epoch()
            self.position = Position(self.position.step, epoch + 1, 0)

    def _round(
        self, batches: list[PyTree], updates: int, dealt: int
    ) -> Iterator[tuple[Update, Position]]:
        updates = updates or -(-len(batches) // self._accumulate)
        for i in range(dealt, updates):
            step, epoch, before, _ = self.position
            after = Position(step + 1, epoch, before, (len(batches), updates, i + 1))
            if i + 1 == updates:
                after = Position(step + 1, epoch, before + len(batches))
            yield Update(step, epoch, batches[i::updates]), after
