"""The ordinary hooks that an engine has, and when each is due."""

import enum
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from optim_jax.training.run import Run


class Order(enum.IntEnum):
    """When the ready-made hooks run among those of their event. Any number between them serves.

    Attributes:
        SAVE_ON_SIGNAL: After a signal, every checkpoint hook saves.
        INTERRUPT: Then the first of them ends the run.
        RESTORE: A checkpoint is restored, before any other hook looks at the run.
        DEFAULT: Your own hooks, which may add to a record.
        REPORT: The record is printed and logged.
        CHECK: A run that has diverged is ended.
        DECIDE: Hooks that watch a metric act on one that was added meanwhile.
        SAVE: A checkpoint is saved.
        AFTER_SAVE: What must not keep the last checkpoint from being written.
    """

    SAVE_ON_SIGNAL = -(10**9) - 1
    INTERRUPT = -(10**9)
    RESTORE = -100
    DEFAULT = 0
    REPORT = 1
    CHECK = 2
    DECIDE = 99
    SAVE = 100
    AFTER_SAVE = 101


class Handler(NamedTuple):
    """``Engine.on`` documents the fields."""

    event: str
    hook: Callable[[Run], Any]
    every: int
    training: bool | None
    order: int
    exact: bool


class Handlers:
    """At an epoch's end, the hooks of ``end_epoch`` and of ``record`` run in one order."""

    def __init__(self) -> None:
        self._lists: dict[str, list[Handler]] = defaultdict(list)

    def add(self, handler: Handler) -> None:
        own = self._lists["end_epoch" if handler.event == "record" else handler.event]
        own.append(handler)
        own.sort(key=lambda handler: handler.order)

    def fire(self, event: str, run: Run, count: int = 0, advance: int = 1) -> None:
        """Call the hooks whose ``every`` divides one of the ``advance`` numbers up to ``count``."""
        for handler in self._lists[event]:
            if count % handler.every < advance and handler.training in (None, run.training):
                handler.hook(run)

    def fire_after(self, run: Run, *, record: bool, epoch: bool) -> None:
        """Call the hooks for a new record, for the end of an epoch, or for both."""
        counts = {"record": record and len(run.history), "end_epoch": epoch and run.epoch}
        for handler in self._lists["end_epoch"]:
            count = counts[handler.event]
            if count and count % handler.every == 0 and handler.training is not False:
                handler.hook(run)

    def intervals(self, event: str) -> list[int]:
        """The ``every`` of each hook that must see training's very step."""
        own = (x for x in self._lists[event] if x.training is not False)
        return [x.every for x in own if x.exact or event != "update"]
