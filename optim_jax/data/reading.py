"""From a file or a folder to its texts and labels, whatever the format."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from optim_jax._files import local_path
from optim_jax.data import cells, delimited, lines, parquet, records, workbooks
from optim_jax.data.columns import choose_columns, report_columns, weight_column_of
from optim_jax.data.examples import Example, checked_text, noting_memory, without_collection
from optim_jax.data.flags import take_flag_columns
from optim_jax.data.folders import read_folder
from optim_jax.data.headers import take_unnamed_header
from optim_jax.data.opening import decode, numbered_lines, read_bytes
from optim_jax.data.options import FileOptions, Labelling
from optim_jax.data.tables import Row, Table
from optim_jax.errors import InputError, log

_ONE_LABEL = Labelling()


def read_examples(
    path: Path, options: FileOptions, known: Collection[str] = (), labelling: Labelling = _ONE_LABEL
) -> list[Example]:
    """Read a labelled file. ``known`` are the training labels, which help to tell the columns."""
    with noting_memory(f"reading {path}"), without_collection():
        table = _read_table(local_path(path), options, known, labelling)
        return _examples(table, options, known, labelling)


def read_texts(path: Path, options: FileOptions, known: Collection[str]) -> tuple[Table, list[str]]:
    """Read a file that need have no labels. Returns its rows, and the text of each."""
    with noting_memory(f"reading {path}"), without_collection():
        table = _read_table(local_path(path), options, known, None)
        examples = _examples(table, options, known, None)
    table.rows = [row for row in table.rows if row.cells != table.header]
    return table, [example.text for example in examples]


def _read_table(
    path: Path, options: FileOptions, known: Collection[str], labelling: Labelling | None
) -> Table:
    labelled = labelling is not None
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
        return lines.read_fasttext(path, text, labelling == _ONE_LABEL)
    if lines.starts_with_labels(text, head, options, known, labelled):
        return lines.read_label_lines(path, text, options, known)
    if labelled or delimited.has_columns(path, text, options, known):
        return delimited.read_delimited(path, text, options)
    return delimited.read_one_column(path, text, options)


def _examples(
    table: Table, options: FileOptions, known: Collection[str], labelling: Labelling | None
) -> list[Example]:
    path = table.path
    examples = _read_rows(table, options, known, labelling) if table.rows else []
    if not examples:
        raise InputError(f"{path} has no rows" + " below its header" * bool(table.separator))
    if empty := [example.line for example in examples if not example.text.strip()]:
        first = table.place(empty[0])
        log.warning("%s: %d row(s) have no text, the first on %s", path, len(empty), first)
    return examples


def _read_rows(
    table: Table, options: FileOptions, known: Collection[str], labelling: Labelling | None
) -> list[Example]:
    multi_label, weight_column = labelling or Labelling()
    weight = weight_column_of(table, weight_column) if weight_column else None
    others = [] if weight is None else [weight]
    flags = take_flag_columns(table, options, others) if multi_label else []
    others += flags
    texts, label = choose_columns(table, options, known, bool(labelling) and not flags, others)
    take_unnamed_header(table, texts[0], label, known, options)
    report_columns(table, texts, flags if label is None else [label], weight)

    text_of, weight_of = cells.text_reader(table, texts), cells.weight_reader(weight)
    if flags:
        labels_of = cells.flag_reader(table, flags)
    elif multi_label and label is not None:
        labels_of = cells.list_reader(table, label, known)
    else:
        labels_of = cells.label_reader(table, label)
    examples = []
    for number, row in _whole_rows(table, needed=max(*texts, *others, label or 0) + 1):
        try:
            text = checked_text(text_of(row))
            examples.append(Example(text, labels_of(row), number, weight_of(row)))
        except InputError as error:
            raise InputError(f"{table.path}, {table.place(number)}: {error}") from None
    if table.separator and label is not None:
        delimited.warn_of_swallowed_rows(table.path, examples, table.separator, label < texts[0])
    return examples


def _whole_rows(table: Table, needed: int) -> Iterator[Row]:
    """The rows, of which each must have ``needed`` cells and no text beyond the table's width."""
    header, width = table.header, table.width
    for row in table.rows:
        number, own = row
        if own == header:
            log.warning("%s, %s: skipped a repeat of the header", table.path, table.place(number))
        elif len(own) < needed or (len(own) > width and "".join(own[width:]).strip()):
            raise InputError(
                f"{table.path}, line {number}: {len(own)} field(s) where the file has {width}. A "
                f"text that holds {table.separator!r} or a line break needs double quotes around it"
                + ". If a line's first word is its label, give --separator space"
                * (not header)
            )
        else:
            yield row
