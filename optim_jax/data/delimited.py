"""Text files with a row on each line: CSV, TSV, fastText's, and a label before each text."""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from optim_jax.data.columns import holds_labels, is_full_header, names_columns
from optim_jax.data.examples import MAX_TEXT_CHARACTERS, Example, distinct_labels, some
from optim_jax.data.headers import TOP, names_texts, note_title, take_named_header
from optim_jax.data.opening import lines_of, numbered_lines, suffix_of
from optim_jax.data.tables import FileOptions, Row, Table, usual_width
from optim_jax.errors import InputError, log

_SEPARATORS = "\t,;|"
_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}
_HINT = re.compile(r'"?sep=(.)"?(?=[\r\n])', re.IGNORECASE)  # a line that Excel obeys
_MOST = 0.8  # the share of the rows that shows a separator to be the file's
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)", re.IGNORECASE)
_TREC_LABEL = re.compile(r"(?:ABBR|DESC|ENTY|HUM|LOC|NUM):\w+(?: |$)", re.IGNORECASE)
# Texts without labels can begin with the same few words too.
_OPENERS = frozenset(
    "what how who where when why which the this it i my we you is are can do does please".split()
)


def read_delimited(path: Path, text: str, options: FileOptions, legacy: bool) -> Table:
    """Read every row, or name the line that cannot be read."""
    separator = options.delimiter
    if hint := _HINT.match(text):
        separator = separator or hint[1]
        text = text[hint.end() :]
    with _long_fields():
        separator = separator or _find_separator(path, text, options)
        rows = _parse(path, text, separator, options, legacy)
    if options.quote is None and not legacy and rows and _is_all_quoted(rows[0], "'"):
        raise InputError(f"{path} has single quotes around its cells: give --quote single")
    table = Table(path, None, rows, separator=separator)
    take_named_header(table, options)
    return table


def read_one_column(path: Path, text: str, options: FileOptions) -> Table:
    """Read a text from each line, or in a CSV file of one column from each row."""
    rows: list[Row] = []
    separator = _BY_SUFFIX.get(suffix_of(path))
    if separator:
        with _long_fields():
            rows = _parse(path, text, separator, options, legacy=False)
        if any(len(row.cells) > 1 for row in rows):
            log.warning("%s has no regular columns, so each whole line is a text", path)
            rows = []
    rows = rows or [Row(n, [line]) for n, line in numbered_lines(text)]
    table = Table(path, None, rows, plain=not separator)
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
    top = [line for _, line in itertools.islice(numbered_lines(text), 200)]
    for separator, rows in _samples(text, options).items():
        if _has_header(rows, options):
            return True
        is_table = separator == "\t" or suffix_of(path) in _BY_SUFFIX
        unspaced = sum(separator in line.replace(separator + " ", "") for line in top)
        if not is_table and 2 * unspaced < len(top):
            continue  # with a space after it, it is punctuation
        named = [row for row in rows[:3] if names_columns(row.cells, options)]
        if named and len(named[0].cells) > 1:
            return True
        is_headed = len(rows[0].cells) == 1 and names_texts(rows[0].cells[0])
        if not named and not is_headed and _regularity(rows) >= _MOST:
            width = usual_width(rows)
            columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
            if is_table or any(holds_labels(cells, known) for cells in columns):
                return True
    return False


def with_usual_dialect(
    text: str, options: FileOptions, usual: FileOptions, labelled: bool
) -> FileOptions:
    """``options``, with the training file's separator and quote where they give regular rows."""

    def regularity(own: FileOptions) -> float:
        return max(map(_regularity, _samples(text, own).values()), default=0)

    # Texts without labels may all hold a comma, and first words are told by the known labels.
    unfit = (None, " ", options.quote_character, *(() if labelled else _SEPARATORS))
    if not options.separator and usual.delimiter not in unfit:
        tried = dataclasses.replace(options, separator=usual.separator)
        options = tried if regularity(tried) >= max(_MOST, regularity(options)) else options
    if not options.quote and usual.quote and usual.quote_character != options.delimiter:
        tried = dataclasses.replace(options, quote=usual.quote)
        first = [rows[0] for rows in _samples(text, options).values()]
        is_used = any(_is_all_quoted(row, usual.quote_character) for row in first)
        options = tried if is_used or regularity(tried) > regularity(options) else options
    return options


def warn_of_swallowed_rows(
    path: Path, examples: list[Example], separator: str, label_first: bool
) -> None:
    """Two stray quotes make valid CSV in which the rows between them are one text."""
    labels = {label for own in distinct_labels(examples) for label in own}
    for text, _, line, _ in examples:
        if text.isprintable():  # it has one line
            continue
        parts = text.splitlines()
        for part in parts[1:] if label_first else parts[:-1]:
            cells = part.split(separator)
            if len(cells) > 1 and cells[0 if label_first else -1].strip() in labels:
                log.warning(
                    "%s, line %d: this quoted text seems to hold further rows (see --quote)",
                    path,
                    line,
                )
                break


