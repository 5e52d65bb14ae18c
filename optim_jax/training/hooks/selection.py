"""Hooks that watch one metric from epoch to epoch.

They keep nothing of their own but read ``run.history``, so a resumed run decides as an unbroken
one would.
"""

import math
from typing import Literal

from optim_jax import _checks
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
    def __init__(self, metric: str, mode: Literal["min", "max"] | None, min_delta: float) -> None:
        _checks.non_negative(min_delta=min_delta)
        self._metric, self._sign, self._min_delta = metric, sign_of(metric, mode), min_delta

    def _epochs_since_best(self, run: Run) -> int:
        best, since = -math.inf, 0
        for record in run.history:
            if self._metric not in record:
                raise ValueError(f"no metric {self._metric!r}; the run has {', '.join(record)}")
            score = self._sign * record[self._metric]
            best, since = (score, 0) if score > best + self._min_delta else (best, since + 1)
        return since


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
        super().__init__(metric, mode, min_delta)
        _checks.counting(patience=patience)
        self._patience = patience

    def attach(self, engine: Engine) -> None:
        def decide(run: Run) -> None:
            if (since := self._epochs_since_best(run)) >= self._patience:
                run.stop(f"{self._metric} has not improved for {since} epochs")

        engine.on("start", decide, training=True)
        engine.on("end_epoch", decide)


class KeepBest(_Watcher):
    """Keep the weights of the epoch with the best ``metric`` as ``run.best_params``.

    Its model state is kept as ``run.best_model_state``. Checkpoints include both. ``mode`` is as in
    :class:`EarlyStopping`.
    """

    def __init__(
        self, metric: str = "valid_loss", *, mode: Literal["min", "max"] | None = None
    ) -> None:
        super().__init__(metric, mode, 0.0)

    def attach(self, engine: Engine) -> None:
        @engine.on("end_epoch")
        def keep(run: Run) -> None:
            if self._epochs_since_best(run) == 0:
                run.best_params, run.best_model_state = engine.step._eval_variables(run.state)
