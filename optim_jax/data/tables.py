"""Rows of cells, which every format is read into, and the options that say how.

The docstrings of the options are the command's help.
"""

import datetime
import functools
import itertools
import json
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple

from optim_jax.errors import OptionError

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|General|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[([<>=]|<=|>=|<>) *(-?\d+\.?\d*)\]")
_COMPARISONS = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_DIGITS = ("0", "#", "?")
_MAX_LENGTH = 255  # Excel's own limit on a format
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)
# What a cell adds to a file's size besides its text, since an empty one takes memory too.
CELL_BYTES = 8
_PADDED = re.compile(r"(\[[^\]]*\]|[^.\[])*?00")  # zeros before any point, outside brackets


@dataclass(frozen=True)
class FileOptions:
    """How to read the files. Usually none of this is needed."""

    encoding: str = "utf-8"
    """The files' encoding, such as cp1252 or utf-16."""
    text_column: str | None = None
    """The text's column or JSON key: a name, or a number from 1. Join several with title,body."""
    label_column: str | None = None
    """The label's column or JSON key."""
    separator: str | None = None
    """The character between columns, or 'tab'. With 'space', a line's first word is its label."""
    quote: str | None = None
    """The character around cells that hold the separator, if it is not the double quote. With
    'none', every quote is text."""
    header: Literal["auto", "yes", "no"] = "auto"
    """Whether the first row names the columns."""
    sheet: str | None = None
    """The sheet of a workbook that has several: a name, or a number from 1."""

    @property
    def delimiter(self) -> str | None:
        """The character that ``separator`` stands for."""
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(self.separator or "", self.separator)

    @property
    def quote_character(self) -> str | None:
        """The character that ``quote`` stands for, if any."""
        quote = '"' if self.quote is None else self.quote
        return {"double": '"', "single": "'", "none": None}.get(quote, quote)

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, UnicodeError):
            raise OptionError(f"--encoding {self.encoding!r} is not a text encoding") from None
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\n\r'):
            raise OptionError(
                f"--separator takes one character or 'tab', or 'space', got {self.separator!r}"
            )
        quote = self.quote_character
        if quote is not None and (len(quote) != 1 or quote.isspace() or quote == self.delimiter):
            raise OptionError(
                "--quote takes one character other than the separator, or 'single', 'double' or "
                f"'none', got {self.quote!r}"
            )


class Labelling(NamedTuple):
    """How the rows of a labelled file become examples."""

    multi_label: bool = False
    """Whether a row may have any number of labels."""
    weight_column: str | None = None
    """The column that holds a row's weight."""
    usual_weights: str | None = None
    """The same, but only if the file has it."""
    legacy: bool = False
    """Whether to give the examples that a run of formats 1 to 4 has hashed, so that it can resume.
    No row is then left out, no label is respelled, and a cell is its stored value."""


def shown(number: float, code: str) -> str:
    """``number`` in the format ``code``. Fractions and exponents give the plain number."""
    plain = repr(number).removesuffix(".0")
    if len(code) > _MAX_LENGTH or not abs(number) < 1e21:
        return plain
    tokens, sign = _section(number, _sections(code))
    if "E" in tokens or "e" in tokens or ("/" in tokens and "?" in tokens):
        return plain
    size = abs(Decimal(plain)).scaleb(2 * tokens.count("%"))
    if any(token in _DIGITS for token in tokens):
        text = _with_digits(size, tokens)
    else:
        general = plain.removeprefix("-")
        text = "".join(general if x.lower() in ("general", "@") else _literal(x) for x in tokens)
    return sign + text.strip() if text.strip() else plain


@functools.lru_cache(1024)
def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections[:3]  # a fourth is for text


def _section(number: float, sections: list[list[str]]) -> tuple[list[str], str]:
    """The part of the format that is for ``number``, and the sign that goes before it."""
    sign = "-" * (number < 0)
    conditions = [next(filter(None, map(_CONDITION.fullmatch, own)), None) for own in sections]
    if any(conditions):
        for tokens, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS[condition[1]](number, float(condition[2])):
                return tokens, sign
        return [], sign
    if number < 0 and len(sections) > 1:
        return sections[1], ""
    return sections[2 if number == 0 and len(sections) > 2 else 0], sign


def _with_digits(size: Decimal, tokens: list[str]) -> str:
    point = tokens.index(".") if "." in tokens else len(tokens)
    last = max(i for i, token in enumerate(tokens) if token in _DIGITS)
    thousands = len(list(itertools.takewhile(",".__eq__, tokens[last + 1 :])))
    places = [token for token in tokens[point:] if token in _DIGITS]
    rounded = size.scaleb(-3 * thousands).quantize(Decimal(1).scaleb(-len(places)), context=_EXACT)
    whole, _, fraction = f"{rounded:f}".partition(".")

    whole = whole.lstrip("0").zfill(tokens[:point].count("0"))
    if "," in tokens[: min(point, last)]:
        whole = re.sub(r"\B(?=(\d{3})+$)", ",", whole)
    parts = [_literal(token) for token in tokens]
    slots = [i for i, token in enumerate(tokens[:point]) if token in _DIGITS]
    for i in reversed(slots[1:]):
        parts[i] = whole[-1:]
        whole = whole[:-1]
    if slots:
        parts[slots[0]] = whole  # the first place takes all the digits that are left
    else:
        parts[point] = whole + "."

    digits = iter(fraction.rstrip("0").ljust(places.count("0"), "0"))
    for i in range(point, len(tokens)):
        if tokens[i] in _DIGITS:
            parts[i] = next(digits, "")
    return "".join(parts)


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency, and then its locale
        return token[2:-1].partition("-")[0]
    if token == "," or token[0] in "_*[":  # grouping, padding, a colour or a condition
        return ""
    return token.strip('"') if token[0] == '"' else token[-1]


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
        width = self.width
        rows = self.rows[:: len(self.rows) // 2000 + 1]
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
