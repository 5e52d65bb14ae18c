"""Telling which columns hold the text and the labels: by name, by contents, or as in training."""

import dataclasses
import re
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from optim_jax.data.examples import clean_label, some
from optim_jax.data.labels import ERROR_VALUES, resolve
from optim_jax.data.tables import FileOptions, Table, Unreadable, as_text, unformatted
from optim_jax.errors import InputError, log

# Header names in two ranks: one of the first rank wins over any of the second.
_TEXT_NAMES = (
    "text texts",
    "sentence utterance query question review message comment content body document tweet "
    "description phrase input",
)
_LABEL_NAMES = ("label labels", "category class intent target topic sentiment tag tags output")
USUAL_NAMES = {"text": " ".join(_TEXT_NAMES).split(), "label": " ".join(_LABEL_NAMES).split()}
_ASK = "Name the columns with --text-column and --label-column"
_WORDS = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{4}")
_FLAGS = dict.fromkeys(["1", "true", "yes", "y", "x"], True)
_FLAGS |= dict.fromkeys(["0", "false", "no", "n", ""], False)


def names_columns(row: Sequence[str], options: FileOptions) -> int:
    """How many of the text and the label ``row`` names, if it is taken as a header."""
    cells = {_fold(cell) for cell in row}
    count = 0
    for role, given in ("text", options.text_column), ("label", options.label_column):
        names = USUAL_NAMES[role]
        if given and not is_numbers(given):
            names = [_fold(name) for name in (given, *given.split(",")) if name.strip()]
        count += not cells.isdisjoint(names)
    return count


def is_numbers(given: str) -> bool:
    """Whether an option gives its columns by their numbers."""
    return bool(re.fullmatch(r"[\d, ]+", given))


def is_full_header(row: Sequence[str], options: FileOptions) -> bool:
    """Whether ``row`` names both the text's column and the label's."""
    return names_columns(row, options) == 2


def holds_labels(cells: Sequence[str], known: Collection[str]) -> bool:
    """Whether most of the first ``cells`` are ``known`` labels."""
    cells = cells[:200]
    return 2 * sum(bool(resolve(clean_label(cell), known)) for cell in cells) > len(cells)


def has_label_column(header: Sequence[str]) -> bool:
    """Whether a column has one of the usual names for the labels."""
    return any(_fold(name) in USUAL_NAMES["label"] for name in header)


def asked_columns(
    path: object, option: str, given: str, header: Sequence[str] | None, width: int = 0
) -> list[int]:
    """The columns that an option names: one, or several with commas between."""
    is_one = any(_fold(name) == _fold(given) for name in header or ())
    parts = [given] if is_one else [part.strip() for part in given.split(",")]
    return [_asked(str(path), option, part, header, width or len(header or ())) for part in parts]


def weight_column_of(table: Table, given: str) -> int:
    if table.fixed:
        raise InputError(f"{table.path} has only labels and texts, and so no --weight-column")
    return _asked(str(table.path), "--weight-column", given, table.header, table.width)


def choose_columns(
    table: Table,
    options: FileOptions,
    known: Collection[str],
    labelled: bool,
    taken: Collection[int],
) -> tuple[list[int], int | None]:
    """The text's columns and the label's: as asked for, or else by name, or else by content.

    The columns that are ``taken`` hold something else.
    """
    path = str(table.path)
    header = table.header
    width = table.width
    if table.fixed:
        return [width - 1], width - 2 if labelled else None
    texts = []
    label = None
    if options.text_column:
        texts = asked_columns(path, "--text-column", options.text_column, header, width)
    if options.label_column and labelled:
        label = _asked(path, "--label-column", options.label_column, header, width)
    if label in texts:
        raise InputError("--text-column and --label-column name the same column")
    if twice := [i for i in taken if i in (*texts, label)]:
        raise InputError(f"{path}: column {_described(twice[0], header)} is named for two uses")
    if header is not None:
        texts = texts or _by_name(path, "text", _TEXT_NAMES, header, [label, *taken])
        if labelled and label is None:
            named = _by_name(path, "label", _LABEL_NAMES, header, [*texts, *taken])
            label = next(iter(named), None)
    if texts and (label is not None or not labelled):
        return texts, label

    columns = _other_columns(table, [*texts, label, *taken])
    if not labelled:
        below = header is None and len(table.rows) > 1  # the first row may still be a header
        columns = {i: x for i, x in columns.items() if not are_numbers(x[below:])}
        if not columns:
            raise InputError(f"{path} has no column of texts. If it has, give --text-column")
        columns = {i: x for i, x in columns.items() if not holds_labels(x, known)} or columns
    elif label is None:
        label = _label_by_content(path, header, columns, known, text_is_among=not texts)
        del columns[label]
    if not texts:
        longest = _clearly_longest(columns)
        if longest is None:
            raise _unclear(path, "text", header, columns)
        texts = [longest]
    return texts, label


