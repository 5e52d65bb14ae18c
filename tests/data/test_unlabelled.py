"""Reading the texts that ``predict`` is to label, and writing their rows back."""

import csv
import datetime
import io
import json

import openpyxl
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_jax.data.reading import read_texts
from optim_jax.data.tables import FileOptions
from optim_jax.data.writing import distinct_names, write_csv, write_rows
from optim_jax.errors import InputError
from tests.data.files import folder, parquet, workbook

TEXTS = ["Hello, where is my card", "A fee, why this fee", "Please, do close it"]


def lines(template):
    return "".join(template.format(text=text, i=i) + "\n" for i, text in enumerate(TEXTS))


def read(path, **options):
    table, texts = read_texts(path, FileOptions(**options), {"card", "fee"})
    assert len(table.rows) == len(texts)
    return texts


FORMS = {
    "lines.txt": lines("{text}"),
    "blank lines.txt": "\ufeff\n" + lines("{text}\r\n"),
    "quoted.csv": lines('"{text}"'),
    "header.csv": "Text\n" + lines('"{text}"'),
    "header, no quotes.csv": "text\n" + lines("{text}"),
    "named.txt": "Customer message\n" + lines("{text}"),
    "named, no quotes.csv": "Customer message\n" + lines("{text}"),
    "named, title.csv": "Open tickets\n\nCustomer message\n" + lines('"{text}"'),
    "named, and words.csv": "Channel,Customer message\n" + lines('web,"{text}"'),
    "title.csv": "Open tickets\n\ntext\n" + lines('"{text}"'),
    "ids.csv": "id,message\n" + lines('{i},"{text}"'),
    "ids, title.txt": "Open tickets\nid;message\n" + lines("{i};{text}"),
    "foreign header.csv": "Nr;Anliegen\n" + lines("{i};{text}"),
    "no header.tsv": lines("{i}\t{text}"),
    "labelled.txt": lines('card,"{text}"'),
    "labelled, foreign header.csv": "Anliegen;Art\n" + lines("{text};fee"),
    "empty labels.csv": "text,label\n" + lines('"{text}",'),
    "two files joined.csv": 'id,text\n0,"{}"\nid,text\n1,"{}"\n2,"{}"\n'.format(*TEXTS),
    "fastText.txt": lines("__label__fee {text}"),
    "records.json": json.dumps([{"id": i, "body": text} for i, text in enumerate(TEXTS)]),
    "records.jsonl": lines('{{"Anliegen": "{text}"}}'),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_texts_are_found_without_labels(tmp_path, name):
    assert read(folder(tmp_path, {name: FORMS[name]}) / name) == TEXTS


def test_the_texts_are_found_in_sheets_parquet_files_and_folders(tmp_path):
    column = [(text,) for text in TEXTS]
    assert read(workbook(tmp_path / "a.xlsx", data=column)) == TEXTS
    assert read(workbook(tmp_path / "b.xlsx", data=[("Tickets",), ("Text",), *column])) == TEXTS
    assert read(parquet(tmp_path / "c.parquet", n=[1, 2, 3], Anliegen=TEXTS)) == TEXTS
    assert read(folder(tmp_path / "d", {f"{i}.txt": x for i, x in enumerate(TEXTS)})) == TEXTS


def test_ids_are_never_taken_for_the_texts(tmp_path):
    folder(tmp_path, {"a.csv": "id\n1\n2\n", "b.csv": "id,note\n20240501001,hi\n20240501002,no\n"})
    with pytest.raises(InputError, match="no column of texts"):
        read(tmp_path / "a.csv")
    assert read(tmp_path / "b.csv") == ["hi", "no"]


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        *((name, ["fee please", "card please"]) for name in ("a.txt", "a.csv", "a.tsv")),
        ("a.txt", ["fee, please", "card, please"]),
        ("a.txt", ["where is it, card", "why this, fee"]),
        ("a.txt", ["Review, please", "it is late; card"]),
        ("a.txt", ["where is it", "question", "why this"]),
        ("a.txt", ["Complaint", *TEXTS]),
        *(
            ("a.csv", [x, *TEXTS])
            for x in ("Thanks", "Lost card", "Question about it", "wrong amount")
        ),
        ("a.csv", ["a quick question", "some other thing entirely", "and one more of them"]),
        ("a.csv", ["Wrong amount", "Cash limit", "Top up"]),
    ],
)
def test_a_line_is_a_whole_text(tmp_path, name, texts):
    quote = '"' * name.endswith(".csv")
    path = folder(tmp_path, {name: "".join(f"{quote}{x}{quote}\n" for x in texts)}) / name
    assert read(path) == texts


