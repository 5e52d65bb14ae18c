"""Cells that list several labels, as in ``8,20``, ``a; b`` or ``['a', 'b']``."""

import ast
import contextlib
import re
import warnings
from collections.abc import Collection, Iterable

from optim_jax.data.examples import clean_label

SEPARATORS = "|;,"  # a label is the least likely to hold the first
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_BRACKETED = re.compile(rf"[\[({{]((?:{_QUOTED}|[^][(){{}}'\"])*+)[])}}]")


def split_lists(cells: Iterable[str], known: Collection[str] = ()) -> dict[str, list[str]]:
    """Find the labels in each of a column's ``cells``. ``known`` labels are never split.

    A column has one separator, so that its labels may hold the others. Where those were typed by
    mistake, the parts are labels elsewhere in the column, and are then split too.
    """
    lists, plain = {}, []
    for cell in set(cells):
        whole = [cell] if clean_label(cell) in known else _in_brackets(cell.strip())
        if whole is None:
            plain.append(cell)
        else:
            lists[cell] = [*filter(None, map(clean_label, whole))]
    separator = next((x for x in SEPARATORS if any(x in cell for cell in plain)), None)
    if separator is None and _are_spaced_lists(plain, known):
        separator = r"\s"
    first = {cell: split_cell(cell, rf"[{separator or ''}\n]") for cell in plain}
    labels = {label for own in (known, *first.values(), *lists.values()) for label in own}

    def further(label: str) -> list[str]:
        parts = split_cell(label, f"[{SEPARATORS}]")
        return parts if label not in known and labels.issuperset(parts) else [label]

    return lists | {cell: [x for y in own for x in further(y)] for cell, own in first.items()}


def lists_among(labels: Collection[str]) -> list[str]:
    """Those of ``labels`` that look like lists of the others."""
    split = split_lists(labels)
    alone = {own[0] for own in split.values() if len(own) == 1}
    return [x for x in labels if len(split[x]) > 1 and alone.issuperset(split[x])]


def free_separator(labels: Iterable[str]) -> str:
    """A separator for lists of ``labels`` that none of them holds."""
    text = "".join(labels)
    return next((x for x in SEPARATORS[::-1] if x not in text), "\n")


def split_cell(cell: str, separator: str) -> list[str]:
    return [*filter(None, map(clean_label, re.split(separator, cell)))]


def _in_brackets(cell: str) -> list[str] | None:
    """The items of a list as Python, NumPy, JSON or a database writes it, if ``cell`` is one."""
    if not (found := _BRACKETED.fullmatch(cell)):
        return None
    if re.fullmatch(r"[\d\s,]*", found[1]):
        return re.findall(r"\d+", found[1])
    items = re.findall(rf"""({_QUOTED})|([^,'"]+)""", found[1])
    return [_unquoted(quoted) if quoted else bare for quoted, bare in items]


def _unquoted(text: str) -> str:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return str(ast.literal_eval(text)).encode("utf-16", "surrogatepass").decode("utf-16")
    return text[1:-1]


def _are_spaced_lists(cells: list[str], known: Collection[str]) -> bool:
    """Whether most words in the cells that have several are also labels on their own."""
    words = [clean_label(cell).split() for cell in cells]
    alone = {*known, *(own[0] for own in words if len(own) == 1)}
    hits = [word in alone for own in words if len(own) > 1 for word in own]
    return 2 * sum(hits) > len(hits)