def report_columns(table: Table, texts: list[int], labels: list[int], weight: int | None) -> None:
    """Say which columns are read and which are not, with a warning if one of those holds text."""
    if table.fixed:
        return

    def listed(columns: Collection[int]) -> str:
        return some([_described(i, table.header) for i in columns], str)

    others = _other_columns(table, [*texts, *labels, weight])
    note = f"{table.path}: text from column {listed(texts)}"
    note += f", labels from column {listed(labels)}" if labels else ""
    note += "" if weight is None else f", weights from column {listed([weight])}"
    log.info("%s", note + (f"; not read: {listed(others)}" if others else ""))
    if prose := [i for i, cells in others.items() if _is_prose(cells)]:
        log.warning(
            "%s: column %s also holds text, which is not read. To join the columns, give "
            "--text-column %s",
            table.path,
            listed(prose),
            ",".join(str(i + 1) for i in sorted([*texts, *prose])),
        )


def _other_columns(table: Table, taken: Collection[int | None]) -> dict[int, list[str]]:
    """A sample of each column that is neither ``taken`` nor empty."""
    columns = enumerate(zip(*table.sample(), strict=True))
    stripped = {i: [cell.strip() for cell in cells] for i, cells in columns if i not in taken}
    return {i: cells for i, cells in stripped.items() if any(cells)}


def are_numbers(cells: Sequence[str]) -> bool:
    """Whether the cells that are not empty are all numbers or dates."""
    return all(re.fullmatch(r"[-+.,:/%$€£¥()\d ]*", cell) for cell in cells)


def _is_prose(cells: list[str]) -> bool:
    """Whether many of the cells have several words, or a run of a script without spaces."""
    filled = [cell for cell in cells if cell]
    return 4 * sum(bool(_WORDS.search(cell[:200])) for cell in filled) >= len(filled)


def _label_by_content(
    path: str,
    header: Sequence[str] | None,
    columns: dict[int, list[str]],
    known: Collection[str],
    text_is_among: bool,
) -> int:
    if len(columns) <= text_is_among:
        raise InputError(f"{path} needs a column of texts and a column of labels")
    familiar = [i for i, cells in columns.items() if holds_labels(cells, known)]
    if len(familiar) == 1:
        return familiar[0]
    longest = _clearly_longest(columns) if text_is_among else None
    distinct = {i: len(set(cells)) for i, cells in columns.items()}
    repeating = [i for i, cells in columns.items() if 1 < distinct[i] <= 0.7 * len(cells)]
    if len(repeating) == 1:
        return repeating[0]
    others = [i for i in repeating or columns if i != longest]
    if len(others) == 1:
        return others[0]
    if len(columns) == 2 and text_is_among and 2 * min(distinct.values()) <= max(distinct.values()):
        return min(distinct, key=distinct.__getitem__)
    raise _unclear(path, "label", header, {i: columns[i] for i in others})


def _clearly_longest(columns: dict[int, list[str]]) -> int | None:
    """The column with by far the most words or, failing that, characters."""
    if len(columns) < 2:
        return next(iter(columns), None)
    for size in (lambda cell: len(cell.split()), len):
        means = sorted((statistics.fmean(map(size, cells)), i) for i, cells in columns.items())
        if means[-1][0] >= 1.5 * means[-2][0]:
            return means[-1][1]
    return None


def _asked(path: str, option: str, given: str, header: Sequence[str] | None, width: int) -> int:
    matches = [i for i, name in enumerate(header or ()) if _fold(name) == _fold(given)]
    if len(matches) == 1:
        return matches[0]
    if not matches and given.isdecimal() and 1 <= int(given) <= width:
        return int(given) - 1
    problem = "matches several columns" if matches else "matches no column"
    has = f"it has {some(list(header))}" if header else f"it has no header, and {width} columns"
    raise InputError(f"{path}: {option} {given!r} {problem}; {has}. Columns also count from 1")


