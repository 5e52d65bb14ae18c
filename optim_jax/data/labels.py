"""Labels: the training set's, cells that list several, and other files' spellings of them."""

import ast
import contextlib
import itertools
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from optim_jax.data.examples import MAX_LABELS, Example, clean_label, distinct_labels, some
from optim_jax.errors import InputError, log

_ADVICE = "To predict all of a row's labels, give --multi-label"
# What spreadsheets show where a formula fails, and save as text in CSV, in several languages.
ERROR_VALUES = frozenset(
    "#N/A #VALUE! #REF! #DIV/0! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR! #NV #WERT! #BEZUG! "
    "#ZAHL! #VALEUR! #NOM? #N/D #¡VALOR! #¡REF! #¡DIV/0! #¿NOMBRE? #VALOR! #VALORE! #NOME? #RIF! "
    "#N/B #WAARDE! #VERW! #NAAM? #Н/Д #ЗНАЧ! #ССЫЛКА! #ИМЯ? #ДЕЛ/0!".split()  # noqa: RUF001
)
_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.00?)?")  # 1.000 may be a thousand
_NUMBER = re.compile(r"-?(?P<whole>0?|[1-9]\d*)(?:[.,](?P<fraction>\d+))?(?P<exponent>[eE]-\d+)?")
SEPARATORS = "|;,"  # a label is the least likely to hold the first
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_BRACKETED = re.compile(rf"[\[({{]((?:{_QUOTED}|[^][(){{}}'\"])*+)[])}}]")


def collect_labels(
    source: object, examples: Sequence[Example], multi_label: bool = False, legacy: bool = False
) -> list[str]:
    """The training labels, sorted. ``legacy`` is that of ``Labelling``."""
    kinds = distinct_labels(examples)
    labels = sorted({label for own in kinds for label in own})
    most = max(map(len, kinds))
    if not legacy:
        _refuse_scores(source, labels)
    if len(labels) > MAX_LABELS:
        raise InputError(
            f"{source} has {len(labels):,} different labels, and the limit is {MAX_LABELS:,}. "
            "Is --label-column right?"
            + " If its cells are lists, give --multi-label"
            * (not multi_label)
        )
    if not labels:
        raise InputError(f"no row of {source} has a label")
    if len(kinds) < 2 and len(labels) < 2:
        raise InputError(f"{source} has only the label {labels[0]!r}; training needs two or more")
    spellings = Counter(label.casefold() for label in labels)
    if alike := [label for label in labels if spellings[label.casefold()] > 1]:
        log.warning("%s: these labels differ only in case, and stay apart: %s", source, some(alike))
    if multi_label:
        if most == 1 and len(labels) > 1:
            log.warning("%s: no row has several labels. Put commas between a row's labels", source)
    elif most > 1:
        log.warning("%s has rows with several labels, of which any one counts. %s", source, _ADVICE)
    elif lists := lists_among(labels):
        log.warning("%s: each of these is one label: %s. %s", source, some(lists), _ADVICE)
    return labels


def respelled(examples: list[Example], known: Collection[str]) -> list[Example]:
    """Spell each label as the ``known`` one that it stands for. Any other ``1.0`` becomes ``1``."""
    known = set(known)
    folded = _by_case(known)

    def spelled(label: str) -> str:
        if found := _spelling_in(label, known):
            return found
        return folded.get(label.casefold()) or _plain_number(label)

    changes = {own: tuple(dict.fromkeys(map(spelled, own))) for own in distinct_labels(examples)}
    if all(old == new for old, new in changes.items()):
        return examples
    return [Example(text, changes[own], line, weight) for text, own, line, weight in examples]


def resolve(cell: str, known: Collection[str]) -> list[str]:
    """The labels in ``cell``, which is a known label or a list that has one; otherwise none."""
    if not known:
        return []
    if found := _spelling_in(cell, known):
        return [found]
    for spaces in ("", r"\s"):
        parts = split_cell(cell, f"[{SEPARATORS}{spaces}]")
        hits = [_spelling_in(part, known) for part in parts]
        # "credit card" is a new label, not a list that has "card".
        if hits and (all(hits) if spaces else any(hits)):
            return [hit or part for hit, part in zip(hits, parts, strict=True)]
    return []


