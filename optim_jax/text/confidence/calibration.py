"""Making a classifier's probabilities as high as its answers are right, and measuring that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_SCALES = np.log([0.02, 50])  # the range that is searched
_DOUBT = 0.7  # the prior's deviation for the log of the scale, which tells where rows are few
_BINS = 15


class Calibration(NamedTuple):
    """A factor on the scores, which is one over a temperature, and for log-odds a shift.

    It keeps the order of a text's labels, and so changes no answer.
    """

    scale: float = 1.0
    shift: float = 0.0

    def applied(self, scores: np.ndarray, multi_label: bool) -> np.ndarray:
        """The calibrated log-probabilities, or with ``multi_label`` log-odds."""
        if self == Calibration():
            return scores
        scaled = self.scale * scores
        return scaled + self.shift if multi_label else scaled - log_sum(scaled)[:, None]


def log_sum(scores: np.ndarray) -> np.ndarray:
    """For each row, the log of the sum of its exponentials."""
    top = scores.max(1)
    return top + np.log(np.exp(scores - top[:, None]).sum(1))


def probabilities_of(scores: np.ndarray, multi_label: bool) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -scores) if multi_label else scores)


def fitted(scores: np.ndarray, flags: np.ndarray, multi_label: bool) -> Calibration:
    """Fit to the ``scores`` of rows that the model has not seen. ``flags`` marks their labels."""
    return _for_log_odds(scores, flags) if multi_label else _for_top_label(scores, flags)


def _for_top_label(scores: np.ndarray, flags: np.ndarray) -> Calibration:
    """Only whether the answer is right counts, so a mislabelled row weighs as any other mistake."""
    places = np.arange(len(scores)), scores.argmax(1)
    others = scores - scores[places][:, None]
    others[places] = -np.inf
    is_right = flags[places]

    def loss(log_scale: float) -> float:
        return _log_loss(-log_sum(float(np.exp(log_scale)) * others), is_right) + _prior(log_scale)

    return Calibration(float(np.exp(_lowest(loss, *_SCALES))))


def _for_log_odds(scores: np.ndarray, flags: np.ndarray) -> Calibration:
    """Platt's scaling, with one curve for all labels. The log-odds are counted in narrow bins."""
    values, places = np.unique(np.round(scores.ravel().astype(float), 2), return_inverse=True)
    counts = np.bincount(places)
    shares = np.bincount(places, flags.ravel()) / counts

    def loss(log_scale: float, shift: float) -> float:
        misfit = _log_loss(np.exp(log_scale) * values + shift, shares, counts)
        return misfit + _prior(log_scale) + _prior(shift / 2)

    def best_shift(log_scale: float) -> float:
        return _lowest(lambda shift: loss(log_scale, shift), -20, 20)

    log_scale = _lowest(lambda x: loss(x, best_shift(x)), *_SCALES)
    return Calibration(float(np.exp(log_scale)), best_shift(log_scale))


def _log_loss(log_odds: np.ndarray, shares: np.ndarray, counts: Any = 1) -> float:
    log_odds = log_odds.astype(float)
    return float(np.sum(counts * (np.logaddexp(0, log_odds) - shares * log_odds)))


def _prior(log_scale: float) -> float:
    return (log_scale / _DOUBT) ** 2 / 2


def _lowest(loss: Callable[[float], float], low: float, high: float) -> float:
    """Where a function with one minimum has it, by narrowing the range."""
    for _ in range(20):
        middle = (low + high) / 2
        step = (high - low) / 8
        if loss(middle - step) < loss(middle + step):
            high = middle + step
        else:
            low = middle - step
    return float(low + high) / 2


class Reliability:
    """Counts how often answers are right, in 15 equal bins of their probability."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, _BINS))

    def add(self, probabilities: np.ndarray, is_right: np.ndarray) -> None:
        bins = np.minimum(probabilities * _BINS, _BINS - 1).astype(int).ravel()
        for sums, values in zip(self._sums, (None, probabilities, is_right), strict=True):
            sums += np.bincount(bins, None if values is None else values.ravel(), _BINS)

    @property
    def error(self) -> float:
        """The expected calibration error: the mean gap between probability and share right."""
        (counts, claimed, right) = self._sums
        return float(np.abs(claimed - right).sum() / counts.sum())

    @property
    def curve(self) -> list[dict[str, float]]:
        """The bins that are not empty."""
        return [
            {"probability": claimed / count, "right": right / count, "count": int(count)}
            for count, claimed, right in self._sums.T.tolist()
            if count
        ]
