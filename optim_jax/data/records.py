"""JSON records: one on each line, one after another, or all in an array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optim_jax.data.opening import numbered_lines, require_within_limit, suffix_of
from optim_jax.data.tables import CELL_BYTES, Row, Table, fold_name
from optim_jax.errors import InputError

_SPACE = re.compile(r"\s*")


def is_json(path: Path, head: list[str]) -> bool:
    """Whether the file is JSON, by its suffix or by ``head``, its first lines."""
    return (
        suffix_of(path) in (".jsonl", ".ndjson")
        or (suffix_of(path) == ".json" and any(line.startswith(("[", "{")) for line in head))
        or _is_document(head[0])
        or 2 * sum(bool(re.match(r'\{\s*"', line)) for line in head) >= len(head)
    )


def read_json(path: Path, text: str, labelled: bool) -> Table:
    """Read the records. Their keys are the columns, whatever their case."""
    # As a label, a number stays as it is typed. Rows that are to be written back keep their types.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str) if labelled else json.JSONDecoder()
    first = next(numbered_lines(text))[1]
    if first.startswith("[") or _is_document(first):
        unit, records = "record", list(enumerate(_values(path, text, decoder), 1))
    else:
        unit = "line"
        records = [
            (number, value)
            for number, line in numbered_lines(text)
            for value in _values(path, line, decoder, number)
        ]
    if len(records) == 1 and (inner := _records_in(records[0][1])) is not None:
        unit, records = "record", list(enumerate(inner, 1))

    names: dict[str, str] = {}
    for i, (number, record) in enumerate(records):
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, {unit} {number}: each {unit} must be a JSON object, such as "
                '{"text": "...", "label": "..."}'
            )
        for key in record if i < 100 or not labelled else ():
            names.setdefault(fold_name(key), key)
    require_within_limit(path, CELL_BYTES * len(names) * len(records))
    rows = []
    for number, record in records:
        folded = {fold_name(key): value for key, value in record.items()}
        if len(folded) < len(record):
            raise InputError(f"{path}, {unit} {number}: two keys differ only in case or spaces")
        rows.append(Row(number, [folded.get(name) for name in names]))
    place = f"{unit} {{}}".format
    return Table(path, [*names.values()], rows if names else [], place, needs_text=True)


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
        at = space.end() if (space := _SPACE.match(text, at)) else at


def _records_in(value: Any) -> list[Any] | None:
    """The array that a file's only value is, or its one array of objects, as in {"data": [...]}."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    arrays = [x for x in value.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    return arrays[0] if len(arrays) == 1 and "text" not in map(fold_name, value) else None
