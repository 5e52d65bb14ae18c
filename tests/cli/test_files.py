"""The commands on the files that people have."""

import csv
import gzip
import io
import json

import jax
import numpy as np
import openpyxl
import pytest

from optim_jax.text import Classifier
from tests.data.files import folder, parquet, workbook


@pytest.fixture
def rows(data):
    with data.open(newline="") as file:
        return list(csv.reader(file))[1:]


@pytest.mark.slow
@pytest.mark.usefixtures("compilation_cache")
def test_each_kind_of_file_trains_the_model_of_the_clean_one(cli, tiny, data, rows, tmp_path):
    texts, labels = zip(*rows, strict=True)
    halves = [(*text.split(" ", 1), label) for text, label in rows]
    written = {
        "rows.csv.gz": gzip.compress(data.read_bytes()),
        "rows.json": json.dumps([{"text": x, "label": y} for x, y in rows], indent=2),
        "rows.txt": "".join(f"{label} {text}\n" for text, label in rows),
    }
    sources = [
        [data],
        *([folder(tmp_path, written) / name] for name in written),
        [folder(tmp_path / "all", {f"{y}/{i}.txt": x for i, (x, y) in enumerate(rows)})],
        [parquet(tmp_path / "rows.parquet", text=texts, label=labels)],
        [
            workbook(tmp_path / "rows.xlsx", data=[("a", "b", "label"), *halves]),
            "--text-column=a,b",
        ],
    ]
    models = []
    for i, source in enumerate(sources):
        out = tmp_path / f"run{i}"
        assert cli(*tiny, "--epochs", 2, "--out", out, "--train", *source).status == 0
        models.append(Classifier.load(out))
    for model in models[1:]:
        assert model.describe() == models[0].describe()
        jax.tree.map(np.testing.assert_array_equal, model.params, models[0].params)
    assert cli("train", "--out", out, "--resume", "--epochs", 3).status == 0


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
