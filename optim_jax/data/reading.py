"""From a file or a folder to its texts and labels, whatever the format."""

import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from optim_jax._files import local_path
from optim_jax.data import delimited, parquet, records, workbooks
from optim_jax.data.columns import (
    as_used,
    choose_columns,
    flagged,
    found,
    report_columns,
    take_flag_columns,
    weight_column_of,
    with_usual_columns,
    with_usual_names,
)
from optim_jax.data.examples import (
    Example,
    checked_labels,
    checked_text,
    checked_weight,
    distinct_labels,
    noting_memory,
    some,
    without_collection,
)
from optim_jax.data.headers import restore_examples, take_summaries, take_unnamed_header
from optim_jax.data.labels import ERROR_VALUES, resolve, respelled, split_lists
from optim_jax.data.opening import decode, numbered_lines, read_bytes, read_folder
from optim_jax.data.tables import (
    FileOptions,
    Formatted,
    Labelling,
    Row,
    Table,
    Unreadable,
    as_text,
    unformatted,
)
from optim_jax.errors import InputError, log

_ONE_LABEL = Labelling()
Cells = list[Any]
LabelReader = Callable[[Cells], tuple[str, ...]]
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_PLAIN = (list, dict, Unreadable)
_LABELS = "a label or a list of labels"


class _Columns(NamedTuple):
    """What a table's columns are for. The labels are in one column, in ``flags``, or nowhere."""

    texts: list[int]
    label: int | None
    flags: list[int]
    weight: int | None

    @property
    def labels(self) -> list[int]:
        return self.flags if self.label is None else [self.label]


def read_examples(
    path: Path, options: FileOptions, known: Collection[str] = (), labelling: Labelling = _ONE_LABEL
) -> list[Example]:
    """Read a labelled file. ``known`` are the training labels, which help to tell the columns."""
    return read_labelled(path, options, known, labelling)[0]


def read_labelled(
    path: Path,
    options: FileOptions,
    known: Collection[str] = (),
    labelling: Labelling = _ONE_LABEL,
    usual: FileOptions | None = None,
) -> tuple[list[Example], FileOptions]:
    """As :func:`read_examples`, but also return ``options`` with the names of the columns read.

    ``usual`` is what that gave for the training file. It fills the options that are not given,
    where it fits this file.
    """
    with noting_memory(f"reading {path}"), without_collection():
        _, examples, used = _read(local_path(path), options, known, labelling, usual)
    return examples, used


def read_texts(
    path: Path, options: FileOptions, known: Collection[str], usual: FileOptions | None = None
) -> tuple[Table, list[str]]:
    """Read a file that need have no labels. Returns its rows, and the text of each."""
    with noting_memory(f"reading {path}"), without_collection():
        table, examples, _ = _read(local_path(path), options, known, None, usual)
    table.rows = [row for row in table.rows if row.cells != table.header]
    return table, [example.text for example in examples]


def _read(
    path: Path,
    options: FileOptions,
    known: Collection[str],
    labelling: Labelling | None,
    usual: FileOptions | None,
) -> tuple[Table, list[Example], FileOptions]:
    usual = usual or FileOptions()
    table = _read_table(path, with_usual_names(options, usual), known, labelling, usual)
    no_rows = InputError(f"{path} has no rows" + " below its header" * bool(table.separator))
    if not table.rows:
        raise no_rows
    several = bool(labelling and labelling.multi_label)
    options = with_usual_columns(options, usual, table, known, several)
    columns = _find_columns(table, options, known, labelling)
    examples = _read_rows(table, columns, known, several)
    if not examples:
        raise no_rows
    if labelling and not labelling.legacy:
        examples = respelled(_without_errors(table, examples), known)
    if empty := [example.line for example in examples if not example.text.strip()]:
        first = table.place(empty[0])
        log.warning("%s: %d row(s) have no text, the first on %s", path, len(empty), first)
    return table, examples, as_used(options, table, columns.texts, columns.labels)


def _read_table(
    path: Path,
    options: FileOptions,
    known: Collection[str],
    labelling: Labelling | None,
    usual: FileOptions,
) -> Table:
    legacy = bool(labelling and labelling.legacy)
    if path.is_dir():
        if files := parquet.files_of_parts(path):
            return parquet.read_parts(path, files, options.encoding)
        return read_folder(path, options, labelling is not None)
    data = read_bytes(path)
    if workbooks.is_workbook(path, data):
        return workbooks.read_workbook(path, data, options, usual.sheet, legacy)
    if parquet.is_parquet(path, data):
        return parquet.read_parquet(path, data, options.encoding, legacy)
    text = decode(path, data, options.encoding)
    del data
    options = delimited.with_usual_dialect(text, options, usual, labelling is not None)
    head = [line for _, line in itertools.islice(numbered_lines(text), 20)]
    if not head:
        raise InputError(f"{path} is empty")
    if records.is_json(path, head):
        return records.read_json(path, text, options, labelling)
    if delimited.is_fasttext(head):
        return delimited.read_fasttext(path, text, bool(labelling and not labelling.multi_label))
    if delimited.starts_with_labels(text, head, options, known, labelling is not None):
        return delimited.read_label_lines(path, text, options, known)
    if labelling or delimited.has_columns(path, text, options, known):
        return delimited.read_delimited(path, text, options, legacy)
    return delimited.read_one_column(path, text, options)


