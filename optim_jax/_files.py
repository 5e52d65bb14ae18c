"""Paths as users type them, and safe writes to them."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from optim_jax.errors import OptionError


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return ``path`` with ``~`` spelled out. An address such as ``gs://bucket`` is refused."""
    path = Path(os.path.expanduser(path))
    # Path has already turned "gs://bucket" into "gs:/bucket". One letter is a Windows drive.
    if path.parts and re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]+:", path.parts[0]):
        raise OptionError(
            f"{path.parts[0]}//{'/'.join(path.parts[1:])} is a remote address, and optim-jax reads "
            "and writes only local paths. Mount the storage, or copy the files"
        )
    return path


def require_writable(folder: Path) -> None:
    """Raise the ``OSError`` that writing into ``folder`` would, without creating the folder."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write ``path`` so that a failure or a crash leaves either the old bytes or the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
