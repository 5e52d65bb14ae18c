"""Workbooks, Parquet files and folders give the rows that a CSV file would, within its limit."""

import datetime
import gzip
import sys

import pyarrow as pa
import pytest

from optim_jax.data import opening
from optim_jax.data.reading import read_examples
from optim_jax.data.tables import FileOptions
from optim_jax.errors import InputError, MissingExtraError
from tests.data.files import folder, parquet, workbook

ROWS = [(f"Où est, ma carte {i}?", ["007", "NA"][i % 2]) for i in range(12)]
TEXTS, LABELS = map(list, zip(*ROWS, strict=True))
SHEETS = {
    "clean": [("text", "label"), *ROWS],
    "no header": ROWS,
    "label first": [(" LABEL", "Text "), *(row[::-1] for row in ROWS)],
    "title and gaps": [("Tickets",), (), ("text", "label"), *ROWS[:3], (" ", None), *ROWS[3:]],
    "title, foreign header": [("Tickets",), ("Frage", "Klasse"), *ROWS],
    "moved from the corner": [(), *((None, None, *row) for row in [("text", "label"), *ROWS])],
    "a note at the side": [("text", "label"), (*ROWS[0], None, "checked"), *ROWS[1:]],
    "dates and ids": [(i, datetime.date(2024, 1, i + 1), *row) for i, row in enumerate(ROWS)],
}


def read(path, **options):
    return [(x.text, *x.labels) for x in read_examples(path, FileOptions(**options))]


@pytest.mark.parametrize("form", SHEETS)
def test_a_sheet_as_people_fill_it_reads_like_a_clean_file(tmp_path, form):
    path = workbook(tmp_path / "Rows.XLSX", empty=[], data=SHEETS[form], hidden=[("a", "b")])
    assert read(path) == ROWS
    assert read(path.rename(tmp_path / "download")) == ROWS


def test_of_several_sheets_the_user_chooses(tmp_path):
    path = workbook(tmp_path / "rows.xlsx", notes=[("Read me",)], Train=ROWS)
    with pytest.raises(InputError, match="sheets 'notes', 'Train': choose one with --sheet"):
        read(path)
    assert read(path, sheet="train") == read(path, sheet="2") == ROWS
    with pytest.raises(InputError, match="--sheet 'test' matches no sheet"):
        read(path, sheet="test")


def test_typed_cells_read_as_they_would_be_written(tmp_path):
    rows = [("text", "label"), (1990, 1), ("a_x000D_\nb", 2.5), (None, True)]
    expected = [("1990", "1"), ("a\r\nb", "2.5"), ("", "true")]
    assert read(workbook(tmp_path / "rows.xlsx", data=rows)) == expected
    path = parquet(tmp_path / "a.parquet", text=[b"caf\xc3\xa9", None], label=[1.0, 2.5])
    assert read(path) == [("café", "1"), ("", "2.5")]
    path = parquet(tmp_path / "b.parquet", text=["a", "b"], label=[[1, 2], [3]])
    assert read(path) == [("a", "1", "2"), ("b", "3")]


def test_a_missing_label_is_named_by_its_row(tmp_path):
    sheet = workbook(tmp_path / "rows.xlsx", data=[("text", "label"), (), ("a", "b"), ("c",)])
    with pytest.raises(InputError, match="row 4: the label is empty"):
        read(sheet)
    with pytest.raises(InputError, match="row 2: the label is empty"):
        read(parquet(tmp_path / "rows.parquet", text=["a", "b"], label=[1, float("nan")]))


def test_parquet_reads_like_a_clean_file(tmp_path):
    columns = {
        "at": pa.array(range(1, 14), pa.timestamp("ns")).take([*range(12), None]),
        "Category": pa.array([*LABELS, None]).dictionary_encode(),
        "TEXT": pa.array([*TEXTS, None], pa.large_string()),
    }
    assert read(parquet(tmp_path / "rows", **columns)) == ROWS


def test_a_folder_for_each_label(tmp_path, caplog):
    files = {f"{label}/{i}.txt": f"\ufeff{text}\r\n" for i, (text, label) in enumerate(ROWS)}
    files["NA/1.txt"] = gzip.compress(TEXTS[1].encode())
    litter = [".DS_Store", "NA/._1.txt", "NA/Thumbs.db", "__MACOSX/a", ".git/HEAD", "README"]
    path = folder(tmp_path, files | dict.fromkeys(litter, b"\0\xff"))
    assert read(path) == ROWS[::2] + ROWS[1::2]
    assert "skipped the files outside the labels' folders: 'README'" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train/pos/1.txt": "a", "test/pos/1.txt": "b"}, "If .*test has a folder for each label"),
        ({"a/1.txt": "a", "b/2.txt": b"caf\xe9"}, r"2\.txt, line 1: this is not utf-8"),
        ({"a/1.txt": "a", "b/2.pdf": b"%PDF-1.4"}, r"2\.pdf is not a text file but a PDF"),
        ({"a/1.txt": "a" * 1_000_001}, r"1\.txt: the text has over 1,000,000"),
    ],
    ids=["splits", "encoding", "PDF", "long"],
)
def test_a_bad_folder_is_refused_with_the_file_at_fault(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(folder(tmp_path, files))


def test_the_limit_holds_for_what_a_file_unpacks_to(tmp_path, monkeypatch):
    texts, labels = ["word " * 400] * 100, ["a", "b"] * 50
    rows = list(zip(texts, labels, strict=True))
    packed = gzip.compress("".join(f"{text},{label}\n" for text, label in rows).encode())
    paths = [
        folder(tmp_path, {"rows.csv.gz": packed}) / "rows.csv.gz",
        workbook(tmp_path / "rows.xlsx", data=rows),
        parquet(tmp_path / "rows.parquet", text=texts, label=labels),
        folder(tmp_path / "all", {f"a/{i}.gz": gzip.compress(b"a" * 60_000) for i in range(2)}),
    ]
    assert [len(read(path)) for path in paths] == [100, 100, 100, 2]
    monkeypatch.setattr(opening, "MAX_FILE_BYTES", 100_000)
    for path in paths:
        assert path.stat().st_size < 20_000
        with pytest.raises(InputError, match="over the limit"):
            read(path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    paths = {
        "xlsx": workbook(tmp_path / "rows.xlsx", data=ROWS),
        "parquet": parquet(tmp_path / "rows.parquet", text=TEXTS, label=LABELS),
    }
    for name in ("openpyxl", "pyarrow", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, name, None)
    for extra, path in paths.items():
        with pytest.raises(MissingExtraError, match=rf"\[{extra}\]"):
            read(path)
