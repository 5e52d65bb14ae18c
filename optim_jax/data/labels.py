"""The set of labels, and matching other files' labels against it."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from optim_jax.data.examples import MAX_LABELS, Example, some
from optim_jax.data.lists import lists_among
from optim_jax.errors import InputError, log

_ADVICE = "To predict all of a row's labels, give --multi-label"


def collect_labels(
    source: object, examples: Sequence[Example], multi_label: bool = False
) -> list[str]:
    """The training labels, sorted."""
    kinds = {example.labels for example in examples}
    labels, most = sorted({label for own in kinds for label in own}), max(map(len, kinds))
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


def resolve(cell: str, known: Collection[str]) -> list[str]:
    """The labels in ``cell``, which is a known label or a list that has one; otherwise none."""
    if cell in known:
        return [cell]
    for separators in (r"[,;|]", r"[,;|\s]"):
        parts = [part.strip() for part in re.split(separators, cell) if part.strip()]
        hits = [part in known for part in parts]
        # "credit card" is a new label, not a list that has "card".
        if hits and (any(hits) if separators == r"[,;|]" else all(hits)):
            return parts
    return []


def label_ids(
    source: object, examples: Sequence[Example], labels: Sequence[str], multi_label: bool = False
) -> np.ndarray:
    """A row of label ids for each example, padded with -1. A label that is not known has none."""
    index = {label: i for i, label in enumerate(labels)}
    spellings = Counter(label.casefold() for label in labels)
    folded = {x.casefold(): i for x, i in index.items() if spellings[x.casefold()] == 1}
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
        effect = "The scores leave them out" if multi_label else effect
        log.warning("%s has labels that training did not: %s. %s", source, some([*unknown]), effect)
    ids = np.full((len(rows), max([1, *map(len, rows)])), -1, np.int32)
    for out, row in zip(ids, rows, strict=True):
        out[: len(row)] = row
    return ids[kind_of]
