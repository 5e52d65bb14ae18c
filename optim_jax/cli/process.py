"""Settings of the whole process, which a command may make and a library must not.

This module loads before JAX does, so it imports nothing heavy.
"""

import contextlib
import io
import os
import shutil
import signal
import stat
import sys
from pathlib import Path
from typing import Any

from optim_jax._files import require_writable
from optim_jax._signals import stop_signals
from optim_jax.errors import log

_STAMP_BYTES = 8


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


def cache_compilations() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX is told of another."""
    import jax
    import platformdirs

    # With JAX's cache comes XLA's own for a GPU's tuning, in which a failed write ends the run.
    xla_caches = os.environ.get("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
    jax.config.update("jax_persistent_cache_enable_xla_caches", xla_caches)
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = platformdirs.user_cache_path("optim-jax")
    try:
        _make_private(folder)
        require_writable(folder)
        _remove_damaged(folder)
    except OSError as error:
        log.warning("compiled programs cannot be kept in %s: %s", folder, error.strerror or error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", 2**29)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _make_private(folder: Path) -> None:
    """Whoever can write the cache can run code as its user, so only that user may."""
    for path in (*reversed(folder.parents), folder):
        if not path.exists():
            path.mkdir(stat.S_IRWXU, exist_ok=True)
    if os.name != "posix":
        return
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        folder.chmod(status.st_mode & stat.S_IRWXU)
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):  # what it holds may be anyone's
        for path in folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def _remove_damaged(folder: Path) -> None:
    """A kill or a full disk can leave half an entry, and JAX never replaces one.

    JAX writes an entry and then its time of use, so a whole entry has a stamp that is not older.
    """
    import filelock

    with filelock.FileLock(folder / ".lockfile", timeout=10):  # JAX holds it while it writes
        damaged = [entry for entry in folder.glob("*-cache") if not _is_whole(entry)]
        for entry in damaged:
            entry.unlink()
    if damaged:
        log.warning("removed a damaged entry from the compilation cache in %s", folder)


def _is_whole(entry: Path) -> bool:
    stamp = entry.with_name(entry.name.removesuffix("cache") + "atime")
    if not stamp.exists():
        return False
    written = entry.stat()
    stamped = stamp.stat()
    has_bytes = written.st_size > 0 and stamped.st_size == _STAMP_BYTES
    return has_bytes and written.st_mtime_ns <= stamped.st_mtime_ns
