"""``optim-jax compare``."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optim_jax._files import local_path, replace_text, require_writable
from optim_jax.cli.parsing import filled, parse
from optim_jax.data.tables import FileOptions
from optim_jax.errors import InputError, OptionError, log
from optim_jax.text.architecture import SIZES, Model
from optim_jax.text.runs.presets import COMPARED, COMPARISON_DEFAULTS, NOT_COMPARED, preset
from optim_jax.text.runs.settings import Data, Optimizer, Training

if TYPE_CHECKING:
    from optim_jax.comparison.results import Comparison

_NUMBERS = {"metavar": "NUMBER..."}  # they are read as text, for the commas
_FILES = ("comparison.json", "comparison.png")


@dataclass(frozen=True)
class Grid:
    """Each optimizer is trained at each rate, from each seed."""

    optimizers: tuple[str, ...] = field(default=COMPARED, metadata={"metavar": "NAME..."})
    """Names as for train's --optimizer, such as adam sgd pytorch.AdamW."""
    learning_rates: tuple[str, ...] = field(default=(), metadata=_NUMBERS)
    """Rates for every optimizer. Without them, each has its default."""
    rate_factors: tuple[str, ...] = field(default=(), metadata=_NUMBERS)
    """Instead of rates, multiples of each optimizer's default, such as 0.3 1 3."""
    seeds: int = 3
    """How many starting weights to try, from --seed on."""
    out: Path | None = None
    """Where the picture and the figures go. Without it: a new folder in runs/."""
    overwrite: bool = False
    """Replace the comparison in --out."""


_GRID = set(vars(Grid()))


@dataclass(frozen=True)
class Compare:
    """Train a text classifier with several optimizers and rates, and rank them.

    Example: optim-jax compare --train train.csv --optimizers adam sgd --rate-factors 0.3 1 3
    """

    grid: Grid
    data: Data
    training: Training
    optimizer: Optimizer
    model: Model
    files: FileOptions


def run(options: tuple[Grid, dict[str, Any]]) -> int:
    from optim_jax.text.runs import comparing
    from optim_jax.text.runs.folder import RUNS, new_folder
    from optim_jax.text.runs.origin import resolve

    grid, given = options
    rates = _numbers("--learning-rates", grid.learning_rates)
    factors = _numbers("--rate-factors", grid.rate_factors)
    out = grid.out and local_path(grid.out)
    if out and not grid.overwrite and any((out / name).exists() for name in _FILES):
        raise InputError(f"{out} already has a comparison: add --overwrite")
    require_writable(out or RUNS)
    used = resolve(given, for_comparison=True).settings.flat()
    settings = {name: value for name, value in used.items() if name not in NOT_COMPARED}
    try:
        found = comparing.compare(
            _items(grid.optimizers), rates, rate_factors=factors, seeds=grid.seeds, **given
        )
    except BaseException as error:
        so_far = getattr(error, "comparison", None)
        if so_far and so_far.rows:
            log.warning("the comparison is unfinished; these are the runs that had ended")
            _report(so_far, settings, out or new_folder(), finished=False)
        raise
    _report(found, settings, out or new_folder(), finished=True)
    if found.rows[0].diverged == len(found.rows[0].trials):
        raise InputError("every run diverged: try lower --learning-rates")
    return 0


def read_options(arguments: Sequence[str]) -> tuple[Grid, dict[str, Any]]:
    """The grid, and the settings of ``train`` that are given."""
    given = parse(Compare, "compare", arguments, COMPARISON_DEFAULTS, NOT_COMPARED - _GRID)
    settings = {name: value for name, value in given.items() if name not in _GRID}
    preset(**settings)  # a mistake shows before JAX loads
    return filled(Grid, given), settings


def _items(values: Sequence[str]) -> list[str]:
    """A list may be typed with spaces or with commas."""
    return [item for value in values for item in value.replace(",", " ").split()]


def _numbers(option: str, values: Sequence[str]) -> list[float]:
    items = _items(values)
    for item in items:
        if item.isdigit() and item.startswith("0") and "," in "".join(values):
            raise OptionError(f"{option} takes a decimal point, and a comma only between numbers")
    try:
        return [float(item) for item in items]
    except ValueError:
        raise OptionError(f"{option} takes numbers, got {' '.join(values)}") from None


def _report(found: "Comparison", settings: dict[str, Any], folder: Path, finished: bool) -> None:
    """Save the figures and print them. Neither is lost if the other fails."""
    from optim_jax._json import to_json
    from optim_jax.checkpoint.arrays import FORMAT

    rows = [row._asdict() | {"trials": [x._asdict() for x in row.trials]} for row in found.rows]
    # Another model or the word vectors set these, whatever the options say.
    unknown = SIZES if settings["init_from"] else ["embedding"] if settings["vectors"] else []
    record = {"format": FORMAT, "finished": finished, "metric": found.metric}
    record |= {"settings": settings | dict.fromkeys(unknown), "rows": to_json(rows)}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replace_text(folder / _FILES[0], json.dumps(record, indent=2) + "\n")
        found.plot().savefig(folder / _FILES[1], dpi=120)
    finally:
        print(found)
    best = found.rows[0]
    name = found.metric.removeprefix("valid_")
    if tested := [trial.test[f"test_{name}"] for trial in best.trials if trial.test]:
        print(f"\nTest {name} of the first, {best.name}: {statistics.fmean(tested):.2%}")
    print(f"\nCurves: {folder / _FILES[1]}")