@contextlib.contextmanager
def _long_fields() -> Iterator[None]:
    previous = csv.field_size_limit(MAX_TEXT_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _rows(
    text: str, separator: str, quote: str | None, *, strict: bool = True, lenient: bool = False
) -> Iterator[Row]:
    """The rows that are not blank. A ``csv.Error`` is given the line on which its row began.

    With ``lenient``, a cell such as ``"Gold" plan``, whose quotes close within it, is no error.
    """
    lines = list(lines_of(text)) if lenient else []
    reader = csv.reader(
        lines or lines_of(text),
        delimiter=separator,
        quotechar=quote,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=separator != " ",
        strict=strict,
    )
    line = 1
    while True:
        try:
            for cells in reader:
                if cells and (cells[0].strip() or "".join(cells).strip()):
                    yield Row(line, cells)
                line = reader.line_num + 1
            return
        except csv.Error as error:
            if not (lenient and quote and reader.line_num == line):
                raise csv.Error(line, str(error)) from None
            cells = [cell.lstrip(" ") for cell in lines[line - 1].rstrip("\r\n").split(separator)]
            if any(cell.count(quote) % 2 or _is_quoted(cell, quote) for cell in cells):
                raise csv.Error(line, str(error)) from None
            yield Row(line, cells)
            line += 1


def _is_quoted(cell: str, quote: str | None) -> bool:
    cell = cell.strip()
    return len(cell) > 1 and cell[0] == cell[-1] == quote


def _is_all_quoted(row: Row, quote: str | None) -> bool:
    return len(row.cells) > 1 and all(_is_quoted(cell, quote) for cell in row.cells)


def _samples(text: str, options: FileOptions) -> dict[str, list[Row]]:
    """The first rows under each separator that splits any of them."""
    samples = {}
    quote = options.quote_character
    for separator in options.delimiter or _SEPARATORS.replace(quote or "", ""):
        rows: list[Row] = []
        with _long_fields(), contextlib.suppress(csv.Error):
            rows += itertools.islice(_rows(text[:2_000_000], separator, quote, strict=False), 200)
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
    literal = dataclasses.replace(options, quote="none")  # an open quote hides the separators
    samples = _samples(text, options) or _samples(text, literal)
    scores = {x: (_has_header(rows, options), _regularity(rows)) for x, rows in samples.items()}
    if not scores:
        _parse(path, text, ",", options, legacy=False)  # it may say why a row cannot be read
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


def _parse(path: Path, text: str, separator: str, options: FileOptions, legacy: bool) -> list[Row]:
    """Spreadsheets quote their cells. Other programs do not, and then a quote is just text."""
    quote = options.quote_character
    if separator == quote:
        raise InputError(f"{path}: --quote {options.quote!r} is the file's separator")
    may_be_literal = options.quote is None and separator != "," and '"' in text
    try:
        rows = list(_rows(text, separator, quote))
    except csv.Error:
        is_unquoted = separator == "\t" and '\t"' not in text
        literal = (
            _literal_rows(text, separator, may_be_ragged=is_unquoted) if may_be_literal else []
        )
        return literal or _lenient_rows(path, text, separator, quote)
    if may_be_literal and _may_span_lines(rows):
        literal = _literal_rows(text, separator, may_be_ragged=False)
        has_more = len(literal) > len(rows)
        # Texts with line breaks hold semicolons and bars, but hardly ever tabs.
        if has_more and (separator == "\t" or (not legacy and _has_further_labels(literal, rows))):
            return literal
    return rows


def _literal_rows(text: str, separator: str, may_be_ragged: bool) -> list[Row]:
    """The rows with every quote as text, or none if the file does seem to quote its cells."""
    rows: list[Row] = []
    width = 1  # that of the titles above the table
    try:
        for row in _rows(text, separator, None):
            if width > 1 and len(row.cells) != width and not may_be_ragged:
                return []
            width = len(row.cells)
            rows.append(row)
    except csv.Error:
        return []
    return rows if (width > 1 or may_be_ragged) and not _is_all_quoted(rows[0], '"') else []


def _lenient_rows(path: Path, text: str, separator: str, quote: str | None) -> list[Row]:
    try:
        return list(_rows(text, separator, quote, lenient=True))
    except csv.Error as error:
        line, cause = error.args
    name = "a double quote" if quote == '"' else "a quote"
    problem = (
        f"{name} is not closed, or one inside quotes is not doubled. If the file's quotes are just "
        "text, give --quote none"
    )
    if "field limit" in cause:
        problem = f"a field has over {MAX_TEXT_CHARACTERS:,} characters, or an open quote"
    raise InputError(f"{path}, line {line}: {problem}")


def _may_span_lines(rows: list[Row]) -> bool:
    """Whether a row may have taken up several lines, which the last one's number would show."""
    if not rows:
        return False
    return rows[-1].number > len(rows) or not "".join(rows[-1].cells).isprintable()


def _has_further_labels(literal: list[Row], quoted: list[Row]) -> bool:
    """Whether lines within the ``quoted`` rows begin or end with a cell that those rows do."""
    for end in (0, -1):
        labels = {row.cells[end] for row in quoted}
        if sum(row.cells[end] in labels for row in literal) > len(quoted):
            return True
    return False


def is_fasttext(head: list[str]) -> bool:
    """Whether ``head``, a file's first lines, mostly have fastText's labels."""
    return 2 * sum(bool(_FASTTEXT_LABEL.search(line)) for line in head) >= len(head)


def read_fasttext(path: Path, text: str, needs_label: bool) -> Table:
    log.info("%s: fastText lines", path)
    rows = []
    glued = []
    for number, line in numbered_lines(text):
        labels = _FASTTEXT_LABEL.findall(line)
        rest = _FASTTEXT_LABEL.sub("", line).strip()
        if needs_label and not labels:
            raise InputError(f"{path}, line {number}: there is no __label__, as other lines have")
        if "__label__" in " ".join([rest, *labels]).lower():
            glued.append(number)
        rows.append(Row(number, [labels[0] if len(labels) == 1 else labels or None, rest]))
    if glued:
        log.warning(
            "%s: on %d line(s), the first on line %d, a __label__ has no space before it, and so "
            "does not start a label of its own",
            path,
            len(glued),
            glued[0],
        )
    return Table(path, ["label", "text"], rows, fixed=True)


def starts_with_labels(
    text: str, head: list[str], options: FileOptions, known: Collection[str], labelled: bool
) -> bool:
    """Whether the first word of each line is its label.

    In a file that must have labels, such words are known ones, or nearly all come again. The first
    words of ordinary sentences have a long tail of words that come once.
    """
    if options.separator not in (None, " "):
        return options.separator == "space"
    if _is_trec(head):
        return True
    if not labelled or names_columns(head[:1], options):  # that is the header of a single column
        return False
    if may_be_delimited(text, options) or 2 * sum(" " in line for line in head) <= len(head):
        return False
    if known and holds_labels([line.split(None, 1)[0] for line in head], known):
        return True
    counts = Counter(line.split(None, 1)[0].casefold() for _, line in numbered_lines(text))
    once = sum(n == 1 for n in counts.values())
    lines = counts.total()
    if any(word.startswith('"') for word, n in counts.items() if n > 1):
        return False
    is_prose = 2 * sum(counts[word] for word in _OPENERS) > lines
    return not is_prose and once <= max(len(counts) / 5, 1) and lines >= 2 * len(counts) - 1 > 1


def read_label_lines(path: Path, text: str, options: FileOptions, known: Collection[str]) -> Table:
    log.info("%s: the first word of each line is its label", path)
    rows = [Row(n, [*line.split(None, 1), ""][:2]) for n, line in numbered_lines(text)]
    table = Table(path, ["label", "text"], rows, fixed=True)
    counts = Counter(row.cells[0] for row in rows)
    is_trec = _is_trec([row.cells[0] for row in rows[:20]])

    def is_label(word: str) -> bool:
        return bool(_TREC_LABEL.match(word)) if is_trec else counts[word] > 1 or word in known

    titles = 0
    if options.header == "yes" or (
        options.header == "auto" and is_full_header(rows[0].cells, options)
    ):
        titles = 1
    elif options.header == "auto":
        titles = len(list(itertools.takewhile(lambda row: not is_label(row.cells[0]), rows)))
        # Where other labels come once as well, the first lines are no stranger than those.
        if titles == len(rows) or not all(is_label(row.cells[0]) for row in rows[titles:]):
            titles = 0
    for row in rows[:titles]:
        note_title(table, row.number, " ".join(row.cells))
    del rows[:titles]
    if odd := [row for row in rows if not is_label(row.cells[0])]:
        where = f"{path}, line {odd[0].number}"
        if is_trec:
            raise InputError(f"{where}: there is no TREC label, as other lines have")
        words = some([row.cells[0] for row in odd])
        log.warning("%s: these labels come once, and may be words of a text: %s", where, words)
    return table


def _is_trec(head: list[str]) -> bool:
    return 2 * sum(bool(_TREC_LABEL.match(line)) for line in head) > len(head)
