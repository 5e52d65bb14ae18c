"""Reading a file with the options of a model's training file, where they fit it."""

import dataclasses
from collections.abc import Collection

from optim_jax.data.columns import USUAL_NAMES, are_numbers, asked_columns, holds_labels, is_numbers
from optim_jax.data.options import FileOptions
from optim_jax.data.tables import Table
from optim_jax.errors import InputError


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
