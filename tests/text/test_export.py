"""An export gives the model's own tokens and answers, served as the manual shows."""

import dataclasses
import json
import re
import subprocess
import sys
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_jax.errors import InputError
from optim_jax.text import Classifier, TextClassifier
from optim_jax.text.confidence.calibration import Calibration
from optim_jax.text.export import folder as exporting
from optim_jax.text.export import words
from optim_jax.text.tokenizer import engine_of
from optim_jax.text.vocabulary import Vocabulary, tokenize
from tests.commands import contents, several_topics
from tests.encoders import tiny_bert

ROOT = Path(__file__).parents[2]
SERVER = re.search(r"```py\n(.*?)```", (ROOT / "docs/serving.md").read_text("utf-8"), re.S)[1]
SMALL = {"projection": 8, "filters": 16, "hidden": 16, "batch_size": 8, "learning_rate": 0.02}
AWKWARD = [
    "",
    "?",
    "SPIES, agents & sécrets",
    "今日 plum\u0301 <a> ## ﬁsalt",
    "sodiumsalt" * 9,
    "p",
]
TEXTS = [
    *several_topics(20, seed=5)[0],
    *AWKWARD,
    "the new " * 30 + "spy",
    "a metals " * 99 + "plum",
]
KINDS = {
    "cnn": {"embedding": 8, "width": 5},
    "spelled": {"embedding": 8, "members": 2, "subwords": 100},
    "ensemble": {"embedding": 8, "members": 2, "width": 1, "multi_label": True},
    "encoder": {"encoder": "relu", "members": 2, "width": 3, "multi_label": True},
    "fine-tuned": {"encoder": "gelu", "members": 1, "fine_tune": True, "encoder_rate": 0.5},
}


def fitted(kind, tmp_path):
    options = SMALL | {"epochs": 6, "max_tokens": 120} | KINDS[kind]
    if "encoder" in options:
        options["encoder"] = str(tiny_bert(tmp_path / "bert", hidden_act=options["encoder"]))
    texts, labels = several_topics(100)
    texts[:5] = [f"{x} spies agents metals salts sodiumsalt" for x in texts[:5]]
    labels = labels if options.get("multi_label") else [[*own, "none"][0] for own in labels]
    return TextClassifier(**options).fit(texts, labels), texts, labels


def served():
    exec(SERVER, namespace := {})

    def outputs(texts):
        rows = namespace["tokenizer"].encode_batch(texts)
        ids, mask = np.int64([[x.ids, x.attention_mask] for x in rows]).swapaxes(0, 1)
        return namespace["session"].run(None, {"input_ids": ids, "attention_mask": mask})

    return namespace["classify"], outputs


@pytest.mark.parametrize(
    "kind", ["spelled", *(pytest.param(x, marks=pytest.mark.slow) for x in KINDS if x != "spelled")]
)
def test_the_manuals_server_answers_as_the_model_does(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    estimator, *test = fitted(kind, tmp_path)
    estimator.export("exported", decline=0.2)
    onnx.checker.check_model("exported/model.onnx", full_check=True)
    classify, outputs = served()
    expected = estimator.predict(TEXTS, decline=0.2)
    assert 2 < sum(x is None for x in expected) < len(TEXTS) - 8
    assert [x and sorted(x) for x in classify(TEXTS)] == [x and sorted(x) for x in expected]
    chances = estimator.predict_proba(TEXTS)
    np.testing.assert_allclose(outputs(TEXTS)[0], chances, atol=1e-4)
    np.testing.assert_allclose([outputs([x])[0][0] for x in TEXTS], chances, atol=1e-4)

    figures = estimator.export("exported", int8=True, test=test)
    assert max(figures["float32"].values()) == pytest.approx(estimator.score(*test), abs=0.01)
    assert figures["int8"] == pytest.approx(figures["float32"], abs=0.03)
    outputs = served()[1]
    assert 1e-4 < abs(outputs(TEXTS)[0] - chances).max() < 0.1
    np.testing.assert_allclose(outputs(TEXTS[:1])[0], outputs(TEXTS)[0][:1], atol=1e-6)


def test_the_command_exports_what_serves_without_jax(cli, trained, tmp_path):
    result = cli("export", trained[0], "--out", tmp_path / "exported", "--int8", "--decline", "5%")
    assert re.search(
        r"Accuracy on 120 rows .*: 9\d.\d\d% in float32, [\d.]+% in 8 bits", result.out
    )
    blocked = "import sys; sys.modules.update(jax=None, optim_jax=None, onnx=None)\n"
    code = blocked + SERVER + "print(classify(['a spy', '', 'the plum']))"
    out = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert out == "['007', None, '[red]fruit']\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-1/run", "format-2/ensemble", "format-4/encoder"])
