"""Files of other kinds are read, or refused with their format's name."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest

from optim_jax.data.options import FileOptions
from optim_jax.data.reading import read_examples
from optim_jax.data.vectors import read_vectors
from optim_jax.text.vocabulary import Vocabulary, normalize

ROWS = [{"text": "Where is my card?", "label": "card"}, {"text": "A fee, why?", "label": "fee"}]
WORD2VEC = b"2 3\n" + b"".join(x + np.array([0.1, 1, -2], "f4").tobytes() for x in (b"a ", b"fee "))


def examples(path):
    return [(x.text, *x.labels) for x in read_examples(path, FileOptions())]


def vectors(path):
    return {
        i: x.tolist()
        for i, x in read_vectors(path, Vocabulary(["fee"]).ids, normalize, "utf-8").items()
    }


@pytest.mark.parametrize(
    ("read", "name", "content", "message"),
    [
        (vectors, "v.bin", WORD2VEC, "binary word2vec"),
        (vectors, "v.txt.gz", gzip.compress(b"fee 1 2\n"), "gzip"),
        (vectors, "v.txt", gzip.compress(b"fee 1 2\n"), "gzip"),
        (vectors, "folder", None, "is a folder"),
        (examples, "folder", None, "is a folder"),
        (examples, "rows.csv", b"PK\x03\x04\x14\0", "zip"),
        (examples, "rows.json", json.dumps(ROWS, indent=2).encode(), "one JSON array"),
        (examples, "rows.json", json.dumps({"rows": ROWS}, indent=2).encode(), "pretty-printed"),
        (examples, "rows.jsonl", 2 * json.dumps(ROWS[0], indent=1).encode(), "pretty-printed"),
        (examples, "rows.json", b'{"rows": [\n{"text": "a", "label": "b"}]}', "pretty-printed"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_format_is_named(tmp_path, read, name, content, message):
    (tmp_path / name).mkdir() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message) as caught:
        read(tmp_path / name)
    assert "--encoding" not in str(caught.value)


def test_trec_lines_are_read(tmp_path):
    (tmp_path / "train.label").write_text('NUM:date When was it ?\nHUM:ind Who said , "no ?\n')
    expected = [("When was it ?", "NUM:date"), ('Who said , "no ?', "HUM:ind")]
    assert examples(tmp_path / "train.label") == expected


@pytest.mark.parametrize("space", ["\u2009", "\u00a0", "\u3000", "\x85", "\x1f"])
@pytest.mark.parametrize("word", ["fee{}000", "fee{}", "{}fee", "{}"])
def test_only_ascii_spaces_and_tabs_separate_a_word_from_its_vector(tmp_path, space, word):
    (tmp_path / "v").write_text(f"{word.format(space)} 8 8 8\nfee 1 2 3\n", "utf-8")
    assert vectors(tmp_path / "v") == {3: [1, 2, 3]}


def test_labels_without_a_space_between_bring_a_warning(tmp_path, caplog):
    (tmp_path / "rows").write_text("__label__a one\n__label__a__label__b two\n")
    examples(tmp_path / "rows")
    assert "the first on line 2, a __label__ has no space before it" in caplog.text


def test_a_small_file_takes_little_memory(tmp_path):
    (tmp_path / "rows").write_text("__label__a one\n")
    tracemalloc.start()
    examples(tmp_path / "rows")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e7
