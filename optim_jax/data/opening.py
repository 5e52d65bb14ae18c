"""From a path to the bytes or texts in it, unpacked, and within the limit on size."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optim_jax.data.examples import MAX_FILE_BYTES, some
from optim_jax.data.tables import FileOptions, Row, Table
from optim_jax.errors import InputError, log

_LINE_END = re.compile(r"\r\n?|\n")
_UNPACK = "unpack it first"
_EXPORT = "save it as text"
# A format's name, its suffixes, how its files begin, and the way out.
_FORMATS = (
    (
        "an old or password-protected Excel workbook",
        "",
        rb"\xd0\xcf\x11\xe0",
        "save it as CSV, or as .xlsx without a password",
    ),
    ("an Excel binary workbook", ".xlsb", None, "save it as CSV or .xlsx"),
    ("an OpenDocument spreadsheet", ".ods", None, "save it as CSV or .xlsx"),
    ("a Parquet file", "", rb"PAR1\x15", _EXPORT),
    ("an Arrow file", "", rb"ARROW1\0", "save it as CSV or Parquet"),
    ("an SQLite database", "", rb"SQLite format 3\0", "export it as CSV"),
    ("a file that is gzipped twice", "", rb"\x1f\x8b", _UNPACK),
    ("a tar archive", "", rb"[\s\S]{257}ustar[\0 ][0 ][0\0]", _UNPACK),
    ("a zip file", ".zip", rb"PK\x03\x04", _UNPACK),
    ("a bzip2 file", ".bz2", rb"BZh\d1AY&SY", _UNPACK),
    ("an xz file", ".xz", rb"\xfd7zXZ\0", _UNPACK),
    ("a Zstandard file", "", rb"\x28\xb5\x2f\xfd", _UNPACK),
    ("a NumPy file", "", rb"\x93NUMPY", _EXPORT),
    ("a pickle", "", rb"\x80[\x02-\x05]", _EXPORT),
    ("a binary fastText model", "", rb"\xba\x16\x4f\x2f", "give its .vec file"),
    ("a PDF file", "", rb"%PDF-\d", _EXPORT),
    ("a Rich Text file", "", rb"\{\\rtf\d", _EXPORT),
)
_LEFT_BY_SYSTEMS = ("__macosx", "thumbs.db", "desktop.ini", "icon\r")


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
        found = _LINE_END.search(text, start + 2**20)
        end = found.end() if found else len(text)
        yield from io.StringIO(text[start:end], newline="")
        start = end


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    for number, line in enumerate(lines_of(text), 1):
        if line := line.strip():
            yield number, line


def refuse_other_formats(path: Path, start: bytes) -> None:
    """Raise an error that names the format if ``path``, which begins with ``start``, is no text."""
    for name, suffixes, magic, way_out in _FORMATS:
        if path.suffix.lower() in suffixes.split() or (magic and re.match(magic, start)):
            raise InputError(f"{path} is not a text file but {name}; {way_out}")


def read_folder(path: Path, options: FileOptions, labelled: bool) -> Table:
    """Read the files by label, and then by name. Texts without labels need no subfolders."""
    entries = entries_of(path)
    files = [entry for entry in entries if not entry.is_dir()]
    folders = [entry for entry in entries if entry.is_dir()]
    if labelled:
        if not folders:
            raise InputError(
                f"{path} is a folder without subfolders. Give the path of one file, or of a folder "
                "that has a subfolder of text files for each label"
            )
        if files:
            names = some([file.name for file in files])
            log.warning("%s: skipped the files outside the labels' folders: %s", path, names)
        files = []
    for folder in folders:
        own = entries_of(folder)
        if not own:
            log.warning("%s is empty, and so is no label", folder)
        files += own
    if odd := next((file for file in files if not file.is_file()), None):
        raise InputError(
            f"{odd} is not a text file, as all in a label's folder must be. If {odd.parent} has a "
            "folder for each label, give that"
        )
    size = sum(file.stat().st_size for file in files)
    require_within_limit(path, size)

    log.info("%s: a text in each file%s", path, ", labelled by its folder" * labelled)
    rows = []
    size = 0
    for number, file in enumerate(files, 1):
        data = read_bytes(file)
        size += len(data)
        require_within_limit(path, size)
        text = decode(file, data, options.encoding).strip()
        label = file.parent.name if file.parent != path else None
        rows.append(Row(number, [file.relative_to(path).as_posix(), label, text]))
    names_of = [row.cells[0] for row in rows]
    return Table(path, ["file", "label", "text"], rows, lambda n: names_of[n - 1], fixed=True)


def entries_of(folder: Path) -> list[Path]:
    """What the user put in ``folder``, sorted so that 2.txt comes before 10.txt."""

    def key(entry: Path) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name), entry.name

    shown = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    return sorted((x for x in shown if x.name.lower() not in _LEFT_BY_SYSTEMS), key=key)
