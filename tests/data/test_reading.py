import csv
import gzip
import io
import json
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_jax.data import reading
from optim_jax.data.examples import Example, InputError
from optim_jax.data.labels import collect_labels, label_ids
from optim_jax.data.opening import lines_of
from optim_jax.data.tables import FileOptions

ROWS = [
    ("Where is my card, please?", "card"),
    ("NA", "NA"),
    ('He said "no"; twice over', "007"),
    ("null", "card"),
    ("Où est ma carte à puce", "NA"),
    ("我的卡在哪里", "007"),
    ("It has not come yet", "card"),
    ("Где моя новая карта", "NA"),
]


def table(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header] * bool(header) + rows)
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, known=(), **options):
        path = tmp_path / "data.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        examples = reading.read_examples(path, FileOptions(**options), known)
        return [(example.text, *example.labels) for example in examples]

    return read


FLIPPED = [row[::-1] for row in ROWS]
WIDE = [(i, label, "web", text) for i, (text, label) in enumerate(ROWS)]
RECORDS = [{"label": label, "Text": text} for text, label in ROWS]
FORMS = {
    "clean": table(),
    "byte-order mark": "\ufeff" + table(),
    "CRLF": table(lineterminator="\r\n"),
    "CR": table(lineterminator="\r"),
    "semicolons": table(delimiter=";"),
    "bars": table(delimiter="|"),
    "Excel's hint": "sep=;\r\n" + table(delimiter=";"),
    "quoted TSV": table(delimiter="\t"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "upper-case header": table(header=(" TEXT ", "Category")),
    "foreign header": table(header=("Frage", "Kategorie")),
    "half-known header": table(header=("Frage", "intent")),
    "no header": table(header=None),
    "label first": table(FLIPPED, ("label", "text")),
    "label first, no header": table(FLIPPED, None),
    "empty rows": "\n,\n" + table().replace("\n", "\n\n , \n"),
    "title": "Support tickets\n\n" + table(),
    "title with a comma": "Export, May 2024\nby the help desk,\n" + table(),
    "title and semicolons": "Export, May, 2024\n" + table(delimiter=";"),
    "title, no header": "Support tickets\n" + table(header=None),
    "extra columns": table(WIDE, ("id", "label", "source", "text")),
    "extra columns, no header": table(WIDE, None),
    "trailing separators": table().replace("\n", ",,\n"),
    "two files joined": table(ROWS[:4]) + table(ROWS[4:]),
    "spaces around labels": table([(text, f" {label} ") for text, label in ROWS]),
    "the original's": "".join(f"{label}\t{text}\n" for text, label in ROWS),
    "fastText": "".join(f"__label__{label} {text}\n\n" for text, label in ROWS),
    "label and space": "".join(f"{label} {text}\n" for text, label in ROWS),
    "label and spaces, header": "Label Text\r\n" + "".join(f" {y}  {t} \r\n\n" for t, y in ROWS),
    "label and space, title": "Our tickets\n" + "".join(f"{y} {t}\n" for t, y in ROWS),
    "JSON array": json.dumps(RECORDS),
    "indented JSON array": "\ufeff" + json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "JSON array in an object": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "indented JSON objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "JSON Lines": "".join(json.dumps({"id": 1, "Text": t, "label": y}) + "\n" for t, y in ROWS),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    assert read(FORMS[form]) == ROWS
    assert read(gzip.compress(FORMS[form].encode())) == ROWS


@pytest.mark.parametrize(
    "firsts",
    [["What", "How", "Who"] * 9, ["Send"] * 20 + "Pay Block Show Open Close".split()],
    ids=["questions", "a long tail"],
)
def test_first_words_are_no_labels_unless_the_user_says_so(read, firsts):
    content = "".join(f"{word} thing {i}\n" for i, word in enumerate(firsts))
    with pytest.raises(InputError, match="--separator space"):
        read(content)
    assert read(content, separator="space") == [(f"thing {i}", x) for i, x in enumerate(firsts)]


def test_texts_full_of_commas_may_follow_a_label_and_a_space(read):
    rows = [(f"film {i}" + f", and {i}" * (1 + i % 4), ["pos", "neg"][i % 2]) for i in range(20)]
    assert read("".join(f"{label} {text}\n" for text, label in rows)) == rows


def test_a_ragged_table_is_not_read_as_labels_and_spaces(read):
    lines = [f"{['red', 'blue'][i % 2]} thing{', and' * (i % 3)} {i},{i % 4}\n" for i in range(30)]
    with pytest.raises(InputError, match="needs double quotes"):
        read("".join(lines))


def test_known_labels_tell_a_short_file_of_labels_and_spaces(read):
    assert read("spam win it\nham see you\n", {"ham", "spam"}) == [
        ("win it", "spam"),
        ("see you", "ham"),
    ]


def test_columns_are_joined_in_the_order_given(read, caplog):
    rows = [("Card lost", "It fell out", "card"), ("", "Why this fee", "fee")]
    content = table(rows, ("Title", "Body", "label"))
    joined = [("Card lost It fell out", "card"), ("Why this fee", "fee")]
    records = [{"title": a or None, "body": b, "label": c} for a, b, c in rows]
    assert read(content, text_column="title, body") == joined
    assert read("Export\n" + content, text_column="1,2") == joined
    assert read(json.dumps(records), text_column="title,body") == joined
    assert read(content, text_column="body,title")[0][0] == "It fell out Card lost"
    assert "also holds text" not in caplog.text
    assert read(table(rows, ("a,b", "b", "label")), text_column="a,b")[0][0] == "Card lost"
    with pytest.raises(InputError, match="'titel' matches no column"):
        read(content, text_column="titel,body")


@pytest.mark.parametrize("title", ["Card lost", "我的卡在哪里"])
@pytest.mark.parametrize("header", [("title", "body", "label"), None])
def test_a_second_column_of_text_brings_a_warning(read, caplog, title, header):
    rows = [(f"{title} {i}", f"It fell out of my bag on day {i}", "ab"[i % 2]) for i in range(9)]
    assert read(table(rows, header)) == [row[1:] for row in rows]
    assert "also holds text, which is not read. To join the columns, give --text-column 1,2" in (
        caplog.text
    )


@settings(max_examples=200)
@given(
    st.lists(st.text("ab ,;|\t\"'\n\u2028é", max_size=12).map(lambda s: f"x{s}y"), min_size=1),
    st.sampled_from(",;|"),
)
def test_whatever_the_csv_module_writes_is_read_back(read, texts, separator):
    rows = [(text, f"label {i % 2}") for i, text in enumerate(texts)]
    assert read(table(rows, delimiter=separator)) == rows


def test_quotes_in_unquoted_tsv_merge_no_rows(read):
    rows = [('"Open quote here', "a"), ("plain text here", "b"), ('it is 5 ft 3"', "a")]
    for part in (rows, rows[:2] * 2):
        assert read("".join(f"{label}\t{text}\n" for text, label in part)) == part


def test_a_line_break_in_quoted_tsv_is_kept(read):
    rows = [("two\nlines here", "a"), *ROWS]
    assert read(table(rows, delimiter="\t")) == rows


def test_a_label_that_is_also_a_header_name_is_no_header(read):
    rows = [("what time is it", "question"), ("it is noon now", "answer")] * 2
    assert read(table(rows, None)) == rows


def test_options_settle_what_is_ambiguous(read):
    rows = [(text, label, label.upper() + "!") for text, label in ROWS]
    content = table(rows, ("body", "intent", "topic"))
    with pytest.raises(InputError, match=r"2 \('intent'\), 3 \('topic'\).*--label-column"):
        read(content)
    assert read(content, label_column="Intent") == ROWS
    assert read(table(rows, None), text_column="1", label_column="2") == ROWS
    assert read(table(), header="no", text_column="1")[0] == ("text", "label")
    assert read(table(header=None), header="yes") == ROWS[1:]
    assert read(table(delimiter="~"), separator="~") == ROWS
    assert read(table().encode("utf-16"), encoding="utf-16") == ROWS


def test_training_labels_tell_the_columns_of_a_tiny_file(read):
    assert read("a,b\tyes\n", known={"a", "b"}) == [("yes", "a,b")]


def test_json_numbers_stay_as_typed_and_lists_are_several_labels(read):
    content = '{"text": 1.50, "label": 7}\n{"text": "x", "label": [true, "b"]}\n'
    assert read(content) == [("1.50", "7"), ("x", "true", "b")]
    assert read("__label__a some text __label__b\n") == [("some text", "a", "b")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "is empty"),
        ("text,label\n", "no rows"),
        ("text\n" + "red one\nblue two\n" * 4, "one column"),
        ("just\nsome\nwords\n", "one column"),
        ("text,label\nfine,a\nCafé,b\n".encode("latin-1"), "line 3: .*--encoding"),
        (table().encode("utf-16-le"), "--encoding"),
        ('text,label\nfine,a\n"open,b\nmore,a\n', "line 3: a double quote"),
        ('text,label\n"two\nlines",a\nwell, then,b\n', "line 4: 3 field"),
        ("text,label\nfine,a\nalone\n", "line 3: 1 field"),
        ("text,label\nfine,a\nno label,\n", "line 3: the label is empty"),
        ("text,label\nfine,\x1b[2J\n", "line 2: .*control character"),
        ("text,label\n" + "x" * 1_000_001 + ",a\n", "line 2: .*1,000,000 characters"),
        ("a,b\nc,d\n", "could be in column"),
        ("a;b,c\nd;e,f\n", "--separator"),
        ('{"text": "x", "label": "a"}\n{"text": "y"\n', "line 2: this is not JSON"),
        ('{"text": "x", "label": "a"}\n{"text": "y", "label": null}\n', "line 2: 'label' is"),
        ('[{"text": "x", "label": "a"}, {"text": "y"}]', "record 2: 'label' is missing"),
        (
            '[\n{"text": "x", "label": "a"},\n{"text": "y" "label": "b"}]',
            "line 3: this is not JSON",
        ),
        ('[\n["x", "a"]]', "record 1: each record must be a JSON object"),
        ('{"text": "x", "Text": "y", "label": "a"}', "line 1: two keys differ only in case"),
        ("NUM:date When ?\nHUM:ind Who ?\nWhy ?\nHUM:ind Whom ?\n", "line 3: there is no TREC"),
        ("__label__a x\n__label__b y\nz\n", "line 3: there is no __label__"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_line_and_cause(read, content, message):
    with pytest.raises(InputError, match=f"data.txt.*{message}"):
        read(content)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match="limit of 1 GiB"):
        reading.read_examples(tmp_path / "huge.csv", FileOptions())


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (FORMS["label first"], "text from column 2 ('text'), labels from column 1 ('label')"),
        ("text,label\nfine,a\n,b\n", "1 row(s) have no text, the first on line 3"),
        (FORMS["extra columns"], "not read: 1 ('id'), 3 ('source')"),
        (FORMS["label and space"] + "and so on\n", "line 9: these labels come once"),
        (FORMS["title"], "line 1: skipped as a title"),
        (FORMS["foreign header"], "took line 1 as the header"),
        (FORMS["two files joined"], "line 6: skipped a repeat of the header"),
        ('text,label\n"one,a\ntwo",b\nthree,a\n', "line 2: this quoted text seems to hold"),
    ],
)
def test_nothing_is_decided_in_silence(read, caplog, content, note):
    with caplog.at_level(logging.INFO):
        read(content)
    assert note in caplog.text


def test_several_right_labels_and_unknown_ones(caplog):
    cells = ["a", "b,a", "a b", "x y", "B", "new", "new, a", "big a"]
    ids = label_ids("test.tsv", [Example("", (cell,)) for cell in cells], ["a", "b", "x y"])
    expected = [[0], [1, 0], [0, 1], [2], [1], [], [0], []]
    assert [[i for i in row if i >= 0] for row in ids] == expected
    assert "test.tsv has labels that training did not: 'new', 'big a'. Its 2 row(s)" in caplog.text


def test_the_set_of_labels_is_checked(caplog):
    def collect(labels):
        return collect_labels("train.csv", [Example("", (label,)) for label in labels])

    assert collect(["spam", "ham", "Spam"]) == ["Spam", "ham", "spam"]
    assert "differ only in case" in caplog.text
    with pytest.raises(InputError, match="only the label 'a'"):
        collect("aa")
    with pytest.raises(InputError, match="limit is 10,000"):
        collect(map(str, range(10_001)))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_file_of_over_a_megabyte_is_cut_only_at_its_line_ends(end, shift):
    lines = ["x" * (2**20 - shift) + end, end, "y" + end, "z"]
    assert list(lines_of("".join(lines))) == lines
