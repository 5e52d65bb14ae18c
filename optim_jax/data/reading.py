"""From a file to examples: decoding, telling the format, and the line-based formats."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from optim_jax._files import local_path
from optim_jax.data.columns import choose_columns
from optim_jax.data.examples import (
    MAX_FILE_BYTES,
    Example,
    example,
    noting_memory,
    without_collection,
)
from optim_jax.data.formats import refuse_other_formats
from optim_jax.data.options import FileOptions
from optim_jax.data.tables import lines_of, read_table
from optim_jax.errors import InputError, log

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)", re.IGNORECASE)
_TREC_LINE = re.compile(r"((?:ABBR|DESC|ENTY|HUM|LOC|NUM):\w+) (.*)", re.IGNORECASE)


def read_examples(path: Path, options: FileOptions, known: Collection[str] = ()) -> list[Example]:
    """Read a labelled file. ``known`` are the training labels, which help to tell the columns."""
    with noting_memory(f"reading {path}"), without_collection():
        return _read_examples(local_path(path), options, known)


def _read_examples(path: Path, options: FileOptions, known: Collection[str]) -> list[Example]:
    text = _decode(path, options.encoding)
    head = [line for _, line in itertools.islice(_lines(text), 20)]
    if not head:
        raise InputError(f"{path} is empty")
    _refuse_json_document(path, head[0])
    if _most(head, re.compile(r'^\{\s*"')) or path.suffix.lower() in (".jsonl", ".ndjson"):
        examples = _read_json_lines(str(path), text, options)
    elif _most(head, _FASTTEXT_LABEL):
        examples = _read_fasttext(str(path), text)
    elif all(map(_TREC_LINE.match, head)) and options.separator is None:
        examples = _read_trec(str(path), text)
    else:
        examples = read_table(path, text, options, known)
    if not examples:
        raise InputError(f"{path} has no rows below its header")
    if empty := [example.line for example in examples if not example.text.strip()]:
        log.warning("%s: %d row(s) have no text, the first on line %d", path, len(empty), empty[0])
    return examples


def undecodable(where: object, encoding: str) -> InputError:
    return InputError(
        f"{where}: this is not {encoding} text. Name its encoding with --encoding, such as cp1252, "
        "latin-1 or utf-16"
    )


def _decode(path: Path, encoding: str) -> str:
    refuse_other_formats(path)
    too_large = InputError(f"{path} is over the limit of {MAX_FILE_BYTES / 2**30:g} GiB")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise too_large
    data = bytearray()
    with path.open("rb") as file:
        while len(data) <= MAX_FILE_BYTES and (block := file.read(2**20)):  # a pipe has no size
            data += block
    if len(data) > MAX_FILE_BYTES:
        raise too_large
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise undecodable(f"{path}, line {line}", encoding) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path}, line {line}: there is a NUL character. Is the file binary, or does it need "
            "--encoding utf-16?"
        )
    return text.removeprefix("\ufeff")


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    for number, line in enumerate(lines_of(text), 1):
        if line := line.strip():
            yield number, line


def _most(lines: list[str], pattern: re.Pattern[str]) -> bool:
    return 2 * sum(bool(pattern.search(line)) for line in lines) >= len(lines)


def _refuse_json_document(path: Path, first: str) -> None:
    """Tell from its first line whether the file is one JSON value and not JSON Lines."""
    if re.match(r'\[\s*(\{\s*"|[{[]?$)', first):
        kind = "one JSON array"
    elif re.fullmatch(r'\{|\{\s*"[^"]*"\s*:.*[,[{]', first) and first.count("{") > first.count("}"):
        kind = "pretty-printed JSON"
    else:
        return
    raise InputError(f"{path} is {kind}; save it as JSON Lines, an object on each line")


def _read_trec(path: str, text: str) -> list[Example]:
    log.info("%s: TREC lines, each a label and a question", path)
    examples = []
    for number, line in _lines(text):
        if not (parts := _TREC_LINE.match(line)):
            raise InputError(f"{path}, line {number}: there is no TREC label, as other lines have")
        examples.append(example(path, number, parts[2].strip(), [parts[1]]))
    return examples


def _read_fasttext(path: str, text: str) -> list[Example]:
    log.info("%s: fastText lines", path)
    examples = []
    for number, line in _lines(text):
        if not (labels := _FASTTEXT_LABEL.findall(line)):
            raise InputError(f"{path}, line {number}: there is no __label__, as other lines have")
        examples.append(example(path, number, _FASTTEXT_LABEL.sub("", line).strip(), labels))
    if glued := [x for x in examples if "__label__" in " ".join([x.text, *x.labels]).lower()]:
        log.warning(
            "%s: on %d line(s), the first on line %d, a __label__ has no space before it, and so "
            "does not start a label of its own",
            path,
            len(glued),
            glued[0].line,
        )
    return examples


def _read_json_lines(path: str, text: str, options: FileOptions) -> list[Example]:
    records = [(number, _json_object(path, number, line)) for number, line in _lines(text)]
    keys = list(dict.fromkeys(key for _, record in records[:100] for key in record))
    sample = [[str(record.get(key, "")) for key in keys] for _, record in records[:2000]]
    text_key, label_key = (keys[i] for i in choose_columns(path, keys, sample, options, ()))
    log.info("%s: text from the key %r, labels from %r", path, text_key, label_key)

    examples = []
    for number, record in records:
        for key in (text_key, label_key):
            if record.get(key) is None:
                raise InputError(f"{path}, line {number}: {key!r} is missing or null")
        labels = record[label_key] if isinstance(record[label_key], list) else [record[label_key]]
        values = [json.dumps(x) if isinstance(x, bool) else x for x in (record[text_key], *labels)]
        if not all(isinstance(x, str) and not re.search("[\ud800-\udfff]", x) for x in values):
            raise InputError(
                f"{path}, line {number}: {text_key!r} must be text, and {label_key!r} a label or a "
                "list of labels"
            )
        examples.append(example(path, number, values[0], values[1:]))
    return examples


def _json_object(path: str, number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, parse_int=str, parse_float=str)  # numbers stay as typed
    except (json.JSONDecodeError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply")
        raise InputError(f"{path}, line {number}: this is not JSON ({cause})") from None
    if not isinstance(record, dict):
        raise InputError(f"{path}, line {number}: each line must be a JSON object")
    return {key.strip().casefold(): value for key, value in record.items()}
