"""Calibration, declining, updates and the report, together with the rest of the command."""

import base64
import csv
import io
import json
import os
import re
import shutil
import signal
from html.parser import HTMLParser

import numpy as np
import pytest

from optim_jax.text import Classifier, TextClassifier
from optim_jax.text.confidence.calibration import Calibration
from tests.cli.test_labels import write
from tests.commands import AS_TRAINED, FILLERS, TOPICS, at_batch, contents, several_topics
from tests.helpers import assert_close
from tests.test_formats import FIXTURES, assert_predicts_as, resume

SMALL = {"projection": 8, "filters": 16, "hidden": 16, "batch_size": 8, "learning_rate": 0.02}


def rows_of(topics, count, seed=0, wrong=0.0, extra=0):
    """That share of the labels is ``wrong``. Each text has ``extra`` words that tell nothing."""
    rng, rows = np.random.default_rng(seed), []
    for label in rng.choice(list(topics), count).tolist():
        words = [rng.choice(topics[label].split()), *rng.choice(FILLERS, rng.integers(2, 7))]
        words += [f"w{x}" for x in rng.integers(0, 300, extra)]
        if rng.random() < wrong:
            label = str(rng.choice([x for x in topics if x != label]))
        rows.append((" ".join(rng.permutation(words)), label))
    return rows


def file_of(path, rows):
    return write(path, ["text", "label"], rows)


@pytest.mark.slow
def test_a_model_that_learns_noise_by_heart_is_calibrated_on_rows_that_it_did_not_see():
    train, test = (rows_of(TOPICS, n, n, wrong=0.3, extra=4) for n in (1500, 3000))
    options = SMALL | {"embedding": 16, "dropout": 0, "word_dropout": 0, "label_smoothing": 0}
    options |= {"learning_rate": 0.005}
    ours, raw = (
        TextClassifier(**options, calibrate=x).fit(*zip(*train, strict=True)) for x in (True, False)
    )
    assert_close(ours.classifier_.params, raw.classifier_.params, 0)
    after, before = (x.evaluate(*zip(*test, strict=True)) for x in (ours, raw))
    assert after["accuracy"] == before["accuracy"]
    assert after["calibration_error"] < 0.08 < 0.25 < before["calibration_error"]
    assert after["coverage"][5]["decline"] == 0.2
    assert after["coverage"][5]["coverage"] == pytest.approx(0.8, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["--vectors", "--init-from"])
def test_a_run_that_is_stopped_in_its_twin_resumes_to_the_same_end(
    cli, tiny, trained, tmp_path, start
):
    source = shutil.copytree(trained[0], tmp_path / "source")
    (source / "vectors").write_text(
        "".join(f"{x} {'0.5 ' * 7}{i}\n" for i, x in enumerate(FILLERS))
    )
    rows = file_of(tmp_path / "new.csv", rows_of(TOPICS, 120, wrong=0.2, extra=1))
    given = start, source / "vectors" if start == "--vectors" else source
    options = [*tiny, *AS_TRAINED, "--train", rows, *given, "--valid-fraction", 0, "--out"]
    assert "training a twin" in cli(*options, tmp_path / "whole").err
    with at_batch(8 * 15 + 20, lambda _: os.kill(os.getpid(), signal.SIGTERM)):
        status, _, err = cli(*options, tmp_path / "run")
    assert (status, err.count("training a twin"), "To go on" in err) == (143, 1, True)
    shutil.rmtree(source)
    assert cli("train", "--out", tmp_path / "run", "--resume").status == 0
    ours, theirs = (Classifier.load(tmp_path / name) for name in ("run", "whole"))
    assert ours.calibration == theirs.calibration != Calibration()
    assert_close(ours.arrays(), theirs.arrays(), 0)


@pytest.mark.slow
def test_a_stored_run_is_calibrated_only_on_request(cli, tmp_path):
    stored = FIXTURES / "format-5/run"
    assert "--resume --calibrate" in cli("predict", stored, "--decline", 0.1).err
    assert (
        "--resume"
        in cli("update", stored, "--train", stored / "../train.tsv", "--out", tmp_path).err
    )
    folder = resume(stored, tmp_path, "--resume")
    assert_predicts_as(stored, folder, 1e-5)
    assert cli("train", "--out", folder, "--resume", "--calibrate").status == 0
    assert cli("predict", folder, "--decline", 0.1, stdin=b"\n").out == "(declined)\n"


