"""A comparison's learning curves."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from optim_jax.comparison.trials import Row

_MARKERS = "os^Dv<>p"


def draw(rows: list[Row], ranked_by: str) -> Figure:
    """Draw a colour for each optimizer, a marker for each rate, and a band over the seeds."""
    measured = next((x for row in rows for trial in row.trials for x in trial.history), {})
    second = next(
        (x for x in ("valid_accuracy", "accuracy", "valid_loss") if x in measured), "loss"
    )
    metrics = dict.fromkeys(["loss", second if "loss" in ranked_by else ranked_by])
    figure = Figure(figsize=(11, 3.4 * len(metrics)), layout="constrained")
    grid = figure.subplots(len(metrics), 2, sharex="col", sharey="row", squeeze=False)
    names, handles = list(dict.fromkeys(row.optimizer for row in rows)), []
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


def _curve(axes: Axes, row: Row, x: str, y: str, style: dict) -> None:
    histories = [trial.history for trial in row.trials if not trial.diverged]
    if histories:
        xs, ys = (np.array([[r[key] for r in history] for history in histories]) for key in (x, y))
        axes.plot(xs.mean(0), ys.mean(0), markevery=max(xs.shape[1] // 10, 1), **style)
        axes.fill_between(xs.mean(0), ys.min(0), ys.max(0), color=style["color"], alpha=0.15, lw=0)
