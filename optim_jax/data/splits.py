"""The training, validation and test examples of a run."""

import dataclasses
import functools
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optim_jax.data import demo
from optim_jax.data.examples import Example
from optim_jax.data.labels import collect_labels, label_ids, respelled
from optim_jax.data.memory import BLANK, Memory
from optim_jax.data.options import FileOptions, Labelling
from optim_jax.data.reading import read_labelled
from optim_jax.errors import log

_UNREAD = FileOptions()
_COVERED = 0.9  # validation must be possible for the labels of this share of the training rows


class Earlier(NamedTuple):
    """The model that a run starts from: its labels, and how its training file was read.

    ``weights`` names that file's column of weights. ``recall`` gives the model's memory, as far
    as the new training rows need it.
    """

    labels: Sequence[str] = ()
    files: FileOptions | None = None
    weights: str | None = None
    recall: Callable[[list[Example]], Memory] = lambda rows: BLANK


_NO_MODEL = Earlier()


class Split(NamedTuple):
    """Examples with their ``label_ids``, and where they came from."""

    source: object
    examples: list[Example]
    ids: np.ndarray


class Splits(NamedTuple):
    """The labels, the number of rows before any were held out, and the examples by their use.

    The last ``rehearsed`` training rows are from ``earlier``, the memory that the run starts with.
    ``files`` and ``weights`` say how the training file was read, as those of ``Earlier`` do.
    """

    labels: list[str]
    rows_read: int
    train: Split
    valid: Split
    test: Split | None = None
    earlier: Memory = BLANK
    rehearsed: int = 0
    files: FileOptions = _UNREAD
    weights: str | None = None

    def fingerprint(self) -> str:
        """A hash that changes when the training or validation examples do."""
        digest = hashlib.sha256()
        # These are the bytes of `json.dumps([text, labels])`, in a fifth of its time.
        quoted = json.encoder.encode_basestring_ascii
        listed = functools.cache(json.dumps)
        for split in (self.train, self.valid):
            for text, labels, _, weight in split.examples:
                more = "" if weight == 1 else f", {weight}"
                digest.update(f"[{quoted(text)}, {listed(labels)}{more}]".encode())
            digest.update(b"\n")
        return digest.hexdigest()

    def memory(self) -> Memory:
        """What a model remembers once it has been trained on these examples."""
        own = self.train.examples[: len(self.train.examples) - self.rehearsed]
        held = [
            row._replace(labels=tuple(self.labels[i] for i in ids if i >= 0))
            for row, ids in zip(self.valid.examples, self.valid.ids.tolist(), strict=True)
        ]
        return self.earlier.after(self.labels, own, held)


def read_split(
    path: Path,
    options: FileOptions,
    labels: list[str],
    labelling: Labelling,
    usual: FileOptions | None,
) -> Split:
    """Read a file whose labels should be among ``labels``, as ``usual`` where that fits."""
    examples, _ = read_labelled(path, options, set(labels), labelling, usual)
    return Split(path, examples, label_ids(path, examples, labels, labelling.multi_label))


def read_splits(
    train: Path | None,
    valid: Path | None,
    test: Path | None,
    options: FileOptions,
    labelling: Labelling,
    fraction: float,
    seed: int,
    earlier: Earlier = _NO_MODEL,
) -> Splits:
    """Read a run's files. Without ``valid``, that ``fraction`` of the training rows is held out."""
    source, multi_label = train or "the standard library's docstrings", labelling.multi_label
    if train:
        rows, used = read_labelled(train, options, set(earlier.labels), labelling, earlier.files)
    else:
        rows, used = demo.standard_library(), options
    if earlier.files is not None:
        rows = respelled(rows, earlier.labels)
        unset = (x for x in ("separator", "quote", "sheet") if getattr(used, x) is None)
        used = dataclasses.replace(used, **{x: getattr(earlier.files, x) for x in unset})
    memory = earlier.recall(rows)
    labels = all_labels(source, rows, labelling, memory)
    splits = divide(source, rows, labels, 0 if valid else fraction, seed, multi_label, memory)

    def scored(path: Path, legacy: bool) -> Split:
        usual = None if legacy else used
        split = read_split(path, options, labels, Labelling(multi_label, legacy=legacy), usual)
        is_known = memory.labels and memory.seen is not None
        if is_known and (count := memory.has_seen(split.examples).sum()):
            log.warning("%s: the earlier model was trained on %d of its texts", path, count)
        return split

    return splits._replace(
        valid=scored(valid, labelling.legacy) if valid else splits.valid,
        test=scored(test, legacy=False) if test else None,
        files=used,
        weights=labelling.weight_column or labelling.usual_weights,
    )


