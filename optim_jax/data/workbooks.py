"""Excel's ``.xlsx`` workbooks, through openpyxl."""

import datetime
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from optim_jax.data.examples import some
from optim_jax.data.headers import take_named_header
from optim_jax.data.opening import require_within_limit, suffix_of
from optim_jax.data.options import FileOptions
from optim_jax.data.tables import CELL_BYTES, Row, Table, as_text, fold_name
from optim_jax.errors import InputError, MissingExtraError, log

_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 2**20, 2**14, 2**15 - 1  # Excel's own limits
# The format writes a character that XML forbids as _x001B_.
_ESCAPED, _FORBIDDEN = re.compile("_x(00[01][0-9A-F])_"), re.compile("[\0-\x08\x0b-\x1f]")


def is_workbook(path: Path, data: bytearray) -> bool:
    is_named = suffix_of(path) in (".xlsx", ".xlsm")
    return data.startswith(b"PK\x03\x04") and (is_named or b"xl/workbook.xml" in data[-(2**16) :])


def library() -> ModuleType:
    try:
        import openpyxl
    except ImportError:
        raise MissingExtraError.naming("An Excel workbook", "xlsx") from None
    return openpyxl


def read_workbook(path: Path, data: bytearray, options: FileOptions) -> Table:
    """Read one sheet. A formula gives the value that was saved with it."""
    openpyxl, file = library(), io.BytesIO(data)
    try:
        require_within_limit(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            rows = list(_rows(path, _choose_sheet(path, book.worksheets, options.sheet)))
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, OSError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is no Excel workbook ({error})") from None
    table = Table(path, None, rows, "row {}".format)
    take_named_header(table, options)
    width = max([len(table.header or ()), *(len(row.cells) for row in table.rows)])
    require_within_limit(path, CELL_BYTES * width * len(table.rows))
    for row in table.rows:
        row.cells.extend([None] * (width - len(row.cells)))
    if table.header:
        table.header += [""] * (width - len(table.header))
    return table


def write_workbook(file: BinaryIO, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Write one sheet, in which a string is always text and never a formula."""
    if len(rows) >= _MAX_ROWS or len(header) > _MAX_COLUMNS:
        raise InputError(f"a sheet holds {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns: use .csv")
    values = [[_for_sheet(cell) for cell in row] for row in (header, *rows)]
    if any(isinstance(x, str) and len(x) > _MAX_CHARACTERS for row in values for x in row):
        raise InputError(f"a cell of a sheet holds only {_MAX_CHARACTERS:,} characters: use .csv")
    openpyxl = library()
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in values:
        cells = [openpyxl.cell.WriteOnlyCell(sheet, value) for value in row]
        for cell, value in zip(cells, row, strict=True):
            if isinstance(value, str):
                cell.data_type = "s"
        sheet.append(cells)
    book.save(file)


def _choose_sheet(path: Path, sheets: list[Any], given: str | None) -> Any:
    names = [sheet.title for sheet in sheets]
    if given is None:
        shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        filled = [sheet for sheet in shown if next(_rows(path, sheet), None)]
        if len(filled) > 1:
            names = [sheet.title for sheet in filled]
            raise InputError(f"{path} has the sheets {some(names)}: choose one with --sheet")
        if not filled:
            raise InputError(f"{path} is empty")
        sheet = filled[0]
    elif named := [x for x in sheets if fold_name(x.title) == fold_name(given)]:
        sheet = named[0]
    elif given.isdecimal() and 1 <= int(given) <= len(sheets):
        sheet = sheets[int(given) - 1]
    else:
        raise InputError(f"{path}: --sheet {given!r} matches no sheet; it has {some(names)}")
    log.info("%s: the sheet %r", path, sheet.title)
    return sheet


def _rows(path: Path, sheet: Any) -> Iterator[Row]:
    """The rows that are not blank, each up to its last filled cell."""
    sheet.reset_dimensions()  # the size that a sheet claims is often wrong
    size = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > _MAX_ROWS:
            raise InputError(f"{path} has more than the {_MAX_ROWS:,} rows that a sheet can have")
        cells = [_unescaped(x) if isinstance(x, str) else x for x in values]
        # Many cells can share one stored string, so the archive's size does not bound this.
        size += CELL_BYTES * len(cells) + sum(len(x) for x in cells if isinstance(x, str))
        require_within_limit(path, size)
        while cells and not as_text(cells[-1]).strip():
            cells.pop()
        if cells:
            yield Row(number, cells)


def _unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda code: chr(int(code[1], 16)), text) if "_x00" in text else text


def _for_sheet(cell: Any) -> Any:
    """``cell`` itself where a sheet can hold it exactly, and otherwise its text."""
    if isinstance(cell, int | float) and abs(cell) < 1e15:
        return cell
    if isinstance(cell, datetime.date | datetime.time) and not getattr(cell, "tzinfo", None):
        return cell
    return _FORBIDDEN.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(cell)) or None
