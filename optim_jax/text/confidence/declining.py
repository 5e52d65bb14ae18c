"""Ranking texts by how sure the model is of them, so that it can decline the least sure.

Four signs count against a text: it has no words or mostly unknown ones, its scores are spread over
several labels, its features are far from every label's rows, and its words are rare with its label.
"""

from typing import NamedTuple

import numpy as np

from optim_jax import _checks
from optim_jax.errors import InputError, OptionError
from optim_jax.text.confidence.calibration import log_sum

FOREIGN = 100  # deviations of the other signs, so that a foreign text ranks below all others
SHARPNESS = 4.0  # so that it is the top label that words must fit, but with no jump at a tie
_LEAST_FOREIGN = 0.5  # a smaller share of unseen words is never foreign
_USUAL = 0.99  # nor is one that this many of the held-out rows stay below


class Signs(NamedTuple):
    """For each text: its scores' entropy, its log distance, its words' misfit, its unseen share."""

    entropy: np.ndarray
    distance: np.ndarray
    misfit: np.ndarray
    unseen: np.ndarray

    @classmethod
    def of(
        cls,
        scores: np.ndarray,
        distances: np.ndarray,
        support: np.ndarray,
        unseen: np.ndarray,
        multi_label: bool,
    ) -> "Signs":
        """From the network's own scores, the clusters' distances, and the wording's support."""
        sharp = SHARPNESS * scores
        misfit = -(np.exp(sharp - log_sum(sharp)[:, None]) * support).sum(1)
        if multi_label:
            scores = -np.logaddexp(0, np.concatenate([scores, -scores], 1))
        return cls(-(np.exp(scores) * scores).sum(1), np.log1p(distances.min(1)), misfit, unseen)


class Ranking(NamedTuple):
    """What rows that the model has not seen tell about its doubts.

    Attributes:
        weights: The factors on the first three signs.
        foreign: The share of unseen words from which a text is foreign.
        doubts: Those of the held-out rows, from the lowest.
        right: Whether each of these rows was answered rightly.
    """

    weights: np.ndarray
    foreign: np.ndarray
    doubts: np.ndarray
    right: np.ndarray

    @classmethod
    def of(cls, signs: Signs, right: np.ndarray) -> "Ranking":
        """Fit to the ``signs`` of held-out rows. The first three count alike."""
        weights = 1 / np.maximum(np.std(signs[:-1], axis=1), 0.05)
        foreign = max(np.quantile(signs.unseen, _USUAL, method="higher"), _LEAST_FOREIGN)
        own = cls(weights.astype("f4"), np.asarray(foreign, "f4"), right, right)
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
        return self.weights @ np.array(signs[:-1]) + foreign


def require_one_aim(decline: float | None, accuracy: float | None) -> None:
    """Check the two ways of saying how much to decline."""
    if decline is not None and accuracy is not None:
        raise OptionError("give the share to decline or the accuracy that you need, not both")
    aims = {"decline": decline, "accuracy": accuracy}
    _checks.below_one(**{name: x for name, x in aims.items() if x is not None})
