"""Parquet files, and folders of their parts, through PyArrow."""

import contextlib
import itertools
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from optim_jax.data.examples import MAX_FILE_BYTES, some
from optim_jax.data.opening import entries_of, read_bytes, require_within_limit, suffix_of
from optim_jax.data.tables import CELL_BYTES, Row, Table, Unreadable, as_text, exported
from optim_jax.errors import InputError, MissingExtraError, log

_SUFFIXES = (".parquet", ".parq", ".pq")
_SPLIT = re.compile(r"(train|test|val|dev)(ing|id|idation)?(?![a-z])", re.IGNORECASE)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def is_parquet(path: Path, data: bytearray) -> bool:
    return suffix_of(path) == ".parquet" or data.startswith(b"PAR1\x15")


def library() -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError.naming("A Parquet file", "parquet") from None
    return pyarrow


def files_of_parts(folder: Path) -> list[Path]:
    """The files in a folder of Parquet parts, or none if ``folder`` is of another kind."""
    entries = list(_entries(folder))
    is_flat = not any(entry.is_dir() for entry in entries)
    return entries if is_flat and any(suffix_of(x) in _SUFFIXES for x in entries) else []


def read_parquet(path: Path, data: bytearray, encoding: str, legacy: bool) -> Table:
    """Read the rows that are not blank. Bytes are texts in ``encoding``."""
    return _as_table(path, _arrow_table(path, data), encoding, legacy)


def read_parts(folder: Path, files: list[Path], encoding: str) -> Table:
    """Read the parts as one file, with a column for each level of partitions."""
    parts = [file for file in files if suffix_of(file) in _SUFFIXES]
    if others := [file.name for file in files if suffix_of(file) not in _SUFFIXES]:
        log.warning("%s: skipped the files that are not Parquet: %s", folder, some(others))
    splits = {found[1].lower(): x.name for x in parts if (found := _SPLIT.match(x.name))}
    if len(splits) > 1:
        raise InputError(
            f"{folder} has several sets of rows, as in {some([*splits.values()])}: give one file, "
            "or a folder with the parts of one set"
        )
    log.info("%s: %d Parquet file(s), read as one", folder, len(parts))
    arrow = library()
    tables = []
    size = 0
    for part in parts:
        table = _arrow_table(part, read_bytes(part))
        for level in part.relative_to(folder).parts[:-1]:
            name, value = map(urllib.parse.unquote, level.split("=", 1))
            if name not in table.column_names:
                cell = arrow.scalar(None if value == _NULL_PARTITION else value, arrow.string())
                table = table.append_column(name, arrow.repeat(cell, table.num_rows))
        size += max(table.nbytes, CELL_BYTES * table.num_rows * table.num_columns)
        require_within_limit(folder, size)
        tables.append(table)
    try:
        whole = arrow.concat_tables(tables, promote_options="permissive")
    except arrow.ArrowException as error:
        raise InputError(f"{folder}: its Parquet files have different columns ({error})") from None
    return _as_table(folder, whole, encoding, legacy=False)


def column_names(path: Path) -> list[str]:
    with _reading(path) as arrow:
        return arrow.parquet.read_schema(path).names


def write_parquet(
    file: BinaryIO, header: Sequence[str], rows: Sequence[Sequence[Any]], source: Table | None
) -> None:
    """The first columns are copied from ``source``, if that was a Parquet file."""
    arrow = library()
    if source is None or source.arrow is None:
        columns = [_column(arrow, cells) for cells in zip(*rows, strict=True)]
        table = arrow.table(columns, names=list(header))
    else:
        table = _rows_of(arrow, source)
        for i in range(table.num_columns, len(header)):
            table = table.append_column(header[i], _column(arrow, [row[i] for row in rows]))
    arrow.parquet.write_table(table, file)


def _entries(folder: Path) -> Iterator[Path]:
    """What is in ``folder`` and its partitions, as in ``year=2024``, without ``_SUCCESS``."""
    for entry in entries_of(folder):
        if entry.is_dir() and "=" in entry.name:
            yield from _entries(entry)
        elif entry.is_dir() or not entry.name.startswith("_"):
            yield entry


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[ModuleType]:
    arrow = library()
    try:
        yield arrow
    except InputError:
        raise
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is no Parquet file ({error})") from None


