"""What a comparison found: its runs, their ranking, its table and its curves."""

import dataclasses
import math
import statistics
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = "os^Dv<>p"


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


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of :func:`compare`. Print it for the ranked table.

    Attributes:
        metric: What is ranked, as it stood after the last epoch.
        rows: One for each optimizer and rate, the best first and those that diverged last. Each
            has ``optimizer``, ``learning_rate``, the metric's ``mean`` and ``std`` over the seeds
            that did not diverge, a run's ``seconds``, how many ``diverged``, and the ``trials``.
            A trial has its ``seed``, a ``history`` as ``Engine`` keeps one, its ``test`` metrics,
            and in ``diverged`` the reason or None.
    """

    metric: str
    rows: list[Row]

    def plot(self) -> "Figure":
        """Draw the loss and the metric, against steps and against time."""
        return _draw(self.rows, self.metric)

    def __repr__(self) -> str:
        def shown(value: float, form: str) -> str:
            return "" if math.isnan(value) else format(value, form)

        form = ".2%" if "accuracy" in self.metric else "#.4g"
        table = [["rank", "optimizer", "rate", self.metric, "std", "range", "seconds", ""]]
        for rank, row in enumerate(self.rows, 1):
            scores = [trial.history[-1][self.metric] for trial in row.trials if not trial.diverged]
            spread = f"{min(scores):{form}} to {max(scores):{form}}" if len(scores) > 1 else ""
            reason = next((trial.diverged for trial in row.trials if trial.diverged), None)
            table.append(
                [
                    str(rank) if scores else "-",
                    row.optimizer,
                    f"{row.learning_rate:.4g}",
                    shown(row.mean, form),
                    shown(row.std, form),
                    spread,
                    shown(row.seconds, ".2f" if row.seconds < 10 else ".0f"),
                    f"diverged in {row.diverged} of {len(row.trials)}: {reason}" if reason else "",
                ]
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (zip(line, "><>>>>><", widths, strict=True) for line in table)
        return "\n".join("  ".join(f"{x:{a}{n}}" for x, a, n in line).rstrip() for line in lines)


def _draw(rows: list[Row], ranked_by: str) -> "Figure":
    """Draw a colour for each optimizer, a marker for each rate, and a band over the seeds."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import PercentFormatter

    measured = next((x for row in rows for trial in row.trials for x in trial.history), {})
    second = next(
        (x for x in ("valid_accuracy", "accuracy", "valid_loss") if x in measured), "loss"
    )
    metrics = dict.fromkeys(["loss", second if "loss" in ranked_by else ranked_by])
    figure = Figure(figsize=(11, 3.4 * len(metrics)), layout="constrained")
    grid = figure.subplots(len(metrics), 2, sharex="col", sharey="row", squeeze=False)
    names = list(dict.fromkeys(row.optimizer for row in rows))
    handles = []
    for row in rows:
        rates = sorted(other.learning_rate for other in rows if other.optimizer == row.optimizer)
        style = {
            "color": colormaps["tab10"](names.index(row.optimizer) % 10),
            "marker": _MARKERS[rates.index(row.learning_rate) % len(_MARKERS)],
            "markersize": 4,
        }
        label = row.name + (f" ({row.diverged} diverged)" if row.diverged else "")
        drawn = row.diverged < len(row.trials)
        handles.append(Line2D([], [], label=label, **style if drawn else {"linestyle": ""}))
        for metric, pair in zip(metrics, grid, strict=True):
            for x, axes in zip(("step", "seconds"), pair, strict=True):
                _curve(axes, row, x, metric, style)
    for metric, (left, _) in zip(metrics, grid, strict=True):
        left.set_ylabel("training loss" if metric == "loss" else metric, parse_math=False)
        if "accuracy" in metric:
            left.yaxis.set_major_formatter(PercentFormatter(1))
        elif "loss" in metric and 0 < 30 * left.dataLim.ymin < left.dataLim.ymax:
            left.set_yscale("log")
    for axes in grid.flat:
        axes.grid(alpha=0.3)
    grid[-1, 0].set_xlabel("steps")
    grid[-1, 1].set_xlabel("seconds")
    legend = figure.legend(handles=handles, loc="outside right upper", ncols=1 + len(rows) // 30)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a name is the user's text
    return figure


def _curve(axes: Any, row: Row, x: str, y: str, style: dict) -> None:
    histories = [trial.history for trial in row.trials if not trial.diverged]
    if histories:
        xs, ys = (np.array([[r[key] for r in history] for history in histories]) for key in (x, y))
        axes.plot(xs.mean(0), ys.mean(0), markevery=max(xs.shape[1] // 10, 1), **style)
        axes.fill_between(xs.mean(0), ys.min(0), ys.max(0), color=style["color"], alpha=0.15, lw=0)
