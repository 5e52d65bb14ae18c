"""The cells of a workbook's sheets, from the XML in its archive.

openpyxl streams no merged cells or tables, gives a formula or its value but not both, and refuses
the Strict form and styles that Excel accepts. So only its helpers are used here.
"""

import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, fromstring, iterparse

from optim_jax.data.tables import Formatted, Row, Unreadable, as_text

MAX_ROWS = 2**20  # this and the next are Excel's own limits
MAX_COLUMNS = 2**14
UNCOMPUTED = Unreadable(
    "has a formula that was never computed, as the program that wrote it does not do that. Open "
    "the workbook in a spreadsheet, recalculate it and save it"
)

_ESCAPED = re.compile("_x([0-9A-Fa-f]{4})_")
_TRUE = ("1", "true")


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
