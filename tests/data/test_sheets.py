"""A sheet is read as it is shown, and what is written opens as it was meant."""

import codecs
import datetime
import re
import zipfile
from xml.etree import ElementTree

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.utils.datetime import MAC_EPOCH
from openpyxl.worksheet.table import Table

from optim_jax.data.reading import read_examples, read_texts
from optim_jax.data.tables import FileOptions, Labelling, shown
from optim_jax.data.writing import write_rows, written_header
from optim_jax.errors import InputError
from tests.data.files import edited, sheet_of, workbook

HEADER = ("text", "label")
ROWS = [("where is it", "card"), ("it is lost", "card"), ("why this one", "fee")]
NO_VALUE = r"<v ?/>|<v></v>"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.xlsx"


def read(path, known=(), **labelling):
    examples = read_examples(path, FileOptions(), known, Labelling(**labelling))
    return [(x.text, *x.labels) for x in examples]


def test_values_are_those_that_openpyxl_reads(path):
    rich = CellRichText("a ", TextBlock(InlineFont(b=True), "bold"), " word")
    times = [datetime.datetime(2024, 5, 1, 12), datetime.time(8, 30), datetime.timedelta(hours=30)]
    for epoch, iso in (None, False), (MAC_EPOCH, False), (None, True):
        rows = [["text", *"abcdefgh"], [rich, " <é> ", None, -7, 1e-20, *times, True]]
        with sheet_of(path, rows) as sheet:
            sheet.parent.epoch = epoch or sheet.parent.epoch
            sheet.parent.iso_dates = iso
        table, _ = read_texts(path, FileOptions(), ())
        assert table.rows[0].cells == [x.value for x in openpyxl.load_workbook(path).active[2]]


@pytest.mark.parametrize(
    "changes",
    [
        [(r"<fill>.*?</fill>", "<fill/>")],
        [(r'<family val="2" ?/>', '<family val="99"/>')],
        [(r' r="[A-Z]*\d+"', "")],
        [(r"</t>", '</t><rPh sb="0" eb="1"><t>guide</t></rPh>')],
        [
            (
                r"schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006",
                r"purl.oclc.org/ooxml/\1",
            )
        ],
    ],
    ids=["empty fill", "odd font", "no references", "phonetic guides", "Strict"],
)
def test_what_excel_opens_is_read(path, changes):
    assert read(edited(workbook(path, data=[HEADER, *ROWS]), *changes)) == ROWS


@pytest.mark.parametrize("saved", ["<v/>", "<v>0</v>"], ids=["openpyxl", "XlsxWriter"])
@pytest.mark.parametrize(
    ("rows", "labelling", "column"),
    [
        ([HEADER, ("my pin is lost", '=LOWER("PIN")'), *ROWS], {}, "'label'"),
        ([HEADER, ("=A3&A4", "card"), *ROWS], {}, "'text'"),
        ([("Frage", "Art"), *((text, "=C1") for text, _ in ROWS)], {}, "'Art'"),
        ([HEADER, *((text, "=C1") for text, _ in ROWS)], {"multi_label": True}, "'label'"),
        ([("text", *"abc"), ("one", 1, 0, "=B2"), ("two", 0, 1, "=B3")], {"multi_label": 1}, "'c'"),
        ([(*HEADER, "w"), *((*row, "=1+1") for row in ROWS)], {"weight_column": "w"}, "'w'"),
    ],
)
def test_a_formula_that_was_never_computed_is_named(path, saved, rows, labelling, column):
    edited(workbook(path, data=rows), (NO_VALUE, saved))
    with pytest.raises(InputError, match=f"row 2: {column} has a formula that was never computed"):
        read(path, **labelling)


def test_computed_and_unused_formulas_do_no_harm(path):
    rows = [(*HEADER, "size"), ("one", "=0", "=LEN(A2)"), ("two", "=1", "=LEN(A3)")]
    values = r"<f>(\d)</f><v ?(/>|></v>)", r"<f>\1</f><v>\1</v>"
    assert read(edited(workbook(path, data=rows), values)) == [("one", "0"), ("two", "1")]
    saved_by_excel = ' fullCalcOnLoad="1"', ""
    assert read(edited(workbook(path, data=rows[:2]), values, saved_by_excel)) == [("one", "0")]


