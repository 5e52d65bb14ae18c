"""Races as a Markdown table and as a chart."""

import re
import statistics
import textwrap
from pathlib import Path

from benchmarks.racing.suites import Race


def ratio(race: Race, name: str) -> float:
    """A contender's time over the first's: the median of that ratio within each round."""
    first = next(iter(race.timings.values()))
    pairs = zip(race.timings[name].seconds, first.seconds, strict=True)
    return statistics.median(theirs / ours for theirs, ours in pairs)


HEADER = [
    "| Work | Contender | ms: median (range) | Time over the first's | Warm-up, s | Peak MB |",
    "|---|---|--:|--:|--:|--:|",
]


def rows(race: Race) -> list[str]:
    def ms(seconds: float) -> str:
        value = 1000 * seconds / race.count
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"

    lines = []
    for i, (name, timing) in enumerate(race.timings.items()):
        cells = [
            "" if i else f"{race.title}; per {race.unit}",
            name,
            f"{ms(timing.median)} ({ms(min(timing.seconds))} to {ms(max(timing.seconds))})",
            f"{ratio(race, name):.2f}" if i else "",
            "" if race.unit == "launch" else f"{timing.warm_up:.1f}",
            "" if race.unit == "launch" else f"{timing.peak_bytes / 1e6:,.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def draw(races: list[Race], machine: str, path: Path) -> None:
    """For each race against other libraries, how we stand to the fastest of them."""
    from matplotlib.figure import Figure

    bars = {}
    for race in races:
        peers = [x for x in race.timings if re.search("torch|^(flax . )?optax", x.lower())]
        if peers:
            fastest = min(peers, key=lambda name: ratio(race, name))
            bars[textwrap.fill(race.title, 42)] = ratio(race, fastest), fastest
    figure = Figure(figsize=(9, 1.2 + 0.45 * len(bars)), layout="constrained")
    axes = figure.subplots()
    speeds = [speed for speed, _ in bars.values()]
    colours = ["tab:blue" if speed >= 1 else "tab:orange" for speed in speeds]
    drawn = axes.barh(list(bars), speeds, color=colours)
    axes.bar_label(drawn, [f"{speed:.2f} × {peer}" for speed, peer in bars.values()], padding=4)  # noqa: RUF001
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set(xlabel="our speed over the fastest peer's", xlim=(0, 1.6 * max(speeds, default=1)))
    axes.set_title(machine, fontsize=10)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)
