"""From a row's cells to its text, labels and weight."""

import operator
import re
from collections.abc import Callable, Collection
from typing import Any

from optim_jax.data.examples import checked_labels
from optim_jax.data.flags import flagged
from optim_jax.data.labels import resolve
from optim_jax.data.lists import split_lists
from optim_jax.data.tables import Formatted, Table, Unreadable, as_text, unformatted
from optim_jax.data.weighting import checked_weight
from optim_jax.errors import InputError

Cells = list[Any]
LabelReader = Callable[[Cells], tuple[str, ...]]

_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_PLAIN = (list, dict, Unreadable)
_LABELS = "a label or a list of labels"


def text_reader(table: Table, columns: list[int]) -> Callable[[Cells], str]:
    if table.separator and len(columns) == 1:
        return operator.itemgetter(columns[0])

    def read(cells: Cells) -> str:
        return " ".join(filter(None, (_plain(table, i, cells[i], "text") for i in columns)))

    return read


def label_reader(table: Table, column: int | None) -> LabelReader:
    """For rows that must have a label, if there is a ``column`` of them."""
    if column is None:
        return lambda cells: ()
    if table.separator:
        return lambda cells: _at_least_one(checked_labels(cells[column]))

    def read(cells: Cells) -> tuple[str, ...]:
        if (cell := cells[column]) is None and table.keyed:
            raise InputError(f"{_name(table, column)} is missing or null")
        given = cell if isinstance(cell, list) else [cell]
        return _at_least_one(checked_labels(*(_plain(table, column, x, _LABELS) for x in given)))

    return read


def list_reader(table: Table, column: int, known: Collection[str]) -> LabelReader:
    """For rows with any number of labels in one cell."""
    present = (row.cells[column] for row in table.rows if column < len(row.cells))
    lists = split_lists((as_text(x) for x in present if not isinstance(x, list | dict)), known)

    def read(cells: Cells) -> tuple[str, ...]:
        if isinstance(cell := cells[column], list):
            return checked_labels(*(_plain(table, column, x, _LABELS) for x in cell))
        number = unformatted(cell)
        if isinstance(number, float) and "." in as_text(number):
            raise InputError(
                f"the labels are stored as the number {number}. If a spreadsheet made that of a "
                "list, format the column as text and enter it again"
            )
        return checked_labels(*lists[_plain(table, column, cell, _LABELS)])

    return read


def flag_reader(table: Table, columns: list[int]) -> LabelReader:
    """For rows with a column for each label."""

    def read(cells: Cells) -> tuple[str, ...]:
        for column in () if table.separator else columns:
            _require_readable(table, column, cells[column])
        return checked_labels(*flagged(table.header or [], columns, cells))

    return read


def weight_reader(table: Table, column: int | None) -> Callable[[Cells], float]:
    if column is None:
        return lambda cells: 1.0

    def read(cells: Cells) -> float:
        _require_readable(table, column, cells[column])
        return checked_weight(as_text(unformatted(cells[column])))

    return read


def drop_unknown_formats(table: Table, column: int, known: Collection[str]) -> None:
    """Take 7, shown as 007, for the label 7 if that is ``known`` and 007 is not."""
    if table.separator or not known:
        return
    for row in table.rows:
        cell = row.cells[column]
        if not isinstance(cell, Formatted) or resolve(as_text(cell), known):
            continue
        if resolve(as_text(cell.number), known):
            row.cells[column] = cell.number


def _at_least_one(labels: tuple[str, ...]) -> tuple[str, ...]:
    if not labels:
        raise InputError("the label is empty. If a row may have none, train with --multi-label")
    return labels


def _plain(table: Table, column: int, cell: Any, kind: str) -> str:
    """The text of a cell that must be a single value."""
    if isinstance(cell, _NOT_PLAIN) or _SURROGATE.search(text := as_text(cell)):
        _require_readable(table, column, cell)
        raise InputError(f"{_name(table, column)} must be {kind}")
    return text


def _require_readable(table: Table, column: int, cell: Any) -> None:
    if isinstance(cell, Unreadable):
        raise InputError(f"{_name(table, column)} {cell.cause}")


def _name(table: Table, column: int) -> str:
    return repr(table.header[column]) if table.header else f"column {column + 1}"
