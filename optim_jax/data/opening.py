"""From a path to its bytes or text, unpacked if it is gzipped, and within the limit on size."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optim_jax.data.examples import MAX_FILE_BYTES
from optim_jax.data.formats import refuse_other_formats
from optim_jax.errors import InputError

_LINE_END = re.compile(r"\r\n?|\n")


def suffix_of(path: Path) -> str:
    """The suffix that tells the format: ``.csv`` for ``Rows.CSV.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the path of one file")


@contextlib.contextmanager
def opened(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    """Open a file or a pipe for reading, through gzip if that is what it holds."""
    refuse_folder(path)
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        try:
            with io.BufferedReader(gzip.GzipFile(fileobj=file), 2**16) as unpacked:
                yield unpacked
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is a damaged or incomplete gzip file ({error})") from None


def require_within_limit(path: Path, size: int) -> None:
    """Refuse ``path`` if ``size``, the bytes that it has unpacked to so far, is too much."""
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES / 2**30:g} GiB, unpacked")


def read_bytes(path: Path) -> bytearray:
    require_within_limit(path, path.stat().st_size)
    data = bytearray()
    with opened(path) as file:
        while block := file.read(2**20):  # a pipe has no size, and gzip's may be false
            data += block
            require_within_limit(path, len(data))
    return data


def decode(path: Path, data: bytearray, encoding: str) -> str:
    """The text of ``data``, which are the bytes of ``path``."""
    refuse_other_formats(path, bytes(data[:512]))
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise undecodable(f"{path}, line {line}", encoding) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path}, line {line}: there is a NUL character. Is the file binary, or does it need "
            "--encoding utf-16?"
        )
    return text.removeprefix("\ufeff")


def undecodable(where: object, encoding: str) -> InputError:
    return InputError(
        f"{where}: this is not {encoding} text. Name its encoding with --encoding, such as cp1252, "
        "latin-1 or utf-16"
    )


def lines_of(text: str) -> Iterator[str]:
    """The lines with their ends. A ``StringIO`` of it all would take four bytes a character."""
    start = 0
    while start < len(text):
        end = found.end() if (found := _LINE_END.search(text, start + 2**20)) else len(text)
        yield from io.StringIO(text[start:end], newline="")
        start = end


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    for number, line in enumerate(lines_of(text), 1):
        if line := line.strip():
            yield number, line
