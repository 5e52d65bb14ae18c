"""``optim-jax update``."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from optim_jax._files import local_path
from optim_jax.cli.parsing import filled, parse
from optim_jax.data.examples import some
from optim_jax.data.tables import FileOptions


@dataclass(frozen=True)
class Update:
    """Teach a trained model new labels or more rows, in seconds and without its earlier rows."""

    run: tyro.conf.Positional[Path]
    """The run folder, which stays as it is."""
    train: Path
    """A file with the new rows. About 20 are enough for a new label."""
    out: Path
    """A new folder for the updated model."""
    files: FileOptions = field(default_factory=FileOptions)


def read_options(arguments: Sequence[str]) -> tuple[Update, set[str]]:
    given = parse(Update, "update", arguments)
    return filled(Update, given), set(given)


def run(parsed: tuple[Update, set[str]]) -> int:
    from optim_jax.text.runs.updating import update_folder

    options, given = parsed
    folder, path, out = map(local_path, (options.run, options.train, options.out))
    classifier, new, rows = update_folder(folder, path, options.files, given, out)
    added = f", and has added {some(new)}" if new else ""
    print(f"The model has learnt {rows:,} row(s){added}. It has {len(classifier.labels):,} labels.")
    print(f"Saved in {out}. To use it: optim-jax predict {shlex.quote(str(out))}")
    return 0
