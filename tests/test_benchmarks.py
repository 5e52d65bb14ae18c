"""The benchmarks' inputs, which are made with the package's internal modules. Nothing is timed."""

import csv

from benchmarks.racing import machine


def test_the_large_file_repeats_the_rows_with_their_words_and_labels(tmp_path):
    (data := tmp_path / "data.csv").write_text("text,label\na b c,x\nd e,y\n")
    path = machine.million_rows(data, tmp_path, rows=3)
    _, *rows = csv.reader(path.read_text().splitlines())
    found = [("".join(sorted(text.split())), label) for text, label in rows]
    assert found == [("abc", "x"), ("de", "y"), ("abc", "x")]
    assert machine.one_pass(path).run() == 9  # the header's "text" counts
