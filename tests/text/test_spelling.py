import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optim_jax.models.packing import UNKNOWN
from optim_jax.text import Classifier
from optim_jax.text.runs.fit import read_task
from optim_jax.text.runs.presets import preset
from optim_jax.text.vocabulary import Speller, Vocabulary, shared_pieces
from tests.helpers import assert_close

WORDS = ["card", "cards", "cart", "今"]
VOCABULARY, PIECES = Vocabulary(WORDS), shared_pieces(WORDS, 100)


def test_only_shared_pieces_are_kept_and_the_commonest_first():
    assert PIECES == ["<ca", "<car", "car", "ard", "card"]
    assert shared_pieces(WORDS, 2) == PIECES[:2]
    assert shared_pieces(WORDS, 0) == []


def test_an_unseen_word_has_the_pieces_that_it_shares():
    corpus = Speller(VOCABULARY, PIECES).encode(["Hard 今"], 10)
    _, hard, now, _ = corpus.spellings[corpus.tokens]
    assert np.trim_zeros(hard).tolist() == [UNKNOWN, len(VOCABULARY) + PIECES.index("ard")]
    assert np.trim_zeros(now).tolist() == [VOCABULARY.ids["今"]]


@given(st.lists(st.text("cards今 t<>", max_size=60), max_size=4), st.integers(1, 5))
def test_spelling_keeps_the_words_and_stays_inside_the_table(texts, max_tokens):
    spelled = Speller(VOCABULARY, PIECES).encode(texts, max_tokens)
    plain = VOCABULARY.encode(texts, max_tokens)
    assert_close((spelled.spellings[spelled.tokens, 0], *spelled[1:3]), tuple(plain[:3]))
    assert spelled.spellings.max() < len(VOCABULARY) + len(PIECES)


def write(path, topics, filler, glue, rows=40):
    rng = np.random.default_rng(0)
    lines = [
        f"{label}\t{glue.join(rng.permutation([*rng.choice(filler, 3), rng.choice(words)]))}\n"
        for label, words in topics.items()
        for _ in range(rows)
    ]
    path.write_text("".join(["label\ttext\n", *lines]), "utf-8")
    return path


ENGLISH = {"in": ["deposit", "deposits", "depositing"], "out": ["withdraw", "withdrawal"]}


@pytest.mark.slow
def test_the_best_preset_learns_a_small_set_untuned(cli, tmp_path):
    """The unseen texts are misspelt English, Chinese and Thai, each for both labels."""
    languages = [
        (ENGLISH, ["my", "the", "a", "new"], " "),
        ({"in": ["存款", "入账"], "out": ["取款", "提现"]}, ["我", "想要", "今天"], ""),
        ({"in": ["ฝากเงิน"], "out": ["ถอนเงิน"]}, ["ฉัน", "อยาก", "วันนี้"], ""),
    ]
    unseen = ["my deposited", "a withdrawl", "存款吗", "请提现", "ขอฝากเงิน", "ขอถอนเงิน"]
    path = tmp_path / "train.tsv"
    path.write_bytes(b"".join([write(path, *x, rows=20).read_bytes() for x in languages]))
    status, _, err = cli("train", "--preset", "best", "--train", path, "--out", tmp_path)
    assert status == 0, err
    classifier = Classifier.load(tmp_path)
    assert classifier.probabilities(unseen)[range(6), [0, 1] * 3].min() > 0.7
    among_others = classifier.probabilities(["", "x" * 5000, *unseen])[2:]
    assert_close(among_others, classifier.probabilities(unseen), 1e-5)


@pytest.mark.slow
def test_an_ensemble_starts_another_run_and_takes_word_vectors(cli, tmp_path):
    path = write(tmp_path / "train.tsv", ENGLISH, ["my"], " ")
    (tmp_path / "vectors").write_text("my 1 2 3\n")
    options = "--preset best --members 2 --filters 8 --hidden 8 --epochs 1 --freeze embed".split()
    vectors = ["--vectors", tmp_path / "vectors"]
    assert cli("train", *options, *vectors, "--train", path, "--out", tmp_path).status == 0
    old = Classifier.load(tmp_path)
    assert old.params["embed"]["embedding"][old.vocabulary.ids["my"]].tolist() == [1, 2, 3] * 2

    write(path, ENGLISH | {"zz": ["zebra", "zebras"]}, ["my"], " ")
    task = read_task(preset("best").changed(train=path, init_from=tmp_path))
    new, params = task.classifier, task.initial_params(0)
    assert len(new.pieces) > len(old.pieces) > 0
    texts = ["my deposited", "withdraw"]
    before, after = (
        old.probabilities(texts),
        dataclasses.replace(new, params=params).probabilities(texts),
    )
    assert after.shape == (2, 3)
    assert_close(after[:, 0] / after[:, 1], before[:, 0] / before[:, 1], 1e-5)
