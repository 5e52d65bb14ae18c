"""Lines that carry their labels as words: fastText's, and a label, a space and the text."""

import itertools
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from optim_jax.data.columns import holds_labels, is_full_header, names_columns
from optim_jax.data.delimited import may_be_delimited
from optim_jax.data.examples import some
from optim_jax.data.headers import note_title
from optim_jax.data.opening import numbered_lines
from optim_jax.data.options import FileOptions
from optim_jax.data.tables import Row, Table
from optim_jax.errors import InputError, log

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)", re.IGNORECASE)
_TREC_LABEL = re.compile(r"(?:ABBR|DESC|ENTY|HUM|LOC|NUM):\w+(?: |$)", re.IGNORECASE)
# Texts without labels can begin with the same few words too.
_OPENERS = frozenset(
    "what how who where when why which the this it i my we you is are can do does please".split()
)


def is_fasttext(head: list[str]) -> bool:
    """Whether ``head``, a file's first lines, mostly have fastText's labels."""
    return 2 * sum(bool(_FASTTEXT_LABEL.search(line)) for line in head) >= len(head)


def read_fasttext(path: Path, text: str, needs_label: bool) -> Table:
    log.info("%s: fastText lines", path)
    rows, glued = [], []
    for number, line in numbered_lines(text):
        labels, rest = _FASTTEXT_LABEL.findall(line), _FASTTEXT_LABEL.sub("", line).strip()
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
    once, lines = sum(n == 1 for n in counts.values()), counts.total()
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
