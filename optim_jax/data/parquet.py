"""Parquet files, through PyArrow."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from optim_jax.data.examples import MAX_FILE_BYTES
from optim_jax.data.opening import require_within_limit, suffix_of
from optim_jax.data.tables import CELL_BYTES, Row, Table, as_text
from optim_jax.errors import InputError, MissingExtraError


def is_parquet(path: Path, data: bytearray) -> bool:
    return suffix_of(path) == ".parquet" or data.startswith(b"PAR1\x15")


def library() -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError.naming("A Parquet file", "parquet") from None
    return pyarrow


def read_parquet(path: Path, data: bytearray) -> Table:
    """Read the rows that are not blank."""
    arrow = library()
    try:
        file = arrow.parquet.ParquetFile(arrow.BufferReader(data))
        about = file.metadata
        groups = [about.row_group(i) for i in range(about.num_row_groups)]
        chunks = [group.column(i) for group in groups for i in range(about.num_columns)]
        stored = sum(chunk.total_uncompressed_size for chunk in chunks)
        require_within_limit(path, stored)
        require_within_limit(path, CELL_BYTES * sum(chunk.num_values for chunk in chunks))
        # Rows can share one stored string, so only a few at a time are sure to be within the limit.
        batches, size = [], 0
        for batch in file.iter_batches(min(MAX_FILE_BYTES // max(stored, 1), 2**16)):
            size += batch.nbytes
            require_within_limit(path, size)
            batches.append(batch)
        columns = arrow.Table.from_batches(batches, file.schema_arrow).columns
        cells = zip(*(_values(arrow, column) for column in columns), strict=True)
    except InputError:
        raise
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is no Parquet file ({error})") from None
    rows = [Row(n, [*row]) for n, row in enumerate(cells, 1) if any(map(as_text, row))]
    return Table(path, file.schema_arrow.names, rows, "row {}".format)


def write_parquet(file: BinaryIO, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    arrow = library()
    columns = [_column(arrow, cells) for cells in zip(*rows, strict=True)]
    arrow.parquet.write_table(arrow.table(columns, names=list(header)), file)


def _column(arrow: ModuleType, cells: Sequence[Any]) -> Any:
    """A column of the cells' own type, or of text where a sheet or JSON has mixed several."""
    types = {type(cell) for cell in cells if cell is not None}
    if len(types) <= 1 or types == {int, float}:
        with contextlib.suppress(arrow.ArrowException, OverflowError, ValueError):
            column = arrow.array(cells)
            if "struct<>" not in str(column.type):  # Parquet cannot store an empty object
                return column
    texts = (x if x is None else as_text(x).encode(errors="backslashreplace") for x in cells)
    return arrow.array(texts, arrow.string())


def _values(arrow: ModuleType, column: Any) -> list[Any]:
    if arrow.types.is_timestamp(column.type):  # Python's times have no nanoseconds
        column = column.cast(arrow.timestamp("us", column.type.tz), safe=False)
    values = column.to_pylist()
    if arrow.types.is_binary(column.type):  # some programs do not mark their strings as such
        return [x if x is None else x.decode(errors="backslashreplace") for x in values]
    return values
