"""Drawing items in another thread, a fixed number ahead of their use."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
_END = object()


class Prefetcher(Iterator[T]):
    """Gives ``items`` in order. An error comes in the place of its item, with its traceback.

    Nothing is drawn before the first item is asked for.
    """

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._items, self._depth = items, depth
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._pending: deque[Future[Any]] = deque()

    def __next__(self) -> T:
        while len(self._pending) <= self._depth:
            self._pending.append(self._thread.submit(next, self._items, _END))
        if (item := self._pending.popleft().result()) is _END:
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
