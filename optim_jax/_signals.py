"""The signals that ask a run to stop: Ctrl-C, SIGTERM and a closed terminal."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_HANG_UP = getattr(signal, "SIGHUP", None)
_listeners: list[Callable[[int], None]] = []


def stop_signals() -> list[int]:
    """The signals to handle. Only the main thread can handle any, and ``nohup`` is respected."""
    if threading.current_thread() is not threading.main_thread():
        return []
    hangs_up = _HANG_UP is not None and signal.getsignal(_HANG_UP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


@contextlib.contextmanager
def on_signals(action: Callable[[int], None]) -> Iterator[None]:
    """Call ``action`` with the number of the first signal, and when the output's reader has gone.

    A second Ctrl-C or SIGTERM acts as it did before. A second SIGHUP does not, because closing a
    terminal often sends two.
    """
    previous = {number: signal.getsignal(number) for number in stop_signals()}

    def stop(number: int, frame: Any) -> None:
        for other in previous.keys() - {_HANG_UP}:
            signal.signal(other, previous[other])
        action(number)

    _listeners.append(action)
    try:
        for number in previous:
            signal.signal(number, stop)
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _listeners.remove(action)


def print_or_stop(line: str) -> None:
    """Print ``line``. If the reader has gone, as ``head`` does, stop the run as on a signal."""
    try:
        print(line, flush=True)
    except OSError as error:
        if not _listeners or _HANG_UP is None:
            raise
        _listeners[-1](signal.SIGPIPE if isinstance(error, BrokenPipeError) else _HANG_UP)
