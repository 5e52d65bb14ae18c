"""The signals that ask a run to stop: Ctrl-C, SIGTERM and a closed terminal."""

import contextlib
import errno
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from optim_jax.errors import Interrupted

_HANG_UP = getattr(signal, "SIGHUP", None)
_BROKEN_PIPE = getattr(signal, "SIGPIPE", None)


class _Listeners(threading.local):
    """The actions of a thread's open :func:`on_signals` blocks, and who ends the program."""

    def __init__(self) -> None:
        self.actions: list[Callable[[int], None]] = []
        self.caller_exits = False

    def tell(self, number: int) -> None:
        for action in self.actions:
            action(number)


_listeners = _Listeners()


def stop_signals() -> list[int]:
    """The signals to handle. Only the main thread can handle any, and ``nohup`` is respected."""
    if threading.current_thread() is not threading.main_thread():
        return []
    hangs_up = _HANG_UP is not None and signal.getsignal(_HANG_UP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


@contextlib.contextmanager
def on_signals(action: Callable[[int], None]) -> Iterator[None]:
    """Put a signal's usual effect off until the block ends, and call ``action`` with its number.

    The block may end early by raising ``Interrupted``. If the program has a handler of its own,
    and that returns, the program goes on after the block. Of nested blocks the inner ones raise
    ``Interrupted``, and the outermost has the effect.
    """
    is_outermost = not _listeners.actions
    received: list[int] = []
    _listeners.actions += [received.append, action]
    try:
        with _handling() if is_outermost else contextlib.nullcontext():
            yield
        if received:
            raise Interrupted(received[0])
    except Interrupted as stop:
        if _listeners.caller_exits or not is_outermost:
            raise
        _take_effect(stop.number)
    finally:
        del _listeners.actions[-2:]


@contextlib.contextmanager
def raising_interrupted() -> Iterator[None]:
    """Have :func:`on_signals` end with ``Interrupted``, for a command that has more to say."""
    before = _listeners.caller_exits
    _listeners.caller_exits = True
    try:
        yield
    finally:
        _listeners.caller_exits = before


def print_or_stop(line: str) -> None:
    """Print ``line``. If the reader has gone, as ``head`` does, stop the run as on a signal."""
    try:
        print(line, flush=True)
    except OSError as error:
        if not _listeners.actions or _HANG_UP is None:
            raise
        _listeners.tell(signal.SIGPIPE if isinstance(error, BrokenPipeError) else _HANG_UP)


@contextlib.contextmanager
def _handling() -> Iterator[None]:
    """Tell the listeners of the first signal that the program does not ignore.

    A second Ctrl-C or SIGTERM acts as it did before. A second SIGHUP does not, because closing a
    terminal often sends two.
    """
    handlers = {number: signal.getsignal(number) for number in stop_signals()}
    previous = {number: x for number, x in handlers.items() if x not in (signal.SIG_IGN, None)}

    def stop(number: int, frame: Any) -> None:
        for other in previous.keys() - {_HANG_UP}:
            signal.signal(other, previous[other])
        _listeners.tell(number)

    try:
        for number in previous:
            signal.signal(number, stop)
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _take_effect(number: int) -> None:
    """Do what the signal would have done, but leave Python the time to flush and clean up."""
    handler = signal.getsignal(number)
    if handler is signal.default_int_handler:
        raise KeyboardInterrupt from None
    if callable(handler):
        handler(number, None)
    elif number == _BROKEN_PIPE:
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
    else:
        raise SystemExit(128 + number) from None
