"""Which words a model was trained on, and how often the commonest came with each label."""

from typing import NamedTuple

import numpy as np

# What a token is to the model.
IGNORED = -1  # a mark, or punctuation
UNSEEN = 0
SEEN = 1
_MOST_WORDS = 10_000
_MOST_COUNTS = 2**21
_PRIOR = 100  # words in their overall shares, which each label gets on top of its own


def kind_of(token: str) -> int:
    """What a token is to a model that has seen it."""
    return SEEN if any(map(str.isalnum, token)) else IGNORED


class Wording(NamedTuple):
    """Its methods take texts as their token ids end to end, and their lengths.

    Attributes:
        kinds: For each token id, whether it was ``SEEN`` in training, ``UNSEEN`` or ``IGNORED``.
        words: The ids of the commonest words.
        counts: A row for each of these, with a column for each label.
    """

    kinds: np.ndarray
    words: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(
        cls, kinds: np.ndarray, tokens: np.ndarray, lengths: np.ndarray, ids: np.ndarray, size: int
    ) -> "Wording":
        """Count rows with these label ``ids``, of ``size`` labels. ``kinds`` has all as seen."""
        totals = np.bincount(tokens, minlength=len(kinds)) * (kinds == SEEN)
        most = min(_MOST_WORDS, _MOST_COUNTS // size, int(np.count_nonzero(totals)))
        words = np.sort(np.argsort(-totals, kind="stable")[: max(most, 1)]).astype(np.int32)
        own = cls(np.where((kinds == SEEN) & (totals == 0), UNSEEN, kinds), words, totals)
        slots = own.slots()[tokens]
        counts = np.zeros((len(words) + 1) * (size + 1), np.float32)
        for column in ids.T:
            cells = slots * (size + 1) + np.repeat(column + 1, lengths)
            counts += np.bincount(cells, minlength=len(counts))
        return own._replace(counts=counts.reshape(-1, size + 1)[:-1, 1:].copy())

    def joined(self, places: np.ndarray, new: "Wording") -> "Wording":
        """Add a ``new`` count. ``places`` has each of its labels' number here, or -1."""
        kinds = new.kinds.copy()
        kinds[np.flatnonzero(self.kinds == SEEN)] = SEEN
        words = np.union1d(self.words, new.words)
        counts = np.zeros((len(words), len(places)), np.float32)
        counts[np.searchsorted(words, self.words)] = self.counts[:, places] * (places >= 0)
        counts[np.searchsorted(words, new.words)] += new.counts
        return Wording(kinds, words, counts)

    def slots(self) -> np.ndarray:
        """Each token id's row of :meth:`evidence`."""
        slots = np.full(len(self.kinds), len(self.words))
        slots[self.words] = np.arange(len(self.words))
        return slots

    def evidence(self) -> np.ndarray:
        """The log of how much commoner each word is with each label. A last row is for the rest."""
        shares = (self.counts.sum(1, keepdims=True) + 1e-3) / (self.counts.sum() + 1)
        ratios = (self.counts / shares + _PRIOR) / (self.counts.sum(0) + _PRIOR)
        return np.pad(np.log(ratios), [(0, 1), (0, 0)]).astype(np.float32)


class Reader:
    """Judges texts by a :class:`Wording`."""

    def __init__(self, wording: Wording) -> None:
        self.kinds = wording.kinds
        self.slots = wording.slots()
        self.evidence = wording.evidence()

    def unseen(self, tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Each text's share of unseen words, which is 1 if it has no words."""
        kinds = self.kinds[tokens]
        rows = np.repeat(np.arange(len(lengths)), lengths)
        seen, words = (np.bincount(rows[kinds >= x], None, len(lengths)) for x in (SEEN, UNSEEN))
        return 1 - seen.astype("f4") / np.maximum(words, 1).astype("f4")

    def support(self, tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """For each text and label, how much its words speak for that label."""
        slots, columns = np.unique(self.slots[tokens], return_inverse=True)
        cells = np.repeat(np.arange(len(lengths)), lengths) * len(slots) + columns
        bags = np.bincount(cells, None, len(lengths) * len(slots)).reshape(len(lengths), -1)
        return bags.astype("f4") @ self.evidence[slots] / np.sqrt(lengths, dtype="f4")[:, None]
