"""Where each label's training rows lie among the network's last features.

Each label is a normal distribution with a mean of its own, and all share one covariance. That tells
how far a text is from everything known, and stands in for the rows when a label is added.
"""

from typing import NamedTuple

import numpy as np

_AXES = 256  # of the covariance, beyond which all directions count as equally wide
_SHRINKAGE = 0.3  # the share of the mean variance in each direction's, when distances are measured
_MOST_ROWS = 20_000
_MOST_NUMBERS = 2**25


class Metric(NamedTuple):
    """The squared Mahalanobis distance to each mean, in the form that takes the least work."""

    centre: np.ndarray
    unit: np.ndarray
    axes: np.ndarray
    slopes: np.ndarray
    offsets: np.ndarray

    def distances(self, features: np.ndarray) -> np.ndarray:
        """An array with a row for each of ``features`` and a column for each cluster."""
        x = (features - self.centre) / self.unit
        shared = np.square(x).sum(1) - np.square(x @ self.axes).sum(1)
        return np.maximum(shared[:, None] + x @ self.slopes + self.offsets, 0)


class Clusters(NamedTuple):
    """A cluster for each label, and a last one for the rows that have none.

    Attributes:
        means: A row for each cluster.
        counts: The number of training rows in each.
        axes: The directions in which the rows of a cluster differ most, as columns.
        variances: The variance along each of these.
        rest: The variance in any other direction.
    """

    means: np.ndarray
    counts: np.ndarray
    axes: np.ndarray
    variances: np.ndarray
    rest: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, groups: np.ndarray, counts: np.ndarray) -> "Clusters":
        """Fit to a sample of the rows, each in one of ``groups``. ``counts`` are of all rows."""
        means = _sums(features, groups, len(counts))
        means /= np.maximum(np.bincount(groups, minlength=len(counts)), 1)[:, None]
        spread = features - means[groups]
        (rows, size) = spread.shape
        kept = min(_AXES, size)
        # Subspace iteration, which never forms the covariance.
        axes = np.random.default_rng(0).standard_normal((size, kept), np.float32)
        for _ in range(2):
            axes = np.linalg.qr(spread.T @ (spread @ axes))[0]
        along = spread @ axes
        freedom = max(rows - len(np.unique(groups)), 1)
        variances, turn = np.linalg.eigh(along.T @ along / freedom)
        total = np.square(spread).sum(dtype=float) / freedom
        rest = (total - variances.sum()) / (size - kept) if size > kept else 0
        parts = means, counts, axes @ turn, np.maximum(variances, 0), max(rest, 0)
        return cls(*(np.asarray(x, np.float32) for x in parts))

    @property
    def variance(self) -> float:
        """The mean squared distance of a row from its cluster's mean."""
        (size, kept) = self.axes.shape
        return max(float(self.variances.sum() + (size - kept) * self.rest), 1e-4)

    def metric(self) -> Metric:
        """How to measure distances. An empty cluster is infinitely far."""
        usual = self.variance / len(self.axes)
        narrow = (1 - _SHRINKAGE) * self.rest + _SHRINKAGE * usual
        wide = np.maximum((1 - _SHRINKAGE) * self.variances + _SHRINKAGE * usual, narrow)
        axes = self.axes * np.sqrt(1 - narrow / wide)
        centre = np.average(self.means, 0, self.counts)
        means = (self.means - centre) / np.sqrt(narrow)
        pulled = means - means @ axes @ axes.T
        offsets = np.where(self.counts > 0, (means * pulled).sum(1), np.inf)
        parts = centre, np.sqrt(narrow), axes, -2 * pulled.T, offsets
        return Metric(*(np.asarray(x, np.float32) for x in parts))

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        """Make up features like the training rows', each with the number of rows that it is for."""
        rng = np.random.default_rng(0)
        (size, kept) = self.axes.shape
        sizes = _sample_sizes(np.where(self.counts > 0, np.maximum(self.counts, 100), 0), size)
        groups = np.repeat(np.arange(len(sizes)), sizes)
        lengths = np.sqrt(np.maximum(self.variances - self.rest, 0))
        features = rng.standard_normal((len(groups), kept), np.float32) * lengths @ self.axes.T
        features += np.sqrt(self.rest) * rng.standard_normal(features.shape, np.float32)
        return features + self.means[groups], (self.counts[groups] / sizes[groups]).astype("f4")

    def joined(self, places: np.ndarray, features: np.ndarray, groups: np.ndarray) -> "Clusters":
        """Add rows. ``places`` has each new cluster's number among the old ones, or -1."""
        before = np.where(places < 0, 0, self.counts[places])
        counts = before + np.bincount(groups, minlength=len(places)).astype("f4")
        sums = before[:, None] * self.means[places] + _sums(features, groups, len(places))
        return self._replace(means=sums / np.maximum(counts, 1)[:, None], counts=counts)


def groups_of(ids: np.ndarray, labels: int) -> np.ndarray:
    """Each row's cluster: that of its rarest label, or the last if it has none."""
    own = np.where(ids < 0, labels, ids)
    counts = np.bincount(own.ravel(), minlength=labels + 1)
    counts[labels] = own.size + 1
    return own[np.arange(len(own)), counts[own].argmin(1)]


def sample_of(groups: np.ndarray, size: int) -> np.ndarray:
    """The numbers of enough rows to fit clusters to, for features of that ``size``."""
    counts = np.bincount(groups)
    order = np.random.default_rng(0).permutation(len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    ranks = np.arange(len(order)) - (np.cumsum(counts) - counts)[groups[order]]
    return np.sort(order[ranks < _sample_sizes(counts, size)[groups[order]]])


def _sample_sizes(counts: np.ndarray, size: int) -> np.ndarray:
    """An even share of what fits in memory for each cluster, as far as it has the rows."""
    room = min(_MOST_ROWS, _MOST_NUMBERS // size)
    return np.minimum(counts, max(room // int(np.count_nonzero(counts)), 3)).astype(int)


def _sums(features: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, features.shape[1]), np.float32)
    np.add.at(sums, groups, features)
    return sums
