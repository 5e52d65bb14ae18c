"""From a file or a folder to its texts and labels, whatever the format."""

import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from optim_jax._files import local_path
from optim_jax.data import delimited, lines, parquet, records, workbooks
from optim_jax.data.columns import choose_columns, report_columns
from optim_jax.data.examples import (
    Example,
    checked_labels,
    checked_text,
    noting_memory,
    without_collection,
)
from optim_jax.data.folders import read_folder
from optim_jax.data.headers import take_unnamed_header
from optim_jax.data.opening import decode, numbered_lines, read_bytes
from optim_jax.data.options import FileOptions
from optim_jax.data.tables import Row, Table, as_text
from optim_jax.errors import InputError, log

_SURROGATE = re.compile("[\ud800-\udfff]")


def read_examples(path: Path, options: FileOptions, known: Collection[str] = ()) -> list[Example]:
    """Read a labelled file. ``known`` are the training labels, which help to tell the columns."""
    with noting_memory(f"reading {path}"), without_collection():
        table = _read_table(local_path(path), options, known, labelled=True)
        return _examples(table, options, known, labelled=True)


def read_texts(path: Path, options: FileOptions, known: Collection[str]) -> tuple[Table, list[str]]:
    """Read a file that need have no labels. Returns its rows, and the text of each."""
    with noting_memory(f"reading {path}"), without_collection():
        table = _read_table(local_path(path), options, known, labelled=False)
        examples = _examples(table, options, known, labelled=False)
    table.rows = [row for row in table.rows if row.cells != table.header]
    return table, [example.text for example in examples]


def _read_table(path: Path, options: FileOptions, known: Collection[str], labelled: bool) -> Table:
    if path.is_dir():
        return read_folder(path, options, labelled)
    data = read_bytes(path)
    if workbooks.is_workbook(path, data):
        return workbooks.read_workbook(path, data, options)
    if parquet.is_parquet(path, data):
        return parquet.read_parquet(path, data)
    text = decode(path, data, options.encoding)
    del data
    head = [line for _, line in itertools.islice(numbered_lines(text), 20)]
    if not head:
        raise InputError(f"{path} is empty")
    if records.is_json(path, head):
        return records.read_json(path, text, labelled)
    if lines.is_fasttext(head):
        return lines.read_fasttext(path, text, labelled)
    if lines.starts_with_labels(text, head, options, known, labelled):
        return lines.read_label_lines(path, text, options, known)
    if labelled or delimited.has_columns(path, text, options, known):
        return delimited.read_delimited(path, text, options)
    return delimited.read_one_column(path, text, options)


def _examples(
    table: Table, options: FileOptions, known: Collection[str], labelled: bool
) -> list[Example]:
    path, examples = table.path, []
    if table.rows:
        texts, label = choose_columns(table, options, known, labelled)
        take_unnamed_header(table, texts[0], label, known, options)
        report_columns(table, texts, label)
        text_of, labels_of = _text_reader(table, texts), _label_reader(table, label)
        for number, cells in _whole_rows(table, needed=max(*texts, label or 0) + 1):
            try:
                examples.append(Example(checked_text(text_of(cells)), labels_of(cells), number))
            except InputError as error:
                raise InputError(f"{path}, {table.place(number)}: {error}") from None
        if table.separator and label is not None:
            delimited.warn_of_swallowed_rows(path, examples, table.separator, label < texts[0])
    if not examples:
        raise InputError(f"{path} has no rows" + " below its header" * bool(table.separator))
    if empty := [example.line for example in examples if not example.text.strip()]:
        first = table.place(empty[0])
        log.warning("%s: %d row(s) have no text, the first on %s", path, len(empty), first)
    return examples


def _whole_rows(table: Table, needed: int) -> Iterator[Row]:
    """The rows, of which each must have ``needed`` cells and no text beyond the table's width."""
    header, width = table.header, table.width
    for row in table.rows:
        number, cells = row
        if cells == header:
            log.warning("%s, %s: skipped a repeat of the header", table.path, table.place(number))
        elif len(cells) < needed or (len(cells) > width and "".join(cells[width:]).strip()):
            raise InputError(
                f"{table.path}, line {number}: {len(cells)} field(s) where the file has {width}. A "
                f"text that holds {table.separator!r} or a line break needs double quotes around it"
                + ". If a line's first word is its label, give --separator space"
                * (not header)
            )
        else:
            yield row


def _text_reader(table: Table, columns: list[int]) -> Callable[[list[Any]], str]:
    if table.separator and len(columns) == 1:
        return operator.itemgetter(columns[0])

    def read(cells: list[Any]) -> str:
        if table.needs_text and all(cells[i] is None for i in columns):
            raise InputError(f"{_name(table, columns[0])} is missing or null")
        return " ".join(filter(None, (_plain(table, i, cells[i], "text") for i in columns)))

    return read


def _label_reader(table: Table, column: int | None) -> Callable[[list[Any]], tuple[str, ...]]:
    if column is None:
        return lambda cells: ()
    if table.separator:
        return lambda cells: checked_labels(cells[column])

    def read(cells: list[Any]) -> tuple[str, ...]:
        if (cell := cells[column]) is None and table.needs_text:
            raise InputError(f"{_name(table, column)} is missing or null")
        kind, given = "a label or a list of labels", cell if isinstance(cell, list) else [cell]
        return checked_labels(*(_plain(table, column, label, kind) for label in given))

    return read


def _plain(table: Table, column: int, cell: Any, kind: str) -> str:
    """The text of a cell that must be a single value."""
    if isinstance(cell, list | dict) or _SURROGATE.search(text := as_text(cell)):
        raise InputError(f"{_name(table, column)} must be {kind}")
    return text


def _name(table: Table, column: int) -> str:
    return repr(table.header[column]) if table.header else f"column {column + 1}"
