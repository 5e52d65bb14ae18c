"""The run's batches, dealt one at a time to whichever worker is free."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from optim_jax._trees import PyTree
from optim_jax.training.feed import ONE_PASS, Batches, Feed


class Ticket(NamedTuple):
    """A batch, its number in the run from 0, and its epoch."""

    number: int
    epoch: int
    batch: PyTree


class Position(NamedTuple):
    """How far the deal has come: in all, and in ``epoch``. ``(n, 3, 0)`` is the end of epoch 2."""

    step: int = 0
    epoch: int = 1
    batches: int = 0


class Dealer:
    """Deals each batch once, and again if its worker dies."""

    def __init__(self, source: Batches, epochs: int, position: Position) -> None:
        self.position = position
        self.returned: deque[Ticket] = deque()
        self._tickets = self._deal(Feed(source, None, 0), epochs)
        self._next: Ticket | None = None
        self.prepare()

    def prepare(self) -> None:
        """Make the next batch, best while the workers are busy. It also finds an epoch's end."""
        if self._next is None:
            self._next = next(self._tickets, None)

    def take(self, fresh: bool) -> Ticket | None:
        """A batch that was given back, or else, if ``fresh``, the next one."""
        if self.returned:
            return self.returned.popleft()
        self.prepare()
        if not fresh or self._next is None:
            return None
        ticket, self._next = self._next, None
        self.position = Position(ticket.number + 1, ticket.epoch, self.position.batches + 1)
        return ticket

    def give_back(self, tickets: Iterable[Ticket]) -> None:
        self.returned.extend(tickets)

    @property
    def empty(self) -> bool:
        self.prepare()
        return self._next is None and not self.returned

    def _deal(self, feed: Feed, epochs: int) -> Iterator[Ticket]:
        while (epoch := self.position.epoch) <= epochs:
            for batch in feed.epoch(epoch, self.position.batches)[0]:
                yield Ticket(self.position.step, epoch, batch)
            if not self.position.batches:
                raise ValueError(f"epoch {epoch} has no batches{ONE_PASS}")
            self.position = Position(self.position.step, epoch + 1, 0)
