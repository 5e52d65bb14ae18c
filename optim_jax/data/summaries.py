"""Rows of totals below a table, which are no examples."""

import re
from collections.abc import Collection

from optim_jax.data.examples import clean_label
from optim_jax.data.labels import ERROR_VALUES, resolve
from optim_jax.data.tables import Row, Table, as_text
from optim_jax.errors import log

_WORDS = (
    "(grand |sub-?)?totals?|sum|(row )?count|average|mean|rows|anzahl|summe|gesamt(summe)?|"
    "(gesamt)?ergebnis|somme|totale|totaal|suma|summa|soma|razem|toplam|итого?|всего|"
    "[合总總集小][计計]|汇总|합계"
)
_FIGURE = re.compile(r"(\W*\d[\d\W]*( \w+\)?)?)?")
_NAME = re.compile(rf"({_WORDS})( number)?( of)?( \w+)?:?{_FIGURE.pattern}", re.IGNORECASE)
_MOST_ROWS = 3
_FEW_ROWS = 5  # among so few, a label may equal their number by chance
_MOST_CHARACTERS = 40


def take_summaries(table: Table) -> list[Row]:
    """Remove the last rows that have only a word such as "Total" and numbers, and return them."""
    taken: list[Row] = []
    while len(table.rows) > 1 and len(taken) < _MOST_ROWS and _ends_with_summary(table.rows):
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


def _ends_with_summary(rows: list[Row]) -> bool:
    above, last = ([as_text(cell).strip() for cell in row.cells] for row in rows[-2:])
    if any(len(cell) > _MOST_CHARACTERS for cell in last):
        return False
    words = [cell for cell in last if cell not in ERROR_VALUES and not _FIGURE.fullmatch(cell)]
    if len(words) != 1:
        return False
    # Whatever the word, the number of rows gives it away. The header may still be among them.
    counts = {str(len(rows) - 1), str(len(rows) - 2)} if len(rows) > _FEW_ROWS else set()
    is_count = any(
        x in counts and not _FIGURE.fullmatch(y) for x, y in zip(last, above, strict=False)
    )
    return is_count or bool(_NAME.fullmatch(words[0]))
