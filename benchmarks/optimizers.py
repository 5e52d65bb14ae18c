"""How soon each optimizer reaches tuned AdamW's loss: ``python -m benchmarks.optimizers``.

A run's schedule depends on its length, so each point of a curve is the end of a whole run.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optim_jax as oj
from benchmarks.language import DECAY, Text, Trainer, gpt, lstm, step_seconds
from optim_jax.optimizers.matrix.layouts import layouts

MODELS = {"GPT": gpt, "LSTM": lstm}
RATES = 0.008, 0.016, 0.032, 0.064
SHARES = np.array([0.35, 0.5, 0.7, 1.0])  # of AdamW's steps


def optax_muon(rate: optax.Schedule, beta: Any = 0.95) -> optax.GradientTransformation:
    """Optax's, at its best: with our choice of matrices, our scale and our AdamW for the rest."""

    def dimensions(params: Any) -> Any:
        matrix = optax.contrib.MuonDimensionNumbers()
        found = [matrix if x.is_matrix else None for x in layouts(params, None).values()]
        return jax.tree.unflatten(jax.tree.structure(params), found)

    return optax.contrib.muon(
        rate,
        beta=beta,
        weight_decay=DECAY,
        adam_b2=0.95,
        adam_weight_decay=DECAY,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=dimensions,
    )


class Contender(NamedTuple):
    """An optimizer, and the ``setting`` that is tuned beside its rate, with two other values."""

    build: Callable[..., optax.GradientTransformation]
    setting: str
    values: tuple[float, float]


CONTENDERS = {
    "adamw": Contender(partial(oj.adamw, weight_decay=DECAY), "b2", (0.99, 0.95)),
    "muon": Contender(partial(oj.muon, weight_decay=DECAY), "momentum", (0.9, 0.8)),
    "normuon": Contender(partial(oj.normuon, weight_decay=DECAY), "momentum", (0.9, 0.8)),
    "soap": Contender(partial(oj.soap, weight_decay=DECAY), "b1", (0.9, 0.8)),
    "optax.contrib.muon": Contender(optax_muon, "beta", (0.9, 0.8)),
}


class Standing(NamedTuple):
    """``losses`` has a row for each of the shares, and a column for each seed."""

    settings: dict[str, float]
    step_seconds: float
    losses: np.ndarray
    untuned: np.ndarray

    def share_to(self, loss: float) -> float:
        """The share of the steps at which the mean curve reaches ``loss``, if between its ends."""
        curve = self.losses.mean(1)[::-1]
        return float(np.exp(np.interp(loss, curve, np.log(SHARES[::-1]), np.nan, np.nan)))


def tune(trainer: Trainer, contender: Contender, steps: int) -> dict[str, float]:
    """Eight trials: four rates, two values of the setting, and two rates beside the best."""
    tried: list[tuple[float, dict[str, float]]] = []

    def best_with(*trials: dict[str, float]) -> dict[str, float]:
        for settings in trials:
            loss = trainer.try_out(steps, **settings)
            print(f"  {settings}: {loss:.4f}", file=sys.stderr, flush=True)
            tried.append((np.nan_to_num(loss, nan=np.inf), settings))
        return min(tried, key=lambda trial: trial[0])[1]

    best = best_with(*({"rate": rate} for rate in RATES))
    best = best_with(*(best | {contender.setting: value} for value in contender.values))
    return best_with(*(best | {"rate": best["rate"] * 2**power} for power in (-0.5, 0.5)))


def race(model: Any, text: Text, steps: int) -> dict[str, Standing]:
    """AdamW is tuned at full length. The others are to need half of that, and are tuned there."""
    trainers = {name: Trainer(model, x.build, text) for name, x in CONTENDERS.items()}
    standings: dict[str, Standing] = {}
    for name, seconds in zip(trainers, step_seconds(trainers.values()), strict=True):
        print(f"{name}: {seconds * 1e3:.1f} ms a step", file=sys.stderr, flush=True)
        trainer = trainers[name]
        settings = tune(trainer, CONTENDERS[name], steps // 2 if standings else steps)
        losses = [trainer.validate(round(steps * share), **settings) for share in SHARES]
        rate = (standings["adamw"].settings if standings else settings)["rate"]
        untuned = trainer.validate(steps, rate=rate)
        standings[name] = Standing(settings, seconds, np.array(losses), untuned)
        print(f"  {standings[name]}", file=sys.stderr, flush=True)
    return standings


def rows(model: str, standings: dict[str, Standing]) -> list[str]:
    adamw = standings["adamw"]
    found = []
    for name, own in standings.items():
        share = own.share_to(adamw.losses[-1].mean())
        slowdown = own.step_seconds / adamw.step_seconds
        cells = [
            model,
            f"`{name}`",
            ", ".join(f"{key} {value:.3g}" for key, value in own.settings.items()),
            f"{own.losses[-1].mean():.3f} ± {own.losses[-1].std(ddof=1):.3f}",
            f"{own.untuned.mean():.3f}",
            f"{own.step_seconds * 1e3:.1f} ms",
            *(f"{x:.0%}" if np.isfinite(x) else "off the curve" for x in (share, share * slowdown)),
        ]
        found.append(f"| {' | '.join(cells)} |")
    return found


def draw(races: dict[str, dict[str, Standing]], steps: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4 * len(races)), layout="constrained")
    grid = figure.subplots(len(races), 2, sharey="row", squeeze=False)
    for (model, standings), pair in zip(races.items(), grid, strict=True):
        for axes, unit in zip(pair, ("Steps", "Seconds"), strict=True):
            for name, own in standings.items():
                x = SHARES * steps * (own.step_seconds if unit == "Seconds" else 1)
                axes.plot(x, own.losses.mean(1), marker=".", label=name)
                axes.fill_between(x, own.losses.min(1), own.losses.max(1), alpha=0.15)
            axes.axhline(standings["adamw"].losses[-1].mean(), color="grey", linestyle=":")
            axes.set_xlabel(f"{unit} of the whole run")
        pair[0].set_ylabel(f"{model}: validation loss")
    grid[0, 1].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.optimizers", description=__doc__)
    parser.add_argument("--text", type=Path, help="by default Python's standard library")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=800, help="the length of AdamW's run")
    parser.add_argument("--chart", type=Path, default=Path("docs/benchmarks-optimizers.png"))
    options = parser.parse_args()
    oj.tune_for_cpu()
    text = Text.read(options.text)
    print("| Model | Optimizer | Tuned | Loss | With defaults | A step | Steps | Time |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    races = {}
    for name in options.models:
        races[name] = race(MODELS[name], text, options.steps)
        print(*rows(name, races[name]), sep="\n", flush=True)
    draw(races, options.steps, options.chart)


if __name__ == "__main__":
    main()
