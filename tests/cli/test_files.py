"""The commands on the files that people have."""

import csv
import gzip
import io
import json
from unittest import mock

import jax
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from optim_jax.data.tables import Labelling
from optim_jax.text import Classifier
from optim_jax.text.runs.fit import read_task
from optim_jax.text.runs.settings import Settings
from tests.commands import TOPICS
from tests.data.files import folder, parquet, workbook


@pytest.fixture
def rows(data):
    with data.open(newline="") as file:
        return list(csv.reader(file))[1:]


def test_each_kind_of_file_gives_a_run_the_examples_of_the_clean_one(data, rows, tmp_path):
    texts, labels = zip(*rows, strict=True)
    halves = [(*text.split(" ", 1), label) for text, label in rows]
    written = {
        "rows.csv.gz": gzip.compress(data.read_bytes()),
        "rows.json": json.dumps([{"text": x, "label": y} for x, y in rows], indent=2),
        "rows.txt": "".join(f"{label} {text}\n" for text, label in rows),
    }
    sheet = workbook(tmp_path / "rows.xlsx", data=[("a", "b", "label"), *halves])
    sources = [
        *({"train": folder(tmp_path, written) / name} for name in written),
        {"train": folder(tmp_path / "all", {f"{y}/{i}.txt": x for i, (x, y) in enumerate(rows)})},
        {"train": parquet(tmp_path / "rows.parquet", text=texts, label=labels)},
        {"train": sheet, "text_column": "a,b"},
    ]
    clean = read_task(Settings().changed(train=data))
    for source in sources:
        task = read_task(Settings().changed(**source))
        assert task.fingerprint == clean.fingerprint
        assert task.classifier.describe() == clean.classifier.describe()


@pytest.mark.slow
def test_a_sheet_trains_the_model_of_the_clean_file(cli, trained, tiny, rows, tmp_path):
    halves = [(*text.split(" ", 1), label) for text, label in rows]
    sheet = workbook(tmp_path / "rows.xlsx", data=[("a", "b", "label"), *halves])
    options = "--epochs 8 --learning-rate 0.03 --width 5 --text-column a,b".split()
    out = tmp_path / "run"
    assert cli(*tiny, *options, "--train", sheet, "--out", out).status == 0
    ours, clean = Classifier.load(out), Classifier.load(trained[0])
    jax.tree.map(np.testing.assert_array_equal, ours.params, clean.params)
    assert cli("train", "--out", out, "--resume").status == 0


@pytest.mark.slow
def test_a_run_of_format_4_goes_on_with_the_rows_that_it_read(cli, tiny, rows, tmp_path):
    numbers = {label: f"{i}.0" for i, label in enumerate(TOPICS)}
    content = "text,label\n" + "".join(f"{text},{numbers[label]}\n" for text, label in rows)
    files = {
        "train.csv": content + "the salt,#N/A\nTotal,121\n",
        "valid.csv": content + "Total,120",
    }
    folder(tmp_path, files | {"test.csv": content.replace(".0", "")})
    out = tmp_path / "run"
    sources = "--train", tmp_path / "train.csv", "--valid", tmp_path / "valid.csv"

    def as_then(*arguments, **named):
        return Labelling(*arguments, **named)._replace(legacy=True)

    with mock.patch("optim_jax.text.runs.fit.Labelling", as_then):
        assert cli(*tiny, *sources, "--epochs", 1, "--out", out).status == 0
    manifest = json.loads((out / "run.json").read_text())
    del manifest["legacy_reading"]
    (out / "run.json").write_text(json.dumps(manifest | {"format": 4}))

    for _ in range(2):  # the first resume writes run.json anew
        assert cli("train", "--out", out, "--resume", "--epochs", 2).status == 0
    assert Classifier.load(out).labels == ["#N/A", "0.0", "1.0", "121", "2.0"]
    report = json.loads(cli("evaluate", out, "--test", tmp_path / "test.csv", "--json").out)
    assert [report["labels"][label]["support"] for label in numbers.values()] == [40, 40, 40]


def test_predict_leaves_lines_whole_and_parquets_columns_untouched(cli, trained, tmp_path):
    path = folder(tmp_path, {"new.txt": "007 salt\nNA spy\n"}) / "new.txt"
    written = csv.reader(io.StringIO(cli("predict", trained[0], "--input", path).out))
    assert [row[:-2] for row in written] == [["text"], ["007 salt"], ["NA spy"]]

    ids = pa.array([b"\xff", b"ok"])
    path = parquet(tmp_path / "new.parquet", id=ids, text=["the spy", "the salt"])
    output = tmp_path / "answers.parquet"
    assert cli("predict", trained[0], "--input", path, "--output", output).status == 0
    answers = pq.read_table(output)
    assert answers.select(["id", "text"]).equals(pq.read_table(path))
    assert answers["prediction"].to_pylist() == ["007", "NA"]


def test_predict_writes_the_rows_back_with_the_answers(cli, trained, tmp_path):
    content = "id;Text;prediction\n007;=spy, agent;old\n8;;\n\n9;the salt\n"
    path = folder(tmp_path, {"new.csv": content}) / "new.csv"
    status, out, err = cli("predict", trained[0], "--input", path, "--top-k", 2)
    header, *written = csv.reader(io.StringIO(out))
    lines = cli("predict", trained[0], "--top-k", 2, stdin=b"=spy, agent\nthe salt\n").out
    first, second = (line.split("\t") for line in lines.splitlines())
    assert status == 0
    assert header[3:] == ["prediction (4)", "probability", "prediction_2", "probability_2"]
    assert [row[:4] for row in written] == [
        ["007", "'=spy, agent", "old", "007"],
        ["8", "", "", ""],
        ["9", "the salt", "", "NA"],
    ]
    for row, line in (written[0], first), (written[2], second):
        assert (row[3::2], [*map(float, row[4::2])]) == (line[::2], [*map(float, line[1::2])])
    assert "1 row(s) have no text, the first on line 3" in err

    output = tmp_path / "answers" / "new.xlsx"
    assert cli("predict", trained[0], "--input", path, "--output", output).out == ""
    cells = [cell.value for cell in openpyxl.load_workbook(output).active[2]]
    assert cells == ["007", "=spy, agent", "old", "007", float(first[1])]


def test_predict_refuses_an_output_that_it_cannot_or_must_not_write(refused, trained, data):
    predict = ["predict", trained[0]]
    assert "would replace" in refused(*predict, "--input", data, "--output", data)
    assert "must end in one of .csv" in refused(*predict, "--input", data, "--output", "a.ods")
    assert "give --input" in refused(*predict, "--output", "a.csv")
    assert "give --input" in refused(*predict, "--text-column", "2")
