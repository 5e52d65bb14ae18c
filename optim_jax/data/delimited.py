"""CSV and TSV files, as people and spreadsheets save them."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from optim_jax.data.columns import holds_labels, is_full_header, names_columns
from optim_jax.data.examples import MAX_TEXT_CHARACTERS, Example
from optim_jax.data.headers import TOP, take_named_header
from optim_jax.data.opening import lines_of, numbered_lines, suffix_of
from optim_jax.data.options import FileOptions
from optim_jax.data.tables import Row, Table, usual_width
from optim_jax.errors import InputError, log

_SEPARATORS = "\t,;|"
_HINT = re.compile(r'"?sep=(.)"?(?=[\r\n])', re.IGNORECASE)  # a line that Excel obeys
_MOST = 0.8  # the share of the rows that shows a separator to be the file's


def read_delimited(path: Path, text: str, options: FileOptions) -> Table:
    """Read every row, or name the line that cannot be read."""
    separator = options.delimiter
    if hint := _HINT.match(text):
        separator, text = separator or hint[1], text[hint.end() :]
    with _long_fields():
        separator = separator or _find_separator(path, text, options)
        table = Table(path, None, _parse(str(path), text, separator), separator=separator)
    take_named_header(table, options)
    return table


def read_one_column(path: Path, text: str, options: FileOptions) -> Table:
    """Read a text from each line, or in a CSV file of one column from each row."""
    rows: list[Row] = []
    if suffix_of(path) in (".csv", ".tsv"):
        with _long_fields():
            rows = _parse(str(path), text, "," if suffix_of(path) == ".csv" else "\t")
        if any(len(row.cells) > 1 for row in rows):
            log.warning("%s has no regular columns, so each whole line is a text", path)
            rows = []
    table = Table(path, None, rows or [Row(n, [line]) for n, line in numbered_lines(text)])
    take_named_header(table, options)
    return table


def may_be_delimited(text: str, options: FileOptions) -> bool:
    """Whether a separator gives rows of one width, a header, or a repeating first or last cell."""
    for rows in _samples(text, options).values():
        if _regularity(rows) >= _MOST or _has_header(rows, options):
            return True
        split = [row.cells for row in rows if len(row.cells) > 1]
        ends = min(len({cells[i] for cells in split}) for i in (0, -1))
        if len(split) >= _MOST * len(rows) and 2 * ends <= len(split):
            return True
    return False


def has_columns(path: Path, text: str, options: FileOptions, known: Collection[str]) -> bool:
    """Whether a file that need have no labels is a table, and not texts that hold commas."""
    if options.separator or _HINT.match(text):
        return True
    for separator, rows in _samples(text, options).items():
        named = [row for row in rows[:3] if names_columns(row.cells, options)]
        if _has_header(rows, options) or (named and len(named[0].cells) > 1):
            return True
        if not named and _regularity(rows) >= _MOST:
            width = usual_width(rows)
            columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
            if separator == "\t" or suffix_of(path) in (".csv", ".tsv"):
                return True
            if any(holds_labels(cells, known) for cells in columns):
                return True
    return False


def warn_of_swallowed_rows(
    path: Path, examples: list[Example], separator: str, label_first: bool
) -> None:
    """Two stray quotes make valid CSV in which the rows between them are one text."""
    labels = {label for own in {example.labels for example in examples} for label in own}
    for text, _, line, _ in examples:
        if text.isprintable():  # it has one line
            continue
        parts = text.splitlines()
        for part in parts[1:] if label_first else parts[:-1]:
            cells = part.split(separator)
            if len(cells) > 1 and cells[0 if label_first else -1].strip() in labels:
                log.warning("%s, line %d: this quoted text seems to hold further rows", path, line)
                break


@contextlib.contextmanager
def _long_fields() -> Iterator[None]:
    previous = csv.field_size_limit(MAX_TEXT_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _rows(text: str, separator: str, *, quoted: bool = True, strict: bool = False) -> Iterator[Row]:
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
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line, str(error)) from None


def _samples(text: str, options: FileOptions) -> dict[str, list[Row]]:
    """The first rows under each separator that splits any of them."""
    samples = {}
    for separator in options.delimiter or _SEPARATORS:
        rows: list[Row] = []
        with _long_fields(), contextlib.suppress(csv.Error):
            rows += itertools.islice(_rows(text[:2_000_000], separator), 200)
        if any(len(row.cells) > 1 for row in rows):
            samples[separator] = rows
    return samples


def _regularity(rows: list[Row]) -> float:
    """The largest share of ``rows`` that is split into the same number of cells."""
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).values()) / len(rows)


def _has_header(rows: list[Row], options: FileOptions) -> bool:
    return any(is_full_header(row.cells, options) for row in rows[:TOP])


def _find_separator(path: Path, text: str, options: FileOptions) -> str:
    """The separator that gives a header we know, or else the most rows of one width."""
    samples = _samples(text, options)
    scores = {x: (_has_header(rows, options), _regularity(rows)) for x, rows in samples.items()}
    if not scores:
        _parse(str(path), text, ",")  # an open quote may be what hides the separators
        raise InputError(
            f"{path} has one column. It needs a text and a label on each row, separated by a tab, "
            "comma, semicolon, bar or the --separator that you give. If the first word of each "
            "line is its label, give --separator space"
        )
    if not any(named for named, _ in scores.values()) and scores.get("\t", (0, 0))[1] >= _MOST:
        return "\t"  # texts and lists of labels hold commas, but hardly ever tabs
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and best[0] != "\t":
        raise InputError(
            f"{path} splits as well at {best[0]!r} as at {best[1]!r}: give --separator"
        )
    return best[0]


def _parse(path: str, text: str, separator: str) -> list[Row]:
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
