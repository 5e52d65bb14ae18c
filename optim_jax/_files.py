"""Paths as users type them, and safe writes to them."""

import os
import re
import tempfile
from pathlib import Path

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


def replace_text(path: Path, text: str) -> None:
    """Write ``path`` so that a crash leaves either the old text or the new."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
