"""The presets' accuracy and time beside TF-IDF with a linear SVM, and fastText.

The baselines need ``pip install scikit-learn fasttext``. Their settings are chosen on a tenth of
the training rows; then each is fitted on all of them, and only that fit is timed and tested.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from optim_jax.data.examples import Example
from optim_jax.runs.fit import read_task
from optim_jax.runs.settings import Settings
from optim_jax.runs.task import Task
from optim_jax.text.vocabulary import tokenize

Rows = list[Example]


def svm(train: Rows, test: Rows, seed: int, *, C: float, longest: int) -> float:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]")
    letters = TfidfVectorizer(analyzer="char", ngram_range=(2, longest), sublinear_tf=True)
    model = make_pipeline(make_union(words, letters), LinearSVC(C=C, random_state=seed))
    model.fit([x.text for x in train], [x.labels[0] for x in train])
    return model.score([x.text for x in test], [x.labels[0] for x in test])


def fast_text(train: Rows, test: Rows, seed: int, **settings: float) -> float:
    import random

    import fasttext

    ids = {label: i for i, label in enumerate({x.labels[0]: None for x in train + test})}
    shuffled = random.Random(seed).sample(train, len(train))  # fastText reads in the file's order
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in (("train", shuffled), ("test", test)):
            lines = (f"__label__{ids[x.labels[0]]} {' '.join(tokenize(x.text))}\n" for x in rows)
            Path(folder, name).write_text("".join(lines), "utf-8")
        fixed = {"thread": os.cpu_count(), "seed": seed, "verbose": 0, "bucket": 200_000, "minn": 3}
        model = fasttext.train_supervised(f"{folder}/train", **fixed, **settings)
        return model.test(f"{folder}/test")[1]


BASELINES: dict[str, tuple[Callable[..., float], dict[str, list[float]]]] = {
    "svm": (svm, {"C": [0.5, 1, 2], "longest": [4, 5]}),
    "fasttext": (
        fast_text,
        {"epoch": [25, 100], "lr": [0.5, 1.5], "wordNgrams": [2, 3], "maxn": [0, 5]},
    ),
}


def baseline(name: str, task: Task, seeds: int) -> Iterator[tuple[float, float]]:
    fit, grid = BASELINES[name]
    train, valid, test = task.train.examples, task.valid.examples, task.test.examples
    choices = [dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values())]
    scores = [fit(train, valid, 0, **choice) for choice in choices]
    chosen = choices[scores.index(max(scores))]
    print(f"{name}: {chosen}, {max(scores):.1%} on validation", file=sys.stderr)
    for seed in range(seeds):
        began = time.perf_counter()
        yield fit(train + valid, test, seed, **chosen), time.perf_counter() - began


def ours(name: str, train: Path, test: Path, seeds: int) -> Iterator[tuple[float, float]]:
    """The whole command, from launch to exit, with an empty compilation cache."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-m", "optim_jax", "train", "--train", train, "--test", test]
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as out:
            options = ["--preset", name, "--seed", str(seed), "--out", out]
            began = time.perf_counter()
            subprocess.run([*command, *options], env=environment, check=True, capture_output=True)
            seconds = time.perf_counter() - began
            yield json.loads(Path(out, "summary.json").read_text())["test_accuracy"], seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("names", nargs="*", default=["best", "default", *BASELINES])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    files, seeds = (arguments.train, arguments.test), arguments.seeds
    task = read_task(Settings().changed(train=files[0], test=files[1]))
    print("| Classifier | Test accuracy | Each seed | Seconds |\n|---|--:|--:|--:|")
    for name in arguments.names:
        runs = baseline(name, task, seeds) if name in BASELINES else ours(name, *files, seeds)
        scores, seconds = zip(*runs, strict=True)
        each = ", ".join(f"{100 * x:.2f}" for x in scores)
        times = f"{min(seconds):.0f} to {max(seconds):.0f}"
        print(f"| {name} | {statistics.fmean(scores):.2%} | {each} | {times} |", flush=True)


if __name__ == "__main__":
    main()
