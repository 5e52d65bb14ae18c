"""Telling which column holds the text and which the label, and whether a row is the header."""

import re
import statistics
from collections import Counter
from collections.abc import Collection, Sequence

from optim_jax.data.examples import clean_label, some
from optim_jax.data.labels import resolve
from optim_jax.data.options import FileOptions
from optim_jax.errors import InputError

# Header names in two ranks: one of the first rank wins over any of the second.
_TEXT_NAMES = (
    "text texts",
    "sentence utterance query question review message comment content body document tweet "
    "description phrase input",
)
_LABEL_NAMES = ("label labels", "category class intent target topic sentiment tag tags output")
_ASK = "Name the columns with --text-column and --label-column"


def names_columns(row: Sequence[str], options: FileOptions) -> int:
    """How many of the text and the label ``row`` names, if it is taken as a header."""
    cells = {_fold(cell) for cell in row}
    count = 0
    for ranks, given in (_TEXT_NAMES, options.text_column), (_LABEL_NAMES, options.label_column):
        names = {_fold(given)} if given and not given.isdecimal() else " ".join(ranks).split()
        count += not cells.isdisjoint(names)
    return count


def looks_like_header(
    first: Sequence[str],
    rest: Sequence[Sequence[str]],
    label: int,
    text: int,
    known: Collection[str],
) -> bool:
    """Whether ``first`` is a header of names that we do not know: short, and with no real label."""
    counts = Counter(clean_label(row[label]) for row in rest)
    name = clean_label(first[label])
    if name in counts or resolve(name, known) or not name or len(first[text].split()) > 3:
        return False
    if re.search(r"[.!?。？！]\s*$", first[text]):  # noqa: RUF001
        return False
    if known:
        return any(resolve(value, known) for value in counts)
    return bool(rest) and 5 * sum(n == 1 for n in counts.values()) <= len(counts)


def choose_columns(
    path: str,
    header: Sequence[str] | None,
    rows: Sequence[Sequence[str]],
    options: FileOptions,
    known: Collection[str],
) -> tuple[int, int]:
    """The text's and the label's column: as asked for, or else by name, or else by content."""
    width = len(header) if header is not None else len(rows[0])
    text = _asked(path, "--text-column", options.text_column, header, width)
    label = _asked(path, "--label-column", options.label_column, header, width)
    if text is not None and text == label:
        raise InputError("--text-column and --label-column name the same column")
    if header is not None:
        text = text if text is not None else _by_name(path, "text", _TEXT_NAMES, header, label)
        label = label if label is not None else _by_name(path, "label", _LABEL_NAMES, header, text)
    if text is not None and label is not None:
        return text, label

    columns = {
        i: cells
        for i in range(width)
        if i not in (text, label) and any(cells := [row[i].strip() for row in rows])
    }
    if label is None:
        label = _label_by_content(path, header, columns, known, text_is_among=text is None)
        del columns[label]
    if text is None:
        text = _clearly_longest(columns)
        if text is None:
            raise _unclear(path, "text", header, columns)
    return text, label


def _label_by_content(
    path: str,
    header: Sequence[str] | None,
    columns: dict[int, list[str]],
    known: Collection[str],
    text_is_among: bool,
) -> int:
    if len(columns) <= text_is_among:
        raise InputError(f"{path} needs a column of texts and a column of labels")
    familiar = [
        i
        for i, cells in columns.items()
        if 2 * sum(bool(resolve(clean_label(c), known)) for c in cells[:200]) > len(cells[:200])
    ]
    if len(familiar) == 1:
        return familiar[0]
    longest = _clearly_longest(columns) if text_is_among else None
    distinct = {i: len(set(cells)) for i, cells in columns.items()}
    repeating = [i for i, cells in columns.items() if 1 < distinct[i] <= 0.7 * len(cells)]
    if len(repeating) == 1:
        return repeating[0]
    others = [i for i in repeating or columns if i != longest]
    if len(others) == 1:
        return others[0]
    if len(columns) == 2 and text_is_among and 2 * min(distinct.values()) <= max(distinct.values()):
        return min(distinct, key=distinct.__getitem__)
    raise _unclear(path, "label", header, {i: columns[i] for i in others})


def _clearly_longest(columns: dict[int, list[str]]) -> int | None:
    """The column with by far the most words or, failing that, characters."""
    if len(columns) < 2:
        return next(iter(columns), None)
    for size in (lambda cell: len(cell.split()), len):
        means = sorted((statistics.fmean(map(size, cells)), i) for i, cells in columns.items())
        if means[-1][0] >= 1.5 * means[-2][0]:
            return means[-1][1]
    return None


def _asked(
    path: str, option: str, given: str | None, header: Sequence[str] | None, width: int
) -> int | None:
    if given is None:
        return None
    matches = [i for i, name in enumerate(header or ()) if _fold(name) == _fold(given)]
    if len(matches) == 1:
        return matches[0]
    if not matches and given.isdecimal() and 1 <= int(given) <= width:
        return int(given) - 1
    problem = "matches several columns" if matches else "matches no column"
    has = f"it has {some(list(header))}" if header else f"it has no header, and {width} columns"
    raise InputError(f"{path}: {option} {given!r} {problem}; {has}. Columns also count from 1")


def _by_name(
    path: str, role: str, ranks: tuple[str, str], header: Sequence[str], taken: int | None
) -> int | None:
    for rank in ranks:
        found = [i for i, name in enumerate(header) if i != taken and _fold(name) in rank.split()]
        if len(found) > 1:
            raise _unclear(path, role, header, found)
        if found:
            return found[0]
    return None


def _unclear(
    path: str, role: str, header: Sequence[str] | None, candidates: Collection[int]
) -> InputError:
    if not candidates:
        return InputError(f"{path} needs a column of texts and a column of labels")
    names = [f"{i + 1} ({header[i]!r})" if header else str(i + 1) for i in candidates]
    return InputError(f"{path}: the {role} could be in column {some(names, str)}. {_ASK}")


def _fold(name: str) -> str:
    return clean_label(name).casefold()