def test_empty_and_foreign_texts_are_declined_first(cli, trained, tmp_path):
    texts = ["the spy is a", "", "Wo ist der spy bitte?", "?!", "我的卡", "my new plum"]
    stdin = "\n".join(texts).encode()
    answers = ["007", *["(declined)"] * 4, "[red]fruit"]
    for aim in ["--decline", "1%"], ["--decline", "0,01"], ["--accuracy", 0.9]:
        lines = cli("predict", trained[0], *aim, stdin=stdin).out.splitlines()
        assert [line.split("\t")[0] for line in lines] == answers
    assert "(declined)" not in cli("predict", trained[0], stdin=stdin).out

    path = write(tmp_path / "in.csv", ["id", "text"], enumerate(texts))
    for _ in range(2):  # the second replaces the first's answers
        options = "--input", path, "--output", tmp_path / "out.csv", "--decline", 0.01
        assert cli("predict", trained[0], *options).status == 0
    rows = csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig")))
    pairs = [(row["declined"].lower(), row["prediction"]) for row in rows]
    assert pairs == [("false", "007"), *[("true", "")] * 4, ("false", "[red]fruit")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--decline 5", "such as 0.05 or 5%"),
        ("--decline nan", "such as 0.05 or 5%"),
        ("--decline 0.1 --accuracy 0.9", "not both"),
        ("--accuracy 99.99%", "an accuracy of at most 9"),
    ],
)
def test_an_aim_that_cannot_be_met_is_named(refused, trained, options, message):
    assert message in refused("predict", trained[0], *options.split())


def test_an_update_adds_a_label_of_new_words_and_keeps_the_rest(cli, data, tmp_path):
    run, sizes = tmp_path / "run", "--filters 200 --hidden 200 --batch-size 8".split()
    assert cli("train", "--train", data, *sizes, "--out", run).status == 0
    topic = {"birds": "crow owl wren"}
    rows = [*rows_of(topic, 20), ("the new mole", "na"), ("a mole is", "NA")]
    before, new = contents(run), file_of(tmp_path / "new.csv", rows)
    result = cli("update", run, "--train", new, "--out", tmp_path / "more")
    assert "has added 'birds'. It has 4 labels" in result.out
    assert contents(run) == before
    texts, labels = zip(*rows_of(TOPICS | topic, 200, seed=1), strict=True)
    classifier = Classifier.load(tmp_path / "more")
    right = np.array(classifier.predict(texts)) == labels
    is_new = np.array(labels) == "birds"
    assert (right[~is_new].mean(), right[is_new].mean() > 0.9) == (1, True)
    before, after = (x.percentiles(texts)[is_new] for x in (Classifier.load(run), classifier))
    assert (before.max(), after.max() > 0.1) == (0, True)
    assert "is in use" in cli("update", run, "--train", new, "--out", tmp_path / "more").err


@pytest.mark.slow
def test_an_update_that_cannot_be_learnt_says_so(cli, trained, tmp_path):
    rows = [(text, "other") for text, _ in rows_of(TOPICS, 10)]
    options = "--train", file_of(tmp_path / "new.csv", rows), "--out", tmp_path / "more"
    assert "To train all layers, use --init-from" in cli("update", trained[0], *options).err


@pytest.mark.slow
def test_an_updated_model_is_updated_again_exported_and_trained_on(cli, tiny, bert, tmp_path):
    two = dict(list(TOPICS.items())[:2])
    first = file_of(tmp_path / "first.csv", rows_of(two, 100))
    third = file_of(tmp_path / "third.csv", rows_of({"[red]fruit": "apple pear plum"}, 20))
    test = file_of(tmp_path / "test.csv", rows_of(TOPICS, 150, seed=1))
    a, b, c, d = (tmp_path / name for name in "abcd")
    commands = [
        [*tiny, "--train", first, "--encoder", bert, "--learning-rate", 0.005, "--out", a],
        ["update", a, "--train", third, "--out", b],
        ["update", b, "--train", third, "--out", c],
        ["export", c, "--out", tmp_path / "exported", "--decline", 0.1],
        ["train", "--init-from", c, "--train", third, "--out", d],
    ]
    results = [cli(*command) for command in commands]
    assert [x.status for x in results] == [0] * 5, results
    assert "earlier rows are trained on too" in results[-1].err
    for folder in c, d:
        report = json.loads(cli("evaluate", folder, "--test", test, "--json").out)
        assert min(x["recall"] for x in report["labels"].values()) > 0.8


