"""A run's training, validation and test examples, given what its earlier model remembers.

A run from a model must not validate on texts that it has been trained on. If its file has other
labels than the model, it must also rehearse earlier rows, or the model forgets their labels.
"""

import base64
import dataclasses
import functools
import hashlib
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optim_jax.data import demo
from optim_jax.data.examples import Example
from optim_jax.data.labels import collect_labels, label_ids, respelled
from optim_jax.data.reading import read_labelled
from optim_jax.data.tables import FileOptions, Labelling
from optim_jax.errors import log

ROWS_PER_LABEL = 200
_LEAST_WEIGHT = 1 / 3
_FEW = 5  # rows, too few to keep a label by
_NEGLECTED = 0.1  # a label that has less than this of its earlier share of the rows is at risk
_UNREAD = FileOptions()
_COVERED = 0.9  # validation must be possible for the labels of this share of the training rows


class Memory(NamedTuple):
    """A model's labels, with a sample of its training rows and one of rows that it has not seen.

    ``seen`` has a hash of each text that it was trained on, or is None if those are not known.
    ``invented`` rows stand in for training rows that are lost. They serve for one run only.
    ``files`` describes, as JSON data, the files that the samples came from.
    """

    labels: list[str]
    seen: np.ndarray | None
    train: list[Example]
    valid: list[Example]
    invented: list[Example]
    files: list[dict[str, Any]]

    def has_seen(self, rows: Sequence[Example]) -> np.ndarray:
        """For each row, whether the model may have been trained on its text."""
        return np.ones(len(rows), bool) if self.seen is None else np.isin(hashes(rows), self.seen)

    def may_validate(self, rows: Sequence[Example]) -> np.ndarray:
        """For each row, whether it is new to the model. All are to one that has kept no label."""
        return ~self.has_seen(rows) if self.labels else np.ones(len(rows), bool)

    def only(self, labels: Collection[str]) -> "Memory":
        """The memory of a model that has lost all labels but these."""

        def narrowed(rows: list[Example]) -> list[Example]:
            own = (x._replace(labels=tuple(y for y in x.labels if y in labels)) for x in rows)
            return [new for new, old in zip(own, rows, strict=True) if new.labels or not old.labels]

        kept = [label for label in self.labels if label in labels]
        train, valid, invented = map(narrowed, (self.train, self.valid, self.invented))
        return Memory(kept, self.seen, train, valid, invented, self.files)

    def is_at_risk(self, rows: Sequence[Example]) -> bool:
        """Whether ``rows`` bring a new label, or have none or too few of an old one."""
        now = _label_counts(rows)
        before = _label_counts(self.train)
        least = _NEGLECTED * now.total() / max(before.total(), 1)
        is_neglected = any(now[label] < least * count for label, count in before.items())
        return is_neglected or now.keys() != set(self.labels) or bool(self.invented)

    def lacks_rows(self, rows: Sequence[Example]) -> bool:
        """Whether there are labels of which neither this memory nor ``rows`` have enough."""
        now = _label_counts(rows)
        kept = _label_counts(self.train)
        counts = [now[label] for label in self.labels if label not in kept]
        return bool(counts) and (min(counts) == 0 or statistics.median(counts) < _FEW)

    def rehearsal(self, rows: Sequence[Example], multi_label: bool) -> list[list[Example]]:
        """The rows to train on beside ``rows``, which overrule them, and those to validate on.

        Their weights keep either side from drowning the other. They count less beside few rows,
        and a label of which only a sample was kept counts as much as the commonest of ``rows``.
        """
        train, valid = (
            [x for x in _without(part, rows) if x.labels or multi_label]
            for part in (self.train + self.invented, self.valid)
        )
        now = _label_counts(rows)
        kept = _label_counts(self.train)
        most = max(now.values(), default=0)
        factors = {x: (most - now[x]) / n for x, n in kept.items() if n >= ROWS_PER_LABEL}
        usual = statistics.median(_label_counts(train).values() or [1])
        least = min(max(most / usual, _LEAST_WEIGHT), 1)
        unit = _mean_weight(rows)

        def weighted(row: Example) -> Example:
            factor = min((factors.get(label, least) for label in row.labels), default=least)
            return row._replace(weight=row.weight * unit * max(factor, least))

        return [list(map(weighted, train)), valid]

    def after(self, labels: list[str], train: list[Example], valid: list[Example]) -> "Memory":
        """The memory of the model once it has been trained and validated on these rows too."""
        unit = _mean_weight(train)
        own = hashes(train)
        seen = None if self.seen is None else np.union1d(self.seen, own)
        new = [x._replace(weight=x.weight / unit) for x in _sample(train, own)]
        learnt = [*new, *_without(self.train, [*train, *valid])]
        held = [*valid, *_without(self.valid, valid)]
        unseen = list(compress(held, ~self._replace(seen=seen).has_seen(held)))
        samples = [_sample(rows, hashes(rows)) for rows in (learnt, unseen)]
        return Memory(labels, seen, samples[0], samples[1], [], self.files)

    def as_data(self) -> dict[str, Any]:
        """The memory as JSON data, with a hash in the place of each of the user's texts."""

        def hashed(rows: list[Example]) -> list[Any]:
            pairs = zip(hashes(rows).tolist(), rows, strict=True)
            return [[number, row.labels, row.weight] for number, row in pairs]

        return {
            "labels": self.labels,
            "seen": None if self.seen is None else base64.b64encode(self.seen.tobytes()).decode(),
            "train": hashed(self.train),
            "valid": hashed(self.valid),
            "invented": [[row.text, row.labels] for row in self.invented],
            "files": self.files,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any], found: Sequence[Example]) -> "Memory":
        """Read what :meth:`as_data` returned, with the rows whose texts are among those ``found``.

        A label that has lost most of its training rows counts as having none.
        """
        texts = dict(zip(hashes(found).tolist(), (row.text for row in found), strict=True))
        train, valid = (
            [Example(texts[x], tuple(own), 0, weight) for x, own, weight in part if x in texts]
            for part in (data["train"], data["valid"])
        )
        before = Counter(label for _, own, _ in data["train"] for label in own)
        now = _label_counts(train)
        train = [row for row in train if all(2 * now[x] >= before[x] for x in row.labels)]
        invented = [Example(text, tuple(own)) for text, own in data["invented"]]
        seen = data["seen"]
        seen = None if seen is None else np.frombuffer(base64.b64decode(seen), "<u8")
        return cls(data["labels"], seen, train, valid, invented, data["files"])


