"""``optim-jax compare``."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optim_jax.cli.parsing import chosen_preset, parse, without
from optim_jax.comparison.results import Comparison
from optim_jax.text import comparing
from optim_jax.text.examples import InputError
from optim_jax.text.folder import FORMAT, new_folder
from optim_jax.text.settings import Settings
from optim_jax.training.hooks.logs import replace_text, to_json

_FILES = ("comparison.json", "comparison.png")
_GROUPS = ("data", "training", "optimizer", "model", "files")


@dataclass(frozen=True)
class Grid:
    """Each optimizer is trained at each rate, from each seed."""

    optimizers: tuple[str, ...] = comparing.OPTIMIZERS
    """adam, adamax, adagrad, adadelta, rmsprop, sgd, optim.sgd, lbfgs or pytorch.NAME."""
    learning_rates: tuple[str, ...] = ()
    """Rates for every optimizer. Without them, each has its default."""
    rate_factors: tuple[str, ...] = ()
    """Instead of rates, multiples of each optimizer's default, such as 0.3 1 3."""
    seeds: int = 3
    """How many starting weights to try, from --seed on."""
    out: Path | None = None
    """Where the picture and the figures go. Without it: a new folder in runs/."""
    overwrite: bool = False
    """Replace the comparison in --out."""


def run(arguments: Sequence[str]) -> int:
    grid, settings = _parse(arguments)
    rates = _numbers("--learning-rates", grid.learning_rates)
    factors = _numbers("--rate-factors", grid.rate_factors)
    if grid.out is not None:
        if not grid.overwrite and any((grid.out / name).exists() for name in _FILES):
            raise InputError(f"{grid.out} already has a comparison: add --overwrite")
        grid.out.mkdir(parents=True, exist_ok=True)  # a bad path shows now, and not at the end
    found = comparing.compare(
        _items(grid.optimizers), rates, rate_factors=factors, seeds=grid.seeds, **settings
    )
    print(found)
    best = found.rows[0]
    if tested := [trial.test["test_accuracy"] for trial in best.trials if trial.test]:
        print(f"\nTest accuracy of the first, {best.name}: {statistics.fmean(tested):.2%}")
    folder = grid.out or new_folder()
    _save(found, settings, folder)
    print(f"\nCurves: {folder / _FILES[1]}")
    if best.diverged == len(best.trials):
        raise InputError("every run diverged: try lower --learning-rates")
    return 0


def _parse(arguments: Sequence[str]) -> tuple[Grid, dict[str, Any]]:
    """The grid, and by name those settings of ``train`` that a comparison has too."""
    base = comparing.defaults(chosen_preset(arguments))
    groups = [(name, without(getattr(base, name), comparing.LEFT_OUT)) for name in _GROUPS]
    fields = [(name, kind, field(default_factory=kind)) for name, kind in [("grid", Grid), *groups]]
    about = "Train a text classifier with several optimizers and rates, and rank them."
    kind = dataclasses.make_dataclass("Options", fields, namespace={"__doc__": about})
    options: Any = parse(kind, "compare", arguments)
    values = {k: v for name in _GROUPS for k, v in vars(getattr(options, name)).items()}
    return options.grid, {k: v for k, v in values.items() if k not in comparing.LEFT_OUT}


def _items(values: Sequence[str]) -> list[str]:
    """A list may be typed with spaces or with commas."""
    return [item for value in values for item in value.replace(",", " ").split()]


def _numbers(option: str, values: Sequence[str]) -> list[float]:
    items = _items(values)
    for item in items:
        if item.isdigit() and item.startswith("0") and "," in "".join(values):
            raise InputError(f"{option} takes a decimal point, and a comma only between numbers")
    try:
        return [float(item) for item in items]
    except ValueError:
        raise InputError(f"{option} takes numbers, got {' '.join(values)}") from None


def _save(found: Comparison, settings: dict[str, Any], folder: Path) -> None:
    rows = [row._asdict() | {"trials": [x._asdict() for x in row.trials]} for row in found.rows]
    used = {k: v for k, v in Settings().changed(**settings).flat().items() if k in settings}
    record = {"format": FORMAT, "metric": found.metric, "settings": used, "rows": to_json(rows)}
    replace_text(folder / _FILES[0], json.dumps(record, indent=2) + "\n")
    found.plot().savefig(folder / _FILES[1], dpi=120)
