"""Excel's ``.xlsx`` workbooks, read from the XML in their archives.

openpyxl streams no merged cells or tables, gives a formula or its value but not both, and refuses
the Strict form and styles that Excel accepts. So only its helpers are used here.
"""

import bisect
import contextlib
import datetime
import io
import posixpath
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple
from xml.etree.ElementTree import Element, fromstring, iterparse

from optim_jax.data.examples import some
from optim_jax.data.headers import note_total, take_named_header
from optim_jax.data.opening import require_within_limit, suffix_of
from optim_jax.data.tables import (
    CELL_BYTES,
    FileOptions,
    Formatted,
    Row,
    Table,
    Unreadable,
    as_text,
    exported,
    fold_name,
)
from optim_jax.errors import InputError, MissingExtraError, log

MAX_ROWS = 2**20  # this and the next are Excel's own limits
MAX_COLUMNS = 2**14
UNCOMPUTED = Unreadable(
    "has a formula that was never computed, as the program that wrote it does not do that. Open "
    "the workbook in a spreadsheet, recalculate it and save it"
)
_ESCAPED = re.compile("_x([0-9A-Fa-f]{4})_")
_TRUE = ("1", "true")
_MAX_CHARACTERS = 2**15 - 1  # Excel's limit for a cell, in units of UTF-16
# What XML forbids, and the start of a text that would be taken for the escape of such a character.
_TO_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


