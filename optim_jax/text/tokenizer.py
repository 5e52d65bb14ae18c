"""A pretrained encoder's tokenizer, from the files in its folder, through ``tokenizers``.

``tokenizer.json`` is not the whole truth. Transformers takes only the vocabulary from it, builds
the rest from the tokenizer's class and its settings, and adds the tokens of three more files.
Sentence Transformers lays its own settings over that. This module follows both.
"""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from optim_jax.errors import MissingExtraError
from optim_jax.pytorch.conversion.files import read_json
from optim_jax.text.confidence.wording import IGNORED, UNSEEN, kind_of
from optim_jax.text.vocabulary import Corpus

Json = dict[str, Any]
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "sentence_bert_config.json",
)
_AS_IN_THE_FILE = ("PreTrainedTokenizer", "TokenizersBackend")
MARKS = 2  # one before a text, and one after it
_TEXTS_AT_ONCE = 256
_WORD_STARTS = "\u0120\u2581"  # what byte pairs and SentencePiece write for a space
_CHARACTERS_PER_TOKEN = 100  # far more than any text has, so that the rest need not be tokenized


def specification(folder: Path) -> Json:
    """What a ``tokenizer.json`` would hold that needs no other file, and neither pads nor cuts."""
    settings = _settings(folder)
    whole = _read(folder, "tokenizer.json") or _from_word_list(folder)
    family = _family(folder, settings, whole)
    added = _added_tokens(folder, settings, whole, family)
    if family is not None:
        settings = family.marks | settings
        ids = vocabulary(whole) | {token["content"]: token["id"] for token in added}
        marks = [_content(settings[name]) for name in family.around]
        if missing := [x for x in (*marks, _content(settings["unk_token"])) if x not in ids]:
            raise ValueError(f"its vocabulary has no {missing[0]}")
        first, last = ([mark, ids[mark]] for mark in marks)
        processor = {"type": "BertProcessing", "cls": first, "sep": last}
        whole = {"version": "1.0", "post_processor": processor, **family.build(whole, settings)}
    if _read(folder, "sentence_bert_config.json").get("do_lower_case"):
        steps = [{"type": "Lowercase"}, *filter(None, [whole.get("normalizer")])]
        whole["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return whole | {"added_tokens": added, "padding": None, "truncation": None}


def longest_text(folder: Path) -> int | None:
    """The number of tokens, with the marks, at which the files say to cut a text."""
    settings = _read(folder, "tokenizer_config.json")
    limits = (
        _read(folder, "sentence_bert_config.json").get("max_seq_length"),
        settings.get("model_max_length"),
        settings.get("max_len"),
    )
    limit = next((x for x in limits if x is not None), None)
    if limit is not None and not (isinstance(limit, int | float) and limit > 2):
        raise ValueError(f"its max_seq_length or model_max_length is {limit!r}")
    return None if limit is None else int(min(limit, 2**31))


def _word_pieces(whole: Json, settings: Json) -> Json:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": whole["model"]["vocab"],
            "unk_token": _content(settings["unk_token"]),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _byte_pairs(whole: Json, settings: Json) -> Json:
    model = whole["model"]
    spaced = bool(settings.get("add_prefix_space"))
    return {
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": spaced, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"]},
    }


def _sentence_pieces(whole: Json, settings: Json) -> Json:
    normalizer = whole.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": True}
    return {
        "normalizer": next((x for x in steps if x.get("type") == "Precompiled"), None),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "model": whole["model"] | {"type": "Unigram", "byte_fallback": False},
    }


class _Family(NamedTuple):
    """Tokenizers that are built alike, and whose kind of vocabulary alone has the key ``sign``.

    ``marks`` are the usual special tokens, and ``around`` names the two that enclose a text.
    """

    build: Callable[[Json, Json], Json]
    sign: str
    marks: dict[str, str]
    around: tuple[str, str]


