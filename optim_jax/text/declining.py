"""Ranking texts by how sure the model is of them, so that it can decline the least sure.

Three signs count against a text: it has no words or mostly unknown ones, its scores are spread over
several labels, and its features are far from every label's training rows.
"""

from typing import NamedTuple

import numpy as np

from optim_jax import _checks
from optim_jax.errors import InputError, OptionError

# What a token is to the model.
IGNORED = -1  # a mark, or punctuation
UNSEEN = 0
SEEN = 1
FOREIGN = 100  # deviations of the other signs, so that a foreign text ranks below all others
_LEAST_FOREIGN = 0.5  # a smaller share of unseen words is never foreign
_USUAL = 0.99  # nor is one that this many of the held-out rows stay below


class Signs(NamedTuple):
    """For each text, the entropy of its scores, the log of its distance, and its unseen share."""

    entropy: np.ndarray
    distance: np.ndarray
    unseen: np.ndarray

    @classmethod
    def of(
        cls, scores: np.ndarray, distances: np.ndarray, unseen: np.ndarray, multi_label: bool
    ) -> "Signs":
        """From the network's own ``scores``, and the squared ``distances`` to the clusters."""
        if multi_label:
            scores = -np.logaddexp(0, np.concatenate([scores, -scores], 1))
        return cls(-(np.exp(scores) * scores).sum(1), np.log1p(distances.min(1)), unseen)


def kind_of(token: str) -> int:
    """What a token is to a model that has seen it."""
    return SEEN if any(map(str.isalnum, token)) else IGNORED


def unseen_shares(kinds: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For texts whose tokens' ``kinds`` lie end to end. A text without words counts as unseen."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    seen, words = (np.bincount(rows[x], minlength=len(lengths)) for x in (kinds > 0, kinds >= 0))
    return 1 - seen.astype("f4") / np.maximum(words, 1).astype("f4")


class Ranking(NamedTuple):
    """What rows that the model has not seen tell about its doubts.

    Attributes:
        kinds: For each token id, whether it is ``SEEN`` in training, ``UNSEEN`` or ``IGNORED``.
        weights: The factors on the entropy and on the distance.
        foreign: The share of unseen words from which a text is foreign.
        doubts: Those of the held-out rows, from the lowest.
        right: Whether each of these rows was answered rightly.
    """

    kinds: np.ndarray
    weights: np.ndarray
    foreign: np.ndarray
    doubts: np.ndarray
    right: np.ndarray

    @classmethod
    def of(cls, kinds: np.ndarray, signs: Signs, right: np.ndarray) -> "Ranking":
        """Fit to the ``signs`` of held-out rows. The entropy and the distance count alike."""
        weights = 1 / np.maximum([signs.entropy.std(), signs.distance.std()], 0.05)
        foreign = max(np.quantile(signs.unseen, _USUAL, method="higher"), _LEAST_FOREIGN)
        own = cls(kinds, weights.astype("f4"), np.asarray(foreign, "f4"), right, right)
        doubts = own.doubts_of(signs)
        order = np.argsort(doubts, kind="stable")
        return own._replace(doubts=doubts[order], right=right[order])

    def percentiles(self, doubts: np.ndarray) -> np.ndarray:
        """For each of ``doubts``, the share of the held-out rows that have greater ones."""
        rows = len(self.doubts)
        return (rows - np.searchsorted(self.doubts, doubts, "right")) / (rows + 1)

    def share_for(self, accuracy: float) -> float:
        """The least share to decline so that the rest is answered with that ``accuracy``.

        One more mistake than was seen is allowed for. Foreign texts are declined in any case.
        """
        rows = len(self.right)
        reached = np.cumsum(self.right) / np.arange(2, rows + 2)
        if reached.max() < accuracy:
            raise InputError(
                f"the model's {rows:,} held-out rows vouch for an accuracy of at most "
                f"{np.floor(1000 * reached.max()) / 1000:.1%}, however many are declined"
            )
        answered = np.flatnonzero(reached >= accuracy)[-1] + 1
        return float(max(rows - answered, 0.5) / (rows + 1))

    def doubts_of(self, signs: Signs) -> np.ndarray:
        """Weigh the signs against each text."""
        foreign = np.where(signs.unseen >= self.foreign, FOREIGN * signs.unseen, 0)
        return self.weights[0] * signs.entropy + self.weights[1] * signs.distance + foreign


def require_one_aim(decline: float | None, accuracy: float | None) -> None:
    """Check the two ways of saying how much to decline."""
    if decline is not None and accuracy is not None:
        raise OptionError("give the share to decline or the accuracy that you need, not both")
    aims = {"decline": decline, "accuracy": accuracy}
    _checks.below_one(**{name: x for name, x in aims.items() if x is not None})
