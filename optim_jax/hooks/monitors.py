"""Hooks that watch one metric: to stop early, to keep the best weights, or to lower the rate.

They keep all that they know in the run, so a resumed run decides as an unbroken one would.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from optim_jax import _checks
from optim_jax.engine.engine import Engine
from optim_jax.engine.records import Monitor, Record, direction
from optim_jax.engine.run import Order, Run
from optim_jax.errors import OptionError, log

_ARGUMENTS = "mode factor patience threshold threshold_mode cooldown eps".split()
_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter")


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
        self._monitor = Monitor(metric, mode)
        self._patience = patience
        self._min_delta = min_delta

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you."""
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
        """Register this hook. ``Engine(hooks=...)`` does that for you."""

        def keep(run: Run) -> None:
            if self._monitor.improves(run.history[-1], _kept(run)):
                run.best_params, run.best_model_state = engine.step.eval_model(run.state)
                run.best_epoch = run.history[-1]["epoch"]
                run.best_step = run.history[-1]["step"]

        def take_over(run: Run) -> None:
            best = self._monitor.best(run.history)
            if best is None:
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


class ReduceLROnPlateau:
    """Lower the learning rate when a metric no longer improves, as PyTorch's scheduler does.

    The factor applies on top of any schedule, and to every group of parameters. It is kept in the
    training state, and the hook's counters in ``run.hook_state``, so both survive a resume.

    Args:
        metric: The name of a figure in the records.
        mode: Whether a low or a high value is good. By default its name tells, or else it is low.
        factor: What the rate is multiplied by.
        patience: How many records without an improvement are tolerated.
        threshold: A gain of no more than this is no improvement.
        threshold_mode: Whether that is a share of the best value, ``"rel"``, or ``"abs"``.
        cooldown: How many records after a reduction do not count against the patience.
        min_lr: The rate below which none is lowered.
        eps: A reduction of no more than this is not made.
    """

    def __init__(
        self,
        metric: str = "valid_loss",
        mode: Literal["min", "max"] | None = None,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        eps: float = 1e-8,
    ) -> None:
        if isinstance(min_lr, list | tuple):
            if len(set(min_lr)) != 1:
                raise OptionError(f"min_lr must be one rate for all groups, got {min_lr!r}")
            min_lr = min_lr[0]
        _checks.below_one(factor=factor)
        _checks.non_negative(patience=patience, cooldown=cooldown, threshold=threshold)
        _checks.non_negative(min_lr=min_lr, eps=eps)
        if threshold_mode not in ("rel", "abs"):
            raise OptionError(f"threshold_mode must be 'rel' or 'abs', got {threshold_mode!r}")
        self._monitor = Monitor(metric, mode or direction(metric) or "min")
        self._factor = factor
        self._min_lr = min_lr
        self._eps = eps
        self._patience = patience
        self._cooldown = cooldown
        self._threshold = threshold
        self._is_relative = threshold_mode == "rel"
        self._first = dict(zip(_COUNTERS, (-self._monitor.sign * math.inf, 0, 0), strict=True))

    @classmethod
    def from_torch(cls, scheduler: Any, metric: str = "valid_loss") -> Self:
        """Go on from PyTorch's scheduler, with its settings and its counters.

        Args:
            scheduler: A ``ReduceLROnPlateau`` of PyTorch's, or its ``state_dict``.
            metric: The name of the figure that it was given.
        """
        saved = scheduler if isinstance(scheduler, Mapping) else scheduler.state_dict()
        if missing := [x for x in (*_ARGUMENTS, *_COUNTERS, "min_lrs") if x not in saved]:
            raise ValueError(f"this is no ReduceLROnPlateau's state: it lacks {missing[0]}")
        hook = cls(metric, min_lr=saved["min_lrs"], **{name: saved[name] for name in _ARGUMENTS})
        hook._first = {name: saved[name] for name in _COUNTERS}
        return hook

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you."""
        engine.configure(adjustable_rate=True)
        name = f"ReduceLROnPlateau({self._monitor.metric})"

        def check(run: Run) -> None:
            if self._min_lr and not engine.step.learning_rates(run.state):
                raise OptionError(
                    "min_lr needs the optimizer's rate, which this one hides: build it with "
                    "optax.inject_hyperparams, as in inject_hyperparams(optax.adam)(1e-3)"
                )

        def decide(run: Run) -> None:
            record = run.history[-1]
            counters = run.hook_state.setdefault(name, dict(self._first))
            if record.get("unscheduled") or not self._is_due(counters, record):
                return
            rates = engine.step.learning_rates(run.state)
            falls = (rate - max(rate * self._factor, self._min_lr) > self._eps for rate in rates)
            if not rates or any(falls):
                run.state = engine.step.scale_rate(run.state, self._factor, self._min_lr)

        engine.on("start", check, training=True)
        on_records(engine, self._monitor, decide)

    def _is_due(self, counters: dict[str, Any], record: Record) -> bool:
        """Count the record, and return whether the patience is used up."""
        value = self._monitor.value(record)
        best = counters["best"]
        sign = self._monitor.sign
        margin = sign * self._threshold
        if sign * value > sign * (best * (1 + margin) if self._is_relative else best + margin):
            counters.update(best=value, num_bad_epochs=0)
        else:
            counters["num_bad_epochs"] += 1
        if counters["cooldown_counter"] > 0:
            counters.update(cooldown_counter=counters["cooldown_counter"] - 1, num_bad_epochs=0)
        if is_due := counters["num_bad_epochs"] > self._patience:
            counters.update(cooldown_counter=self._cooldown, num_bad_epochs=0)
        return is_due
