"""Tokens, word vectors and batches."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from optim_jax.data.demo import standard_library
from optim_jax.data.examples import InputError
from optim_jax.data.vectors import read_vectors
from optim_jax.text.batches import Batcher
from optim_jax.text.vocabulary import Corpus, Vocabulary, frequent_words, normalize, tokenize


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Top-up 007 FAILED!", "top - up 007 failed !"),
        ("Cafe\u0301\u00a0\uff21\ufeff", "café a"),
        ("can\u2019t \u2013 \u201cno\u201d", 'can \' t - " no "'),
        ("मेरा कार्ड", "मेरा कार्ड"),
        ("iPhone是カード", "iphone 是 カ ー ド"),
        ("บัตร", "บั ต ร"),
    ],
)
def test_tokens(text, tokens):
    assert tokenize(text) == tokens.split()


def test_encoding_marks_the_ends_and_counts_what_it_cuts():
    corpus = Vocabulary(["a", "b"]).encode(["b a ?", "", "a a a a"], max_tokens=3)
    tokens, lengths = corpus.take(np.array([2, 1, 0]))
    assert tokens.tolist() == [0, 3, 3, 3, 1, 0, 1, 0, 4, 3, 2, 1]
    assert (lengths.tolist(), corpus.cut) == ([5, 2, 5], 1)


VECTORS = '1990 1 2\n" 3 4\nThe 0 0\nunused 9 9\nthe end 8 8\nthe 5 6e0\nParis -7 8\n'


@pytest.mark.parametrize(
    "content",
    [
        VECTORS,
        "7 2\n" + VECTORS.replace("\n", " \n"),
        "\ufeff" + VECTORS.replace("\n", "\r\n\r\n"),
        "".join(line.replace(" ", "\t", 1) + "\n" for line in VECTORS.splitlines()),
    ],
    ids=["GloVe", "word2vec", "Windows", "tab"],
)
def test_vector_files(tmp_path, content):
    (tmp_path / "v").write_bytes(content.encode())
    vectors = read_vectors(
        tmp_path / "v", Vocabulary(["1990", '"', "the", "paris", "x"]).ids, normalize, "utf-8"
    )
    expected = {3: [1, 2], 4: [3, 4], 5: [5, 6], 6: [-7, 8]}
    assert {i: vector.tolist() for i, vector in vectors.items()} == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "expected a word"),
        (b"a 1 2\nb 1\n", "line 2: expected 2 finite numbers"),
        (b"a 1 2\nb 1 nan\n", "line 2: expected 2 finite numbers"),
        (b"z 1 2\n", "no word of the training texts"),
        (b"a 1 2\n\xe9 1 2\n", "--encoding"),
    ],
)
def test_bad_vector_files(tmp_path, content, message):
    (tmp_path / "v").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_vectors(tmp_path / "v", Vocabulary(["a", "b"]).ids, normalize, "utf-8")


def test_vectors_are_streamed(tmp_path):
    (tmp_path / "v").write_text("".join(f"w{i}{' 0.12345' * 50}\n" for i in range(10_000)))
    tracemalloc.start()
    vectors = read_vectors(tmp_path / "v", Vocabulary(["w9999"]).ids, normalize, "utf-8")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(vectors) == 1
    assert peak < (tmp_path / "v").stat().st_size / 10


@given(st.integers(0, 1000), st.integers(1, 300), st.integers(1, 40))
def test_an_epoch_holds_each_row_once_in_few_shapes(seed, rows, size):
    rng = np.random.default_rng(seed)
    lengths = 2 + rng.geometric(0.1, rows)
    corpus = Corpus(rng.zipf(1.3, lengths.sum()) % 500, np.append(0, lengths.cumsum()), 0)
    batches = list(Batcher(corpus, np.arange(rows)[:, None], size, 2, seed).epoch(1))
    seen = [(i, n) for p, y, w in batches for i, n in zip(y[w > 0, 0], p.lengths, strict=False)]
    assert sorted(seen) == list(enumerate(lengths))
    assert len({packed.words.shape for packed, _, _ in batches}) <= 5


def test_the_built_in_data_is_large_varied_and_free_of_repeats():
    examples = standard_library()
    assert len({example.text for example in examples}) == len(examples) > 3000
    assert len({example.labels for example in examples}) >= 12


@given(st.text(st.characters(max_codepoint=127)))
@example("".join(map(chr, range(128))))
def test_ascii_text_has_the_tokens_that_it_would_have_beside_other_letters(text):
    assert [*tokenize(text), "é"] == tokenize(f"{text} é")


def test_words_are_ranked_by_their_count_in_the_tokens_that_are_kept():
    assert frequent_words(["c b z z", "b a", "d"], 2) == ["b", "a", "c", "d"]


def test_a_long_epoch_pads_most_batches_to_fewer_words_and_loses_none():
    rng = np.random.default_rng(0)
    texts = [" ".join(map(str, rng.zipf(1.3, rng.integers(3, 30)))) for _ in range(130 * 16)]
    corpus = Vocabulary(frequent_words(texts, 99)).encode(texts, 99)
    batches = Batcher(corpus, np.zeros((len(texts), 1), int), 16, 2, seed=0).epoch(1)
    sizes = Counter(len(packed.words) for packed, *_ in batches)
    assert sizes[min(sizes)] > 0.7 * len(batches)
    assert min(sizes) < 0.9 * sorted(sizes)[1]
    assert sum(packed.lengths.sum() for packed, *_ in batches) == len(corpus.tokens)
