"""Files as pandas, Spark and spreadsheets export them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from optim_jax.data.examples import Example
from optim_jax.data.labels import collect_labels, label_ids, respelled
from optim_jax.data.reading import read_examples, read_labelled, read_texts
from optim_jax.data.tables import FileOptions, Labelling
from optim_jax.data.writing import write_rows
from optim_jax.errors import InputError, OptionError
from tests.data.files import folder, parquet, workbook

ROWS = [(f"where is my thing {i}", ["card", "fee"][i % 2]) for i in range(12)]
TEXTS, LABELS = map(list, zip(*ROWS, strict=True))
BODY = "".join(f"{text},{label}\n" for text, label in ROWS)
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="rows.csv"):
        if not isinstance(content, str):
            content, name = json.dumps(content), "rows.json"
        return folder(tmp_path, {name: content}) / name

    return saved


def read(path, known=(), labelling=None, **options):
    examples = read_examples(path, FileOptions(**options), known, labelling or Labelling())
    return [(x.text, *x.labels) for x in examples]


@pytest.mark.parametrize("header", ["text,label\n", "Frage,Klasse\n", ""])
@pytest.mark.parametrize(
    "last",
    "Total,120|TOTAL:,9 rows|9,Total|Grand Total,|Total (9 rows)|Sum,9\nCount,3|Yht.,12".split("|"),
)
def test_rows_of_totals_are_left_out_with_a_note(saved, caplog, header, last):
    assert read(saved(header + BODY + last)) == ROWS
    assert "left out as a row of totals" in caplog.text


def test_a_header_of_unknown_names_is_no_class(saved):
    rows = [*ROWS * 5, ("the only one", "rare")]
    assert read(saved("Frage,Art\n" + "".join(f"{x},{y}\n" for x, y in rows))) == rows
    form = "Timestamp,What did you ask us?,Kind\n"
    form += "".join(f"2024-05-{i + 1} 9:00,{x},{y}\n" for i, (x, y) in enumerate(ROWS))
    assert read(saved(form)) == ROWS
    assert read_texts(saved(form), FileOptions(), {"card", "fee"})[1] == TEXTS


def test_totals_below_flags_and_numbers_are_left_out(saved):
    path = saved("text,a,b\none,1,0\ntwo,1,1\nthree,0,1\nTotal,2,2")
    assert len(read(path, labelling=Labelling(multi_label=True))) == 3
    assert len(read(saved("text,label\none,1\ntwo,1\nthree,0\nTotal,2"))) == 3


def test_a_text_or_a_label_may_be_the_word_total(saved):
    assert read(saved("text,label\none,1\ntwo,0\ntotal,1"))[-1] == ("total", "1")
    assert read(saved("text,label\n9.50,Total\nmilk,item\n120,Total"))[-1] == ("120", "Total")
    assert read(saved("text,label\none,1\ntotal,0"), {"0", "1"})[-1] == ("total", "0")
    assert read(saved(f"text,label\n{BODY}total,sums"))[-1] == ("total", "sums")


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#WERT!"])
def test_a_failed_formula_is_no_label(saved, tmp_path, caplog, error, multi_label):
    rows = [("Frage", "Klasse"), ("no match for it", error), *ROWS]
    for path in (
        saved("".join(f"{text},{label}\n" for text, label in rows)),
        workbook(tmp_path / "rows.xlsx", data=rows),
    ):
        caplog.clear()
        assert read(path, labelling=Labelling(multi_label)) == ROWS
        assert f"left out 1 row(s) whose label is a spreadsheet's error ('{error}')" in caplog.text


def test_a_failed_formula_is_no_flag(saved):
    path = saved("text,a,b\none,1,0\ntwo,1,#N/A\nthree,0,1")
    assert read(path, labelling=Labelling(True)) == [("one", "a"), ("three", "b")]
    with pytest.raises(InputError, match="every label is a spreadsheet's error"):
        read(saved("text,label\none,#N/A\n"))


def test_a_whole_number_is_one_label_however_it_is_written(saved, tmp_path):
    spellings = ["1", "1.0", "1.00", "-0.0", "1.5", "1.10", "01.0", "1.000"]
    path = saved("text,label\n" + "".join(f"some text,{x}\n" for x in spellings))
    assert [row[1] for row in read(path)] == ["1", "1", "1", "0", *spellings[4:]]
    assert [row[1] for row in read(path, labelling=Labelling(legacy=True))] == spellings
    for path in (
        saved([{"text": "a", "label": 1}, {"text": "b", "label": [1.0, 1]}]),
        saved("__label__1 a\n__label__1.0 b\n", "rows.txt"),
        parquet(tmp_path / "rows.parquet", text=["a", "b"], label=["1", "1.0"]),
    ):
        assert read(path) == read(path, labelling=Labelling(True)) == [("a", "1"), ("b", "1")]


@pytest.mark.parametrize("known", [["0", "1", "a"], ["0.0", "1.0", "b'a'"]])
def test_a_models_labels_are_matched_however_it_spells_them(known, caplog):
    examples = [Example("", (x,)) for x in ("0", "1.0", "a", "1,0.0")]
    assert label_ids("", examples, known).tolist() == [[0, -1], [1, -1], [2, -1], [1, 0]]
    assert [x.labels[0] for x in respelled(examples[:3], known)] == known
    assert not caplog.text


@pytest.mark.parametrize(
    "labels",
    ["0.1667 0.8333", "0 1 0,1667 0,8333", "0.1 0.2 0.3 0.4 0.6 0.7", "3.8 2.333", "1e-05 0.5"],
)
def test_scores_are_no_classes(labels):
    examples = [Example("", (label,)) for label in labels.split()]
    with pytest.raises(InputError, match="look like scores"):
        collect_labels("train.csv", examples)
    assert len(collect_labels("train.csv", examples, legacy=True)) == len(examples)


@pytest.mark.parametrize(
    "labels", ["0.5 1 1.5 2 2.5 3 3.5", "1.1 1.2 2.1 3.10", "250.01 401.9", "8 120 8,120", "007 9"]
)
def test_grades_and_codes_are(labels, caplog):
    collect_labels("train.csv", [Example("", (label,)) for label in labels.split()])
    assert "scores" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"label_column": "late,broken"}])
@pytest.mark.parametrize("marks", [("1", "0"), ("x", ""), ("True", "False")])
def test_columns_of_flags_bring_the_options_name(saved, marks, options):
    rows = "".join(f"{x},{marks[i % 2]},{marks[i % 3 > 0]}\n" for i, x in enumerate(TEXTS))
    with pytest.raises(InputError, match="give --multi-label"):
        read(saved("text,late,broken\n" + rows), **options)


@pytest.mark.parametrize("separator", "\t;|,")
@pytest.mark.parametrize("text", ['"Gold" plan gets cheaper', '"Gold" or "Silver" plan'])
def test_a_text_may_begin_with_a_quoted_word(saved, separator, text):
    rows = [*ROWS, (text, "web")]
    assert read(saved("".join(f"{y}{separator}{x}\n" for x, y in rows))) == rows


@pytest.mark.parametrize("separator", ";|")
def test_stray_quotes_are_text_as_with_tabs(saved, separator):
    rows = [('"Open quote here', "a"), ("plain text here", "b"), ('it is 5 ft 3"', "a")]
    for part in (rows, rows[:2] * 2):
        assert read(saved("".join(f"{y}{separator}{x}\n" for x, y in part))) == part
    mixed = 'label;text\na;"one; two"\nb;"Gold" plan\n'.replace(";", separator)
    assert read(saved(mixed)) == [(f"one{separator} two", "a"), ('"Gold" plan', "b")]
    with pytest.raises(InputError, match="line 2: a double quote is not closed"):
        read(saved('"label";"text"\n"a";"he said "no""\n'.replace(";", separator)))


def test_the_quote_is_an_option(saved):
    for content in (
        "label;text\nweb;'cheaper; dearer'\n",
        "'label';'text'\n'web';'cheaper; dearer'",
    ):
        with pytest.raises(InputError, match="--quote"):
            read(saved(content))
        assert read(saved(content), quote="'") == [("cheaper; dearer", "web")]
    assert read(saved('text,label\n"open,a\n"Gold",b\n'), quote="none") == [
        ('"open', "a"),
        ('"Gold"', "b"),
    ]
    with pytest.raises(OptionError, match="--quote takes one character"):
        FileOptions(quote="both")


KEYS = [f"t{i}" for i in range(12)]
FRAMES = {
    "columns": {"text": dict(enumerate(TEXTS)), "label": dict(enumerate(LABELS))},
    "columns, keys": {
        "Frage": dict(zip(KEYS, TEXTS, strict=True)),
        "Art": dict(zip(KEYS, LABELS, strict=True)),
    },
    "index": dict(enumerate(RECORDS)),
    "index, keys": dict(zip(KEYS, RECORDS, strict=True)),
    "split": {"columns": ["text", "label"], "index": list(range(12)), "data": ROWS},
    "split, keys": {"columns": [0, 1], "index": KEYS, "data": ROWS},
    "values": ROWS,
    "values, header": [("text", "label"), *ROWS],
    "table": {"schema": {"fields": [{"name": "text"}]}, "data": RECORDS},
    "lists": {"text": TEXTS, "label": LABELS},
}


@pytest.mark.parametrize("form", FRAMES)
def test_each_layout_of_pandas_json_is_read(saved, form):
    assert read(saved(json.dumps(FRAMES[form], indent=2), "download")) == ROWS
    assert read(saved(FRAMES[form])) == ROWS
    table, texts = read_texts(saved(FRAMES[form]), FileOptions(), {"card", "fee"})
    assert texts == TEXTS
    assert [row.cells[-1] for row in table.rows] == (KEYS if "keys" in form else LABELS)


def test_a_null_text_is_an_empty_one(saved, caplog):
    content = '{"text": "one", "label": "a"}\n{"text": null, "label": "b"}\n'
    assert read(saved(content, "rows.jsonl")) == [("one", "a"), ("", "b")]
    assert "1 row(s) have no text, the first on line 2" in caplog.text


def test_a_key_may_first_appear_in_any_record(saved):
    path = saved([{"text": "one", "a": 1, "b": 0}] * 150 + [{"text": "two", "c": 1}])
    assert read(path, labelling=Labelling(True))[-1] == ("two", "c")
    assert read(path, labelling=Labelling(True, legacy=True))[-1] == ("two",)


def test_a_folder_of_parquet_parts_is_one_file(tmp_path):
    parts = folder(tmp_path / "rows.parquet", {"_SUCCESS": "", ".part-0.crc": "x"})
    for i, (text, label) in enumerate(ROWS):
        parquet(parts / f"part-{i}.snappy.parquet", text=[text], label=[label])
    assert read(parts) == ROWS
    pq.write_to_dataset(pa.table({"text": TEXTS, "label": LABELS}), tmp_path / "by", ["label"])
    assert read(tmp_path / "by") == ROWS[::2] + ROWS[1::2]
    for name in ("train-0.parquet", "test-0.parquet"):
        parquet(parts / name, text=TEXTS, label=LABELS)
    with pytest.raises(InputError, match="several sets of rows"):
        read(parts)


@pytest.mark.parametrize(
    "labels",
    [
        pa.array([b"caf\xc3\xa9"], pa.large_binary()),
        pa.array([b"caf\xc3\xa9"], pa.binary(5)),
        pa.array([b"caf\xc3\xa9"]).dictionary_encode(),
        pa.array([[b"caf\xc3\xa9"]]),
    ],
    ids=lambda labels: str(labels.type),
)
def test_bytes_are_text(tmp_path, labels):
    path = parquet(tmp_path / "rows.parquet", text=["one"], label=labels)
    assert read(path) == [("one", "café")]
    with pytest.raises(InputError, match=r"row 1: 'label' is not ascii text.*--encoding"):
        read(path, encoding="ascii")


def test_parquets_other_columns_are_no_obstacle_and_come_back_untouched(tmp_path):
    columns = {
        "text": pa.array(["one", None, "two"], pa.large_string()),
        "id": pa.array([b"\xff\0", None, b"ok"]),
        "ID": pa.array([2**64 - 1, None, 1], pa.uint64()),
        "at": pa.array([1_700_000_000_123_456_789, None, 1], pa.timestamp("ns", "UTC")),
        "wait": pa.array([1, None, 2], pa.duration("ns")),
        "year 0": pa.array([-719_528, None, 0], pa.date32()),
        "far": pa.array([2**62, None, 0], pa.timestamp("us")),
        "map": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        "nested": pa.array([[{"t": 1}], None, []], pa.list_(pa.struct({"t": pa.time64("ns")}))),
        "share": pa.array([0.1, None, 0.2], pa.float32()),
    }
    path = parquet(tmp_path / "rows.parquet", **columns)
    table, texts = read_texts(path, FileOptions(), ())
    assert texts == ["one", "two"]
    for suffix in (".parquet", ".csv", ".json", ".xlsx"):
        rows = [[*row.cells, "yes"] for row in table.rows]
        write_rows(tmp_path / f"out{suffix}", [*table.header, "prediction"], rows, table)
    expected = pq.read_table(path).take([0, 2]).append_column("prediction", [["yes", "yes"]])
    assert pq.read_table(tmp_path / "out.parquet").equals(expected)
    first = json.loads((tmp_path / "out.json").read_text())[0]
    assert (first["id"], first["ID"], first["share"]) == ("ff00", 2**64 - 1, 0.1)
    assert "20.123456789" in first["at"]


def test_the_training_files_columns_are_read_where_a_file_has_them(saved):
    def wide(header):
        return saved(header + "".join(f"raw {i};{x};{y};old\n" for i, (x, y) in enumerate(ROWS)))

    def again(path, usual):
        examples, _ = read_labelled(path, FileOptions(), {"card", "fee"}, usual=usual)
        assert read_texts(path, FileOptions(), {"card", "fee"}, usual)[1] == TEXTS
        return [(x.text, *x.labels) for x in examples]

    by_number = FileOptions(text_column="2", label_column="3")
    _, used = read_labelled(wide("text;Clean;Kind;label\n"), by_number)
    assert (used.text_column, used.label_column) == ("Clean", "Kind")
    for usual in used, by_number:
        assert again(wide("text;clean;kind;label\n"), usual) == ROWS
        assert again(saved("text,label\n" + BODY), usual) == ROWS
        assert again(saved(RECORDS), usual) == ROWS
    assert again(wide(""), by_number) == ROWS
    assert again(saved(BODY.replace(",", "~")), FileOptions(separator="~")) == ROWS
    assert again(saved(BODY), FileOptions(separator="~", quote="'", sheet="a")) == ROWS
    path = saved("what they wrote in the form\n" + "\n".join(TEXTS), "rows.txt")
    usual = FileOptions(text_column="What they wrote in the form")
    assert read_texts(path, FileOptions(), (), usual)[1] == TEXTS
