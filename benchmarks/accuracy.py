"""Our classifiers' accuracy and time, beside an SVM, fastText and a regression on an encoder.

The baselines need ``pip install scikit-learn fasttext``. Their settings are chosen on a tenth of
the training rows; then each is fitted on all of them, and only that fit is timed and tested.
With ``--rows``, each seed draws that many rows of each label from the other nine tenths.
"""

import argparse
import csv
import functools
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from optim_jax.data.examples import Example
from optim_jax.text.encoder import load_encoder
from optim_jax.text.runs.fit import read_task
from optim_jax.text.runs.settings import Settings
from optim_jax.text.runs.task import Task
from optim_jax.text.vocabulary import tokenize

Rows = list[Example]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
OURS = {
    "encoder": ["--encoder", ENCODER],
    "fine-tuned": ["--encoder", ENCODER, "--fine-tune"],
    "e5": ["--encoder", "intfloat/e5-small-v2"],
    "multilingual": ["--encoder", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"],
    "best": ["--preset", "best"],
    "default": [],
}


def tf_idf(longest: int) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]")
    letters = TfidfVectorizer(analyzer="char", ngram_range=(2, longest), sublinear_tf=True)
    return make_union(words, letters)


def svm(train: Rows, test: Rows, seed: int, *, C: float, longest: int) -> float:
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    model = make_pipeline(tf_idf(longest), LinearSVC(C=C, random_state=seed))
    model.fit([x.text for x in train], [x.labels[0] for x in train])
    return model.score([x.text for x in test], [x.labels[0] for x in test])


@functools.cache
def mean_vectors(texts: tuple[str, ...]) -> np.ndarray:
    """The sentence embeddings that the encoder was trained to give: of length 1."""
    encoder = load_encoder(ENCODER)
    corpus = encoder.tokenize(texts, encoder.window)
    means = {row: x.mean(0) for row, x in encoder.vectors(corpus)}
    return np.stack([means[row] / np.linalg.norm(means[row]) for row in range(len(texts))])


def regression(train: Rows, test: Rows, seed: int, *, C: float) -> float:
    from sklearn.linear_model import LogisticRegression

    known, unseen = (mean_vectors(tuple(x.text for x in rows)) for rows in (train, test))
    model = LogisticRegression(C=C, max_iter=1000).fit(known, [x.labels[0] for x in train])
    return model.score(unseen, [x.labels[0] for x in test])


def fast_text(train: Rows, test: Rows, seed: int, **settings: float) -> float:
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
    "regression": (regression, {"C": [3, 10, 30, 100, 300, 1000]}),
    "svm": (svm, {"C": [0.5, 1, 2], "longest": [4, 5]}),
    "fasttext": (
        fast_text,
        {"epoch": [25, 100], "lr": [0.5, 1.5], "wordNgrams": [2, 3], "maxn": [0, 5]},
    ),
}


def drawn(examples: Rows, rows: int, seed: int) -> Rows:
    """That many ``rows`` of each label."""
    by_label = defaultdict(list)
    for example in random.Random(seed).sample(examples, len(examples)):
        by_label[example.labels].append(example)
    return [example for own in by_label.values() for example in own[:rows]]


def baseline(name: str, task: Task, seed: int, rows: int | None) -> tuple[float, float]:
    train, valid, test = task.train.examples, task.valid.examples, task.test.examples
    chosen, used = (
        best_settings(name, task, rows),
        drawn(train, rows, seed) if rows else train + valid,
    )
    mean_vectors.cache_clear()  # so that the time includes the encoding
    began = time.perf_counter()
    return BASELINES[name][0](used, test, seed, **chosen), time.perf_counter() - began


@functools.cache
def best_settings(name: str, task: Task, rows: int | None) -> dict[str, float]:
    (fit, grid), train = BASELINES[name], task.train.examples
    train = drawn(train, rows, 0) if rows else train
    choices = [dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values())]
    scores = [fit(train, task.valid.examples, 0, **choice) for choice in choices]
    chosen = choices[scores.index(max(scores))]
    print(f"{name}: {chosen}, {max(scores):.1%} on validation", file=sys.stderr)
    return chosen


def command(*options: object) -> tuple[dict[str, Any], float]:
    """The summary and the time of a whole run, from launch to exit, with no compilation cache."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with tempfile.TemporaryDirectory() as out:
        line = [sys.executable, "-m", "optim_jax", "train", *map(str, options), "--out", out]
        began = time.perf_counter()
        subprocess.run(line, env=environment, check=True, capture_output=True)
        return json.loads(Path(out, "summary.json").read_text()), time.perf_counter() - began


def ours(name: str, task: Task, seed: int, rows: int | None) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        options = [*OURS[name], "--no-calibrate", "--seed", seed, "--test", task.test.source]
        if rows:
            with (path := Path(folder, "train.csv")).open(
                "w", encoding="utf-8", newline=""
            ) as file:
                few = ((x.text, x.labels[0]) for x in drawn(task.train.examples, rows, seed))
                csv.writer(file).writerows([("text", "label"), *few])
        train = [path, "--valid-fraction", 0] if rows else [task.train.source]
        summary, seconds = command(*options, "--train", *train)
    return summary["test_accuracy"], seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("names", nargs="*", default=[*OURS, *BASELINES])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, help="train on this many rows of each label")
    arguments = parser.parse_args()
    task = read_task(Settings().changed(train=arguments.train, test=arguments.test))
    print("| Classifier | Test accuracy | Each seed | Seconds |\n|---|--:|--:|--:|")
    for name in arguments.names:
        run = baseline if name in BASELINES else ours
        runs = (run(name, task, seed, arguments.rows) for seed in range(arguments.seeds))
        scores, seconds = zip(*runs, strict=True)
        each = ", ".join(f"{100 * x:.2f}" for x in scores)
        times = f"{min(seconds):.0f} to {max(seconds):.0f}"
        print(f"| {name} | {statistics.fmean(scores):.2%} | {each} | {times} |", flush=True)


if __name__ == "__main__":
    main()
