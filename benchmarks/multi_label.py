"""The F1 of ``--multi-label``, beside TF-IDF with a logistic regression for each label.

The baseline needs ``pip install scikit-learn``. Its penalty and its thresholds are chosen on the
validation file, once for each of two usual rules: one threshold for all, and each label's own.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.accuracy import OURS, command, tf_idf
from optim_jax.text.runs.fit import read_task
from optim_jax.text.runs.settings import Settings
from optim_jax.text.runs.task import Task
from optim_jax.text.thresholds import flags_of

THRESHOLDS = np.arange(1, 100) / 100
Result = tuple[str, float, float, float]  # a name, the micro and the macro F1, and the seconds


def f1_of(flags: np.ndarray, said: np.ndarray, axis: int | None) -> np.ndarray:
    return 2 * (flags & said).sum(axis) / np.maximum(flags.sum(axis) + said.sum(axis), 1)


def linear(task: Task) -> Iterator[Result]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score
    from sklearn.multiclass import OneVsRestClassifier

    splits, began = (task.train, task.valid, task.test), time.perf_counter()
    texts = [[example.text for example in split.examples] for split in splits]
    features = tf_idf(longest=5).fit(texts[0])
    x, preparing = [features.transform(own) for own in texts], time.perf_counter() - began
    y = [flags_of(split.ids, len(task.classifier.labels)) for split in splits]
    found: dict[str, list[tuple[float, Result]]] = {}
    for penalty in (1, 3, 10):
        began = time.perf_counter()
        one = LogisticRegression(C=penalty, solver="liblinear", dual=True, random_state=0)
        model = OneVsRestClassifier(one).fit(x[0], y[0])
        valid, test = model.predict_proba(x[1]), model.predict_proba(x[2])
        seconds = preparing + time.perf_counter() - began
        for name, axis in ("linear, one threshold", None), ("linear, each label's threshold", 0):
            curve = np.array([f1_of(y[1], valid >= least, axis) for least in THRESHOLDS])
            said = test >= THRESHOLDS[curve.argmax(0)]
            scores = (f1_score(y[2], said, average=mean) for mean in ("micro", "macro"))
            result = f"{name}, C = {penalty}", *scores, seconds
            found.setdefault(name, []).append((curve.max(0).mean(), result))
    yield from (max(own)[1] for own in found.values())


def ours(name: str, task: Task, seeds: int) -> Iterator[Result]:
    files = "--train", task.train.source, "--valid", task.valid.source, "--test", task.test.source
    runs = [command(*OURS[name], "--multi-label", *files, "--seed", seed) for seed in range(seeds)]
    figures = ((x["test_micro_f1"], x["test_macro_f1"], seconds) for x, seconds in runs)
    yield name, *map(statistics.fmean, zip(*figures, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.multi_label", description=__doc__)
    for name in ("train", "valid", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*", default=["encoder", "default", "linear"])
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    files = {name: getattr(arguments, name) for name in ("train", "valid", "test")}
    task = read_task(Settings().changed(**files, multi_label=True))
    print("| Classifier | Micro F1 | Macro F1 | Seconds |\n|---|--:|--:|--:|")
    for name in arguments.names:
        for row in linear(task) if name == "linear" else ours(name, task, arguments.seeds):
            print("| {} | {:.3f} | {:.3f} | {:.0f} |".format(*row), flush=True)


if __name__ == "__main__":
    main()
