"""The training, validation and test examples of a run."""

from collections import defaultdict
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optim_jax.data import demo
from optim_jax.data.examples import Example
from optim_jax.data.labels import collect_labels, label_ids
from optim_jax.data.options import FileOptions
from optim_jax.data.reading import read_examples


class Split(NamedTuple):
    """Examples with their ``label_ids``, and where they came from."""

    source: object
    examples: list[Example]
    ids: np.ndarray


def read_split(path: Path, options: FileOptions, labels: list[str]) -> Split:
    """Read a file whose labels should be among ``labels``."""
    examples = read_examples(path, options, set(labels))
    return Split(path, examples, label_ids(path, examples, labels))


def read_splits(
    train: Path | None,
    valid: Path | None,
    test: Path | None,
    options: FileOptions,
    fraction: float,
    seed: int,
) -> tuple[list[str], int, Split, Split, Split | None]:
    """Return the labels, the training file's number of rows, and the three splits.

    Without ``valid``, that ``fraction`` of the training rows is held out.
    """
    source = train or "the standard library's docstrings"
    rows = read_examples(train, options) if train else demo.standard_library()
    labels = collect_labels(source, rows)
    parts = (rows, []) if valid else _hold_out(rows, fraction, seed)
    kept, held = (Split(source, part, label_ids(source, part, labels)) for part in parts)
    held = read_split(valid, options, labels) if valid else held
    return labels, len(rows), kept, held, read_split(test, options, labels) if test else None


def _hold_out(
    examples: list[Example], fraction: float, seed: int
) -> tuple[list[Example], list[Example]]:
    """Split off ``fraction`` of each label's rows, but never a label's last one."""
    order = np.random.default_rng(seed).permutation(len(examples))
    firsts = np.array([example.labels[0] for example in examples], object)[order]
    by_label = defaultdict(list)
    for i, label in zip(order.tolist(), firsts.tolist(), strict=True):
        by_label[label].append(i)
    is_held, held, seen = np.zeros(len(examples), bool), 0, 0
    for rows in by_label.values():
        seen += len(rows)  # the rounding is carried over, so that rare labels have a share too
        count = max(min(round(fraction * seen) - held, len(rows) - 1), 0)
        is_held[rows[:count]], held = True, held + count
    return list(compress(examples, (~is_held).tolist())), list(compress(examples, is_held.tolist()))
