"""JSON records, on lines of their own or in an array, and the tables that pandas writes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optim_jax.data.columns import names_columns
from optim_jax.data.headers import take_named_header
from optim_jax.data.opening import numbered_lines, require_within_limit, suffix_of
from optim_jax.data.tables import CELL_BYTES, FileOptions, Labelling, Row, Table, as_text, fold_name
from optim_jax.errors import InputError

_SPACE = re.compile(r"\s*")
_LEGACY_RECORDS = 100  # runs of formats 1 to 4 read only the keys of this many first records


def is_json(path: Path, head: list[str]) -> bool:
    """Whether the file is JSON, by its suffix or by ``head``, its first lines."""
    return (
        suffix_of(path) in (".jsonl", ".ndjson")
        or (suffix_of(path) == ".json" and any(line.startswith(("[", "{")) for line in head))
        or _is_document(head[0])
        or 2 * sum(bool(re.match(r'\{\s*"', line)) for line in head) >= len(head)
    )


def read_json(path: Path, text: str, options: FileOptions, labelling: Labelling | None) -> Table:
    """Read the records. Their keys are the columns, whatever their case."""
    # As a label, a number stays as it is typed. Rows that are to be written back keep their types.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str) if labelling else json.JSONDecoder()
    first = next(numbered_lines(text))[1]
    if first.startswith("[") or _is_document(first):
        unit = "record"
        records = list(enumerate(_values(path, text, decoder), 1))
    else:
        unit = "line"
        records = [
            (number, value)
            for number, line in numbered_lines(text)
            for value in _values(path, line, decoder, number)
        ]
    if len(records) == 1:
        only = records[0][1]
        if table := _frame(path, only, options, keeps_index=not labelling):
            return table
        inner = _records_in(only)
        if inner is not None:
            unit = "record"
            records = list(enumerate(inner, 1))
    return _from_records(path, records, unit, legacy=bool(labelling and labelling.legacy))


def _from_records(
    path: Path, records: list[tuple[int, Any]], unit: str = "record", legacy: bool = False
) -> Table:
    names: dict[str, str] = {}
    layouts: dict[tuple[str, ...], dict[str, str]] = {}  # most records have the same keys
    for i, (number, record) in enumerate(records):
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, {unit} {number}: each {unit} must be a JSON object, such as "
                '{"text": "...", "label": "..."}'
            )
        if tuple(record) in layouts:
            continue
        keys = layouts[tuple(record)] = {fold_name(key): key for key in record}
        if len(keys) < len(record):
            raise InputError(f"{path}, {unit} {number}: two keys differ only in case or spaces")
        for name, key in keys.items() if i < _LEGACY_RECORDS or not legacy else ():
            names.setdefault(name, key)
    require_within_limit(path, CELL_BYTES * len(names) * len(records))
    rows = []
    for number, record in records:
        keys = layouts[tuple(record)]
        rows.append(Row(number, [record.get(keys.get(name)) for name in names]))
    return Table(path, [*names.values()], rows if names else [], f"{unit} {{}}".format, keyed=True)


def _frame(path: Path, value: Any, options: FileOptions, keeps_index: bool) -> Table | None:
    """The table that ``value`` is, in a layout of ``DataFrame.to_json`` other than records."""
    if isinstance(value, list):
        is_grid = len(value) > 1 and _are_all(value, list)
        return _from_arrays(path, None, value, options) if is_grid else None
    if not isinstance(value, dict) or not value:
        return None
    index = None
    if isinstance(value.get("columns"), list) and _are_all(value.get("data"), list):
        table = _from_arrays(path, [*map(as_text, value["columns"])], value["data"], options)
        index = value.get("index")
    elif _are_all([*value.values()], dict):
        inner = list(dict.fromkeys(key for own in value.values() for key in own))
        require_within_limit(path, CELL_BYTES * len(value) * len(inner))
        if _are_columns([*value], inner, options):
            rows = [[column.get(key) for column in value.values()] for key in inner]
            table = _from_arrays(path, [*value], rows, options)
            index = inner
        else:
            table = _from_records(path, list(enumerate(value.values(), 1)))
            index = [*value]
    elif _are_all([*value.values()], list) and names_columns([*value], options):
        if len({len(column) for column in value.values()}) > 1 or _records_in(value):
            return None
        rows = [[*row] for row in zip(*value.values(), strict=True)]
        table = _from_arrays(path, [*value], rows, options)
    else:
        return None
    if keeps_index and isinstance(index, list) and len(index) == len(table.rows):
        _add_index(table, index)
    return table


def _are_all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _are_columns(outer: list[str], inner: list[str], options: FileOptions) -> bool:
    """Whether, in an object of objects, the ``outer`` keys name columns and the ``inner`` rows."""

    def likeness(keys: list[str]) -> tuple[bool, int, int]:
        are_words = not all(map(str.isdecimal, keys))
        return are_words, names_columns(keys, options), -len(keys)

    return likeness(outer) >= likeness(inner)


def _from_arrays(
    path: Path, header: list[str] | None, arrays: list[list[Any]], options: FileOptions
) -> Table:
    rows = [Row(number, cells) for number, cells in enumerate(arrays, 1)]
    table = Table(path, header, rows, "record {}".format, keyed=True)
    width = table.width if rows else 0
    if odd := next((row for row in rows if len(row.cells) != width), None):
        raise InputError(
            f"{path}, record {odd.number}: {len(odd.cells)} value(s) where the file has {width}"
        )
    if header is None:
        take_named_header(table, options)
    return table


def _add_index(table: Table, index: list[Any]) -> None:
    """Keep the rows' keys as a column, so that answers can be joined, unless they only count."""
    if table.header and any(as_text(key) != str(i) for i, key in enumerate(index)):
        table.header.append("index")
        for row, key in zip(table.rows, index, strict=True):
            row.cells.append(key)


def _is_document(first: str) -> bool:
    """Whether a file with this first line is an array, or has an object of several lines."""
    if re.match(r'\[\s*(\{\s*"|[{[]?$)', first):
        return True
    is_open = first.count("{") > first.count("}")
    return is_open and bool(re.fullmatch(r'\{|\{\s*"[^"]*"\s*:.*[,[{]', first))


def _values(path: Path, text: str, decoder: json.JSONDecoder, line: int = 1) -> Iterator[Any]:
    """The JSON values that follow each other in ``text``, which starts on ``line``."""
    at = len(text) - len(text.lstrip())
    while at < len(text):
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            line += getattr(error, "lineno", 1) - 1
            raise InputError(f"{path}, line {line}: this is not JSON ({cause})") from None
        yield value
        space = _SPACE.match(text, at)
        at = space.end() if space else at


def _records_in(value: Any) -> list[Any] | None:
    """The array that a file's only value is, or its one array of objects, as in {"data": [...]}."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    arrays = [x for x in value.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    return arrays[0] if len(arrays) == 1 and "text" not in map(fold_name, value) else None
