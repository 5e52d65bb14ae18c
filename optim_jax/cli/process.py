"""Settings of the whole process, which a command may make and a library must not.

This module loads before JAX does, so it imports nothing heavy.
"""

import _thread
import contextlib
import io
import os
import signal
import sys
import threading
from typing import Any

from optim_jax._signals import stop_signals


def exit_on_signals() -> None:
    """Have Ctrl-C, SIGTERM and SIGHUP end the process at once, except where a run handles them.

    A ``KeyboardInterrupt`` would not do: imports turn it into other errors, and callbacks of the
    garbage collector swallow it. All our files are written so that a sudden end loses nothing.
    """

    def leave(number: int, frame: Any) -> None:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            if sys.stderr.isatty():
                os.write(2, b"\x1b[?25h\n")  # the progress bar hides the cursor
        os._exit(128 + number)

    for number in stop_signals():
        signal.signal(number, leave)


def handle_unraisable(failure: Any) -> None:
    """A ``sys.unraisablehook`` that repeats a Ctrl-C that was swallowed."""
    if isinstance(failure.exc_value, KeyboardInterrupt):
        threading.Timer(0.01, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(failure)


def flush_output() -> bool:
    """Flush both streams, and say whether that worked. One that has no reader is silenced."""
    worked = True
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            worked = False
            with contextlib.suppress(io.UnsupportedOperation):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return worked
