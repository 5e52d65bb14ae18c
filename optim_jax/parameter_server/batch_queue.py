"""The run's batches, dealt one at a time to whichever worker is free."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from optim_jax._trees import PyTree
from optim_jax.training.feed import ONE_PASS, Batches, Feed


class NumberedBatch(NamedTuple):
    """A batch, its number in the run from 0, and its epoch."""

    number: int
    epoch: int
    batch: PyTree


class Position(NamedTuple):
    """How far the deal has come: in all, and in ``epoch``. ``(n, 3, 0)`` is the end of epoch 2."""

    step: int = 0
    epoch: int = 1
    batches: int = 0


class BatchQueue:
    """Deals each batch once, and again if its worker dies."""

    def __init__(self, source: Batches, epochs: int, position: Position) -> None:
        self.position = position
        self.returned: deque[NumberedBatch] = deque()
        self._batches = self._deal(Feed(source, None, 0), epochs)
        self._next: NumberedBatch | None = None
        self.prepare()

    def prepare(self) -> None:
        """Make the next batch, best while the workers are busy. It also finds an epoch's end."""
        if self._next is None:
            self._next = next(self._batches, None)

    def take(self, fresh: bool) -> NumberedBatch | None:
        """A batch that was given back, or else, if ``fresh``, the next one."""
        if self.returned:
            return self.returned.popleft()
        self.prepare()
        if not fresh or self._next is None:
            return None
        item, self._next = self._next, None
        self.position = Position(item.number + 1, item.epoch, self.position.batches + 1)
        return item

    def give_back(self, items: Iterable[NumberedBatch]) -> None:
        self.returned.extend(items)

    @property
    def empty(self) -> bool:
        self.prepare()
        return self._next is None and not self.returned

    def _deal(self, feed: Feed, epochs: int) -> Iterator[NumberedBatch]:
        while (epoch := self.position.epoch) <= epochs:
            for batch in feed.epoch(epoch, self.position.batches)[0]:
                yield NumberedBatch(self.position.step, epoch, batch)
            if not self.position.batches:
                raise ValueError(f"epoch {epoch} has no batches{ONE_PASS}")
            self.position = Position(self.position.step, epoch + 1, 0)
