"""``optim-jax evaluate``."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

from optim_jax.cli.output import print_table
from optim_jax.cli.parsing import filled, parse
from optim_jax.data.splits import read_split
from optim_jax.data.tables import FileOptions, Labelling


@dataclass(frozen=True)
class Evaluate:
    """Score a trained model: accuracy or F1, each label's precision and recall, and confusions."""

    run: tyro.conf.Positional[Path]
    """The run folder."""
    test: Path
    """The labelled file."""
    json: bool = False
    """Print everything as JSON."""
    files: FileOptions = field(default_factory=FileOptions)


def read_options(arguments: Sequence[str]) -> tuple[Evaluate, set[str]]:
    given = parse(Evaluate, "evaluate", arguments)
    return filled(Evaluate, given), set(given)


def run(parsed: tuple[Evaluate, set[str]]) -> int:
    from optim_jax.text.classifier import Classifier
    from optim_jax.text.runs.origin import origin_of
    from optim_jax.text.scoring import score

    options, given = parsed
    classifier = Classifier.load(options.run)
    origin = origin_of(options.run)
    files = origin.options_for(options.test, options.files, given)
    labelling = Labelling(classifier.model.multi_label)
    split = read_split(options.test, files, classifier.labels, labelling, origin.files)
    report = score(classifier, split.examples, split.ids)
    if options.json:
        print(json.dumps(report, indent=2))
        return 0

    def percent(value: Any) -> str:
        return "-" if value is None else f"{value:.1%}"

    size = f"{report['examples']:,} rows"
    names = ["precision", "recall"]
    if classifier.model.multi_label:
        print(f"Micro F1: {report['micro_f1']:.4f}\nMacro F1: {report['macro_f1']:.4f}")
        print(f"All labels right: {report['exact_match']:.2%} of {size}\n")
        names += ["f1", "threshold"]
    else:
        print(f"Accuracy: {report['accuracy']:.2%} of {size}\n")
    rows = [
        (label, *(percent(x[name]) for name in names), x["support"])
        for label, x in report["labels"].items()
    ]
    print_table(["label", *names, "rows"], rows, left=1)
    if confusions := report.get("confusions", [])[:10]:
        print("\nCommonest confusions:")
        print_table(["label", "predicted", "rows"], [list(x.values()) for x in confusions], left=2)
    return 0
