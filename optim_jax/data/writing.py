"""Writing rows to a file, in the format that its suffix names."""

import csv
import functools
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from optim_jax._files import replacing, require_writable
from optim_jax.data import parquet, workbooks
from optim_jax.data.opening import refuse_folder
from optim_jax.data.tables import as_text, fold_name
from optim_jax.errors import OptionError

Rows = Sequence[Sequence[Any]]

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")


def require_output(path: Path) -> None:
    """Raise the error that :func:`write_rows` would, as far as it is known before the rows are."""
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise OptionError(f"--output {path} must end in one of {', '.join(_WRITERS)}")
    refuse_folder(path)
    if module := {".xlsx": workbooks, ".parquet": parquet}.get(suffix):
        module.library()
    require_writable(path.parent)


def write_rows(path: Path, header: Sequence[str], rows: Rows) -> None:
    """Write the whole file or, after a failure, leave the old one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        _WRITERS[path.suffix.lower()](file, header, rows)


def write_csv(file: TextIO, header: Sequence[str], rows: Rows, separator: str = ",") -> None:
    """Write CSV, with an apostrophe before any cell that a spreadsheet would take as a formula."""
    writer = csv.writer(file, delimiter=separator)
    writer.writerows([_inert(as_text(cell)) for cell in row] for row in (header, *rows))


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
        cells = (None if isinstance(x, float) and not math.isfinite(x) else x for x in row)
        record = dict(zip(header, cells, strict=True))
        return json.dumps(record, ensure_ascii=False, default=as_text)

    file.write("[\n" * array)
    for number, row in enumerate(rows, 1):
        file.write(line(row) + (",\n" if array and number < len(rows) else "\n"))
    file.write("]\n" * array)


def _in_utf8(
    write: Callable[..., None], file: BinaryIO, header: Sequence[str], rows: Rows, **options: Any
) -> None:
    text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
    write(text, header, rows, **options)
    text.detach()


_WRITERS: dict[str, Callable[[BinaryIO, Sequence[str], Rows], None]] = {
    ".csv": functools.partial(_in_utf8, write_csv),
    ".tsv": functools.partial(_in_utf8, write_csv, separator="\t"),
    ".jsonl": functools.partial(_in_utf8, _write_json, array=False),
    ".json": functools.partial(_in_utf8, _write_json, array=True),
    ".xlsx": workbooks.write_workbook,
    ".parquet": parquet.write_parquet,
}
