"""An encoder's tokens are those that Transformers and Sentence Transformers give it."""

import functools
import json
import shutil

import pytest

from optim_jax.errors import InputError
from optim_jax.text.encoder import load_encoder
from optim_jax.text.tokenizer import FILES, Tokenizer
from tests.encoders import WORDS, tiny_bert

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROBERTA = "FacebookAI/roberta-base"
XLM = "FacebookAI/xlm-roberta-base"
TEXTS = [
    "Where is my Card?",
    "",
    " Ich möchte  5 € überweisen, 今日は naïve 🙂\n",
    "a [SEP] b [sep] [MASK] <mask> </s> [E1] c",
    "Neobanking and neobanks",
]


def written(folder, files):
    """Add to the JSON files of these names, and remove those whose additions are None."""
    for name, more in files.items():
        path = folder / name
        if more is None:
            path.unlink()
        else:
            path.write_text(
                json.dumps((json.loads(path.read_text()) if path.exists() else {}) | more)
            )
    return folder


def settings(**values):
    return {"tokenizer_config.json": values}


@functools.cache
def downloaded(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["config.json", *FILES])


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("name", "files"),
    [
        (MINILM, {"tokenizer.json": None}),
        (MINILM, settings(do_lower_case=False, strip_accents=True, tokenize_chinese_chars=False)),
        (MINILM, settings(do_lower_case=False, tokenizer_class="PreTrainedTokenizerFast")),
        (MINILM, settings(tokenizer_class="ElectraTokenizerFast", strip_accents=False)),
        (MINILM, {"added_tokens.json": {"[E1]": 30523, "neobank": 30522}}),
        (
            MINILM,
            {
                "tokenizer.json": None,
                "added_tokens.json": {"neobank": 30522, "[E1]": 30523},
                "special_tokens_map.json": {"additional_special_tokens": ["[E1]"]},
            },
        ),
        (
            MINILM,
            settings(
                cls_token="[unused1]",
                added_tokens_decoder={"30522": {"content": "neobanks", "single_word": True}},
            ),
        ),
        ("google-bert/bert-base-cased", {}),
        (ROBERTA, {}),
        (ROBERTA, settings(add_prefix_space=True)),
        (XLM, settings(add_prefix_space=False)),
        (XLM, settings(tokenizer_class="CamembertTokenizer")),
    ],
)
def test_the_tokens_are_those_of_transformers(tmp_path, name, files):
    from transformers import AutoTokenizer

    folder = written(shutil.copytree(downloaded(name), tmp_path / "model"), files)
    theirs = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    assert Tokenizer.of_model(folder).encode(TEXTS, 500, 512).tokens.tolist() == [
        i for x in theirs for i in x
    ]


@pytest.mark.parametrize(
    ("files", "tokens"),
    [
        ({}, "the spy [SEP] a plum"),
        (settings(do_lower_case=False), "[UNK] spy [SEP] a plum"),
        (settings(model_max_length=5), "the spy [SEP]"),
        (
            settings(do_lower_case=False, model_max_length=5)
            | {"sentence_bert_config.json": {"max_seq_length": 4, "do_lower_case": True}},
            "the spy",
        ),
    ],
)
def test_each_file_has_its_say(tmp_path, files, tokens):
    encoder = load_encoder(str(written(tiny_bert(tmp_path), files)))
    found = [WORDS[i] for i in encoder.tokenize(["The spy [SEP] a plum"], encoder.window).tokens]
    assert found == ["[CLS]", *tokens.split(), "[SEP]"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (settings(tokenizer_class="BertJapaneseTokenizer"), "is BertJapaneseTokenizer, and only"),
        ({"config.json": {"tokenizer_class": "RobertaTokenizer"}}, "vocabulary is of another kind"),
        (settings(auto_map={"AutoTokenizer": ["own.Tokenizer", None]}), "sets auto_map"),
        (settings(sep_token=None), "its tokenizer is damaged"),
        ({"added_tokens.json": {"more": len(WORDS)}}, "its tokenizer has 22 tokens"),
        ({"sentence_bert_config.json": {"max_seq_length": "long"}}, "max_seq_length"),
    ],
)
def test_a_tokenizer_that_cannot_be_followed_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load_encoder(str(written(tiny_bert(tmp_path), files)))
