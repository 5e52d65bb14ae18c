"""``optim-jax evaluate``."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from optim_jax._files import local_path
from optim_jax.cli.output import print_table, shortened
from optim_jax.cli.parsing import filled, parse
from optim_jax.cli.using import read_for
from optim_jax.data.tables import FileOptions
from optim_jax.errors import log


@dataclass(frozen=True)
class Evaluate:
    """Score a trained model: accuracy or F1, calibration, coverage, each label, and confusions."""

    run: tyro.conf.Positional[Path]
    """The run folder."""
    test: Path
    """The labelled file."""
    json: bool = False
    """Print everything as JSON."""
    report: Path | None = None
    """Write an HTML page with the mistakes, the curves and the doubtful training rows."""
    train: Path | None = None
    """Look for mislabelled rows in this file. --report takes the run's own, if it is there."""
    files: FileOptions = field(default_factory=FileOptions)


def read_options(arguments: Sequence[str]) -> tuple[Evaluate, set[str]]:
    given = parse(Evaluate, "evaluate", arguments)
    return filled(Evaluate, given), set(given)


def run(parsed: tuple[Evaluate, set[str]]) -> int:
    from optim_jax.text.classifier import Classifier
    from optim_jax.text.report import evaluated, percent
    from optim_jax.text.runs.origin import origin_of
    from optim_jax.text.runs.trained_rows import rows_of

    options, given = parsed
    classifier = Classifier.load(options.run)
    origin = origin_of(options.run)
    test = read_for(classifier, origin, options.test, options.files, given)
    page = options.report and local_path(options.report)
    train = None
    if options.train:
        train = read_for(classifier, origin, options.train, options.files, given)
    elif page:
        train = rows_of(origin, classifier, "train")
    report = evaluated(classifier, test, train, page)
    if page:
        log.info("wrote the report to %s", page)
    if options.json:
        print(json.dumps(report, indent=2))
        return 0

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
    print(f"\nExpected calibration error: {report['calibration_error']:.4f}")
    print("\nAccuracy against coverage:")
    points = [list(map(percent, point.values())) for point in report["coverage"]]
    print_table(["--decline", "answered", "accuracy"], points, left=0)
    if doubtful := report.get("mislabelled", [])[:10]:
        print("\nTraining rows that may be mislabelled:")
        cells = [
            (", ".join(x["labels"]), ", ".join(x["suggested"]), shortened(x["text"]), x["line"])
            for x in doubtful
        ]
        print_table(["label", "suggested", "text", "line"], cells, left=3)
    return 0
