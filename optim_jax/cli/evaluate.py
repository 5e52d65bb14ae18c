"""``optim-jax evaluate``."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

from optim_jax.cli.parsing import parse
from optim_jax.cli.tables import print_table
from optim_jax.data.options import FileOptions
from optim_jax.data.splits import read_split


@dataclass(frozen=True)
class Evaluate:
    """Score a trained model: accuracy, each label's precision and recall, and the confusions."""

    run: tyro.conf.Positional[Path]
    """The run folder."""
    test: Path
    """The labelled file."""
    json: bool = False
    """Print everything as JSON."""
    files: FileOptions = field(default_factory=FileOptions)


def read_options(arguments: Sequence[str]) -> Evaluate:
    return parse(Evaluate, "evaluate", arguments)


def run(options: Evaluate) -> int:
    from optim_jax.text.classifier import Classifier
    from optim_jax.text.scoring import score

    classifier = Classifier.load(options.run)
    report = score(classifier, *read_split(options.test, options.files, classifier.labels)[1:])
    if options.json:
        print(json.dumps(report, indent=2))
        return 0

    def percent(value: Any) -> str:
        return "-" if value is None else f"{value:.1%}"

    print(f"Accuracy: {report['accuracy']:.2%} of {report['examples']:,} rows\n")
    rows = [
        (label, percent(x["precision"]), percent(x["recall"]), x["support"])
        for label, x in report["labels"].items()
    ]
    print_table(["label", "precision", "recall", "rows"], rows, left=1)
    if confusions := report["confusions"][:10]:
        print("\nCommonest confusions:")
        print_table(["label", "predicted", "rows"], [list(x.values()) for x in confusions], left=2)
    return 0
