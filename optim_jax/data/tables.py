"""CSV and TSV files, as people and spreadsheets save them."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from optim_jax.data.columns import choose_columns, looks_like_header, names_columns
from optim_jax.data.examples import MAX_TEXT_CHARACTERS, Example, example
from optim_jax.data.options import FileOptions
from optim_jax.errors import InputError, log

_SEPARATORS = "\t,;|"
_LINE_END = re.compile(r"\r\n?|\n")
_SAMPLE = 2000  # rows that decide which column is which
_TOP = 20  # the header is among this many first rows


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(
    path: Path, text: str, options: FileOptions, known: Collection[str]
) -> list[Example]:
    """Read every row, or name the line that cannot be read."""
    separator = {"tab": "\t", "\\t": "\t"}.get(options.separator or "", options.separator)
    if hint := re.match(r'"?sep=(.)"?(?=[\r\n])', text, re.IGNORECASE):  # a line that Excel obeys
        separator, text = separator or hint[1], text[hint.end() :]
    with _long_fields():
        separator = separator or _find_separator(path, text, options)
        rows = _parse(str(path), text, separator)
    header, rows = _find_header(str(path), rows, options)
    if not rows:
        return []

    width = len(header.cells) if header else _usual_width(rows)
    names = header.cells if header else None
    sample = [(row.cells + [""] * width)[:width] for row in rows[:: len(rows) // _SAMPLE + 1]]
    text_at, label_at = choose_columns(str(path), names, sample, options, known)
    needed = max(text_at, label_at) + 1
    if header is None and options.header == "auto" and len(rows[0].cells) >= needed:
        rest = [row.cells for row in rows[1:] if len(row.cells) >= needed]
        if looks_like_header(rows[0].cells, rest, label_at, text_at, known):
            header, names = rows[0], rows.pop(0).cells
            log.warning("%s: took line %d as the header (see --header)", path, header.line)
    described = [f"{i + 1} ({names[i]!r})" if names else i + 1 for i in (text_at, label_at)]
    log.info("%s: text from column %s, labels from column %s", path, *described)

    examples, name = [], str(path)
    for line, cells in rows:
        if cells == names:
            log.warning("%s, line %d: skipped a repeat of the header", path, line)
        elif len(cells) < needed or (len(cells) > width and "".join(cells[width:]).strip()):
            raise InputError(
                f"{path}, line {line}: {len(cells)} field(s) where the file has {width}. A text "
                f"that holds {separator!r} or a line break needs double quotes around it"
            )
        else:
            examples.append(example(name, line, cells[text_at], [cells[label_at]]))
    _warn_of_swallowed_rows(path, examples, separator, label_first=label_at < text_at)
    return examples


def lines_of(text: str) -> Iterator[str]:
    """The lines with their ends. A ``StringIO`` of it all would take four bytes a character."""
    start = 0
    while start < len(text):
        end = found.end() if (found := _LINE_END.search(text, start + 2**20)) else len(text)
        yield from io.StringIO(text[start:end], newline="")
        start = end


@contextlib.contextmanager
def _long_fields() -> Iterator[None]:
    previous = csv.field_size_limit(MAX_TEXT_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _rows(
    text: str, separator: str, *, quoted: bool = True, strict: bool = False
) -> Iterator[_Row]:
    """The rows that are not blank. A ``csv.Error`` is given the line on which its row began."""
    reader = csv.reader(
        lines_of(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=separator != " ",
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line, str(error)) from None


def _find_separator(path: Path, text: str, options: FileOptions) -> str:
    """The separator that gives a header we know, or else the most rows of one width."""
    scores = {}
    for separator in _SEPARATORS:
        rows: list[_Row] = []
        with contextlib.suppress(csv.Error):
            rows += itertools.islice(_rows(text[:2_000_000], separator, quoted=True), 200)
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        if widths:
            named = any(names_columns(row.cells, options) == 2 for row in rows[:_TOP])
            scores[separator] = named, max(widths.values()) / len(rows)
    if not scores:
        _parse(str(path), text, ",")  # an open quote may be what hides the separators
        raise InputError(
            f"{path} has one column. It needs a text and a label on each row, separated by a tab, "
            "comma, semicolon, bar or the --separator that you give"
        )
    if not any(named for named, _ in scores.values()) and scores.get("\t", (0, 0))[1] >= 0.8:
        return "\t"  # texts and lists of labels hold commas, but hardly ever tabs
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and best[0] != "\t":
        raise InputError(
            f"{path} splits as well at {best[0]!r} as at {best[1]!r}: give --separator"
        )
    return best[0]


def _parse(path: str, text: str, separator: str) -> list[_Row]:
    try:
        rows = list(_rows(text, separator, strict=True))
        failure = None
    except csv.Error as error:
        rows, failure = [], error
    if separator == "\t" and '"' in text:
        # Spreadsheets quote TSV fields. Other programs do not, and then a quote is just text.
        with contextlib.suppress(csv.Error):
            literal = list(_rows(text, separator, quoted=False))
            body = list(itertools.dropwhile(lambda row: len(row.cells) < 2, literal))
            regular = len({len(row.cells) for row in body}) == 1
            if (failure and (regular or '\t"' not in text)) or (
                regular and len(literal) > len(rows)
            ):
                return literal
    if failure is not None:
        line, cause = failure.args
        problem = "a double quote is not closed, or one inside quotes is not doubled"
        if "field limit" in cause:
            problem = f"a field has over {MAX_TEXT_CHARACTERS:,} characters, or an open quote"
        raise InputError(f"{path}, line {line}: {problem}")
    return rows


def _usual_width(rows: list[_Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _find_header(
    path: str, rows: list[_Row], options: FileOptions
) -> tuple[_Row | None, list[_Row]]:
    """Return the header, if its names give it away, and the rows below it. Titles are skipped."""
    if options.header == "no" or not rows:
        return None, rows
    top = rows[:_TOP]
    first_full = next(
        (i for i, row in enumerate(top) if sum(map(bool, map(str.strip, row.cells))) > 1), 0
    )
    at = next((i for i, row in enumerate(top) if names_columns(row.cells, options) == 2), None)
    if at is None and (options.header == "yes" or _has_unique_name(rows[first_full:], options)):
        at = first_full
    # Without a header, a row with an empty text or label is no title, but a mistake to report.
    first_row = next(
        (i for i, row in enumerate(top[:first_full]) if len(row.cells) > 1), first_full
    )
    for row in rows[: first_row if at is None else at]:
        log.warning("%s, line %d: skipped as a title: %r", path, row.line, row.cells[0][:60])
    return (None, rows[first_row:]) if at is None else (rows[at], rows[at + 1 :])


def _has_unique_name(rows: list[_Row], options: FileOptions) -> bool:
    """Whether the first row names a column. A label such as "question" would come again below."""
    names = {(i, cell) for i, cell in enumerate(rows[0].cells) if names_columns([cell], options)}
    return bool(names) and all(names.isdisjoint(enumerate(row.cells)) for row in rows[1:])


def _warn_of_swallowed_rows(
    path: Path, examples: list[Example], separator: str, label_first: bool
) -> None:
    """Two stray quotes make valid CSV in which the rows between them are one text."""
    labels = {example.labels[0] for example in examples}
    for text, _, line in examples:
        if text.isprintable():  # it has one line
            continue
        parts = text.splitlines()
        for part in parts[1:] if label_first else parts[:-1]:
            cells = part.split(separator)
            if len(cells) > 1 and cells[0 if label_first else -1].strip() in labels:
                log.warning("%s, line %d: this quoted text seems to hold further rows", path, line)
                break
