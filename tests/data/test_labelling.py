"""Rows with any number of labels, and their weights, as people save them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_sample_weight

from optim_jax.data.examples import Example, row_weights
from optim_jax.data.labels import collect_labels, free_separator, split_lists
from optim_jax.data.reading import read_examples
from optim_jax.data.splits import read_splits
from optim_jax.data.tables import FileOptions, Labelling
from optim_jax.errors import InputError
from tests.data.files import parquet, workbook

TEXTS = ["it is late again", "late and it broke", "nothing to say here", "it broke in two"]
LABELS = [("late",), ("late", "broken"), (), ("broken",)]
SEVERAL = Labelling(multi_label=True)


def lines(header, form, *cells):
    return "\n".join([header, *(form.format(*row) for row in zip(TEXTS, *cells, strict=True))])


def read(path, labelling=SEVERAL, **options):
    return read_examples(path, FileOptions(**options), (), labelling)


def written(tmp_path, content):
    (path := tmp_path / "train.txt").write_text(content, "utf-8")
    return path


FILES = {
    **{
        cell: lines("text,labels", '{},"{}"', ["late", cell, none, "broken"])
        for cell, none in [
            ("late,broken", ""),
            (" late , broken, ", " "),
            ("late;broken", ""),
            ("late | broken", ""),
            ("late broken", ""),
            ("late\nbroken", ""),
            ("['late', 'broken']", "[]"),
            ('[""late"",""broken""]', "[]"),
            ("['late' 'broken']", "[]"),
            ("{late,broken}", "{}"),
            ("('late', 'broken')", "()"),
        ]
    },
    "no header": lines("", "{}\t{}", ["late", "late,broken", "", "broken"]),
    "fastText": lines("", "{1} {0}", [" ".join(f"__label__{x}" for x in own) for own in LABELS]),
    "JSON lists": lines("", '{{"text": "{}", "tags": {}}}', map(json.dumps, LABELS)),
    "JSON null": lines(
        "", '{{"text": "{}", "label": {}}}', ['"late"', '"late, broken"', "null", '["broken"]']
    ),
    "flags": lines("id,comment_text,late,broken", "{3},{0},{1},{2}", "1100", "0101", range(4)),
    "flags that are not the labels": lines(
        "text,tags,seen,kept", "{},{},1,0", ["late", "late;broken", "", "broken"]
    ),
    "numbers": lines("text;late;broken", "{};{};{}", ["1,00", "1e0", "0.0", "0"], "0101"),
    "crosses": lines("Text;late;broken", "{};{};{}", ["x", "X", "", ""], ["", "x", "", "x"]),
}


@pytest.mark.parametrize("form", FILES)
def test_each_way_to_list_labels_gives_the_same_rows(tmp_path, form):
    rows = read(written(tmp_path, FILES[form]))
    assert [x[:2] for x in rows] == list(zip(TEXTS, LABELS, strict=True))


def test_sheets_and_parquet_give_them_too(tmp_path):
    cells = [
        ["text", "label"],
        *([a, ",".join(b) or None] for a, b in zip(TEXTS, LABELS, strict=True)),
    ]
    for path in (
        workbook(tmp_path / "a.xlsx", rows=cells),
        parquet(tmp_path / "a.parquet", text=TEXTS, labels=[list(own) for own in LABELS]),
        parquet(
            tmp_path / "b.parquet", text=TEXTS, late=[True, True, False, None], broken=[0, 1] * 2
        ),
    ):
        assert [x.labels for x in read(path)] == LABELS


def test_a_list_that_a_spreadsheet_has_made_a_number_is_refused(tmp_path):
    path = workbook(tmp_path / "a.xlsx", rows=[["text", "label"], ["a b", 8], ["c d", 8.2]])
    with pytest.raises(InputError, match=r"row 3: the labels are stored as the number 8\.2"):
        read(path)


def test_flag_columns_can_be_named_and_a_stray_value_is_reported(tmp_path):
    content = lines("text,late,broken,seen", "{},{},{},{}", "1100", "0101", "1111")
    path = written(tmp_path, content)
    assert [x.labels for x in read(path, label_column="Late, broken")] == LABELS
    path.write_text(content + "\nan odd one,0,2,1")
    with pytest.raises(InputError, match="line 6: 'broken' must be 1 or 0, not '2'"):
        read(path)


@pytest.mark.parametrize(
    "expected",
    [
        {"Health, Safety; Sport": ["Health, Safety", "Sport"], "Sport": ["Sport"]},
        {"a;b": ["a", "b"], "b,a": ["b", "a"]},
        {"credit card": ["credit card"], "lost item": ["lost item"], "card": ["card"]},
        {"credit card,card": ["credit card", "card"], "credit": ["credit"]},
        {"[ 8 20]": ["8", "20"], "[8, 20]": ["8", "20"], "[red]fruit": ["[red]fruit"]},
        {r'["café, \"x\""]': ['café, "x"'], "fees (bank)": ["fees (bank)"]},
    ],
)
def test_labels_keep_the_separators_that_are_their_own(expected):
    assert split_lists(expected) == expected


@given(st.lists(st.sets(st.sampled_from(["a", "b c", "d, e", "é", "007"])), min_size=1))
def test_what_predict_writes_is_read_back(rows):
    known = {label for row in rows for label in row}
    cells = [free_separator(known).join(sorted(row)) for row in rows]
    found = split_lists(cells, known)
    assert [found[cell] for cell in cells] == list(map(sorted, rows))


@pytest.mark.parametrize("several", [("8,20",), ("8; 20",), ("8 20",), ("[8, 20]",), ("8", "20")])
def test_without_the_option_a_message_names_it(caplog, several):
    collect_labels("train.tsv", [Example("", own) for own in (("8",), ("20",), several)])
    assert "give --multi-label" in caplog.text


def test_labels_that_only_hold_a_separator_bring_no_such_message(caplog):
    collect_labels("train.tsv", [Example("", (x,)) for x in ("Health, Safety", "Sport", "Health")])
    assert not caplog.text


def test_no_labels_last_row_is_held_out(tmp_path):
    rows = [f'text {i},"common,rare{i}"' for i in range(20)] + ["plain text,common"] * 20
    path = written(tmp_path, "\n".join(["text,label", *rows]))
    splits = read_splits(path, None, None, FileOptions(), SEVERAL, 0.3, 0)
    assert {row.labels for row in splits.valid.examples} == {("common",)}
    assert {x for row in splits.train.examples for x in row.labels} == set(splits.labels)


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("text,label,Weight\nan apple,a,2\nthe pear,b,0.5\nno plum,a,0", "weight"),
        ("text;w;label\nan apple; 2 ;a\nthe pear;0,5;b\nno plum;0;a", "2"),
        ("2\tan apple\ta\n5e-1\tthe pear\tb\n0\tno plum\ta", "1"),
    ],
)
def test_weights_are_read_from_their_column(tmp_path, content, column):
    rows = read(written(tmp_path, content), Labelling(weight_column=column))
    assert [(*x.labels, x.weight) for x in rows] == [("a", 2), ("b", 0.5), ("a", 0)]


@pytest.mark.parametrize(
    ("cell", "column", "message"),
    [
        *((x, "w", "line 3: the weight must be a number") for x in ("", "-1", "nan", "inf", "5%")),
        ("1,000", "w", "write 1.000 or 1000"),
        ("1", "weight", "matches no column"),
    ],
)
def test_a_bad_weight_is_named(tmp_path, cell, column, message):
    path = written(tmp_path, f"text;label;w\nan apple;a;1\nthe pear;b;{cell}")
    with pytest.raises(InputError, match=message):
        read(path, Labelling(weight_column=column))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=50))
def test_balanced_weights_are_scikit_learns(ids):
    ours = row_weights("", [Example("", ())] * len(ids), np.array(ids)[:, None], balanced=True)
    np.testing.assert_allclose(
        1 if ours is None else ours, compute_sample_weight("balanced", ids), 1e-6
    )


def test_balancing_counts_the_rows_own_weights_and_all_their_labels():
    rows = [Example("", (), weight=weight) for weight in (3, 1, 2, 0)]
    weights = row_weights("", rows, np.array([[0], [0], [1], [2]]), balanced=True)
    np.testing.assert_allclose(weights, [1.5, 0.5, 2, 0])
    ids = np.array([[0, -1], [0, 1], [-1, -1], [0, -1]])
    weights = row_weights("", [Example("", ())] * 4, ids, balanced=True)
    np.testing.assert_allclose(weights / weights[2], [1 / 3, 2 / 3, 1, 1 / 3], 1e-6)
    with pytest.raises(InputError, match="every training row has the weight 0"):
        row_weights("", rows[3:], ids[:1], balanced=False)