class Area(NamedTuple):
    """A range of cells. Its columns and rows count from 1."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass
class Sheet:
    """A sheet. Its other fields are filled once all its rows have been read."""

    name: str
    is_visible: bool
    part: str
    merged: list[Area] = field(default_factory=list)
    header_rows: set[int] = field(default_factory=set)
    total_rows: set[int] = field(default_factory=set)


class Workbook:
    """An open workbook. With ``bare``, a cell is its saved value and nothing more."""

    def __init__(self, archive: zipfile.ZipFile, openpyxl: ModuleType, bare: bool) -> None:
        self._archive = archive
        self._openpyxl = openpyxl
        self._bare = bare
        [part] = self._linked("", "officeDocument").values()
        book = self._xml(part)
        space = book.tag.removesuffix("workbook")  # the Strict form has another namespace
        self._tags = {name: space + name for name in ("c", "f", "is", "r", "row", "si", "t", "v")}

        parts = self._linked(part, "worksheet")
        self.sheets = []
        for sheet in book.iterfind("{*}sheets/{*}sheet"):
            [link] = (value for name, value in sheet.items() if name.endswith("}id"))
            if link in parts:  # the others are charts
                is_visible = sheet.get("state", "visible") == "visible"
                self.sheets.append(Sheet(sheet.attrib["name"], is_visible, parts[link]))

        def is_set(tag: str, name: str) -> bool:
            return any(found.get(name) in _TRUE for found in book.iterfind("{*}" + tag))

        dates = openpyxl.utils.datetime
        self._epoch = dates.MAC_EPOCH if is_set("workbookPr", "date1904") else dates.WINDOWS_EPOCH
        self._awaits_computing = is_set("calcPr", "fullCalcOnLoad")
        self._strings = [
            text
            for own in self._linked(part, "sharedStrings").values()
            for text in self._texts(own)
        ]
        self._formats: dict[str, str] = {}
        for styles in self._linked(part, "styles").values():
            self._formats = self._number_formats(self._xml(styles))
        kinds = openpyxl.styles.numbers
        self._dates = {x for x in self._formats.values() if kinds.is_date_format(x)}
        self._durations = {x for x in self._dates if kinds.is_timedelta_format(x)}

    def rows(self, sheet: Sheet) -> Iterator[Row]:
        """The rows that are not blank, each up to its last filled cell.

        XlsxWriter saves every formula with the value 0, and asks for the workbook to be computed
        when it is opened. Such a 0 is real only if its column has formulas with other numbers, so
        it is replaced after the last row.
        """
        row_tag = self._tags["row"]
        zeros: dict[int, list[list[Any]]] = defaultdict(list)
        computed = set()
        number = 0
        for element in self._elements(sheet.part):
            if element.tag != row_tag:
                continue
            number = int(float(element.get("r", number + 1)))
            cells: list[Any] = []
            for column, cell in self._cells(element):
                cells.extend([None] * (column + 1 - len(cells)))
                cells[column] = self._value(cell)
                if cell.find(self._tags["f"]) is None or self._bare or cell.get("t", "n") != "n":
                    continue
                if cells[column] is None:
                    cells[column] = UNCOMPUTED
                elif float(cell.findtext(self._tags["v"], "0")):
                    computed.add(column)
                elif self._awaits_computing:
                    zeros[column].append(cells)
            element.clear()
            while cells and not as_text(cells[-1]).strip():
                cells.pop()
            if cells:
                yield Row(number, cells)
        for column in zeros.keys() - computed:
            for cells in zeros[column]:
                cells[column] = UNCOMPUTED
        if not self._bare:
            self._find_areas(sheet, element)

    def _cells(self, row: Element) -> Iterator[tuple[int, Element]]:
        """A row's cells that are not empty, with their columns from 0."""
        column = -1
        for cell in row.findall(self._tags["c"]):
            letters = cell.get("r", "").rstrip("0123456789")
            if letters:
                column = self._openpyxl.utils.column_index_from_string(letters) - 1
            else:
                column += 1
            if len(cell):
                yield column, cell

    def _value(self, cell: Element) -> Any:
        kind = cell.get("t", "n")
        if kind == "inlineStr":
            return "".join(map(self._text, cell.findall(self._tags["is"])))
        saved = cell.findtext(self._tags["v"])
        if not saved:
            return None
        match kind:
            case "s":
                return self._strings[int(saved)]
            case "n":
                return self._number(saved, self._formats.get(cell.get("s", "0")))
            case "b":
                return saved in _TRUE
            case "d":
                return self._openpyxl.utils.datetime.from_ISO8601(saved)
        return _unescaped(saved)

    def _number(self, saved: str, code: str | None) -> Any:
        number = int(saved) if saved.lstrip("-").isdecimal() else float(saved)
        if code not in self._dates:
            return number if code is None or self._bare else Formatted(number, code)
        try:
            is_duration = code in self._durations
            return self._openpyxl.utils.datetime.from_excel(number, self._epoch, is_duration)
        except (OverflowError, ValueError):
            return "#VALUE!"

    def _texts(self, part: str) -> Iterator[str]:
        tag = self._tags["si"]
        for element in self._elements(part):
            if element.tag == tag:
                yield self._text(element)
                element.clear()

    def _text(self, string: Element) -> str:
        """A string with all its runs of other fonts, but without the guides to pronouncing it."""
        tag = self._tags["t"]
        runs = (string, *string.findall(self._tags["r"]))
        return _unescaped("".join([run.findtext(tag, "") for run in runs]))

    def _number_formats(self, styles: Element) -> dict[str, str]:
        """The format of each style that has one, by the style's number."""
        codes = {str(i): x for i, x in self._openpyxl.styles.numbers.BUILTIN_FORMATS.items()}
        for own in styles.iterfind("{*}numFmts/{*}numFmt"):
            codes[own.get("numFmtId", "")] = own.get("formatCode", "")
        used = (codes.get(x.get("numFmtId", "0"), "") for x in styles.iterfind("{*}cellXfs/{*}xf"))
        return {str(i): x for i, x in enumerate(used) if x.lower() not in ("", "general", "@")}

    def _find_areas(self, sheet: Sheet, root: Element) -> None:
        def areas(elements: Iterator[Element] | list[Element]) -> list[Area]:
            found = (self._openpyxl.utils.range_boundaries(x.get("ref", "")) for x in elements)
            return [Area(*bounds) for bounds in found if None not in bounds]

        sheet.merged = areas(root.iterfind("{*}mergeCells/{*}mergeCell"))
        tables = [self._xml(part) for part in self._linked(sheet.part, "table").values()]
        headed = [table for table in tables if table.get("headerRowCount") != "0"]
        sheet.header_rows = {area.top for area in areas(headed)}
        summed = [table for table in tables if table.get("totalsRowCount", "0") != "0"]
        sheet.total_rows = {area.bottom for area in areas(summed)}

    def _linked(self, part: str, kind: str) -> dict[str, str]:
        """The parts of one kind that ``part`` refers to, by the links' ids."""
        folder, name = posixpath.split(part)
        links = posixpath.join(folder, "_rels", name + ".rels")
        names = set(self._archive.namelist())
        found = {}
        for link in self._xml(links) if links in names else ():
            target = posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")
            if link.attrib["Type"].endswith("/" + kind) and target in names:
                found[link.attrib["Id"]] = target
        return found

    def _xml(self, part: str) -> Element:
        return fromstring(self._archive.read(part))

    def _elements(self, part: str) -> Iterator[Element]:
        """A large part's elements as they end, and so its root last."""
        with self._archive.open(part) as file:
            for _, element in iterparse(file):
                yield element


def _unescaped(text: str) -> str:
    """The format writes a character that XML forbids as ``_x001B_``."""
    if "_x" not in text:
        return text
    units = _ESCAPED.sub(lambda code: chr(int(code[1], 16)), text)
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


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