def _arrow_table(path: Path, data: bytearray) -> Any:
    with _reading(path) as arrow:
        file = arrow.parquet.ParquetFile(arrow.BufferReader(data))
        about = file.metadata
        groups = [about.row_group(i) for i in range(about.num_row_groups)]
        chunks = [group.column(i) for group in groups for i in range(about.num_columns)]
        stored = sum(chunk.total_uncompressed_size for chunk in chunks)
        require_within_limit(path, stored)
        require_within_limit(path, CELL_BYTES * sum(chunk.num_values for chunk in chunks))
        # Rows can share one stored string, so only a few at a time are sure to be within the limit.
        batches = []
        size = 0
        for batch in file.iter_batches(min(MAX_FILE_BYTES // max(stored, 1), 2**16)):
            size += batch.nbytes
            require_within_limit(path, size)
            batches.append(batch)
        return arrow.Table.from_batches(batches, file.schema_arrow)


def _as_table(path: Path, table: Any, encoding: str, legacy: bool) -> Table:
    arrow = library()
    columns = []
    for column in table.columns:
        if arrow.types.is_float32(column.type) and not legacy:  # 0.1 is not 0.10000000149
            column = column.cast(arrow.string()).cast(arrow.float64())
        values = _values(arrow, column)
        if legacy and arrow.types.is_binary(column.type):
            values = [x if x is None else x.decode(errors="backslashreplace") for x in values]
        elif "binary" in str(column.type) and not legacy:  # strings that are not marked as such
            values = [_decoded(x, encoding) for x in values]
        columns.append(values)
    cells = zip(*columns, strict=True)
    rows = [Row(n, [*row]) for n, row in enumerate(cells, 1) if any(map(as_text, row))]
    return Table(path, table.column_names, rows, "row {}".format, arrow=table)


def _values(arrow: ModuleType, column: Any) -> list[Any]:
    """Python's values. Times that it has none for, as with nanoseconds, become text."""
    failures = arrow.ArrowException, LookupError, OverflowError, ValueError
    with contextlib.suppress(*failures):
        return column.to_pylist()
    try:
        return column.cast(_with_times_as_text(arrow, column.type)).to_pylist()
    except failures as error:
        cell = Unreadable(f"holds values of the type {column.type} that cannot be read ({error})")
        return [cell] * len(column)


def _with_times_as_text(arrow: ModuleType, kind: Any) -> Any:
    def inner(field: Any) -> Any:
        return field.with_type(_with_times_as_text(arrow, field.type))

    if arrow.types.is_temporal(kind):
        return arrow.string()
    if arrow.types.is_struct(kind):
        return arrow.struct([inner(field) for field in kind])
    if arrow.types.is_map(kind):
        return arrow.map_(inner(kind.key_field), inner(kind.item_field))
    return arrow.large_list(inner(kind.value_field)) if hasattr(kind, "value_field") else kind


def _decoded(value: Any, encoding: str) -> Any:
    match value:
        case bytes():
            try:
                return value.decode(encoding)
            except UnicodeError:
                cause = f"is not {encoding} text. Name its encoding with --encoding"
                return Unreadable(cause, value.hex())
        case list() | tuple():
            return [_decoded(item, encoding) for item in value]
        case dict():
            return {key: _decoded(item, encoding) for key, item in value.items()}
    return value


def _rows_of(arrow: ModuleType, source: Table) -> Any:
    """Those rows of the file that ``source`` has kept. Slices work for every type."""
    slices = []
    for _, run in itertools.groupby(enumerate(source.rows), lambda x: x[1].number - x[0]):
        numbers = [row.number for _, row in run]
        slices.append(source.arrow.slice(numbers[0] - 1, len(numbers)))
    return arrow.concat_tables(slices)


def _column(arrow: ModuleType, cells: Sequence[Any]) -> Any:
    """A column of the cells' own type, or of text where a sheet or JSON has mixed several."""
    cells = [exported(cell) for cell in cells]
    types = {type(cell) for cell in cells if cell is not None}
    if len(types) <= 1 or types == {int, float}:
        for kind in [None, arrow.uint64()] if types == {int} else [None]:
            with contextlib.suppress(arrow.ArrowException, OverflowError, ValueError):
                column = arrow.array(cells, kind)
                if "struct<>" not in str(column.type):  # Parquet cannot store an empty object
                    return column
    texts = (x if x is None else as_text(x).encode(errors="backslashreplace") for x in cells)
    return arrow.array(texts, arrow.string())
