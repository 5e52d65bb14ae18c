"""The runs of a comparison, and their figures by optimizer and rate."""

import math
import statistics
from typing import Any, NamedTuple


class Trial(NamedTuple):
    """One run. ``history`` has a record for each epoch, and ``diverged`` says how, if it did."""

    seed: int
    history: list[dict[str, Any]]
    test: dict[str, Any]
    diverged: str | None


class Row(NamedTuple):
    """An optimizer at one rate. The figures are over the seeds that did not diverge."""

    optimizer: str
    learning_rate: float
    mean: float
    std: float
    seconds: float
    diverged: int
    trials: list[Trial]

    @classmethod
    def of(cls, optimizer: str, rate: float, trials: list[Trial], metric: str) -> "Row":
        ends = [trial.history[-1] for trial in trials if not trial.diverged]
        scores = [end[metric] for end in ends]
        return cls(
            optimizer,
            rate,
            statistics.fmean(scores) if ends else math.nan,
            statistics.stdev(scores) if len(ends) > 1 else math.nan,
            statistics.median(end["seconds"] for end in ends) if ends else math.nan,
            len(trials) - len(ends),
            trials,
        )

    @property
    def name(self) -> str:
        return f"{self.optimizer} {self.learning_rate:.4g}"