@pytest.mark.slow
def test_the_estimator_updates_several_labels_and_keeps_their_types(tmp_path):
    texts, labels = several_topics(300)
    numbers = [[{"007": 10, "NA": 2, "[red]fruit": 30}[x] for x in own] for own in labels]
    estimator = TextClassifier(filters=200, hidden=200, batch_size=8, epochs=10).fit(texts, numbers)
    new = [text for text, _ in rows_of({"birds": "crow owl wren"}, 30)]
    estimator.update(new, [[5]] * 30).save(tmp_path)
    loaded = TextClassifier.load(tmp_path)
    assert loaded.classes_.tolist() == [2, 5, 10, 30]
    assert loaded.score(texts, numbers) > 0.97
    assert loaded.predict(["the owl is new", "a spy is new"]) == [[5], [10]]
    assert loaded.predict(["", "a spy is new"], decline=0.01) == [None, [10]]


@pytest.mark.slow
@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_word_past_the_encoders_limit_decides_the_label(bert, fine_tune):
    def long(count, seed):
        texts, labels = zip(*rows_of(TOPICS, count, seed), strict=True)
        return [f"{'the new a is ' * (10 + i % 15)}{x}" for i, x in enumerate(texts)], labels

    options = SMALL | {"encoder": str(bert), "members": 1, "calibrate": False, "dropout": 0}
    options |= {"projection": 32, "filters": 32, "learning_rate": 0.005, "word_dropout": 0}
    estimator = TextClassifier(**options, fine_tune=fine_tune, epochs=10).fit(*long(300, 0))
    assert estimator.score(*long(60, 1)) > 0.9


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_keeps_users_text_as_text_and_needs_no_network(cli, trained, tmp_path):
    text, label = '</td><script>alert("a spy")</script> &amp; <!-- a spy', "<a href=//x>$\\frac$"
    test = file_of(tmp_path / "<b>.csv", [*rows_of(TOPICS, 30), (text, "NA"), ("a plum", label)])
    for _ in range(2):
        result = cli("evaluate", trained[0], "--test", test, "--report", tmp_path / "r.html")
        assert "Accuracy against coverage" in result.out
    page = Page(tmp_path / "r.html")
    assert {text, label, str(test)} <= set(page.texts)
    assert not page.tags & {"script", "a", "b", "link"}
    (source,) = (value for name, value in page.attributes if name in ("src", "href"))
    assert base64.b64decode(source.removeprefix("data:image/png;base64,"))[1:4] == b"PNG"
    assert re.search(r"rows of\s+\S+train.csv", " ".join(page.texts))

    before = test.read_bytes()
    assert (
        "other than an earlier report"
        in cli("evaluate", trained[0], "--test", test, "--report", test).err
    )
    assert test.read_bytes() == before


@pytest.mark.parametrize("multi_label", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_mislabelled_rows_come_first_with_their_lines_and_true_labels(
    cli, tiny, tmp_path, multi_label
):
    rows = rows_of(TOPICS, 120)
    true = {i + 2: rows[i][1] for i in (5, 50, 100)}
    for line, label in true.items():
        rows[line - 2] = rows[line - 2][0], next(x for x in TOPICS if x != label)
    path = file_of(tmp_path / "train.csv", rows)
    options = ["--train", path, "--valid-fraction", 0, *["--multi-label"] * multi_label]
    assert cli(*tiny, *AS_TRAINED, *options, "--out", tmp_path / "run").status == 0
    report = json.loads(
        cli("evaluate", tmp_path / "run", "--test", path, "--train", path, "--json").out
    )
    found = {x["line"]: x["suggested"] for x in report["mislabelled"]}
    assert len(found) == 10
    assert all(rows[line - 2][1] not in found[line] or found[line][1:] for line in true)
    assert multi_label or dict(list(found.items())[:3]) == {k: [x] for k, x in true.items()}
