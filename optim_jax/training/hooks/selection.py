"""Hooks that watch one metric from record to record.

They keep nothing of their own but read the run, so a resumed run decides as an unbroken one would.
"""

from collections.abc import Callable
from typing import Literal

from optim_jax import _checks
from optim_jax.errors import log
from optim_jax.training.engine import Engine
from optim_jax.training.handlers import Order
from optim_jax.training.policy import Monitor, Record
from optim_jax.training.run import Run


class EarlyStopping:
    """Stop the run when a metric no longer improves.

    Args:
        metric: The name of a figure in the records.
        patience: How many records with that figure may pass without an improvement.
        min_delta: A gain of no more than this is no improvement.
        mode: Whether a low or a high value is good. The usual metrics' names tell that.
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
        on_records(engine, self._monitor, self._decide)

    def _decide(self, run: Run) -> None:
        history = [x for x in run.history if self._monitor.metric in x and "unscheduled" not in x]
        best = self._monitor.best(history, self._min_delta)
        since = next((i for i, x in enumerate(reversed(history)) if x is best), len(history))
        unit = "records" if run.valid_every or run.batches else "epochs"
        if reason := self._monitor.reason_to_stop(since, self._patience, unit):
            run.stop(reason)


class KeepBest:
    """Keep the weights of the epoch with the best metric as ``run.best_params``.

    Its model state is kept as ``run.best_model_state``, and its place as ``run.best_epoch`` and
    ``run.best_step``. Checkpoints include them all. Added to a run that had it off, it chooses
    among the epochs whose weights still exist.

    Args:
        metric: The name of a figure in the records.
        mode: Whether a low or a high value is good. The usual metrics' names tell that.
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
                run.best_epoch, run.best_step = run.history[-1]["epoch"], run.history[-1]["step"]

        def take_over(run: Run) -> None:
            if (best := self._monitor.best(run.history)) is None:
                return
            if run.best_params is not None and run.best_epoch is None:  # before format 3
                run.best_epoch = best["epoch"]
            if run.history[-1]["step"] == run.step:  # the state is still the latest record's
                keep(run)
            if self._monitor.improves(best, _kept(run)):
                epoch = best["epoch"]
                log.warning("epoch %d was the best so far, but its weights were not kept", epoch)

        engine.on("start", take_over, training=True)
        on_records(engine, self._monitor, keep)


def _kept(run: Run) -> Record | None:
    key, place = ("epoch", run.best_epoch) if run.best_step is None else ("step", run.best_step)
    return next((x for x in reversed(run.history) if x[key] == place), None)


def on_records(engine: Engine, monitor: Monitor, action: Callable[[Run], None]) -> None:
    """Act once on each record that has the metric, as soon as it does: a hook may add it."""
    has_acted = False

    def early(run: Run) -> None:
        nonlocal has_acted
        if has_acted := monitor.metric in run.history[-1]:
            action(run)

    def late(run: Run) -> None:
        record = run.history[-1]
        is_validated = "valid_loss" in record and monitor.metric.startswith("valid_")
        if is_validated or not (run.batches or run.valid_every):
            monitor.require(record)
        if not has_acted and monitor.metric in record:
            action(run)

    def at_end(run: Run) -> None:
        if run.history and not run.stopped and all(monitor.metric not in x for x in run.history):
            monitor.require(run.history[-1])

    engine.on("record", early)
    engine.on("record", late, order=Order.DECIDE)
    engine.on("end", at_end, training=True, order=Order.AFTER_SAVE)
