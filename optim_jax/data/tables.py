"""Rows of cells: what every format of labelled texts is read into."""

import datetime
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from optim_jax.data.number_formats import shown

# What a cell adds to a file's size besides its text, since an empty one takes memory too.
CELL_BYTES = 8
_PADDED = re.compile(r"(\[[^\]]*\]|[^.\[])*?00")  # zeros before any point, outside brackets


class Row(NamedTuple):
    """A row's cells, and its number in the file, which is that of its first line in a text file."""

    number: int
    cells: list[Any]


@dataclass(frozen=True, slots=True)
class Formatted:
    """A number in a sheet with the format in which it is shown, such as 7 with ``000``."""

    number: float
    code: str


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A cell that is an error only if its column is read. ``text`` is written in its place."""

    cause: str
    text: str | None = None


@dataclass
class Table:
    """A file's rows. Their cells keep the types that the file gave them."""

    path: Path
    header: list[str] | None
    rows: list[Row]
    place: Callable[[int], str] = "line {}".format
    """Says where the row of a given number is."""
    separator: str | None = None
    """What stood between the cells. Such a file has only strings, and its rows may be ragged."""
    fixed: bool = False
    """Whether the format itself says that the last column is the text, after the label if any."""
    keyed: bool = False
    """Whether the rows are records, in which None stands for a key that is missing or null."""
    plain: bool = False
    """Whether the rows are the whole lines of a file that is no table by its kind."""
    arrow: Any = None
    """The columns of a Parquet file as PyArrow read them, to be written back unchanged."""

    @property
    def width(self) -> int:
        return len(self.header) if self.header else usual_width(self.rows)

    def sample(self) -> list[list[str]]:
        """Up to 2,000 rows from all over the file, as text, to tell the columns by."""
        width, rows = self.width, self.rows[:: len(self.rows) // 2000 + 1]
        return [[*map(as_text, row.cells), *[""] * width][:width] for row in rows]


def usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def fold_name(name: str) -> str:
    """The name of a key or a sheet, in a form that ignores case and the spaces around it."""
    return name.strip().casefold()


def as_text(cell: Any) -> str:
    """A cell as a CSV file would hold it."""
    match cell:
        case str():
            return cell
        case None:
            return ""
        case float():  # a column of whole numbers with a gap is stored as floats and NaN
            return "" if cell != cell else repr(cell).removesuffix(".0")
        case bool() | list() | dict():
            return json.dumps(cell, ensure_ascii=False, default=as_text)
        case datetime.datetime():
            return str(cell).removesuffix(" 00:00:00")
        case Formatted():
            return shown(cell.number, cell.code)
        case Unreadable():
            return cell.text or "#N/A"
    return str(cell)


def unformatted(cell: Any) -> Any:
    return cell.number if isinstance(cell, Formatted) else cell


def exported(cell: Any) -> Any:
    """A cell for a file without formats. A code such as 007 keeps its zeros, as text."""
    if isinstance(cell, Formatted):
        is_code = cell.number % 1 == 0 and _PADDED.match(cell.code)
        return as_text(cell) if is_code else cell.number
    return cell.text if isinstance(cell, Unreadable) else cell
