"""Telling the titles and the header from the rows below them, in a CSV file or a sheet."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from optim_jax.data.columns import are_numbers, is_full_header, names_columns
from optim_jax.data.examples import clean_label
from optim_jax.data.labels import resolve
from optim_jax.data.options import FileOptions
from optim_jax.data.tables import Row, Table, as_text
from optim_jax.errors import log

TOP = 20  # the header is among this many first rows


def take_named_header(table: Table, options: FileOptions) -> None:
    """Move the header out of the rows, if its names give it away, and drop the titles above."""
    if options.header == "no" or not table.rows:
        return
    rows = table.rows
    top = [[as_text(cell) for cell in row.cells] for row in rows[:TOP]]
    full = [i for i, cells in enumerate(top) if sum(map(bool, map(str.strip, cells))) > 1]
    # A single column has no full row, and there the header stands within the first few.
    full = full or [i for i, cells in enumerate(top[:3]) if names_columns(cells, options)]
    first_full = full[0] if full else 0
    at = next((i for i, cells in enumerate(top) if is_full_header(cells, options)), None)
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
    table: Table, text: int, label: int | None, known: Collection[str], options: FileOptions
) -> None:
    """Move the first row out if it is a header of unknown names: short, and unlike the others."""
    if table.header is not None or options.header != "auto":
        return
    first = [as_text(cell) for cell in table.rows[0].cells]
    if len(first) <= max(text, label or 0) or len(first[text].split()) > 3:
        return
    if re.search(r"[.!?。？！]\s*$", first[text]):  # noqa: RUF001
        return
    if label is None:
        columns = [cells for i, cells in enumerate(zip(*table.sample(), strict=True)) if i != text]
        is_header = any(_heads_values(name, rest, known) for name, *rest in columns)
    else:
        rest = [as_text(row.cells[label]) for row in table.rows[1:] if len(row.cells) > label]
        is_header = _heads_labels(first[label], rest, known)
    if is_header:
        table.header, row = first, table.rows.pop(0)
        log.warning("%s: took %s as the header (see --header)", table.path, table.place(row.number))


def note_title(table: Table, number: int, title: str) -> None:
    where = f"{table.path}, {table.place(number)}"
    log.warning("%s: skipped as a title: %r", where, title.strip()[:60])


def _has_unique_name(rows: list[Row], options: FileOptions) -> bool:
    """Whether the first row names a column. A label such as "question" would come again below."""
    first = rows[0].cells
    names = {(i, x) for i, x in enumerate(first) if names_columns([as_text(x)], options)}
    may_repeat = not any(" " in as_text(cell).strip() for cell in first)  # where files were joined
    below = (row.cells for row in rows[1:] if not (may_repeat and row.cells == first))
    return bool(names) and all(names.isdisjoint(enumerate(cells)) for cells in below)


def _heads_labels(name: str, cells: Sequence[str], known: Collection[str]) -> bool:
    counts, name = Counter(map(clean_label, cells)), clean_label(name)
    if name in counts or resolve(name, known) or not name:
        return False
    if known:
        return any(resolve(value, known) for value in counts)
    return bool(cells) and 5 * sum(n == 1 for n in counts.values()) <= len(counts)


def _heads_values(name: str, cells: Sequence[str], known: Collection[str]) -> bool:
    """Whether ``name`` stands above the model's labels, or as a word above numbers or dates."""
    if any(map(str.isalpha, name)) and are_numbers(cells):
        return any(cells)
    return bool(known) and _heads_labels(name, cells, known)
