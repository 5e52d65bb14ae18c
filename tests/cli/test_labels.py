"""``--multi-label``, ``--class-weight`` and ``--weight-column``."""

import csv
import io
import json

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

from optim_jax.text import Classifier
from tests.commands import TOPICS, several_topics

LABELS = sorted(TOPICS)


def write(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def listed(path, texts, labels):
    return write(path, ["text", "label"], zip(texts, map(",".join, labels), strict=True))


@pytest.fixture(scope="module")
def run(cli, tiny, tmp_path_factory):
    """Its validation and test rows have some wrong labels, so that no score is perfect."""
    folder = tmp_path_factory.mktemp("several")
    texts, labels = several_topics(120, seed=1)
    labels[:15] = labels[15:30]
    held = listed(folder / "held.csv", texts, labels)
    files = ["--train", listed(folder / "train.csv", *several_topics(200)), "--valid", held]
    options = "--multi-label --epochs 12 --learning-rate 0.03 --dropout 0 --word-dropout 0 --test"
    result = cli(*tiny, *files, *options.split(), held, "--out", folder / "run")
    assert result.status == 0, result.err
    return folder / "run", result.out, texts, labels


def test_every_reported_f1_is_scikit_learns_for_the_saved_model(cli, run):
    folder, out, texts, labels = run
    guesses = Classifier.load(folder).predict(texts)
    true, said = ([[x in own for x in LABELS] for own in rows] for rows in (labels, guesses))
    summary = json.loads((folder / "summary.json").read_text())
    report = json.loads(cli("evaluate", folder, "--test", folder.parent / "held.csv", "--json").out)
    for mean in ("micro", "macro"):
        score = f1_score(true, said, average=mean)
        assert 0.85 < score < 1
        reported = summary[f"valid_{mean}_f1"], summary[f"test_{mean}_f1"], report[f"{mean}_f1"]
        assert reported == pytest.approx([score] * 3)
        assert f"Test {mean} F1: {score:.4f}" in out
    each = [report["labels"][label]["f1"] for label in LABELS]
    assert each == pytest.approx(f1_score(true, said, average=None))
    assert "Macro F1" in cli("evaluate", folder, "--test", folder.parent / "held.csv").out


def test_a_label_that_training_lacked_counts_as_missed(cli, run, tmp_path):
    folder, _, texts, labels = run
    labels = [[*own, "new"] if i % 2 else own for i, own in enumerate(labels)]
    path = listed(tmp_path / "test.csv", texts, labels)
    report = json.loads(cli("evaluate", folder, "--test", path, "--json").out)
    guesses = Classifier.load(folder).predict(texts)
    true, said = (
        [[x in own for x in [*LABELS, "new"]] for own in rows] for rows in (labels, guesses)
    )
    for mean in ("micro", "macro"):
        assert report[f"{mean}_f1"] == pytest.approx(f1_score(true, said, average=mean))
    assert report["exact_match"] == pytest.approx(accuracy_score(true, said))


def test_predict_gives_all_of_a_texts_labels_or_none(cli, run):
    stdin = b"the spy is a plum\nthe new\nmy salt\n"
    rows = [x.split("\t") for x in cli("predict", run[0], stdin=stdin).out.splitlines()]
    assert [sorted(row[::2]) for row in rows] == [["007", "[red]fruit"], [""], ["NA"]]
    ranked = cli("predict", run[0], "--top-k", 2, stdin=stdin).out
    assert [line.count("\t") for line in ranked.splitlines()] == [3, 3, 3]


def test_a_labelled_file_gets_a_probability_for_each_label(cli, run):
    folder, _, texts, _ = run
    out = cli("predict", folder, "--input", folder.parent / "held.csv").out
    rows, classifier = list(csv.DictReader(io.StringIO(out))), Classifier.load(folder)
    given = [",".join(sorted(own)) for own in classifier.predict(texts)]
    assert [row["prediction"] for row in rows] == given
    chances = [[float(row[f"probability_{label}"]) for label in LABELS] for row in rows]
    np.testing.assert_allclose(chances, classifier.probabilities(texts), atol=1e-4)


def test_without_the_option_it_is_named(refused, tiny, run):
    assert "train with --multi-label" in refused(*tiny, "--train", run[0].parent / "train.csv")


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ("--weight-column weight", 0.75),
        ("--class-weight Rare=3 usual=0,5", 0.6),
        pytest.param("--class-weight balanced usual=3", 0.25, marks=pytest.mark.slow),
        pytest.param("", 0.2, marks=pytest.mark.slow),
        pytest.param("--class-weight balanced", 0.5, marks=pytest.mark.slow),
        pytest.param("--weight-column 3 --class-weight balanced", 0.5, marks=pytest.mark.slow),
        pytest.param("--weight-column 3 --workers 2 --multi-label", 0.75, marks=pytest.mark.slow),
    ],
)
def test_a_text_that_tells_nothing_gets_the_weighted_shares(cli, tiny, tmp_path, options, share):
    rows = [("the same", "rare", 12)] * 20 + [("the same", "usual", 1)] * 80
    path = write(tmp_path / "train.csv", ["text", "label", "weight"], rows)
    plain = "--label-smoothing 0 --dropout 0 --word-dropout 0 --valid-fraction 0 --epochs 30"
    plain += " --no-calibrate"  # which would count every row once
    more = [*plain.split(), *options.split(), "--learning-rate", 0.005, "--out", tmp_path / "run"]
    status, _, err = cli(*tiny, "--train", path, *more)
    assert status == 0, err
    rare = Classifier.load(tmp_path / "run").probabilities(["the same"])[0, 0]
    assert rare == pytest.approx(share, abs=0.04)

    if "--weight-column" in options:
        path.write_text(path.read_text().replace("12", "13"))
        assert "not those of the run" in cli("train", "--out", tmp_path / "run", "--resume").err