def label_ids(
    source: object, examples: Sequence[Example], labels: Sequence[str], multi_label: bool = False
) -> np.ndarray:
    """A row of label ids for each example, padded with -1. A label that is not known has none."""
    index = {label: i for i, label in enumerate(labels)}
    folded = {key: index[label] for key, label in _by_case(labels).items()}
    kinds: dict[tuple[str, ...], int] = defaultdict(itertools.count().__next__)
    kind_of = np.fromiter((kinds[example.labels] for example in examples), np.int32)
    rows = []
    unknown: dict[str, None] = {}
    for cells in kinds:
        row = []
        for cell in cells:
            for label in resolve(cell, index) or resolve(cell.casefold(), folded) or [cell]:
                i = index.get(label, folded.get(label.casefold()))
                if i is None:
                    unknown[label] = None
                elif i not in row:
                    row.append(i)
        rows.append(row)
    if unknown:
        count = np.array([not row for row in rows])[kind_of].sum()
        effect = f"Its {count} row(s) with no other count as wrong"
        effect = "The scores count them as missed" if multi_label else effect
        log.warning("%s has labels that training did not: %s. %s", source, some([*unknown]), effect)
    ids = np.full((len(rows), max([1, *map(len, rows)])), -1, np.int32)
    for out, row in zip(ids, rows, strict=True):
        out[: len(row)] = row
    return ids[kind_of]


def _by_case(labels: Collection[str]) -> dict[str, str]:
    """The labels by their case-folded form, but for those that share it."""
    spellings = Counter(label.casefold() for label in labels)
    return {label.casefold(): label for label in labels if spellings[label.casefold()] == 1}


def _plain_number(label: str) -> str:
    """``1`` for ``1.0``, which is how pandas writes a column of whole numbers that had a gap."""
    found = _WHOLE.fullmatch(label)
    if not found:
        return label
    return "0" if found[1] == "-0" else found[1]


def _spelling_in(label: str, known: Collection[str]) -> str | None:
    """``label`` as it is ``known``. Models of formats 1 to 4 may hold ``1.0`` or ``b'card'``."""
    spellings = [label, repr(label.encode(errors="replace"))]
    if _WHOLE.fullmatch(label):
        spellings += [_plain_number(label) + ending for ending in ("", ".0", ".00")]
    return next((spelling for spelling in spellings if spelling in known), None)


def _refuse_scores(source: object, labels: list[str]) -> None:
    """Numbers with fractions may be classes too, as half stars and the sections of a code are."""
    numbers = [x for label in labels if (x := _NUMBER.fullmatch(label.removesuffix("%")))]
    fractions = [x for x in numbers if x["exponent"] or (x["fraction"] or "").strip("05")]
    if 5 * len(numbers) < 4 * len(labels) or not fractions:
        return
    if 2 * len(lists_among(labels)) >= len(fractions):  # as 8,20 is
        return
    examples = some([x.string for x in fractions])
    is_long = any(x["exponent"] or len(x["fraction"]) > 2 for x in fractions)
    are_shares = len(numbers) > 5 and all(x["whole"] in ("", "0") for x in fractions)
    if is_long or are_shares:
        raise InputError(
            f"{source}: labels such as {examples} look like scores, and each would be a class of "
            "its own. Round them to a few classes, or name another --label-column. If they are "
            "the classes' codes, put a letter before each"
        )
    if len(fractions) > 10:
        log.warning("%s: %s look like scores, but each is a class of its own", source, examples)


def split_lists(cells: Iterable[str], known: Collection[str] = ()) -> dict[str, list[str]]:
    """Find the labels in each of a column's ``cells``. ``known`` labels are never split.

    A column has one separator, so that its labels may hold the others. Where those were typed by
    mistake, the parts are labels elsewhere in the column, and are then split too.
    """
    lists = {}
    plain = []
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
    found = _BRACKETED.fullmatch(cell)
    if not found:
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
