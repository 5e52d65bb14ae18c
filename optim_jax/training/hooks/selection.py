"""Hooks that watch one metric from epoch to epoch.

They keep nothing of their own but read the run, so a resumed run decides as an unbroken one would.
"""

import math
from collections.abc import Callable
from typing import Literal

from optim_jax import _checks
from optim_jax.errors import log
from optim_jax.training.engine import Engine
from optim_jax.training.run import Run


def sign_of(metric: str, mode: Literal["min", "max"] | None) -> int:
    """1 if a high ``metric`` is good, and -1 if a low one is."""
    if mode is None and ("loss" in metric) != ("accuracy" in metric):
        mode = "min" if "loss" in metric else "max"
    if mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max' for {metric!r}, got {mode!r}")
    return 1 if mode == "max" else -1


class _Watcher:
    def __init__(self, metric: str, mode: Literal["min", "max"] | None) -> None:
        self._metric, self._sign = metric, sign_of(metric, mode)

    def _scores(self, run: Run) -> dict[int, float]:
        """By epoch, with high ones good. Epochs from before the metric was added have none."""
        records = (record for record in run.history if self._metric in record)
        return {record["epoch"]: self._sign * record[self._metric] for record in records}

    def _after_epochs(self, engine: Engine, action: Callable[[Run], None]) -> None:
        """Act as soon as the epoch's record has the metric, which another hook may add."""

        def last_chance(run: Run) -> None:
            if self._metric not in (record := run.history[-1]):
                raise ValueError(f"no metric {self._metric!r}; the run has {', '.join(record)}")
            action(run)

        engine.on("end_epoch", lambda run: action(run) if self._metric in run.history[-1] else None)
        engine.on("end_epoch", last_chance, order=99)


class EarlyStopping(_Watcher):
    """Stop when ``metric`` has not improved by more than ``min_delta`` for ``patience`` epochs.

    ``mode`` says whether low or high is good. A loss or an accuracy needs none.
    """

    def __init__(
        self,
        metric: str = "valid_loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        super().__init__(metric, mode)
        _checks.non_negative(min_delta=min_delta)
        _checks.counting(patience=patience)
        self._patience, self._min_delta = patience, min_delta

    def attach(self, engine: Engine) -> None:
        engine.on("start", self._decide, training=True)
        self._after_epochs(engine, self._decide)

    def _decide(self, run: Run) -> None:
        best, since = -math.inf, 0
        for score in self._scores(run).values():
            best, since = (score, 0) if score > best + self._min_delta else (best, since + 1)
        if since >= self._patience:
            run.stop(f"{self._metric} has not improved for {since} epochs")


class KeepBest(_Watcher):
    """Keep the weights of the epoch with the best ``metric`` as ``run.best_params``.

    Its model state is kept as ``run.best_model_state``, and its number as ``run.best_epoch``.
    Checkpoints include all three. Added to a run that had it off, it chooses among the epochs whose
    weights still exist. ``mode`` is as in :class:`EarlyStopping`.
    """

    def __init__(
        self, metric: str = "valid_loss", *, mode: Literal["min", "max"] | None = None
    ) -> None:
        super().__init__(metric, mode)

    def attach(self, engine: Engine) -> None:
        def keep(run: Run) -> None:
            scores, latest = self._scores(run), run.history[-1]["epoch"]
            if scores.get(latest, -math.inf) > scores.get(run.best_epoch or 0, -math.inf):
                run.best_params, run.best_model_state = engine.step._eval_variables(run.state)
                run.best_epoch = latest

        def take_over(run: Run) -> None:
            scores = {epoch: x for epoch, x in self._scores(run).items() if x > -math.inf}
            if not scores:
                return
            best = max(scores, key=scores.__getitem__)
            if run.best_params is not None and run.best_epoch is None:  # before format 3
                run.best_epoch = best
            if run.batches == 0:  # the state is still that of the latest epoch's end
                keep(run)
            if scores[best] > scores.get(run.best_epoch or 0, -math.inf):
                log.warning("epoch %d was the best so far, but its weights were not kept", best)

        engine.on("start", take_over, training=True)
        self._after_epochs(engine, keep)
