"""The hook that lowers the learning rate when a metric stalls."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from optim_jax import _checks
from optim_jax.errors import OptionError
from optim_jax.training.engine import Engine
from optim_jax.training.hooks.selection import on_records
from optim_jax.training.policy import Monitor, Record, direction
from optim_jax.training.run import Run

_ARGUMENTS = "mode factor patience threshold threshold_mode cooldown eps".split()
_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter")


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
        self._factor, self._min_lr, self._eps = factor, min_lr, eps
        self._patience, self._cooldown = patience, cooldown
        self._threshold, self._is_relative = threshold, threshold_mode == "rel"
        self._first = dict(zip(_COUNTERS, (-self._monitor.sign * math.inf, 0, 0), strict=True))

    @classmethod
    def from_torch(cls, scheduler: Any, metric: str = "valid_loss") -> Self:
        """Go on from PyTorch's scheduler, with its settings and its counters.

        Args:
            scheduler: A ``ReduceLROnPlateau`` of PyTorch's, or its ``state_dict``.
            metric: The name of the figure that it was given.

        Returns:
            The hook.
        """
        saved = scheduler if isinstance(scheduler, Mapping) else scheduler.state_dict()
        if missing := [x for x in (*_ARGUMENTS, *_COUNTERS, "min_lrs") if x not in saved]:
            raise ValueError(f"this is no ReduceLROnPlateau's state: it lacks {missing[0]}")
        hook = cls(metric, min_lr=saved["min_lrs"], **{name: saved[name] for name in _ARGUMENTS})
        hook._first = {name: saved[name] for name in _COUNTERS}
        return hook

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you.

        Args:
            engine: The engine to register with.
        """
        engine.configure(adjustable_rate=True)
        name = f"ReduceLROnPlateau({self._monitor.metric})"

        def check(run: Run) -> None:
            if self._min_lr and not engine.step.learning_rates(run.state):
                raise OptionError(
                    "min_lr needs the optimizer's rate, which this one hides: build it with "
                    "optax.inject_hyperparams, as in inject_hyperparams(optax.adam)(1e-3)"
                )

        def decide(run: Run) -> None:
            record, counters = run.history[-1], run.hook_state.setdefault(name, dict(self._first))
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
        value, best, sign = self._monitor.value(record), counters["best"], self._monitor.sign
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