def test_a_merged_label_is_that_of_all_its_rows(path):
    with sheet_of(path, [("Tickets",), HEADER, *ROWS]) as sheet:
        sheet.merge_cells("A1:C1")
        sheet.merge_cells("B3:B4")
        sheet.merge_cells("B5:B900")
    assert read(path) == read(path, multi_label=True) == ROWS
    assert read(path, multi_label=True, legacy=True)[1] == ("it is lost",)


def test_the_header_and_the_total_row_of_a_table_are_no_examples(path, caplog):
    header = ("What did the customer write?", "Kind")
    with sheet_of(path, [header, *ROWS, ("All of them", "card")]) as sheet:
        sheet.add_table(Table(displayName="Tickets", ref="A1:B5", totalsRowCount=1))
    assert read(path) == ROWS
    assert "row 5: left out as a row of totals: 'All of them card'" in caplog.text
    assert len(read(path, legacy=True)) == 5


def test_a_number_is_the_label_that_it_is_shown_as(path, tmp_path):
    with sheet_of(path, [(*HEADER, "w"), ("one", 7, 0.125), ("two", 12, 1)]) as sheet:
        for row in (2, 3):
            sheet[f"B{row}"].number_format = "000"
            sheet[f"C{row}"].number_format = "0%"
    assert read(path) == read(path, {"007", "7"}) == [("one", "007"), ("two", "012")]
    assert read(path, {"7", "12"}) == read(path, legacy=True) == [("one", "7"), ("two", "12")]
    assert read_examples(path, FileOptions(), (), Labelling(weight_column="w"))[0].weight == 0.125

    table, _ = read_texts(path, FileOptions(), ())
    for name in ("out.csv", "out.xlsx"):
        write_rows(tmp_path / name, table.header, [row.cells for row in table.rows], table)
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == "one,007,0.125"
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2][1:]
    assert [(x.value, x.number_format) for x in cells] == [(7, "000"), (0.125, "0%")]


@pytest.mark.parametrize(
    ("number", "code", "text"),
    [
        (1234, "000", "1234"),
        (-7, "000", "-007"),
        (2.5, "0", "3"),
        (1.1, "0.00", "1.10"),
        (0.5, "#.##", ".5"),
        (0.075, "0.0%", "7.5%"),
        (1234567, "#,##0", "1,234,567"),
        (12200000, "#,##0.0,,", "12.2"),
        (7, '"C-"00', "C-07"),
        (1234, r"00\-000", "01-234"),
        (3, 'General" stars"', "3 stars"),
        (0, '"yes";;"no"', "no"),
        (2, '[=1]"low";[=2]"high";0', "high"),
        (-5, "0_);[Red](0)", "(5)"),
        (5, "#,##0\\ [$€-407]", "5 €"),
        (1500, "0.00E+00", "1500"),
        (5, ";;;", "5"),
    ],
)
def test_number_formats(number, code, text):
    assert shown(number, code) == text


def test_any_text_gives_a_sound_workbook(path):
    texts = ["a\ufffe\uffff", "\x00\x1b", "_x0041_", "#N/A", " a\r\n", "\U0001f600", "b\ud800"]
    write_rows(path, ["text"], [[text] for text in texts])
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            ElementTree.fromstring(archive.read(name))
    assert read_texts(path, FileOptions(), ())[1] == [*texts[:-1], r"b\ud800"]
    assert {x.data_type for x in openpyxl.load_workbook(path).active["A"]} == {"s"}
    with pytest.raises(InputError, match="32,767 characters"):
        write_rows(path, ["text"], [["\U0001f600" * 20_000]])


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".parquet"])
def test_only_excels_text_files_begin_with_a_byte_order_mark(tmp_path, suffix):
    path = tmp_path / f"rows{suffix}"
    write_rows(path, ["text", "prédiction"], [["café", "a"], ["thé", "b"]])
    assert path.read_bytes().startswith(codecs.BOM_UTF8) == bool(re.search("sv$", suffix))
    assert written_header(path) == ["text", "prédiction"]
    path.write_bytes(b"\xff\0")
    assert written_header(path) is None
