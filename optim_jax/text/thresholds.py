"""Choosing the probability from which each label is given, where a text may have any number."""

from collections.abc import Iterable

import numpy as np

from optim_jax.metrics.classification import f1_of_counts

# The thresholds to choose from, evenly spaced in log-odds.
LOG_ODDS = np.linspace(-6, 4, 101)
CANDIDATES = 1 / (1 + np.exp(-LOG_ODDS))
_BLUR = 0.3  # in log-odds: so that no threshold is fitted to a single row
_DOUBT = 50  # a label with this many rows moves half way from the common threshold to its own


def flags_of(ids: np.ndarray, labels: int) -> np.ndarray:
    """For rows of label ids that are padded with -1, whether each row has each label."""
    flags = np.zeros((len(ids), labels + 1), bool)
    flags[np.arange(len(ids))[:, None], ids] = True
    return flags[:, :-1]


def histogram(batches: Iterable[tuple[np.ndarray, np.ndarray]], labels: int) -> np.ndarray:
    """Count ``(probabilities, ids)`` by label, by truth and by the candidates that they reach."""
    counts = np.zeros((labels, 2, len(CANDIDATES) + 1), np.int64)
    for probabilities, ids in batches:
        reached = np.searchsorted(CANDIDATES, probabilities, "right")
        np.add.at(counts, (np.arange(labels), flags_of(ids, labels).astype(int), reached), 1)
    return counts


def outcomes(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each candidate, the rows that are rightly given a label, given it, and that have it."""
    reaching = counts[..., ::-1].cumsum(-1)[..., ::-1]
    hits = reaching[..., 1, 1:]
    return hits, hits + reaching[..., 0, 1:], np.broadcast_to(reaching[..., 1, :1], hits.shape)


def f1_curve(counts: np.ndarray) -> np.ndarray:
    """The F1 that each candidate gives."""
    return f1_of_counts(*outcomes(counts))


def choose(counts: np.ndarray) -> np.ndarray:
    """For each label of a :func:`histogram`, the number of its threshold among the candidates.

    First comes the one threshold that gives the best micro F1. From there, each label moves
    towards its best for the sum of the micro and the macro F1. That best is noisy for a label
    with few rows, which therefore moves less.
    """
    micro = _blurred(f1_curve(counts.sum(0)))
    (hits, said, true) = outcomes(counts)
    common = int(_highest(micro, int(np.abs(LOG_ODDS).argmin())))
    for_micro = (2 * hits - micro[common] * said) / max((said + true).sum(0)[common], 1)
    own = _highest(_blurred(for_micro + f1_curve(counts) / len(counts)), common)
    rows = true[:, 0]
    return np.rint(common + (own - common) * rows / (rows + _DOUBT)).astype(int)


def _blurred(curves: np.ndarray) -> np.ndarray:
    near = np.exp(-0.5 * (np.subtract.outer(LOG_ODDS, LOG_ODDS) / _BLUR) ** 2)
    return curves @ (near / near.sum(0))


def _highest(curves: np.ndarray, usual: int) -> np.ndarray:
    """The place of each curve's maximum. A tie goes to the nearest to ``usual``."""
    return (curves - 1e-9 * np.abs(LOG_ODDS - LOG_ODDS[usual])).argmax(-1)
