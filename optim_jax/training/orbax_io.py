"""Writing and reading one Orbax step: a JSON header and a list of arrays."""

import contextlib
import errno
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

_PLAIN_NAME = re.compile(r"(?!.*\.__lock$)[\w .,+=@~()'&-]+")


def write(directory: Path, number: int, header: dict[str, Any], arrays: list[np.ndarray]) -> None:
    """Write step ``number``. It appears in ``directory`` whole or not at all."""
    import orbax.checkpoint as ocp

    items = ocp.args.Composite(
        arrays=ocp.args.StandardSave(_numbered(arrays)), header=ocp.args.JsonSave(header)
    )
    directory.mkdir(parents=True, exist_ok=True)
    with _plain(directory) as path, _manager(path, writes=True) as manager:
        if not manager.save(number, args=items, force=True):
            raise OSError("Orbax declined")
        manager.wait_until_finished()


def read_header(directory: Path, number: int) -> dict[str, Any]:
    """The header of step ``number``."""
    import orbax.checkpoint as ocp

    items = ocp.args.Composite(header=ocp.args.JsonRestore())
    with _plain(directory) as path, _manager(path, writes=False) as manager:
        return dict(manager.restore(number, args=items)["header"])


def read_arrays(directory: Path, number: int, like: list[np.ndarray]) -> list[np.ndarray]:
    """The arrays of step ``number``, which have the shapes and dtypes of ``like``."""
    import orbax.checkpoint as ocp

    items = ocp.args.Composite(arrays=ocp.args.StandardRestore(_numbered(like)))
    with _readable(directory, number) as path, _manager(path, writes=False) as manager:
        found = manager.restore(number, args=items)["arrays"]
    return [np.asarray(found[str(i)]) if x.size else x for i, x in enumerate(like)]


def cause(error: BaseException) -> str:
    """The first cause of ``error`` in one short line, without TensorStore's bracketed details."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(error).strip().split("\n")[0]
    if code := re.search(r"os_error_code='(\w+)'", text):
        return os.strerror(
            int(code[1]) if code[1].isdigit() else getattr(errno, code[1], errno.EIO)
        )
    return text.split(" [source locations")[0][:200] or type(error).__name__


def _numbered(arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Arrays go by number, because a path may hold any character. Orbax refuses empty ones."""
    return {str(i): x for i, x in enumerate(arrays) if x.size}


@contextlib.contextmanager
def _plain(directory: Path) -> Iterator[Path]:
    """A path to ``directory`` that Orbax takes literally: its own, or else a temporary link.

    Orbax reads ``[1]`` and ``*`` as patterns, a backslash as a separator and ``gs:`` as a bucket.
    """
    if all(_PLAIN_NAME.fullmatch(part) for part in directory.parts[1:]):
        yield directory
        return
    with tempfile.TemporaryDirectory() as temporary:
        (link := Path(temporary, "link")).symlink_to(directory, target_is_directory=True)
        yield link


@contextlib.contextmanager
def _readable(directory: Path, number: int) -> Iterator[Path]:
    """As :func:`_plain`, also for a step of format 1 or 2 that was saved under ``[brackets]``.

    Such a step has its arrays in the writing process's own folder, which Orbax failed to merge.
    """
    step = directory / str(number)
    unmerged = step / "arrays/ocdbt.process_0"
    if (step / "arrays/manifest.ocdbt").exists() or not unmerged.is_dir():
        with _plain(directory) as path:
            yield path
        return
    with tempfile.TemporaryDirectory() as temporary:
        (view := Path(temporary, step.name, "arrays")).mkdir(parents=True)
        for source, place in (step, view.parent), (unmerged, view), (unmerged.parent, view):
            for entry in source.iterdir():
                if not (place / entry.name).exists():
                    (place / entry.name).symlink_to(entry)
        yield Path(temporary)


@contextlib.contextmanager
def _manager(directory: Path, *, writes: bool) -> Iterator[Any]:
    import orbax.checkpoint as ocp

    me = jax.process_index()
    options = ocp.CheckpointManagerOptions(
        read_only=not writes,
        save_interval_steps=int(writes),
        create=False,
        cleanup_tmp_directories=writes,
        enable_async_checkpointing=False,
        multiprocessing_options=ocp.options.MultiprocessingOptions(me, {me}),
    )
    # Orbax logs each failure at length before it raises, and we report it ourselves.
    log = logging.getLogger("absl")
    was, log.disabled = log.disabled, True
    try:
        with ocp.CheckpointManager(directory, options=options) as manager:
            yield manager
    finally:
        log.disabled = was
