"""Hooks that watch one metric from epoch to epoch.

They keep nothing of their own but read the run, so a resumed run decides as an unbroken one would.
"""

from collections.abc import Callable
from typing import Literal

from optim_jax import _checks
from optim_jax.errors import log
from optim_jax.training.engine import Engine
from optim_jax.training.policy import Monitor, Record
from optim_jax.training.run import Run


class EarlyStopping:
    """Stop the run when a metric no longer improves.

    Args:
        metric: The name of a figure in the epochs' records.
        patience: How many epochs may pass without an improvement.
        min_delta: A gain of no more than this is no improvement.
        mode: Whether a low or a high value is good. A loss or an accuracy needs none.
    """

    def __init__(
        self,
        metric: str = "valid_loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        _checks.non_negative(min_delta=min_delta)
        _checks.counting(patience=patience)
        self._monitor, self._patience, self._min_delta = Monitor(metric, mode), patience, min_delta

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you.

        Args:
            engine: The engine to register with.
        """
        engine.on("start", self._decide, training=True)
        _after_epochs(engine, self._monitor, self._decide)

    def _decide(self, run: Run) -> None:
        history = [record for record in run.history if self._monitor.metric in record]
        best = self._monitor.best(history, self._min_delta)
        since = history[-1]["epoch"] - best["epoch"] if best else len(history)
        if reason := self._monitor.reason_to_stop(since, self._patience):
            run.stop(reason)


class KeepBest:
    """Keep the weights of the epoch with the best metric as ``run.best_params``.

    Its model state is kept as ``run.best_model_state``, and its number as ``run.best_epoch``.
    Checkpoints include all three. Added to a run that had it off, it chooses among the epochs whose
    weights still exist.

    Args:
        metric: The name of a figure in the epochs' records.
        mode: Whether a low or a high value is good. A loss or an accuracy needs none.
    """

    def __init__(
        self, metric: str = "valid_loss", *, mode: Literal["min", "max"] | None = None
    ) -> None:
        self._monitor = Monitor(metric, mode)

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you.

        Args:
            engine: The engine to register with.
        """

        def keep(run: Run) -> None:
            if self._monitor.improves(run.history[-1], _kept(run)):
                run.best_params, run.best_model_state = engine.step.eval_model(run.state)
                run.best_epoch = run.history[-1]["epoch"]

        def take_over(run: Run) -> None:
            if (best := self._monitor.best(run.history)) is None:
                return
            if run.best_params is not None and run.best_epoch is None:  # before format 3
                run.best_epoch = best["epoch"]
            if run.batches == 0:  # the state is still that of the latest epoch's end
                keep(run)
            if self._monitor.improves(best, _kept(run)):
                epoch = best["epoch"]
                log.warning("epoch %d was the best so far, but its weights were not kept", epoch)

        engine.on("start", take_over, training=True)
        _after_epochs(engine, self._monitor, keep)


def _kept(run: Run) -> Record | None:
    return next((x for x in reversed(run.history) if x["epoch"] == run.best_epoch), None)


def _after_epochs(engine: Engine, monitor: Monitor, action: Callable[[Run], None]) -> None:
    """Act as soon as the epoch's record has the metric, which another hook may add."""
    engine.on("end_epoch", lambda run: action(run) if monitor.metric in run.history[-1] else None)
    engine.on("end_epoch", lambda run: monitor.require(run.history[-1]), order=99)
    engine.on("end_epoch", action, order=99)