def all_labels(
    source: object, rows: list[Example], labelling: Labelling, earlier: Memory
) -> list[str]:
    """The labels of ``rows`` and of the earlier model, sorted."""
    known = [Example("", (label,)) for label in earlier.labels]
    return collect_labels(source, [*rows, *known], labelling.multi_label, labelling.legacy)


def divide(
    source: object,
    rows: list[Example],
    labels: list[str],
    fraction: float,
    seed: int,
    multi_label: bool,
    earlier: Memory = BLANK,
) -> Splits:
    """Hold out that ``fraction`` of the rows for validation, and add any rows to rehearse."""
    old: list[Example] = []
    old_held: list[Example] = []
    if earlier.labels and earlier.is_at_risk(rows):
        old, old_held = earlier.rehearsal(rows, multi_label)
    if old:
        log.info("%s earlier rows are trained on too, so that no label is lost", f"{len(old):,}")
    kept = rows
    held: list[Example] = []
    if fraction:
        unseen = ~earlier.has_seen(rows) if earlier.labels else np.ones(len(rows), bool)
        if (unseen.all() and not old) or _cover([*compress(rows, unseen), *old_held], rows + old):
            kept, held = _hold_out(rows, _strata(rows, multi_label), unseen, fraction, seed)
            held += old_held
        else:
            log.warning(
                "no rows are held out, since for some labels the earlier model may have been "
                "trained on all. For an honest score, give --valid or --test"
            )
    train, valid = (Split(source, x, label_ids(source, x, labels)) for x in (kept + old, held))
    return Splits(labels, len(rows), train, valid, earlier=earlier, rehearsed=len(old))


def _cover(candidates: list[Example], rows: list[Example]) -> bool:
    """Whether a score on some of the ``candidates`` would speak for nearly all of ``rows``."""
    covered = {label for row in candidates for label in row.labels}
    return sum(covered.issuperset(row.labels) for row in rows) >= _COVERED * len(rows)


def _strata(examples: list[Example], multi_label: bool) -> list[str]:
    """The label under which each row is split: its first or, of any number, its rarest."""
    if not multi_label:
        return [example.labels[0] for example in examples]
    counts = Counter(label for example in examples for label in example.labels)
    return [min(x.labels, key=lambda label: (counts[label], label), default="") for x in examples]


def _hold_out(
    examples: list[Example], strata: list[str], allowed: np.ndarray, fraction: float, seed: int
) -> tuple[list[Example], list[Example]]:
    """Split off ``fraction`` of each label's rows, but only ``allowed`` ones, and not its last."""
    order = np.random.default_rng(seed).permutation(len(examples))
    firsts = np.array(strata, object)[order]
    by_label = defaultdict(list)
    for i, label in zip(order.tolist(), firsts.tolist(), strict=True):
        by_label[label].append(i)
    is_held, held, seen = np.zeros(len(examples), bool), 0, 0
    for rows in by_label.values():
        seen += len(rows)  # the rounding is carried over, so that rare labels have a share too
        count = max(min(round(fraction * seen) - held, len(rows) - 1), 0)
        is_held[list(compress(rows, allowed[rows]))[:count]] = True
        held += count
    return list(compress(examples, (~is_held).tolist())), list(compress(examples, is_held.tolist()))
