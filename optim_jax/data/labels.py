"""The set of labels, and matching other files' labels against it."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from optim_jax.data.examples import MAX_LABELS, Example, distinct_labels, some
from optim_jax.data.lists import SEPARATORS, lists_among, split_cell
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


def collect_labels(
    source: object, examples: Sequence[Example], multi_label: bool = False, legacy: bool = False
) -> list[str]:
    """The training labels, sorted. ``legacy`` is that of ``Labelling``."""
    kinds = distinct_labels(examples)
    labels, most = sorted({label for own in kinds for label in own}), max(map(len, kinds))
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
                if (i := index.get(label, folded.get(label.casefold()))) is None:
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
