"""``optim-jax export``."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from optim_jax._files import local_path
from optim_jax.cli.parsing import filled, parse
from optim_jax.cli.using import Declining, read_for
from optim_jax.data.tables import FileOptions


@dataclass(frozen=True)
class Export:
    """Write a model as model.onnx, tokenizer.json and labels.json, which are served without JAX.

    Nothing is written unless the export gives the model's own answers.
    """

    run: tyro.conf.Positional[Path]
    """The run folder."""
    out: Path
    """The folder for the three files."""
    int8: bool = False
    """Store the weights in 8 bits, and report what that costs on --test."""
    test: Path | None = None
    """A labelled file to check on too. For --int8, the run's own test or validation rows serve."""
    declining: Declining = field(default_factory=Declining)
    files: FileOptions = field(default_factory=FileOptions)


def read_options(arguments: Sequence[str]) -> tuple[Export, set[str]]:
    given = parse(Export, "export", arguments)
    return filled(Export, given), set(given)


def run(parsed: tuple[Export, set[str]]) -> int:
    from optim_jax.text.classifier import Classifier
    from optim_jax.text.export.folder import FILES, export
    from optim_jax.text.report import TITLES
    from optim_jax.text.runs.origin import origin_of
    from optim_jax.text.runs.trained_rows import unseen_rows

    options, given = parsed
    classifier = options.declining.applied(Classifier.load(options.run))
    origin = origin_of(options.run)
    test = None
    if options.test:
        test = read_for(classifier, origin, options.test, options.files, given)
    elif options.int8:
        test = unseen_rows(local_path(options.run), origin, classifier)
    figures = export(classifier, local_path(options.out), options.int8, test)
    print(
        f"In float32 it gives the run's probabilities to {figures['difference']:.0e} on "
        f"{figures['texts']:,} texts."
    )
    for name, value in figures.get("float32", {}).items():
        assert test is not None
        line = f"{TITLES[name]} on {len(test.examples):,} rows of {test.source}: {value:.2%}"
        if options.int8:
            narrow = figures["int8"][name]
            line += f" in float32, {narrow:.2%} in 8 bits ({100 * (narrow - value):+.2f} points)"
        print(line)
    print(
        f"Wrote {', '.join(FILES)} to {options.out}. The model has {figures['bytes'] / 1e6:.1f} MB."
    )
    return 0
