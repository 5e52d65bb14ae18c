"""Loading an encoder, and its vectors. Those of real models are held to Transformers'."""

import json
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_jax.errors import InputError, MissingExtraError
from optim_jax.models.packing import pack_flat
from optim_jax.text.encoder import EncodedCorpus, load_encoder
from tests.encoders import WORDS, tiny_bert

TEXTS = [
    "Where is my card?",
    "",
    "Ich möchte 5 € überweisen, 今日は naïve 🙂 [SEP]",
    "A long complaint, which goes on and on. " * 70,
    *(f"transfer {'very ' * i}late" for i in range(0, 40, 8)),
]


def vectors_of(
    encoder,
    texts,
):
    found = dict(encoder.vectors(encoder.tokenize(texts, encoder.window)))
    return [found[row] for row in range(len(texts))]


def assert_as_transformers(name, texts, loader="AutoTokenizer"):
    import torch
    import transformers

    encoder = load_encoder(str(name))
    model = transformers.AutoModel.from_pretrained(name).float().eval()
    tokenizer = getattr(transformers, loader).from_pretrained(name)
    for text, ours in zip(texts, vectors_of(encoder, texts), strict=True):
        ids = tokenizer(text, truncation=True, max_length=encoder.config.context)["input_ids"]
        assert encoder.tokenize([text], encoder.window).tokens.tolist() == ids
        with torch.no_grad():
            theirs = model(torch.tensor([ids])).last_hidden_state[0]
        np.testing.assert_allclose(ours, theirs, atol=5e-5)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_a_pretrained_encoder_gives_the_vectors_of_transformers(name):
    assert_as_transformers(name, TEXTS)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("kind", "sizes", "dtype"),
    [
        ("bert", {"intermediate_size": 24, "hidden_act": "gelu_new"}, "float32"),
        ("distilbert", {"hidden_dim": 24}, "float16"),
        ("roberta", {"intermediate_size": 24, "layer_norm_eps": 1e-2}, "bfloat16"),
        ("xlm-roberta", {"intermediate_size": 24, "hidden_act": "relu"}, "float32"),
        ("camembert", {"intermediate_size": 24, "pad_token_id": 0}, "float32"),
    ],
)
def test_each_architecture_loads_from_a_saved_task_model(bert, tmp_path, kind, sizes, dtype):
    import torch
    import transformers

    shared = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    shared |= {"vocab_size": len(WORDS), "max_position_embeddings": 40, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, **shared, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config).to(getattr(torch, dtype))
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    (tmp_path / "tokenizer.json").write_text(load_encoder(str(bert)).tokenizer.specification)
    texts = ["my secret agents", "", "the new salt " * 20]
    assert_as_transformers(tmp_path, texts, "PreTrainedTokenizerFast")


@pytest.mark.frameworks
def test_an_old_folder_with_a_pickle_and_tensorflows_names_loads(bert, tmp_path):
    import torch
    from safetensors.torch import load_file

    shutil.copytree(bert, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in load_file(bert / "model.safetensors").items()
    }
    torch.save(tensors, tmp_path / "old/pytorch_model.bin")
    assert load_encoder(str(tmp_path / "old")).fingerprint == load_encoder(str(bert)).fingerprint


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("distilbert/distilgpt2", "its architecture is gpt2"),
        ("sentence-transformers/all-MiniLM-L6-v2-misspelt", "could not be downloaded"),
    ],
)
def test_a_name_that_cannot_be_used_gets_a_message(name, message):
    with pytest.raises(InputError, match=message):
        load_encoder(name)


@pytest.fixture(scope="module")
def encoder(bert):
    return load_encoder(str(bert))


