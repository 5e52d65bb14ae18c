"""Accuracy of ``optim-jax train`` under several settings, and the bytes that workers exchange.

``python -m benchmarks.recipes TRAIN --test TEST`` prints the manual's table of methods. Give other
settings as further arguments, and no ``--test``, to choose among them on the validation split.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

from optim_jax import cli

METHODS = [
    "adam",
    "adamsingle --workers 4 --learning-rate 0.008",
    *(
        f"{method} --workers 4 --period {period}"
        for method in (
            "adam --mode local --synchronous --learning-rate 0.008",
            "diloco --learning-rate 0.004",
        )
        for period in (1, 8, 64)
    ),
]
DEFAULTS = [
    f"{method} --workers {workers} --period {period} --epochs 20"
    for method in ("diloco", "eamsgd", "adam", "downpour")
    for workers, period in ((2, 2), (4, 8), (8, 4))
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("train")
    parser.add_argument("settings", nargs="*", help="such as 'adam --learning-rate 0.01'")
    parser.add_argument("--test")
    parser.add_argument("--epochs", default="10")
    parser.add_argument("--defaults", action="store_true", help="each method with no other option")
    arguments = parser.parse_intermixed_args()
    common = ["train", "--train", arguments.train, "--epochs", arguments.epochs]
    common += ["--test", arguments.test] if arguments.test else []
    print("| `--optimizer` | Validation | Test | MB exchanged |\n|---|--:|--:|--:|")
    for settings in arguments.settings or (DEFAULTS if arguments.defaults else METHODS):
        log = io.StringIO()
        with tempfile.TemporaryDirectory() as out:
            with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                status = cli.main([*common, "--out", out, "--optimizer", *settings.split()])
            if status:
                print(f"| `{settings}` | {log.getvalue().splitlines()[-1]} | | |", flush=True)
                continue
            summary = json.loads(Path(out, "summary.json").read_text())
        valid, test = (summary[f"{name}_accuracy"] for name in ("valid", "test"))
        cells = (
            f"{valid:.1%}",
            f"{test:.1%}" if test else "",
            f"{summary['bytes_exchanged'] / 1e6:,.0f}",
        )
        print(f"| `{settings}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