_SQUARE = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_POINTED = {f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")}
_POINTED |= {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
_BERT = _Family(_word_pieces, "max_input_chars_per_word", _SQUARE, ("cls_token", "sep_token"))
_ROBERTA = _Family(_byte_pairs, "merges", _POINTED, ("cls_token", "sep_token"))
_XLM_ROBERTA = _Family(_sentence_pieces, "unk_id", _POINTED, ("bos_token", "eos_token"))
_BY_MODEL_TYPE = {
    "bert": _BERT,
    "distilbert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _XLM_ROBERTA,
    "camembert": _XLM_ROBERTA,
}
_BY_CLASS = {
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "RobertaTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": _XLM_ROBERTA,
    "CamembertTokenizer": _XLM_ROBERTA,
}


def _family(folder: Path, settings: Json, whole: Json) -> _Family | None:
    """How the tokenizer is built, or None if ``tokenizer.json`` is to be run as it is."""
    for key in ("auto_map", "split_special_tokens"):
        if settings.get(key):
            raise ValueError(f"its tokenizer sets {key}, which cannot be followed")
    config = _read(folder, "config.json")
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if not named:
        family = _BY_MODEL_TYPE[config.get("model_type", "bert")]
        return family if family.sign in whole["model"] else None
    name = str(named).removesuffix("Fast")
    if name in _AS_IN_THE_FILE:
        return None
    if name not in _BY_CLASS:
        known = ", ".join([*_BY_CLASS, "PreTrainedTokenizerFast"])
        raise ValueError(f"its tokenizer_class is {named}, and only {known} can be run")
    if _BY_CLASS[name].sign not in whole["model"]:
        raise ValueError(
            f"its tokenizer_class is {named}, but its vocabulary is of another kind. If its "
            "tokenizer.json is right, set tokenizer_class to PreTrainedTokenizerFast"
        )
    return _BY_CLASS[name]


def _settings(folder: Path) -> Json:
    """Older models keep their special tokens in a file of their own."""
    settings = _read(folder, "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | _read(folder, "special_tokens_map.json")


def _added_tokens(folder: Path, settings: Json, whole: Json, family: _Family | None) -> list[Json]:
    """The tokens that are found in a text before it is split, with their ids."""
    special = _special_tokens(settings)
    in_file = {token["id"]: token for token in whole.get("added_tokens", ())}
    if "added_tokens_decoder" in settings:
        listed = {int(i): token for i, token in settings["added_tokens_decoder"].items()}
        listed = listed if family else in_file | listed
    else:
        names = set(map(_content, special))
        older = _read(folder, "added_tokens.json").items()
        listed = {i: {"content": word, "special": word in names} for word, i in older} | in_file
    tokens = {token["content"]: token for _, token in sorted(listed.items())}
    ids = vocabulary(whole)
    usual = [x for key, x in family.marks.items() if key not in settings] if family else []
    for mark in (*special, *(x for x in usual if x in ids)):
        fields = mark if isinstance(mark, dict) else {"content": mark}
        tokens.setdefault(fields["content"], fields | {"special": True})
    return [_in_full(token, ids.setdefault(word, len(ids))) for word, token in tokens.items()]


def _special_tokens(settings: Json) -> list[str | Json]:
    named = [x for key, x in settings.items() if key.endswith("_token")]
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or ()
    more = more.values() if isinstance(more, dict) else more
    return [x for x in (*named, *more) if isinstance(x, str | dict)]


def _in_full(token: Json, number: int) -> Json:
    special = token.get("special", False)
    flags = {name: token.get(name, False) for name in ("single_word", "lstrip", "rstrip")}
    flags |= {"normalized": token.get("normalized", not special), "special": special}
    return {"id": number, "content": token["content"], **flags}


def _from_word_list(folder: Path) -> Json:
    """As much of a specification as the list of words that older BERTs have gives."""
    path = folder / "vocab.txt"
    if not path.is_file():
        raise ValueError("it has no tokenizer.json or vocab.txt: save its tokenizer there too")
    words = path.read_text("utf-8").removesuffix("\n").split("\n")
    return {"model": {"vocab": {word: i for i, word in enumerate(words)}, _BERT.sign: 100}}


def vocabulary(whole: Json) -> dict[str, int]:
    """The ids of a specification's tokens, without the added ones."""
    words = whole["model"]["vocab"]
    return dict(words) if isinstance(words, dict) else {x: i for i, (x, _) in enumerate(words)}


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _read(folder: Path, name: str) -> Json:
    return read_json(folder / name) if (folder / name).is_file() else {}


def library() -> ModuleType:
    try:
        import tokenizers
    except ImportError:
        raise MissingExtraError.naming("An encoder", "encoder") from None
    return tokenizers


def engine_of(specification: str) -> Any:
    """What encodes texts. From the library's version 1, a tokenizer must be compiled for that."""
    parsed = library().Tokenizer.from_str(specification)
    return parsed.compile() if hasattr(parsed, "compile") else parsed


def _in_windows(row: list[int], context: int) -> list[int]:
    first, *tokens, last = row
    size = context - MARKS
    windows = ([first, *tokens[i : i + size], last] for i in range(0, len(tokens), size))
    return list(itertools.chain.from_iterable(windows))


class Tokenizer:
    """Runs a ``specification``, which is the text of a ``tokenizer.json``."""

    def __init__(self, specification: str) -> None:
        self.specification = specification
        library()
        try:
            self._engine = engine_of(specification)
            self.size = self._engine.get_vocab_size()
            self.marks = list(self._engine.encode("").ids)
        except Exception as error:  # the library raises no narrower type
            raise ValueError(f"its tokenizer is damaged ({error})") from error
        if len(self.marks) != MARKS:
            raise ValueError("its tokenizer does not put a mark before and after a text")

    @classmethod
    def of_model(cls, folder: Path) -> "Tokenizer":
        """Read the tokenizer in a model's folder."""
        try:
            return cls(json.dumps(specification(folder)))
        except (TypeError, KeyError, AttributeError) as error:  # a file has another structure
            raise ValueError(f"its tokenizer is damaged ({error!r})") from error

    def encode(self, texts: Sequence[str], max_tokens: int, context: int) -> Corpus:
        """Number each text's first ``max_tokens`` tokens, in windows that each have the marks.

        With its marks, each window but a text's last has ``context`` tokens.
        """
        parts = [np.empty(0, np.int32)]
        lengths = [0]
        cut = 0
        room = max_tokens + MARKS
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            heads = [x[: room * _CHARACTERS_PER_TOKEN].encode(errors="replace") for x in some]
            rows = [row.ids for row in self._engine.encode_batch([*map(bytes.decode, heads)])]
            cut += sum(len(row) > room for row in rows)
            rows = [row[: room - 1] + row[-1:] if len(row) > room else row for row in rows]
            rows = [_in_windows(row, context) if len(row) > context else row for row in rows]
            parts.append(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
            lengths += map(len, rows)
        return Corpus(np.concatenate(parts), np.cumsum(lengths), cut)

    def words(self) -> list[str]:
        """The tokens that are whole words, in the order of their ids."""
        ids = vocabulary(json.loads(self.specification))
        words = (token.lstrip(_WORD_STARTS) for token in sorted(ids, key=ids.__getitem__))
        return list(dict.fromkeys(word for word in words if len(word) > 1 and word.isalpha()))

    def kinds(self) -> np.ndarray:
        """For each id, what it is to a model that has seen all tokens. None knows a special one."""
        whole = json.loads(self.specification)
        kinds = {i: kind_of(token.lstrip(_WORD_STARTS)) for token, i in vocabulary(whole).items()}
        for token in whole.get("added_tokens", ()):
            kinds[token["id"]] = UNSEEN if token["special"] else kind_of(token["content"])
        kinds |= dict.fromkeys(self.marks, IGNORED)
        return np.array([kinds.get(i, UNSEEN) for i in range(max(self.size, max(kinds) + 1))], "i1")

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.specification,)