def test_a_stored_model_is_exported_with_its_recorded_answers(cli, name, tmp_path, monkeypatch):
    from tests.test_formats import FIXTURES, expected

    monkeypatch.chdir(tmp_path)
    assert cli("export", FIXTURES / name, "--out", "exported").status == 0
    recorded = expected(FIXTURES / name)
    np.testing.assert_allclose(
        served()[1](recorded["texts"])[0], recorded["probabilities"], atol=1e-4
    )


@pytest.mark.parametrize("fault", ["calibration", "ranking"])
def test_an_export_that_differs_is_not_written(trained, tmp_path, fault):
    classifier, usual = Classifier.load(trained[0]), exporting.converted
    wrong = {
        "calibration": Calibration(1.01 * classifier.calibration.scale),
        "ranking": classifier.ranking._replace(
            foreign=np.float32(2), weights=classifier.ranking.weights / 2
        ),
    }
    other = dataclasses.replace(classifier, **{fault: wrong[fault]})
    with (
        mock.patch.object(exporting, "converted", lambda _, int8: usual(other, int8)),
        pytest.raises(InputError, match="nothing was written"),
    ):
        exporting.export(classifier, tmp_path / "exported", False, None)
    assert list(tmp_path.iterdir()) == []


def test_only_an_earlier_export_is_replaced(cli, trained, tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    assert "no export of ours" in cli("export", trained[0], "--out", tmp_path).err
    assert contents(tmp_path) == {"tokenizer.json": b"mine"}


def assert_same_tokens(texts, every=1):
    """The vocabulary has ``every`` so many of the tokens, of those that Python's tables know."""
    tokens = sorted({x for text in texts for x in tokenize(text)})[::every]
    vocabulary = Vocabulary([x for x in tokens if "Cn" not in map(unicodedata.category, x)])
    rows = engine_of(json.dumps(words.by_words(vocabulary.words))).encode_batch(texts)
    corpus = vocabulary.encode(texts, 10**6)
    ours = np.split(corpus.tokens, corpus.starts[1:-1])
    pairs = zip(texts, rows, ours, strict=True)
    assert [ascii(text) for text, row, own in pairs if list(row.ids) != own.tolist()] == []


@settings(max_examples=8)
@given(st.lists(st.text(st.characters(codec="utf-8")), min_size=30), st.integers(1, 3))
def test_any_texts_get_the_same_tokens(texts, every):
    assert_same_tokens([*texts, *exporting._AWKWARD], every)


@pytest.mark.slow
def test_every_character_gets_the_same_tokens():
    codes = [
        *range(0xD800),
        *range(0xE000, 0x20100),
        *range(0x2F800, 0x34000),
        *range(0xE0000, 0xE0200),
    ]
    for part in range(2):
        assert_same_tokens([f"{x} a{x}b ?{x}" for x in map(chr, codes[part::2])])


def test_a_vocabulary_may_have_every_mark():
    marks = [x for x in map(chr, range(0x20000)) if unicodedata.category(x).startswith("M")]
    assert_same_tokens([f"a{x} ?{x}" for x in marks])
