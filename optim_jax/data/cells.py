"""From a row's cells to its text, labels and weight."""

import operator
import re
from collections.abc import Callable, Collection
from typing import Any

from optim_jax.data.examples import checked_labels
from optim_jax.data.flags import flagged
from optim_jax.data.lists import split_lists
from optim_jax.data.tables import Table, as_text
from optim_jax.data.weighting import checked_weight
from optim_jax.errors import InputError

Cells = list[Any]
LabelReader = Callable[[Cells], tuple[str, ...]]

_SURROGATE = re.compile("[\ud800-\udfff]")
_LABELS = "a label or a list of labels"


def text_reader(table: Table, columns: list[int]) -> Callable[[Cells], str]:
    if table.separator and len(columns) == 1:
        return operator.itemgetter(columns[0])

    def read(cells: Cells) -> str:
        if table.needs_text and all(cells[i] is None for i in columns):
            raise InputError(f"{_name(table, columns[0])} is missing or null")
        return " ".join(filter(None, (_plain(table, i, cells[i], "text") for i in columns)))

    return read


def label_reader(table: Table, column: int | None) -> LabelReader:
    """For rows that must have a label, if there is a ``column`` of them."""
    if column is None:
        return lambda cells: ()
    if table.separator:
        return lambda cells: _at_least_one(checked_labels(cells[column]))

    def read(cells: Cells) -> tuple[str, ...]:
        if (cell := cells[column]) is None and table.needs_text:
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
        if isinstance(cell, float) and "." in as_text(cell):
            raise InputError(
                f"the labels are stored as the number {cell}. If a spreadsheet made that of a "
                "list, format the column as text and enter it again"
            )
        return checked_labels(*lists[_plain(table, column, cell, _LABELS)])

    return read


def flag_reader(table: Table, columns: list[int]) -> LabelReader:
    """For rows with a column for each label."""
    return lambda cells: checked_labels(*flagged(table.header or [], columns, cells))


def weight_reader(column: int | None) -> Callable[[Cells], float]:
    if column is None:
        return lambda cells: 1.0
    return lambda cells: checked_weight(as_text(cells[column]))


def _at_least_one(labels: tuple[str, ...]) -> tuple[str, ...]:
    if not labels:
        raise InputError("the label is empty. If a row may have none, train with --multi-label")
    return labels


def _plain(table: Table, column: int, cell: Any, kind: str) -> str:
    """The text of a cell that must be a single value."""
    if isinstance(cell, list | dict) or _SURROGATE.search(text := as_text(cell)):
        raise InputError(f"{_name(table, column)} must be {kind}")
    return text


def _name(table: Table, column: int) -> str:
    return repr(table.header[column]) if table.header else f"column {column + 1}"