@settings(max_examples=8)
@given(st.lists(st.lists(st.sampled_from(WORDS[6:]), max_size=50), min_size=1, max_size=200))
def test_a_texts_vectors_do_not_depend_on_the_other_texts(encoder, rows):
    texts = [" ".join(row) for row in rows]
    together = vectors_of(encoder, texts)
    assert [len(x) for x in together] == [min(len(row), 38) + 2 for row in rows]
    for i in {0, len(texts) // 2, len(texts) - 1}:
        np.testing.assert_allclose(together[i], vectors_of(encoder, [texts[i]])[0], atol=1e-5)


def test_texts_are_cut_between_the_marks(encoder):
    corpus = encoder.tokenize(["The SPYs of a plum", "a \ud800", "spy " * 200_000], 3)
    rows = np.split(np.array(WORDS)[corpus.tokens], corpus.starts[1:-1])
    assert [" ".join(row[1:-1]) for row in rows] == ["the spy ##s", "a [UNK]", "spy spy spy"]
    assert ({row[0] for row in rows}, {row[-1] for row in rows}) == ({"[CLS]"}, {"[SEP]"})
    assert corpus.cut == 2


def test_a_batch_reads_its_own_vectors_back_from_the_file(encoder):
    texts = ["a spy", "the new salt is a metal", "", "my plum"]
    corpus = EncodedCorpus("texts", encoder, encoder.tokenize(texts, 100), frozen=True)
    batch = corpus.inputs(pack_flat(*corpus.take(np.array([3, 0, 1])), width=2))
    expected = np.concatenate([np.zeros((3, 16)), *vectors_of(encoder, [*texts[:2], texts[3]])])
    np.testing.assert_allclose(batch.vectors, expected, atol=2e-3)


@pytest.mark.parametrize("tokens", [38, 39, 76, 100])
def test_a_long_text_is_read_as_its_windows_would_be(encoder, tokens):
    words = np.random.default_rng(0).choice(WORDS[6:], tokens)
    windows = [" ".join(words[i : i + 38]) for i in range(0, tokens, 38)]
    whole = encoder.tokenize(["a spy", " ".join(words)], 1000)
    corpus = EncodedCorpus("texts", encoder, whole, frozen=True)
    batch = corpus.inputs(pack_flat(*corpus.take(np.array([1])), width=2))
    assert whole.cut == 0
    np.testing.assert_allclose(
        batch.vectors[3:], np.concatenate(vectors_of(encoder, windows)), atol=2e-3
    )


def test_vectors_that_the_disk_cannot_hold_are_refused_before_the_work(encoder):
    corpus = EncodedCorpus("texts", encoder, encoder.tokenize(["a spy"], 100), frozen=True)
    with (
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=100)),
        pytest.raises(InputError, match="Set TMPDIR"),
    ):
        corpus.inputs(pack_flat(*corpus.take(np.array([0])), width=2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mpnet"}, "its architecture is mpnet, and only bert, distilbert"),
        ({"position_embedding_type": "relative_key"}, "not plain bert: position_embedding_type"),
        ({"hidden_act": "mish"}, "its activation is mish"),
        ({"hidden_size": "wide"}, "whole number for hidden_size"),
        ({"num_hidden_layers": 2}, "missing from PyTorch's weights: bert/blocks/1"),
        ({"num_hidden_layers": 10**9}, "layers"),
        ({"intermediate_size": 32}, "the weights do not match"),
    ],
)
def test_settings_that_do_not_fit_are_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_encoder(str(tiny_bert(tmp_path, **changes)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "not a folder with a config.json"),
        ("config.json", "{", "config.json is damaged"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs", "model.safetensors is damaged"),
        ("vocab.txt", None, "no tokenizer.json or vocab.txt"),
        ("vocab.txt", "\n".join([*WORDS, "more"]), "its tokenizer has 22 tokens"),
        ("tokenizer.json", json.dumps({"model": 1}), "its tokenizer is damaged"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, content, message):
    path = tiny_bert(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=message):
        load_encoder(str(tmp_path))


def test_a_failed_download_gives_its_cause():
    with (
        mock.patch("huggingface_hub.snapshot_download", side_effect=OSError("no route\nmore")),
        pytest.raises(InputError, match=r"some/name .* could not be downloaded .*\(no route\)"),
    ):
        load_encoder("some/name")


def test_the_extra_is_named(bert, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(MissingExtraError, match=r"\[encoder\]"):
        load_encoder(str(bert))
