"""What a model remembers of its rows, for a run that starts from its weights.

Such a run must not validate on texts that the model has been trained on. If its file has other
labels than the model, it must also rehearse earlier rows, or the model forgets their labels.
"""

import base64
import hashlib
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from optim_jax.data.examples import Example

ROWS_PER_LABEL = 200
_LEAST_WEIGHT = 1 / 3
_FEW = 5  # rows, too few to keep a label by
_NEGLECTED = 0.1  # a label that has less than this of its earlier share of the rows is at risk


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
        now, kept = _label_counts(rows), _label_counts(self.train)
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
        now, kept = _label_counts(rows), _label_counts(self.train)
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
