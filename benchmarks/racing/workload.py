"""The rows, weights and recipe that every contender for the text CNN is given."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

L2, CLIP, RATE = 1e-4, 5.0, 1e-3


class Workload(NamedTuple):
    """Rows of token ids, with their begin and end marks."""

    rows: list[np.ndarray]
    labels: np.ndarray
    vocabulary: int
    batch_size: int
    bfloat16: bool = False

    def weights(self) -> dict[str, Any]:
        """The original model's initial weights, in Flax's layout."""
        rng = np.random.default_rng(0)
        shapes = {
            "project": (100, 200),
            "conv": (2, 200, 1000),
            "hidden": (1000, 1000),
            "output": (1000, int(self.labels.max()) + 1),
        }
        table = rng.standard_normal((self.vocabulary, 100), np.float32)
        table[:2] = 0
        weights = {"embed": {"embedding": table}}
        for name, shape in shapes.items():
            bound = np.prod(shape[:-1]) ** -0.5
            kernel, bias = (rng.uniform(-bound, bound, s).astype("f4") for s in (shape, shape[-1]))
            weights[name] = {"kernel": kernel, "bias": bias}
        return weights

    def batches(self, rng: np.random.Generator, *, by_length: bool = False) -> list[np.ndarray]:
        """An epoch's row numbers. Batches of similar lengths come in a random order too."""
        order = rng.permutation(len(self.rows))
        if by_length:
            order = order[np.argsort([len(self.rows[i]) for i in order], kind="stable")]
        batches = np.split(order, range(self.batch_size, len(order), self.batch_size))
        return [batches[i] for i in rng.permutation(len(batches))] if by_length else batches

    def padded(self, rows: np.ndarray, multiple: int = 1) -> tuple[np.ndarray, ...]:
        """Tokens padded to the longest row, or the next ``multiple``; lengths; and labels."""
        lengths = np.array([len(self.rows[i]) for i in rows])
        tokens = np.ones((len(rows), -(-lengths.max() // multiple) * multiple), np.int64)
        for out, i in zip(tokens, rows, strict=True):
            out[: len(self.rows[i])] = self.rows[i]
        return tokens, lengths, self.labels[rows]

    def probes(self) -> Iterator[np.ndarray]:
        """Three batches. The last one's loss checks the model, the gradient and the update."""
        return iter(self.batches(np.random.default_rng(1))[:3])


def synthetic(rows: int, length: int, vocabulary: int, batch_size: int, zipf: bool) -> Workload:
    """Random rows of one length, with words as frequent as Zipf's law has them or all alike."""
    rng = np.random.default_rng(0)
    odds = 1 / np.arange(1, vocabulary - 2) if zipf else np.ones(vocabulary - 3)
    tokens = 3 + rng.choice(vocabulary - 3, (rows, length), p=odds / odds.sum())
    tokens[:, 0], tokens[:, -1] = 0, 1
    return Workload(list(tokens), rng.integers(0, 77, rows), vocabulary, batch_size)