def _by_name(
    path: str,
    role: str,
    ranks: tuple[str, str],
    header: Sequence[str],
    taken: Collection[int | None],
) -> list[int]:
    """The one column that has a usual name for ``role``, or none."""
    for rank in ranks:
        found = [i for i, x in enumerate(header) if i not in taken and _fold(x) in rank.split()]
        if len(found) > 1:
            raise _unclear(path, role, header, found)
        if found:
            return found
    return []


def _unclear(
    path: str, role: str, header: Sequence[str] | None, candidates: Collection[int]
) -> InputError:
    if not candidates:
        return InputError(f"{path} needs a column of texts and a column of labels")
    names = some([_described(i, header) for i in candidates], str)
    join = "; --text-column 1,2 would join two" if role == "text" else ""
    return InputError(f"{path}: the {role} could be in column {names}. {_ASK}{join}")


def _described(column: int, header: Sequence[str] | None) -> str:
    return f"{column + 1} ({header[column]!r})" if header else str(column + 1)


def _fold(name: str) -> str:
    return clean_label(name).casefold()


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
        table.header = header
        table.rows = table.rows[1:]
    return columns


def flagged(header: list[str], columns: list[int], cells: list[Any]) -> list[str]:
    """The names of the columns in which a row is marked, or the error that a formula shows."""
    flags = {i: _flag(cells[i]) for i in columns}
    i = next((i for i, flag in flags.items() if flag is None), None)
    if i is not None:
        if as_text(cells[i]) in ERROR_VALUES:
            return [as_text(cells[i])]
        raise InputError(
            f"{header[i]!r} must be 1 or 0, not {as_text(cells[i])[:60]!r}. If it is no label, "
            "name the labels' columns with --label-column"
        )
    return [header[i] for i, flag in flags.items() if flag]


def _flag(cell: Any) -> bool | None:
    text = as_text(unformatted(cell)).strip().casefold()
    if text in _FLAGS:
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


def with_usual_names(options: FileOptions, usual: FileOptions) -> FileOptions:
    """Options for finding the header, by the training file's names as well as the common ones."""

    def names(given: str | None, own: str | None, role: str) -> str | None:
        if given or not own or is_numbers(own):
            return given
        return ",".join([own, *USUAL_NAMES[role]])

    return dataclasses.replace(
        options,
        text_column=names(options.text_column, usual.text_column, "text"),
        label_column=names(options.label_column, usual.label_column, "label"),
    )


def with_usual_columns(
    options: FileOptions, usual: FileOptions, table: Table, known: Collection[str], several: bool
) -> FileOptions:
    """``options``, with the training file's columns for those that they leave open.

    A name fits if the header has it, and a number if the column holds what it should. The labels
    may be in several columns only with ``several``.
    """
    if table.fixed or not (usual.text_column or usual.label_column):
        return options
    cells = list(zip(*table.sample(), strict=True))
    texts = found(table, usual.text_column)
    if texts and not _are_named(table, usual.text_column):
        own = [cells[i][table.header is None :] or cells[i] for i in texts]
        if all(are_numbers(x) or holds_labels(x, known) for x in own):
            texts = []
    labels = found(table, usual.label_column)
    if len(labels) > 1 and not several:
        labels = []
    if len(labels) == 1 and not _are_named(table, usual.label_column):
        filled = [cell for cell in cells[labels[0]] if cell.strip()]
        labels = labels if holds_labels(filled, known) else []

    taken = {*found(table, options.text_column), *found(table, options.label_column)}
    if texts and taken.isdisjoint(texts) and not options.text_column:
        options = dataclasses.replace(options, text_column=usual.text_column)
    if labels and taken.isdisjoint(labels) and not options.label_column:
        options = dataclasses.replace(options, label_column=usual.label_column)
    return options


def as_used(options: FileOptions, table: Table, texts: list[int], labels: list[int]) -> FileOptions:
    """``options`` with the names of the columns that were read, where they have names."""

    def names(columns: list[int], given: str | None) -> str | None:
        if table.fixed or not table.header:
            return given
        joined = ",".join(table.header[i].strip() for i in columns)
        return joined if columns and found(table, joined) == columns else given

    return dataclasses.replace(
        options,
        text_column=names(texts, options.text_column),
        label_column=names(labels, options.label_column),
    )


def found(table: Table, given: str | None) -> list[int]:
    """The columns that an option's value names, or none unless the table has them all."""
    if not given or table.fixed:
        return []
    try:
        return asked_columns(table.path, "", given, table.header, table.width)
    except InputError:
        return []


def _are_named(table: Table, given: str | None) -> bool:
    return not is_numbers(given or "") or given in (table.header or ())
