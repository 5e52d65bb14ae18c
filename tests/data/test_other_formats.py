"""Files of other kinds are read, or refused with their format's name."""

import gzip
import tarfile
import tracemalloc

import numpy as np
import pytest

from optim_jax.data.reading import read_examples
from optim_jax.data.tables import FileOptions
from optim_jax.data.vectors import read_vectors
from optim_jax.text.vocabulary import Vocabulary, normalize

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
        (vectors, "v.bin", WORD2VEC[:-2], "cut short at word 2 of 2"),
        (vectors, "v.bin", WORD2VEC + WORD2VEC[4:], "goes on after the 2 words"),
        (vectors, "v.bin", WORD2VEC[:-4] + np.float32("nan").tobytes(), "not all finite"),
        (vectors, "v.bin", b"1 9999999999\nfee \0\0\0\0", "from 1 to 250,000 numbers"),
        (vectors, "v.txt.gz", gzip.compress(b"fee 1 2\n")[:-9], "incomplete gzip"),
        (vectors, "v.gz", gzip.compress(b"\xba\x16\x4f\x2f\x0c"), "binary fastText"),
        (vectors, "folder", None, "is a folder"),
        (examples, "folder", None, "is a folder without subfolders"),
        (examples, "rows.csv", b"PK\x03\x04\x14\0", "zip"),
        (examples, "rows.tar.gz", gzip.compress(tarfile.TarInfo("a.csv").tobuf()), "tar archive"),
        (examples, "rows.csv.gz", gzip.compress(b"text,label\na,b\n")[:-9], "incomplete gzip"),
        (examples, "rows.xlsx", b"\xd0\xcf\x11\xe0\xa1", "password-protected"),
        (examples, "rows.json", b'// rows\n[\n{"text": "a"}]', "line 1: this is not JSON"),
        (examples, "rows.xlsx", b"PK\x03\x04\x14\0", "damaged, or is no Excel workbook"),
        (examples, "rows.parquet", b"PAR1\x15\x04", "damaged, or is no Parquet file"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_format_is_named(tmp_path, read, name, content, message):
    (tmp_path / name).mkdir() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message) as caught:
        read(tmp_path / name)
    assert "--encoding" not in str(caught.value)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("end", [b"", b"\n"])  # gensim's, and the original program's
@pytest.mark.parametrize("name", ["v.bin", "v.bin.gz", "vectors"])
def test_binary_and_gzipped_vectors_equal_the_text_ones(tmp_path, pack, end, name):
    words = [f"w{i}é" for i in range(1500)] + ["Fee", "fee", "FEE"]
    table = np.random.default_rng(0).normal(size=(len(words), 300)).astype("<f4")  # 1.8 MB
    table[-2, :2] = np.frombuffer(b" \n \n\n \n ", "<f4")
    entries = (
        f"{word} ".encode() + row.tobytes() + end for word, row in zip(words, table, strict=True)
    )
    (tmp_path / name).write_bytes(pack(f"{len(words)} 300\n".encode() + b"".join(entries)))
    assert vectors(tmp_path / name) == {3: table[-2].tolist()}
    (tmp_path / name).write_bytes(pack(b"2 2\na 0 0\nfee 1 2\n"))
    assert vectors(tmp_path / name) == {3: [1, 2]}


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