BLANK = Memory([], np.empty(0, "<u8"), [], [], [], [])


def hashes(rows: Iterable[Example]) -> np.ndarray:
    """A number for each row's text, whatever its case and spacing. It is part of the format."""
    plain = (" ".join(x.text.casefold().split()).encode(errors="surrogatepass") for x in rows)
    return np.frombuffer(b"".join(hashlib.blake2b(x, digest_size=8).digest() for x in plain), "<u8")


def _sample(rows: Sequence[Example], numbers: np.ndarray) -> list[Example]:
    """Enough rows for each label, drawn by their hashes and left in their order."""
    counts: Counter[str] = Counter()
    is_kept = np.zeros(len(rows), bool)
    for i in np.argsort(numbers, kind="stable").tolist():
        labels = rows[i].labels or ("",)
        if rows[i].weight and min(map(counts.__getitem__, labels)) < ROWS_PER_LABEL:
            is_kept[i] = True
            for label in labels:
                counts[label] += 1
    return list(compress(rows, is_kept))


def _without(rows: list[Example], others: Iterable[Example]) -> list[Example]:
    return list(compress(rows, ~np.isin(hashes(rows), hashes(others)))) if rows else []


def _label_counts(rows: Iterable[Example]) -> Counter[str]:
    return Counter(label for row in rows for label in row.labels)


def _mean_weight(rows: Sequence[Example]) -> float:
    return statistics.fmean(row.weight for row in rows) or 1.0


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

    def folds(self, fraction: float, seed: int, multi_label: bool) -> Iterator[np.ndarray]:
        """Flag one ``fraction`` of the training rows after another, of those that are new.

        There are none if the new rows do not speak for nearly all labels.
        """
        rows = self.train.examples
        unseen = self.earlier.may_validate(rows)
        unseen[len(rows) - self.rehearsed :] = False
        strata = _strata(rows, multi_label)
        while _cover(list(compress(rows, unseen)), rows):
            is_held = _hold_out(strata, unseen, fraction, seed)
            if not is_held.any():
                return
            unseen &= ~is_held
            yield is_held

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
    source = train or "the standard library's docstrings"
    multi_label = labelling.multi_label
    if train:
        rows, used = read_labelled(train, options, set(earlier.labels), labelling, earlier.files)
    else:
        rows = demo.standard_library()
        used = options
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
        unseen = earlier.may_validate(rows)
        if (unseen.all() and not old) or _cover([*compress(rows, unseen), *old_held], rows + old):
            is_held = _hold_out(_strata(rows, multi_label), unseen, fraction, seed)
            kept = list(compress(rows, (~is_held).tolist()))
            held = [*compress(rows, is_held.tolist()), *old_held]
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


def _hold_out(strata: list[str], allowed: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Flag ``fraction`` of each label's rows, but only ``allowed`` ones, and not its last."""
    order = np.random.default_rng(seed).permutation(len(strata))
    firsts = np.array(strata, object)[order]
    by_label = defaultdict(list)
    for i, label in zip(order.tolist(), firsts.tolist(), strict=True):
        by_label[label].append(i)
    is_held = np.zeros(len(strata), bool)
    held = 0
    seen = 0
    for rows in by_label.values():
        seen += len(rows)  # the rounding is carried over, so that rare labels have a share too
        count = max(min(round(fraction * seen) - held, len(rows) - 1), 0)
        is_held[list(compress(rows, allowed[rows]))[:count]] = True
        held += count
    return is_held
