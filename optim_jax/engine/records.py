"""Records of a run, and what the engine, ``compare`` and the run on Ray all decide by them."""

import math
import re
import signal
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from optim_jax.errors import DivergenceError, log

# What an interval of training, usually an epoch, has measured.
Record: TypeAlias = dict[str, Any]
_BLOWN_UP = 3  # times the first loss
_UNSHOWN = {"epoch", "step", "examples", "valid_examples", "seconds", "seconds_per_batch"}
_UNSHOWN |= {"grad_norm", "learning_rate", "examples_per_second", "bytes_exchanged"}
_UNSHOWN |= {"learning_rate_factor", "loss_scale", "unscheduled"}


def direction(metric: str) -> Literal["min", "max"] | None:
    """Whether a low or a high value is good, as far as a metric's name tells."""
    if ("loss" in metric) != ("accuracy" in metric):
        return "min" if "loss" in metric else "max"
    words = set(re.split(r"[\W_]", metric.lower()))
    is_low = "perplexity" in words
    is_high = bool(words & {"f1", "precision", "recall", "auc"})
    return None if is_low == is_high else "min" if is_low else "max"


class Monitor:
    """Judges records by one metric. One whose :func:`direction` is known needs no ``mode``."""

    def __init__(self, metric: str, mode: Literal["min", "max"] | None) -> None:
        mode = mode or direction(metric)
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max' for {metric!r}, got {mode!r}")
        self.metric = metric
        self.sign = 1 if mode == "max" else -1

    def require(self, record: Record) -> None:
        """Refuse a record that lacks the metric."""
        if self.metric not in record:
            raise ValueError(f"no metric {self.metric!r}; the run has {', '.join(record)}")

    def improves(self, record: Record, best: Record | None, min_delta: float = 0.0) -> bool:
        """Whether ``record`` beats ``best`` by over ``min_delta``. A NaN beats nothing."""
        return self._score(record) > self._score(best or {}) + min_delta

    def best(self, history: Iterable[Record], min_delta: float = 0.0) -> Record | None:
        """Return the last record that was an improvement."""
        best = None
        for record in history:
            best = record if self.improves(record, best, min_delta) else best
        return best

    def reason_to_stop(
        self, since_best: int, patience: int | None, unit: str = "epochs"
    ) -> str | None:
        """Say why the run should stop early, if its patience is used up."""
        reason = f"{self.metric} has not improved for {since_best} {unit}"
        return reason if patience and since_best >= patience else None

    def value(self, record: Record) -> float:
        """The metric in ``record``, or NaN if it has none."""
        value = record.get(self.metric, math.nan)
        if isinstance(value, list):
            raise ValueError(f"{self.metric} is a list, and only one number can be watched")
        return float(value)

    def _score(self, record: Record) -> float:
        value = self.value(record)
        return -math.inf if math.isnan(value) else self.sign * value


def new_record(epoch: int, step: int, means: Record, seconds: float, took: float) -> Record:
    """Start the record of an interval that ``took`` so long, and whose clock reads ``seconds``."""
    timing = {"seconds": seconds, "examples_per_second": means.get("examples", 0) / took}
    return {"epoch": epoch, "step": step, **means, **timing}


def prefixed(prefix: str, scores: Mapping[str, Any]) -> Record:
    """Name an evaluation's scores for a record, as in ``valid_loss``."""
    return {f"{prefix}_{name}": value for name, value in scores.items()}


def progress_line(
    record: Record, epochs: int, names: Iterable[str] | None = None, steps: int | None = None
) -> str:
    """Format the metrics ``names`` of a record. Without names, all its plain numbers are shown.

    With ``steps``, which is 0 if they are not limited, the line also has the step.
    """
    if names is None:
        plain = (x for x, value in record.items() if isinstance(value, int | float))
        shown = (x for x in plain if record[x] or x not in ("penalty", "skipped"))
        names = sorted(shown, key=lambda x: (x.startswith("valid_"), not x.endswith("loss")))
    parts = [f"epoch {record['epoch']:>{len(str(epochs))}}/{epochs}"] if epochs else []
    if steps is not None:
        parts.append(f"step {record['step']:>{len(str(steps))}}" + f"/{steps}" * bool(steps))
    for name in (x for x in names if x in record and x not in _UNSHOWN):
        form = ".2%" if "accuracy" in name else "" if isinstance(record[name], int) else "#.4g"
        parts.append(f"{name} {record[name]:{form}}")
    return "  ".join([*parts, f"{record['examples_per_second']:,.0f} examples/s"])


def why_diverged(
    record: Record, batches: int = 0, first_loss: float = 0.0, metric: str = "valid_loss"
) -> str | None:
    """Say how a run has diverged by the time of ``record``, if it has.

    It has if ``metric`` or its validation loss is not finite, if it has skipped most of the
    record's ``batches``, or if its loss is several times the ``first_loss``. Give 0 for either of
    those to leave out that test.
    """
    for name in (metric, "valid_loss"):
        if not math.isfinite(record.get(name, 0)):
            return f"{name} is not finite"
    if batches and 2 * record["skipped"] > batches:
        return "it skipped most of its batches"
    if first_loss and record["loss"] - first_loss > (_BLOWN_UP - 1) * abs(first_loss):
        return f"the loss rose from {first_loss:.3g} to {record['loss']:.3g}"
    return None


def require_not_diverged(record: Record, step: int, batches: int = 0) -> None:
    """End a run of which :func:`why_diverged` has something to say."""
    if reason := why_diverged(record, batches):
        raise DivergenceError(f"the run has diverged by step {step}: {reason}")


def stop_signal(stopped: str | None) -> signal.Signals | None:
    """Return the signal that stopped a run, given its ``stopped``, if one did."""
    return signal.Signals.__members__.get(stopped or "")


def report_signal(stopped: str | None, step: int, folder: Path) -> None:
    """Say where a run was saved, if a signal has stopped it."""
    if stop_signal(stopped):
        log.warning("%s stopped the training after step %d, saved in %s", stopped, step, folder)


def warn_if_untrained(reason: str | None) -> None:
    """Warn that a run has ended without changing its weights, if there is a ``reason`` why."""
    if reason:
        warnings.warn(f"the run ended with its weights untrained: {reason}", stacklevel=3)
