"""``optim-jax compare``."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from optim_jax._files import local_path, replace_text, require_writable
from optim_jax.cli.parsing import named, parse, read_early
from optim_jax.data.options import FileOptions
from optim_jax.errors import InputError, OptionError, log
from optim_jax.runs.presets import COMPARED, NOT_COMPARED, comparison_defaults
from optim_jax.runs.settings import Data, Optimizer, Training
from optim_jax.text.architecture import SIZES, Model

if TYPE_CHECKING:
    from optim_jax.comparison.results import Comparison

_Numbers = Annotated[tuple[str, ...], tyro.conf.arg(metavar="NUMBER...")]  # text, for the commas
_FILES = ("comparison.json", "comparison.png")


@dataclass(frozen=True)
class Grid:
    """Each optimizer is trained at each rate, from each seed."""

    optimizers: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME...")] = COMPARED
    """The rules. The help lists the names from the optimizers' records."""
    learning_rates: _Numbers = ()
    """Rates for every optimizer. Without them, each has its default."""
    rate_factors: _Numbers = ()
    """Instead of rates, multiples of each optimizer's default, such as 0.3 1 3."""
    seeds: int = 3
    """How many starting weights to try, from --seed on."""
    out: Path | None = None
    """Where the picture and the figures go. Without it: a new folder in runs/."""
    overwrite: bool = False
    """Replace the comparison in --out."""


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


def run(options: tuple[Grid, dict[str, Any], set[str]]) -> int:
    from optim_jax.runs import comparing
    from optim_jax.runs.folder import RUNS, new_folder

    grid, settings, names = options
    rates = _numbers("--learning-rates", grid.learning_rates)
    factors = _numbers("--rate-factors", grid.rate_factors)
    out = grid.out and local_path(grid.out)
    if out and not grid.overwrite and any((out / name).exists() for name in _FILES):
        raise InputError(f"{out} already has a comparison: add --overwrite")
    require_writable(out or RUNS)
    given = {name: settings[name] for name in names & settings.keys()}
    used = comparing.compared_settings(given).flat()
    settings = {name: used[name] for name in settings}
    try:
        found = comparing.compare(
            _items(grid.optimizers), rates, rate_factors=factors, seeds=grid.seeds, **given
        )
    except BaseException as error:
        if (so_far := getattr(error, "comparison", None)) and so_far.rows:
            log.warning("the comparison is unfinished; these are the runs that had ended")
            _report(so_far, settings, out or new_folder(), finished=False)
        raise
    _report(found, settings, out or new_folder(), finished=True)
    if found.rows[0].diverged == len(found.rows[0].trials):
        raise InputError("every run diverged: try lower --learning-rates")
    return 0


def read_options(arguments: Sequence[str]) -> tuple[Grid, dict[str, Any], set[str]]:
    """The grid, those settings of ``train`` that a comparison has too, and the names given."""
    base = comparison_defaults(read_early(arguments).preset)
    default = Compare(Grid(), base.data, base.training, base.optimizer, base.model, base.files)
    hidden = NOT_COMPARED - vars(Grid()).keys()
    grid, *groups = vars(parse(Compare, "compare", arguments, default, hidden)).values()
    settings = {k: v for group in groups for k, v in vars(group).items() if k not in hidden}
    return grid, settings, named(arguments)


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
    from optim_jax.training.hooks.logs import to_json
    from optim_jax.training.stored import FORMAT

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
