"""A run's learning curves as a picture."""

from pathlib import Path
from typing import Any


def draw_curves(history: list[dict[str, Any]], x: str, score: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    places = [record[x] for record in history]
    for axes, metric in zip(figure.subplots(1, 2), ("loss", score), strict=True):
        for name, prefix in (("training", ""), ("validation", "valid_"), ("test", "test_")):
            if (key := prefix + metric) in history[0]:
                axes.plot(places, [record[key] for record in history], marker=".", label=name)
        axes.set(xlabel=x, ylabel=metric)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(path, dpi=120)