def _find_columns(
    table: Table, options: FileOptions, known: Collection[str], labelling: Labelling | None
) -> _Columns:
    """Tell the columns, and take the rows that are no examples out of ``table``."""
    multi_label, weight_column, usual_weights, legacy = labelling or Labelling()
    summaries = take_summaries(table) if labelling and not legacy else []
    if not weight_column and len(found(table, usual_weights)) == 1:
        weight_column = usual_weights
    weight = weight_column_of(table, weight_column) if weight_column else None
    others = [] if weight is None else [weight]
    flags = take_flag_columns(table, options, others) if multi_label else []
    has_label = labelling is not None and not flags
    try:
        texts, label = choose_columns(table, options, known, has_label, [*others, *flags])
    except InputError as error:
        if labelling and not multi_label and _has_flags(table, options, others):
            advice = "If each of several columns marks a label with 1 or 0, give --multi-label"
            raise InputError(f"{error}. {advice}") from None
        raise
    if table.header is None and options.header == "auto":
        take_unnamed_header(table, texts[0], label, known, legacy)
    columns = _Columns(texts, label, flags, weight)
    restore_examples(table, summaries, columns.labels, known)
    if label is not None:
        drop_unknown_formats(table, label, known)
    report_columns(table, texts, columns.labels, weight)
    return columns


def _has_flags(table: Table, options: FileOptions, taken: list[int]) -> bool:
    try:
        return bool(take_flag_columns(table, options, taken))
    except InputError:
        return False


def _read_rows(
    table: Table, columns: _Columns, known: Collection[str], multi_label: bool
) -> list[Example]:
    texts, label, flags, weight = columns
    text_of = text_reader(table, texts)
    weight_of = weight_reader(table, weight)
    if flags:
        labels_of = flag_reader(table, flags)
    elif multi_label and label is not None:
        labels_of = list_reader(table, label, known)
    else:
        labels_of = label_reader(table, label)
    examples = []
    for number, row in _whole_rows(table, needed=max(*texts, *columns.labels, weight or 0) + 1):
        try:
            text = checked_text(text_of(row))
            examples.append(Example(text, labels_of(row), number, weight_of(row)))
        except InputError as error:
            raise InputError(f"{table.path}, {table.place(number)}: {error}") from None
    if table.separator and label is not None:
        delimited.warn_of_swallowed_rows(table.path, examples, table.separator, label < texts[0])
    return examples


def _without_errors(table: Table, examples: list[Example]) -> list[Example]:
    """Leave out the rows whose label is what a spreadsheet shows where a formula has failed."""
    failed = {own for own in distinct_labels(examples) if not ERROR_VALUES.isdisjoint(own)}
    if not failed:
        return examples
    errors = some(sorted(ERROR_VALUES.intersection(itertools.chain(*failed))))
    kept = [example for example in examples if example.labels not in failed]
    if not kept:
        raise InputError(f"{table.path}: every label is a spreadsheet's error, as in {errors}")
    first = next(example.line for example in examples if example.labels in failed)
    log.warning(
        "%s: left out %d row(s) whose label is a spreadsheet's error (%s), the first on %s",
        table.path,
        len(examples) - len(kept),
        errors,
        table.place(first),
    )
    return kept


def _whole_rows(table: Table, needed: int) -> Iterator[Row]:
    """The rows, of which each must have ``needed`` cells and no text beyond the table's width."""
    header = table.header
    width = table.width
    for row in table.rows:
        number, own = row
        if own == header:
            log.warning("%s, %s: skipped a repeat of the header", table.path, table.place(number))
        elif len(own) < needed or (len(own) > width and "".join(own[width:]).strip()):
            raise InputError(
                f"{table.path}, line {number}: {len(own)} field(s) where the file has {width}. A "
                f"text that holds {table.separator!r} or a line break needs double quotes around it"
                ", or the quotes that you name with --quote"
                + ". If a line's first word is its label, give --separator space"
                * (not header)
            )
        else:
            yield row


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
        cell = cells[column]
        if cell is None and table.keyed:
            raise InputError(f"{_name(table, column)} is missing or null")
        given = cell if isinstance(cell, list) else [cell]
        return _at_least_one(checked_labels(*(_plain(table, column, x, _LABELS) for x in given)))

    return read


def list_reader(table: Table, column: int, known: Collection[str]) -> LabelReader:
    """For rows with any number of labels in one cell."""
    present = (row.cells[column] for row in table.rows if column < len(row.cells))
    lists = split_lists((as_text(x) for x in present if not isinstance(x, list | dict)), known)

    def read(cells: Cells) -> tuple[str, ...]:
        cell = cells[column]
        if isinstance(cell, list):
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
