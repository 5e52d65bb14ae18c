"""The training, validation and test examples of a run."""

from collections import Counter, defaultdict
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optim_jax.data import demo
from optim_jax.data.examples import Example
from optim_jax.data.labels import collect_labels, label_ids
from optim_jax.data.options import FileOptions, Labelling
from optim_jax.data.reading import read_examples


class Split(NamedTuple):
    """Examples with their ``label_ids``, and where they came from."""

    source: object
    examples: list[Example]
    ids: np.ndarray


class Splits(NamedTuple):
    """The labels, the number of rows before any were held out, and the examples by their use."""

    labels: list[str]
    rows_read: int
    train: Split
    valid: Split
    test: Split | None = None


def read_split(
    path: Path, options: FileOptions, labels: list[str], multi_label: bool = False
) -> Split:
    """Read a file whose labels should be among ``labels``."""
    examples = read_examples(path, options, set(labels), Labelling(multi_label))
    return Split(path, examples, label_ids(path, examples, labels, multi_label))


def read_splits(
    train: Path | None,
    valid: Path | None,
    test: Path | None,
    options: FileOptions,
    labelling: Labelling,
    fraction: float,
    seed: int,
) -> Splits:
    """Read a run's files. Without ``valid``, that ``fraction`` of the training rows is held out."""
    source, multi_label = train or "the standard library's docstrings", labelling.multi_label
    rows = read_examples(train, options, (), labelling) if train else demo.standard_library()
    labels = collect_labels(source, rows, multi_label)
    splits = divide(source, rows, labels, 0 if valid else fraction, seed, multi_label)
    return splits._replace(
        valid=read_split(valid, options, labels, multi_label) if valid else splits.valid,
        test=read_split(test, options, labels, multi_label) if test else None,
    )


def divide(
    source: object,
    rows: list[Example],
    labels: list[str],
    fraction: float,
    seed: int,
    multi_label: bool,
) -> Splits:
    """Hold out that ``fraction`` of the rows for validation."""
    parts = _hold_out(rows, _strata(rows, multi_label), fraction, seed) if fraction else (rows, [])
    kept, held = (Split(source, part, label_ids(source, part, labels)) for part in parts)
    return Splits(labels, len(rows), kept, held)


def _strata(examples: list[Example], multi_label: bool) -> list[str]:
    """The label under which each row is split: its first or, of any number, its rarest."""
    if not multi_label:
        return [example.labels[0] for example in examples]
    counts = Counter(label for example in examples for label in example.labels)
    return [min(x.labels, key=lambda label: (counts[label], label), default="") for x in examples]


def _hold_out(
    examples: list[Example], strata: list[str], fraction: float, seed: int
) -> tuple[list[Example], list[Example]]:
    """Split off ``fraction`` of each label's rows, but never a label's last one."""
    order = np.random.default_rng(seed).permutation(len(examples))
    firsts = np.array(strata, object)[order]
    by_label = defaultdict(list)
    for i, label in zip(order.tolist(), firsts.tolist(), strict=True):
        by_label[label].append(i)
    is_held, held, seen = np.zeros(len(examples), bool), 0, 0
    for rows in by_label.values():
        seen += len(rows)  # the rounding is carried over, so that rare labels have a share too
        count = max(min(round(fraction * seen) - held, len(rows) - 1), 0)
        is_held[rows[:count]], held = True, held + count
    return list(compress(examples, (~is_held).tolist())), list(compress(examples, is_held.tolist()))
