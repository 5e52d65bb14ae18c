"""``evaluate``, ``predict`` and ``Classifier``."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from optim_jax.data.writing import write_rows, written_header
from optim_jax.text import Classifier
from optim_jax.text.confidence.calibration import Calibration
from optim_jax.text.runs.fit import read_task
from optim_jax.text.runs.settings import Settings
from tests.commands import AS_TRAINED


def test_predict_gives_a_line_for_every_line(cli, trained):
    lines = ["my secret agent", "", "zzz qqq", "the salt\u2028is new", "a pear"]
    stdin = ("\ufeff" + "\r\n".join(lines)).encode()
    status, out, _ = cli("predict", trained[0], "--top-k", 5, stdin=stdin)
    rows = [line.split("\t") for line in out.splitlines()]
    assert (status, len(rows)) == (0, 5)
    assert [rows[i][0] for i in (0, 3, 4)] == ["007", "NA", "[red]fruit"]
    for row in rows:
        probabilities = [float(p) for p in row[1::2]]
        assert probabilities == sorted(probabilities, reverse=True)
        assert sum(probabilities) == pytest.approx(1, abs=1e-3)
    assert "line 2: this is not utf-8" in cli("predict", trained[0], stdin=b"a\ncaf\xe9\n").err


def test_only_a_line_feed_ends_a_line(cli, trained):
    out = cli("predict", trained[0], stdin=b"a\rspy\nthe\x0bsalt\r\n").out
    assert [line.split()[0] for line in out.splitlines()] == ["007", "NA"]


@pytest.mark.parametrize(
    ("encoding", "bad", "message"),
    [
        ("utf-8", b"\xe9 ", "this is not"),
        ("utf-16", b"\0\xdc", "this is not"),
        ("utf-8", b"", "over"),
    ],
)
def test_the_lines_before_a_bad_one_are_answered(cli, trained, encoding, bad, message):
    stdin = ("a spy\n" * 1000).encode(encoding) + (bad or b"x" * 1_000_001) + b"\n\0"
    status, out, err = cli("predict", trained[0], "--encoding", encoding, stdin=stdin)
    assert (status, out.count("007")) == (1, 1000)
    assert f"line 1001: {message}" in err


def test_a_model_that_gives_nan_predicts_no_label(trained):
    classifier = Classifier.load(trained[0])
    classifier.params["output"]["bias"] *= np.nan
    with pytest.raises(ValueError, match="its run had diverged"):
        classifier.predict(["a spy"])


@pytest.mark.slow
def test_predict_answers_before_its_input_ends(trained):
    command = [sys.executable, "-m", "optim_jax", "predict", trained[0]]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as p:
        for text, label in [("a spy", "007"), ("the sodium", "NA")]:
            print(text, file=p.stdin, flush=True)
            assert p.stdout.readline().split("\t")[0] == label
        assert p.communicate() == ("", "")


def test_evaluate_counts_any_right_label_and_unknown_ones_as_wrong(cli, trained, tmp_path):
    path = tmp_path / "test.tsv"
    rows = ["007\ta spy", "NA,007\tthe agent", "NA\tmy secret", "NA\tthe salt", "new\ta plum"]
    path.write_text("\n".join(rows))
    status, out, err = cli("evaluate", trained[0], "--test", path, "--json")
    report = json.loads(out)
    assert (status, report["accuracy"]) == (0, 3 / 5)
    assert "labels that training did not: 'new'" in err
    assert report["labels"]["007"] == {"precision": 2 / 3, "recall": 1.0, "support": 2}
    assert report["labels"]["NA"] == {"precision": 1.0, "recall": 0.5, "support": 2}
    assert report["confusions"][0] == {"label": "NA", "predicted": "007", "count": 1}

    out = cli("evaluate", trained[0], "--test", path).out
    assert out.startswith("Accuracy: 60.00% of 5 rows")
    assert ["new", "[red]fruit", "1"] in map(str.split, out.splitlines())


def test_from_python_in_any_number(trained):
    classifier = Classifier.load(trained[0])
    texts = ["a spy", "the salt of " * 30, "plum"] * 200
    assert classifier.predict(iter(texts)) == ["007", "NA", "[red]fruit"] * 200
    many = classifier.probabilities(texts)
    np.testing.assert_allclose(many[-3:], classifier.probabilities(texts[:3]), atol=1e-6)
    assert classifier.probabilities([]).shape == (0, 3)
    with pytest.raises(TypeError, match="list of texts"):
        classifier.predict("a spy")
    with pytest.raises(TypeError, match=r"texts\[1\] is nan"):
        classifier.predict(["a", float("nan")])


def test_an_unfinished_run_is_read_from_its_checkpoint(cli, trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    _, out, err = cli("predict", folder, stdin=b"a spy")
    raw = Classifier.load(trained[0]).changed(calibration=Calibration())
    assert out == "{}\t{:.4f}\n".format(*raw.top(["a spy"], 1)[0][0])
    assert "is unfinished" in err
    assert "has no trained model" in cli("predict", tmp_path).err


def test_the_top_labels_are_those_of_a_full_sort(trained):
    """The last two labels are made to tie, and the first of them then wins."""
    classifier = Classifier.load(trained[0])
    output = classifier.params["output"]
    output.update({name: x.at[..., 2].set(x[..., 1]) for name, x in output.items()})
    texts = ["a spy", "the salt", "", "plum"]
    chances = classifier.probabilities(texts)
    for k in (1, 2, 3, 4):
        orders = np.argsort(-chances, axis=1, kind="stable")[:, :k]
        expected = [
            [(classifier.labels[i], x[i]) for i in own]
            for x, own in zip(chances, orders, strict=True)
        ]
        assert classifier.top(texts, k) == expected


@pytest.mark.parametrize("suffix", ["csv", "json", "xlsx", "parquet"])
def test_only_earlier_answers_are_replaced_unasked(cli, trained, tmp_path, suffix):
    (source := tmp_path / "in.csv").write_text("text,prediction\na spy,old\n")
    output = tmp_path / f"out.{suffix}"
    predict = "predict", trained[0], "--input", source, "--output", output
    for header in (["text", "label"], ["text", "prediction", "probability", "checked"]):
        write_rows(output, header, [header])
        before = output.read_bytes()
        assert "add --overwrite" in cli(*predict).err
        assert output.read_bytes() == before
    assert cli(*predict, "--overwrite", "--top-k", 2).status == 0
    assert cli(*predict).status == 0
    assert written_header(output)[2:] == ["prediction (3)", "probability"]


@pytest.mark.slow
def test_later_files_are_read_as_the_training_file_was(cli, tiny, data, tmp_path):
    """The columns with the usual names are decoys, and the others were named by number."""
    rows = [line.split(",") for line in data.read_text().splitlines()[1:]]
    lines = [f"{y};{x};the new;NA\n" for x, y in rows]
    (path := tmp_path / "a.csv").write_text("".join(["Thème;Body;text;label\n", *lines]), "cp1252")
    reading = "--text-column 2 --label-column 1 --encoding cp1252".split()
    run = tmp_path / "run"
    assert cli(*tiny, *AS_TRAINED, *reading, "--train", path, "--out", run).status == 0
    (run / "run.json").unlink()  # the model itself knows

    lines = [f"the new,NA,{x},{y}\n" for x, y in rows]
    (moved := tmp_path / "b.csv").write_text("".join(["text,label,Body,Thème\n", *lines]), "utf-8")
    for test in (path, moved, data):
        assert json.loads(cli("evaluate", run, "--test", test, "--json").out)["accuracy"] > 0.95
        assert cli("predict", run, "--input", test).out.splitlines()[1].split(",")[-2] == "007"
    given = cli("evaluate", run, "--test", moved, "--text-column", "text", "--json")
    assert json.loads(given.out)["accuracy"] < 0.5
    task = read_task(Settings().changed(train=moved, init_from=run, valid_fraction=0.0))
    assert [[x.text, *x.labels] for x in task.train.examples] == rows
