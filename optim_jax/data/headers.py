"""Telling titles, the header and totals from the examples, in a CSV file or a sheet."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from optim_jax.data.columns import (
    USUAL_NAMES,
    are_numbers,
    holds_labels,
    is_full_header,
    names_columns,
)
from optim_jax.data.examples import clean_label
from optim_jax.data.labels import ERROR_VALUES, resolve
from optim_jax.data.tables import FileOptions, Row, Table, as_text
from optim_jax.errors import log

TOP = 20  # the header is among this many first rows
# Words of short messages, which the name of a column hardly has.
_SPOKEN = frozenset(
    "a an i me my we our you your it this is are am was not no yes ok please hi hello hey thanks "
    "thank help what how why where when".split()
)
_NO_VALUES = ERROR_VALUES | {"NA", "N/A", "null", "nan"}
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


def take_named_header(table: Table, options: FileOptions, declared: Collection[int] = ()) -> None:
    """Move the header out of the rows, if its names give it away, and drop the titles above.

    The file itself says that the rows with the numbers in ``declared`` are headers.
    """
    if options.header == "no" or not table.rows:
        return
    rows = table.rows
    top = [[as_text(cell) for cell in row.cells] for row in rows[:TOP]]
    full = [i for i, cells in enumerate(top) if sum(map(bool, map(str.strip, cells))) > 1]
    # A single column has no full row, and there the header stands within the first few.
    few = top[: 1 if table.plain else 3]
    full = full or [i for i, cells in enumerate(few) if names_columns(cells, options)]
    first_full = full[0] if full else 0
    at = next((i for i, cells in enumerate(top) if is_full_header(cells, options)), None)
    if at is None:
        at = next((i for i, row in enumerate(rows[:TOP]) if row.number in declared), None)
    if at is None and (options.header == "yes" or _has_unique_name(rows[first_full:], options)):
        at = first_full
    # Without a header, a row with an empty text or label is no title, but a mistake to report.
    first_row = next((i for i, cells in enumerate(top[:first_full]) if len(cells) > 1), first_full)
    if at is None and len(top[first_row]) == 1:
        first_row = 0
    for row in rows[: first_row if at is None else at]:
        note_title(table, row.number, " ".join(map(as_text, row.cells)))
    table.header, table.rows = (None, rows[first_row:]) if at is None else (top[at], rows[at + 1 :])


def take_unnamed_header(
    table: Table, text: int, label: int | None, known: Collection[str], legacy: bool
) -> None:
    """Move the first row out if it is a header of unknown names, and so unlike the others."""
    if label is None and _is_title_of_one_column(table):
        title = table.rows.pop(0)
        note_title(table, title.number, as_text(title.cells[0]))
    first = [as_text(cell) for cell in table.rows[0].cells]
    if len(first) <= max(text, label or 0):
        return
    columns = list(zip(*table.sample(), strict=True))
    others = [cells for i, cells in enumerate(columns) if i != text]
    above_numbers = any(_heads_numbers(name, rest) for name, *rest in others)
    if label is None:
        above_labels = bool(known) and any(_heads_labels(x[0], x[1:], known) for x in others)
        are_names = all(_may_be_name(name, rest, known) for name, *rest in others)
        above_texts = are_names and _heads_texts(first[text], columns[text][1:], known, table.plain)
        is_header = above_numbers or above_texts or (above_labels and _is_short(first[text]))
    else:
        rest = (as_text(row.cells[label]) for row in table.rows[1:] if len(row.cells) > label)
        may_be_header = _is_short(first[text]) or (above_numbers and not legacy)
        is_header = may_be_header and _heads_labels(first[label], [*rest], known, legacy)
    if is_header:
        table.header = first
        row = table.rows.pop(0)
        log.warning("%s: took %s as the header (see --header)", table.path, table.place(row.number))


def names_texts(cell: str) -> bool:
    """Whether ``cell`` is written like ``Customer message``, ``Text of mail`` or ``mail_text``."""
    return _has_text_name(cell) and _is_written_as_name(cell) and _is_phrase(cell, most=4)


def note_title(table: Table, number: int, title: str) -> None:
    where = f"{table.path}, {table.place(number)}"
    log.warning("%s: skipped as a title: %r", where, title.strip()[:60])


def _has_unique_name(rows: list[Row], options: FileOptions) -> bool:
    """Whether the first row names a column. A label such as "question" would come again below."""
    first = rows[0].cells
    names = {i: x for i, x in enumerate(first) if names_columns([as_text(x)], options)}
    may_repeat = not any(" " in as_text(cell).strip() for cell in first)  # where files were joined
    below = (row.cells for row in rows[1:] if not (may_repeat and row.cells == first))
    return bool(names) and not any(i < len(x) and x[i] == names[i] for x in below for i in names)


def _heads_labels(
    name: str, cells: Sequence[str], known: Collection[str], legacy: bool = False
) -> bool:
    """Whether ``name`` is no label, above labels that are known or that hardly ever come once."""
    counts = Counter(map(clean_label, cells))
    name = clean_label(name)
    if name in counts or resolve(name, known) or not name:
        return False
    if name in ERROR_VALUES and not legacy:
        return False
    if known:
        return any(resolve(value, known) for value in counts)
    once = [value for value, count in counts.items() if count == 1]
    if not legacy:
        once = [value for value in once if value not in ERROR_VALUES]
    are_rare = 5 * len(once) <= len(counts) or (50 * len(once) <= len(cells) and not legacy)
    return bool(cells) and are_rare


def _heads_numbers(name: str, cells: Sequence[str]) -> bool:
    """Whether ``name`` is a word above numbers or dates."""
    is_word = any(map(str.isalpha, name)) and name not in _NO_VALUES
    return is_word and are_numbers(cells) and any(cells)


def _heads_texts(name: str, cells: Sequence[str], known: Collection[str], plain: bool) -> bool:
    """Whether ``name`` is one for texts or, in a table, is a word or two above longer texts."""
    if not name or not cells or not _may_be_name(name, cells, known):
        return False
    if names_texts(name):
        return True
    if plain or not _is_phrase(name, most=2) or any(word in known for word in _words(name)):
        return False
    if not _has_text_name(name) and not _is_written_as_name(name):
        return False
    filled = [cell for cell in cells if cell.strip()]
    longer = [x for x in filled if len(x.split()) > len(name.split()) or len(x) >= 2 * len(name)]
    return len(longer) > 1 and 10 * len(longer) >= 9 * len(filled)


def _may_be_name(name: str, cells: Sequence[str], known: Collection[str]) -> bool:
    """Whether ``name`` is empty, or is neither a number, a label nor one of the ``cells`` below."""
    is_value = are_numbers([name]) or name in cells or holds_labels([name], known)
    return not name or not is_value


def _is_title_of_one_column(table: Table) -> bool:
    """Whether the first row stands apart, above the name of a single column of texts."""
    top = [row for row in table.rows[:3] if len(row.cells) == 1]
    if table.plain or len(top) < 3 or top[1].number - top[0].number < 2:
        return False
    return top[2].number - top[1].number == 1 and names_texts(as_text(top[1].cells[0]))


def _has_text_name(cell: str) -> bool:
    """Whether the last word of ``cell``, before any "of" or bracket, is a usual name for texts."""
    words = _words(re.split(r" of | from |\(", cell)[0])
    return bool(words) and words[-1] in USUAL_NAMES["text"]


def _is_phrase(cell: str, most: int) -> bool:
    """Whether ``cell`` has at most so many words, and does not read as something said."""
    return _is_short(cell, most) and "," not in cell and _SPOKEN.isdisjoint(_words(cell))


def _is_short(cell: str, most: int = 3) -> bool:
    return len(cell.split()) <= most and not re.search(r"[.!?。？！]\s*$", cell)  # noqa: RUF001


def _is_written_as_name(cell: str) -> bool:
    return len(cell.split()) == 1 or cell.strip()[:1].isupper()


def _words(name: str) -> list[str]:
    """The words of a name, also where underscores or capitals part them."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200])
    return re.findall(r"[^\W_]+", spaced.casefold())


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
