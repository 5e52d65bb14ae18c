"""The classifier's calibration, what it declines, and what adding a label costs.

Run ``python -m benchmarks.confidence train.csv test.csv [NAME ...]``, with the names of
``benchmarks.accuracy``. Twenty labels, drawn by the seed, play the unknown and the new ones.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from itertools import compress
from pathlib import Path

import numpy as np

from benchmarks.accuracy import OURS, Rows, drawn
from optim_jax.data.labels import label_ids
from optim_jax.data.reading import read_examples
from optim_jax.data.tables import FileOptions
from optim_jax.text import Classifier
from optim_jax.text.confidence.calibration import Calibration
from optim_jax.text.runs.updating import updated
from optim_jax.text.scoring import score

ROWS = 20
LEFT_OUT = 20
SHARE = 0.05


def timed(folder: Path, rows: Rows, *arguments: object) -> tuple[Classifier, float, Path]:
    """The model that a command makes from these rows, its time from launch to exit, its folder."""
    out = Path(tempfile.mkdtemp(dir=folder))
    with (path := out.with_suffix(".csv")).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((x.text, x.labels[0]) for x in rows)])
    line = [sys.executable, "-m", "optim_jax", *map(str, arguments), "--train", path, "--out", out]
    began = time.perf_counter()
    subprocess.run(line, check=True, capture_output=True)
    seconds = time.perf_counter() - began
    return Classifier.load(out), seconds, out


def calibration(classifier: Classifier, test: Rows) -> str:
    ids = label_ids("test", test, classifier.labels)
    raw = score(classifier.changed(calibration=Calibration()), test, ids)
    ours = score(classifier, test, ids)
    errors = f"{raw['calibration_error']:.3f} to {ours['calibration_error']:.3f}"
    return f"accuracy {ours['accuracy']:.2%}, calibration error from {errors}"


def declining(classifier: Classifier, test: Rows) -> str:
    """The threshold on the top probability is given the advantage of the same share of the test."""
    texts = [x.text for x in test]
    is_known = np.isin([x.labels[0] for x in test], classifier.labels)
    declined = classifier.percentiles(texts) < SHARE
    share = declined[is_known].mean()
    found = [f"declines {share:.1%} of the known and {declined[~is_known].mean():.1%} of the rest"]
    raw = classifier.changed(calibration=Calibration())
    for name, model in ("calibrated", classifier), ("raw", raw):
        top = model.probabilities(texts).max(1)
        below = top < np.quantile(top[is_known], share)
        found.append(f"the {name} top probability {below[~is_known].mean():.1%}")
    return ", ".join(found)


def adding(before: Classifier, scratch: Classifier, new: Rows, test: Rows) -> str:
    """Add each new label alone. ``scratch`` was trained on all of them, with the same rows."""
    true = np.array([x.labels[0] for x in test])
    texts = [x.text for x in test]
    is_old = np.isin(true, before.labels)
    right, anew = (model.predict(texts) == true for model in (before, scratch))
    losses = []
    recalls = []
    declined = []
    for label in sorted({x.labels[0] for x in new}):
        rows = [x for x in new if x.labels[0] == label]
        after = updated(before, "new", rows, sorted([*before.labels, label]))
        now = after.predict(texts) == true
        losses.append(100 * (right[is_old].mean() - now[is_old].mean()))
        recalls.append((now[true == label].mean(), anew[true == label].mean()))
        declined += list(after.percentiles(compress(texts, true == label)) < SHARE)
    ours, theirs = np.array(recalls).T
    return (
        f"old labels lose {np.mean(losses):.2f} points, at most {max(losses):.2f}; the new one has "
        f"{ours.mean():.1%} against {theirs.mean():.1%} from scratch, and is over 5 points "
        f"behind for {(ours < theirs - 0.0501).sum()} of {len(ours)}; "
        f"{np.mean(declined):.1%} of its rows are declined"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.confidence", description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("names", nargs="*", default=["default", "encoder"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train, test = (read_examples(path, FileOptions()) for path in (arguments.train, arguments.test))
    out = random.Random(arguments.seed).sample(sorted({x.labels for x in train}), LEFT_OUT)
    known = [x for x in train if x.labels not in out]
    new = drawn([x for x in train if x.labels in out], ROWS, arguments.seed)
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        for name in arguments.names:
            options = ["train", *OURS[name], "--seed", arguments.seed]
            few = drawn(train, ROWS, arguments.seed)
            for title, rows in ("all rows", train), (f"{ROWS} rows a label", few):
                model, seconds, _ = timed(folder, rows, *options)
                print(f"{name}, {title}, {seconds:.0f} s: {calibration(model, test)}", flush=True)
            model, _, run = timed(folder, known, *options)
            print(f"{name}: {declining(model, test)}", flush=True)
            scratch = timed(folder, known + new, *options, "--no-calibrate")[0]
            seconds = timed(folder, new[:ROWS], "update", run)[1]
            print(f"{name}, {seconds:.0f} s: {adding(model, scratch, new, test)}", flush=True)


if __name__ == "__main__":
    main()
