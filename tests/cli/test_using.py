"""``evaluate``, ``predict`` and ``Classifier``."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from optim_jax.text import Classifier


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
    assert out.splitlines()[-1].split() == ["new", "[red]fruit", "1"]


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
    assert out == cli("predict", trained[0], stdin=b"a spy").out
    assert "is unfinished" in err
    assert "has no trained model" in cli("predict", tmp_path).err
