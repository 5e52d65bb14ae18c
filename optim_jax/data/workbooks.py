"""Excel's ``.xlsx`` workbooks."""

import bisect
import contextlib
import datetime
import io
import re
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
from optim_jax.data.sheets import MAX_COLUMNS, MAX_ROWS, Area, Sheet, Workbook
from optim_jax.data.summaries import note_total
from optim_jax.data.tables import CELL_BYTES, Formatted, Row, Table, as_text, exported, fold_name
from optim_jax.errors import InputError, MissingExtraError, log

_MAX_CHARACTERS = 2**15 - 1  # Excel's limit for a cell, in units of UTF-16
# What XML forbids, and the start of a text that would be taken for the escape of such a character.
_TO_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def is_workbook(path: Path, data: bytearray) -> bool:
    is_named = suffix_of(path) in (".xlsx", ".xlsm")
    return data.startswith(b"PK\x03\x04") and (is_named or b"xl/workbook.xml" in data[-(2**16) :])


def library() -> ModuleType:
    try:
        import openpyxl
    except ImportError:
        raise MissingExtraError.naming("An Excel workbook", "xlsx") from None
    return openpyxl


def read_workbook(
    path: Path, data: bytearray, options: FileOptions, usual_sheet: str | None, legacy: bool
) -> Table:
    """Read one sheet as it is shown. Of several, that is ``usual_sheet`` unless one is chosen."""
    with _opened(path, data, legacy) as book:
        sheet = _choose_sheet(path, book, options.sheet, usual_sheet)
        log.info("%s: the sheet %r", path, sheet.name)
        rows = list(_within_limits(path, book.rows(sheet)))
    _fill_merged(path, rows, sheet.merged)
    table = Table(
        path, None, [x for x in rows if x.number not in sheet.total_rows], "row {}".format
    )
    for row in rows:
        if row.number in sheet.total_rows:
            note_total(table, row)
    take_named_header(table, options, sheet.header_rows)
    width = max([len(table.header or ()), *(len(row.cells) for row in table.rows)])
    require_within_limit(path, CELL_BYTES * width * len(table.rows))
    for row in table.rows:
        row.cells.extend([None] * (width - len(row.cells)))
    if table.header:
        table.header += [""] * (width - len(table.header))
    return table


def first_row(path: Path, data: bytearray) -> list[str]:
    """The first row of a workbook that has only one sheet."""
    with _opened(path, data, legacy=False) as book:
        rows = book.rows(book.sheets[0]) if len(book.sheets) == 1 else ()
        return next(([as_text(cell) for cell in row.cells] for row in rows), [])


def write_workbook(file: BinaryIO, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Write one sheet, in which a string is always text and never a formula."""
    if len(rows) >= MAX_ROWS or len(header) > MAX_COLUMNS:
        raise InputError(f"a sheet holds {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns: use .csv")
    values = [[_for_sheet(cell) for cell in row] for row in (header, *rows)]
    openpyxl = library()
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell_of(value: Any) -> Any:
        if isinstance(value, Formatted):
            cell = openpyxl.cell.WriteOnlyCell(sheet, value.number)
            cell.number_format = value.code
            return cell
        cell = openpyxl.cell.WriteOnlyCell(sheet, value)
        if isinstance(value, str):
            cell.data_type = "s"
        return cell

    for row in values:
        sheet.append([cell_of(value) for value in row])
    book.save(file)


@contextlib.contextmanager
def _opened(path: Path, data: bytearray, legacy: bool) -> Iterator[Workbook]:
    openpyxl = library()
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        require_within_limit(path, sum(part.file_size for part in archive.infolist()))
        yield Workbook(archive, openpyxl, bare=legacy)
    except InputError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        LookupError,
        OSError,
        OverflowError,
        RuntimeError,  # a password on the archive, or an unknown compression
        SyntaxError,
        ValueError,
    ) as error:
        raise InputError(f"{path} is damaged, or is no Excel workbook ({error})") from None


def _choose_sheet(path: Path, book: Workbook, given: str | None, usual: str | None) -> Sheet:
    if given is not None:
        if sheet := _named(book.sheets, given):
            return sheet
        if given.isdecimal() and 1 <= int(given) <= len(book.sheets):
            return book.sheets[int(given) - 1]
        names = some([sheet.name for sheet in book.sheets])
        raise InputError(f"{path}: --sheet {given!r} matches no sheet; it has {names}")
    filled = [sheet for sheet in book.sheets if sheet.is_visible and next(book.rows(sheet), None)]
    if len(filled) == 1:
        return filled[0]
    if not filled:
        hidden = some([sheet.name for sheet in book.sheets if not sheet.is_visible])
        advice = f", but for the hidden sheets {hidden}: choose one with --sheet" if hidden else ""
        raise InputError(f"{path} is empty{advice}")
    if usual and (sheet := _named(filled, usual)):
        return sheet
    names = some([sheet.name for sheet in filled])
    raise InputError(f"{path} has the sheets {names}: choose one with --sheet")


def _named(sheets: list[Sheet], name: str) -> Sheet | None:
    return next((sheet for sheet in sheets if fold_name(sheet.name) == fold_name(name)), None)


def _within_limits(path: Path, rows: Iterator[Row]) -> Iterator[Row]:
    size = 0
    for row in rows:
        if row.number > MAX_ROWS:
            raise InputError(f"{path} has more than the {MAX_ROWS:,} rows that a sheet can have")
        # Many cells can share one stored string, so the archive's size does not bound this.
        size += CELL_BYTES * len(row.cells) + sum(len(x) for x in row.cells if isinstance(x, str))
        require_within_limit(path, size)
        yield row


def _fill_merged(path: Path, rows: list[Row], merged: list[Area]) -> None:
    """Give a merged cell's value to each row that it covers, in its first column."""
    numbers = [row.number for row in rows]
    size = 0
    for left, top, _, bottom in merged:
        covered = rows[bisect.bisect_left(numbers, top) : bisect.bisect_right(numbers, bottom)]
        size += CELL_BYTES * len(covered)
        if covered and covered[0].number == top and len(covered[0].cells) >= left:
            value = covered[0].cells[left - 1]
            size += (CELL_BYTES * left + len(as_text(value))) * (len(covered) - 1)
        else:
            covered = []
        require_within_limit(path, size)
        for row in covered[1:]:
            row.cells.extend([None] * (left - len(row.cells)))
            row.cells[left - 1] = value


def _for_sheet(cell: Any) -> Any:
    """``cell`` itself where a sheet can hold it exactly, and otherwise its text."""
    if isinstance(cell, Formatted) or (isinstance(cell, int | float) and abs(cell) < 1e15):
        return cell
    is_time = isinstance(cell, datetime.date | datetime.time)
    if is_time and not getattr(cell, "tzinfo", None) and getattr(cell, "year", 1900) >= 1900:
        return cell
    text = as_text(exported(cell)).encode(errors="backslashreplace").decode()
    text = _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(text.encode("utf-16-le")) > 2 * _MAX_CHARACTERS:
        raise InputError(f"a cell of a sheet holds only {_MAX_CHARACTERS:,} characters: use .csv")
    return text or None
