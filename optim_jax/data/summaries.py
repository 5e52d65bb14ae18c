"""Rows of totals below a table, which are no examples."""

import re
from collections.abc import Collection

from optim_jax.data.examples import clean_label
from optim_jax.data.labels import ERROR_VALUES, resolve
from optim_jax.data.tables import Row, Table, as_text
from optim_jax.errors import log

_WORDS = (
    "(grand |sub-?)?totals?|sum|count|average|mean|rows|anzahl|summe|gesamt(summe)?|"
    "(gesamt)?ergebnis|somme|totale|totaal|suma|summa|soma|razem|toplam|итого?|всего|"
    "[合总總集小][计計]|汇总|합계"
)
_NAME = re.compile(rf"({_WORDS})( \w+)?[:\s]*[\d.,]*", re.IGNORECASE)
_FIGURE = re.compile(r"(\W*\d[\d\W]*( \w+)?)?")
_MOST_ROWS = 3
_MOST_CHARACTERS = 40


def take_summaries(table: Table) -> list[Row]:
    """Remove the last rows that have only a word such as "Total" and numbers, and return them."""
    taken: list[Row] = []
    while len(table.rows) > 1 and len(taken) < _MOST_ROWS and _is_summary(table.rows[-1]):
        taken.insert(0, table.rows.pop())
    return taken


def restore_examples(
    table: Table, summaries: list[Row], labels: list[int], known: Collection[str]
) -> None:
    """Put back the rows whose cells in the columns ``labels`` are known, or are also above."""

    def cell_of(row: Row, column: int) -> str | None:
        return clean_label(as_text(row.cells[column])) if column < len(row.cells) else None

    def is_label(row: Row, column: int) -> bool:
        label = cell_of(row, column)
        if label is None or label in ERROR_VALUES:
            return False
        return bool(resolve(label, known)) or any(cell_of(x, column) == label for x in table.rows)

    for row in summaries:
        if all(is_label(row, column) for column in labels):
            table.rows.append(row)
        else:
            note_total(table, row)


def note_total(table: Table, row: Row) -> None:
    where = f"{table.path}, {table.place(row.number)}"
    shown = " ".join(filter(None, map(as_text, row.cells)))
    log.warning("%s: left out as a row of totals: %r", where, shown[:60])


def _is_summary(row: Row) -> bool:
    cells = [as_text(cell).strip() for cell in row.cells]
    if any(len(cell) > _MOST_CHARACTERS for cell in cells):
        return False
    words = [cell for cell in cells if cell not in ERROR_VALUES and not _FIGURE.fullmatch(cell)]
    return len(words) == 1 and bool(_NAME.fullmatch(words[0]))