def test_first_words_are_taken_off_only_on_request(tmp_path):
    path = folder(tmp_path, {"a": "card is here\nfee why this\n"}) / "a"
    assert read(path, separator="space") == ["is here", "why this"]


@pytest.mark.parametrize(
    "name",
    [
        "Customer message",
        "customer message",
        "ticket_text",
        "ReviewBody",
        "Text of the mail",
        "Anliegen",
    ],
)
def test_the_name_of_a_single_column_is_its_header(tmp_path, name):
    rows = [(name,), *((text,) for text in TEXTS)]
    folder(tmp_path, {"a.csv": name + "\n" + lines('"{text}"')})
    for path in tmp_path / "a.csv", workbook(tmp_path / "a.xlsx", data=rows):
        table, texts = read_texts(path, FileOptions(), {"card", "fee"})
        assert (table.header, texts) == ([name], TEXTS)
        assert read(path, header="no") == [name, *TEXTS]


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", '=HYPERLINK("x")']


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    rows = [[text, -5, "-1.5"] for text in FORMULAS]
    for name in ("rows.csv", "rows.xlsx"):
        write_rows(tmp_path / name, ["=name", "n", "s"], rows)
    with (tmp_path / "rows.csv").open(newline="") as file:
        written = list(csv.reader(file))
    assert written == [["'=name", "n", "s"], *(["'" + text, "-5", "-1.5"] for text in FORMULAS)]
    cells = openpyxl.load_workbook(tmp_path / "rows.xlsx").active["A"]
    assert [(x.value, x.data_type) for x in cells] == [(x, "s") for x in ("=name", *FORMULAS)]


@settings(max_examples=100)
@given(st.lists(st.text("ab ,;\t\"'\r\né", max_size=8).map("x{}".format), min_size=1))
def test_csv_keeps_every_other_text_as_it_is(texts):
    file = io.StringIO(newline="")
    write_csv(file, ["text"], [[text] for text in texts])
    assert list(csv.reader(io.StringIO(file.getvalue(), newline="")))[1:] == [[x] for x in texts]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".parquet"])
def test_what_is_written_is_read_back(tmp_path, suffix):
    texts = ['He said "no", twice', "two\r\nlines \x1b", "我的卡"]
    odd = [datetime.datetime(2024, 5, 1, tzinfo=datetime.UTC), float("nan"), {"a": [2**70]}]
    write_rows(tmp_path / f"rows{suffix}", ["text", "odd"], list(zip(texts, odd, strict=True)))
    assert read(tmp_path / f"rows{suffix}") == texts


def test_cells_keep_their_types(tmp_path):
    row = ["a", 7, 0.5, None, True, datetime.datetime(2024, 5, 1, 12)]
    for name in ("rows.xlsx", "rows.parquet"):
        write_rows(tmp_path / name, list("abcdef"), [row])
    assert [x.value for x in openpyxl.load_workbook(tmp_path / "rows.xlsx").active[2]] == row
    assert [*pq.read_table(tmp_path / "rows.parquet").to_pylist()[0].values()] == row


def test_a_text_too_long_for_a_sheet_is_not_cut_and_the_old_file_stays(tmp_path):
    (tmp_path / "rows.xlsx").write_text("old")
    with pytest.raises(InputError, match="32,767 characters"):
        write_rows(tmp_path / "rows.xlsx", ["text"], [["a" * 40_000]])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_no_column_hides_another():
    names = ["", "Prediction", "prediction", "prediction"]
    assert distinct_names(names) == ["column 1", "Prediction", "prediction (3)", "prediction (4)"]
