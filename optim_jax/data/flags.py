"""Tables that have a column for each label, which says whether a row has it."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from optim_jax.data.columns import asked_columns, has_label_column
from optim_jax.data.labels import ERROR_VALUES
from optim_jax.data.options import FileOptions
from optim_jax.data.tables import Table, Unreadable, as_text, unformatted
from optim_jax.errors import InputError

_FLAGS = dict.fromkeys(["1", "true", "yes", "y", "x"], True)
_FLAGS |= dict.fromkeys(["0", "false", "no", "n", ""], False)


def take_flag_columns(table: Table, options: FileOptions, taken: Collection[int]) -> list[int]:
    """Find the labels' columns, if there are several. Their names become the header."""
    if table.fixed or (table.header is None and options.header == "no"):
        return []
    header = table.header or [as_text(cell) for cell in table.rows[0].cells]
    if options.label_column:
        columns = asked_columns(table.path, "--label-column", options.label_column, header)
    else:
        rows = [row.cells for row in table.rows[table.header is None :]]
        named = (i for i, name in enumerate(header) if i not in taken and _flag(name) is None)
        columns = [i for i in named if _are_flags([x[i] for x in rows if i < len(x)])]
        if has_label_column([name for i, name in enumerate(header) if i not in columns]):
            return []
    if len(columns) < 2:
        return []
    if table.header is None:
        table.header, table.rows = header, table.rows[1:]
    return columns


def flagged(header: list[str], columns: list[int], cells: list[Any]) -> list[str]:
    """The names of the columns in which a row is marked, or the error that a formula shows."""
    flags = {i: _flag(cells[i]) for i in columns}
    if (i := next((i for i, flag in flags.items() if flag is None), None)) is not None:
        if as_text(cells[i]) in ERROR_VALUES:
            return [as_text(cells[i])]
        raise InputError(
            f"{header[i]!r} must be 1 or 0, not {as_text(cells[i])[:60]!r}. If it is no label, "
            "name the labels' columns with --label-column"
        )
    return [header[i] for i, flag in flags.items() if flag]


def _flag(cell: Any) -> bool | None:
    if (text := as_text(unformatted(cell)).strip().casefold()) in _FLAGS:
        return _FLAGS[text]
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return None


def _are_flags(cells: list[Any]) -> bool:
    """Whether most filled cells are flags. The rest are then mistakes to report."""
    filled = Counter(filter(str.strip, map(as_text, map(unformatted, cells))))
    count = sum(n for cell, n in filled.items() if _flag(cell) is not None)
    errors = sum(filled[error] for error in ERROR_VALUES)
    if errors == filled.total():  # formulas that were never computed may be meant as flags
        return any(isinstance(cell, Unreadable) for cell in cells)
    return 2 * count > filled.total() - errors
