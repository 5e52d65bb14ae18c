"""Writing rows to a file, in the format that its suffix names."""

import codecs
import contextlib
import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from optim_jax._files import replacing, require_writable
from optim_jax.data import parquet, workbooks
from optim_jax.data.opening import read_bytes, refuse_folder
from optim_jax.data.tables import Table, as_text, exported, fold_name
from optim_jax.errors import OptionError

Rows = Sequence[Sequence[Any]]

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".parquet")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")


def require_output(path: Path) -> None:
    """Raise the error that :func:`write_rows` would, as far as it is known before the rows are."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise OptionError(f"--output {path} must end in one of {', '.join(_SUFFIXES)}")
    refuse_folder(path)
    if module := {".xlsx": workbooks, ".parquet": parquet}.get(suffix):
        module.library()
    require_writable(path.parent)


def write_rows(path: Path, header: Sequence[str], rows: Rows, source: Table | None = None) -> None:
    """Write the whole file or, after a failure, leave the old one.

    If the rows are those of ``source`` with further cells, its columns keep their types.
    """
    suffix = path.suffix.lower()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        if suffix == ".xlsx":
            workbooks.write_workbook(file, header, rows)
        elif suffix == ".parquet":
            parquet.write_parquet(file, header, rows, source)
        elif suffix in _SEPARATORS:
            _write_for_excel(file, header, rows, _SEPARATORS[suffix])
        else:
            with _in_utf8(file) as text:
                _write_json(text, header, rows, array=suffix == ".json")


def written_header(path: Path) -> list[str] | None:
    """The columns' names in a file such as :func:`write_rows` writes, or None if it is not one."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".xlsx":
            return workbooks.first_row(path, read_bytes(path)) or None
        if suffix == ".parquet":
            return parquet.column_names(path)
        with path.open(encoding="utf-8-sig", newline="") as file:
            if suffix in _SEPARATORS:
                return next(csv.reader(file, delimiter=_SEPARATORS[suffix]), None)
            line = file.readline()
            line = file.readline() if line.strip() == "[" else line
        record = json.loads(line.strip().removesuffix(","))
    except (OSError, RecursionError, ValueError, csv.Error):
        return None
    return [*record] if isinstance(record, dict) else None


def write_csv(file: TextIO, header: Sequence[str], rows: Rows, separator: str = ",") -> None:
    """Write CSV, with an apostrophe before any cell that a spreadsheet would take as a formula."""
    writer = csv.writer(file, delimiter=separator)
    writer.writerows([_inert(as_text(exported(x))) for x in row] for row in (header, *rows))


def distinct_names(names: Iterable[str]) -> list[str]:
    """Name each column that has no name by its number, and number those that repeat a name."""
    taken: dict[str, str] = {}
    for number, given in enumerate(names, 1):
        name = given if given.strip() else f"column {number}"
        while fold_name(name) in taken:
            name += f" ({number})"
        taken[fold_name(name)] = name
    return list(taken.values())


def _inert(text: str) -> str:
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_json(file: TextIO, header: Sequence[str], rows: Rows, array: bool) -> None:
    def line(row: Sequence[Any]) -> str:
        record = dict(zip(header, map(_for_json, row), strict=True))
        return json.dumps(record, ensure_ascii=False, default=as_text)

    file.write("[\n" * array)
    for number, row in enumerate(rows, 1):
        file.write(line(row) + (",\n" if array and number < len(rows) else "\n"))
    file.write("]\n" * array)


def _for_json(cell: Any) -> Any:
    """JSON has no NaN or infinity."""
    match cell:
        case float():
            return cell if math.isfinite(cell) else None
        case list() | tuple():
            return [_for_json(item) for item in cell]
        case dict():
            return {key: _for_json(item) for key, item in cell.items()}
    return exported(cell)


def _write_for_excel(file: BinaryIO, header: Sequence[str], rows: Rows, separator: str) -> None:
    """Excel reads more than ASCII as UTF-8 only after a byte-order mark."""
    buffer = io.BytesIO()
    with _in_utf8(buffer) as text:
        write_csv(text, header, rows, separator)
    data = buffer.getvalue()
    if not data.isascii():
        file.write(codecs.BOM_UTF8)
    file.write(data)


@contextlib.contextmanager
def _in_utf8(file: BinaryIO) -> Iterator[TextIO]:
    text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
    yield text
    text.detach()
