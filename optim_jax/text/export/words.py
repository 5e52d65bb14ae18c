"""The CNN's own way of cutting texts, as a ``tokenizer.json``.

The library's tables of Unicode differ from Python's, and from one of its versions to the next. The
file therefore names its characters itself, and relies on those tables only for old characters.
"""

import functools
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import regex

from optim_jax.models.packing import BEGIN, END, UNKNOWN
from optim_jax.text.vocabulary import LETTER, MARK, SYMBOL, normalize

Json = dict[str, Any]
GOES_ON = "##"  # before a letter that is not its word's first
_RESERVED = "[BEGIN]", "[END]", "[UNKNOWN]"
_RANGES = 5000  # in one class of a pattern, where the library allows 10,000
# All characters of one kind are cut alike.
_KINDS = (
    f"[{LETTER}--{MARK}]",
    f"[{LETTER}&&{MARK}]",
    f"[{MARK}--{LETTER}]",
    f"[{SYMBOL}--{LETTER}--{MARK}]",
)
# The characters that have got a compatibility form since Unicode 9, where older versions stop.
_RECENT = regex.compile(
    "[\u32ff\ua7f1-\ua7f4\uab69\U00010781-\U000107ba\U0001ccd6-\U0001ccf9\U0001e030-\U0001e06d"
    "\U0001f16c\U0001fbf0-\U0001fbf9]"
)


def by_words(words: Sequence[str]) -> Json:
    """A tokenizer that gives the ids of a ``Vocabulary``."""
    model = {"type": "WordLevel", "vocab": _numbered(words), "unk_token": _RESERVED[UNKNOWN]}
    return _specification(model, set("".join(words)))


def by_letters(words: Sequence[str], pieces: Sequence[str]) -> tuple[Json, list[str]]:
    """A tokenizer that spells out each unknown word, and its tokens after the reserved ones."""
    known = set("".join([*words, *pieces]))
    letters = sorted(_alphabet(known)[0])
    tokens = list(dict.fromkeys([*words, *letters, *(GOES_ON + x for x in letters)]))
    model = {
        "type": "BPE",
        "vocab": _numbered(tokens),
        "merges": [],
        "ignore_merges": True,
        "continuing_subword_prefix": GOES_ON,
        "unk_token": _RESERVED[UNKNOWN],
    }
    return _specification(model, known), tokens


def _numbered(tokens: Sequence[str]) -> dict[str, int]:
    return {token: i for i, token in enumerate([*_RESERVED, *tokens])}


def _specification(model: Json, known: set[str]) -> Json:
    """The characters that are not ``known`` become one stand-in for each kind."""
    alphabet, stand_ins = _alphabet(known)
    is_strange = np.ones(sys.maxunicode + 1, bool)
    is_strange[_codes(alphabet)] = False

    def standing_in(is_chosen: np.ndarray) -> list[Json]:
        own = (codes[is_chosen[codes]] for codes in _kinds())
        pairs = zip(own, stand_ins, strict=True)
        return [_replace("Regex", _one_of(codes), x) for codes, x in pairs if len(codes)]

    early, late, is_unassigned = _differences()
    steps = [
        *standing_in(is_strange & is_unassigned),  # Python leaves these alone
        *(_replace("String", x, unicodedata.normalize("NFKC", x)) for x in early),
        {"type": "NFKC"},
        {"type": "Lowercase"},
        *(_replace("String", x, normalize(x)) for x in late),
        *standing_in(is_strange),
    ]
    letter, symbol, mark = (_one_of(_codes(_all(x, alphabet))) for x in (LETTER, SYMBOL, MARK))
    pattern = {"Regex": f"{letter}+|{symbol}{mark}*"}
    marks = {"cls": [_RESERVED[BEGIN], BEGIN], "sep": [_RESERVED[END], END]}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": pattern,
            "behavior": "Removed",
            "invert": True,
        },
        "post_processor": {"type": "BertProcessing", **marks},
        "model": model,
    }


def _alphabet(known: set[str]) -> tuple[str, list[str]]:
    """The characters that are left after the replacements, and each kind's stand-in.

    That is one that is not ``known``, and that no normalization touches. A kind that has none stays
    as it is.
    """

    def is_inert(x: str) -> bool:
        is_plain = unicodedata.category(x) != "Cn" and not unicodedata.combining(x)
        return is_plain and normalize(x) == x == x.lower() and x not in known

    stand_ins = [next(filter(is_inert, map(chr, reversed(codes))), "") for codes in _kinds()]
    added = (x or map(chr, codes) for x, codes in zip(stand_ins, _kinds(), strict=True))
    return "".join(known.union(*added)), stand_ins


@functools.cache
def _everything() -> str:
    return "".join(map(chr, [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]))


@functools.cache
def _kinds() -> list[np.ndarray]:
    return [_codes(_all(kind, _everything())) for kind in _KINDS]


@functools.cache
def _differences() -> tuple[list[str], list[str], np.ndarray]:
    """What to replace before the library's NFKC and after its lower case, and what Python lacks."""
    assigned = [x for x in _everything() if unicodedata.category(x) != "Cn"]
    early = [x for x in _RECENT.findall(_everything()) if not unicodedata.is_normalized("NFKC", x)]
    lower = (x for x in assigned if unicodedata.is_normalized("NFKC", x) and x == x.lower())
    is_unassigned = np.ones(sys.maxunicode + 1, bool)
    is_unassigned[_codes(assigned)] = False
    return early, [x for x in lower if normalize(x) != x], is_unassigned


def _all(kind: str, text: str) -> str:
    return "".join(regex.findall(f"{kind}+", text, regex.V1))


def _codes(characters: Iterable[str]) -> np.ndarray:
    return np.sort(np.fromiter(map(ord, characters), int))


def _one_of(codes: np.ndarray) -> str:
    """A pattern for any of these characters, whose codes are sorted."""
    runs = np.split(codes, np.flatnonzero(np.diff(codes) > 1) + 1)
    ranges = [rf"\x{{{run[0]:x}}}-\x{{{run[-1]:x}}}" for run in runs]
    classes = ("".join(ranges[i : i + _RANGES]) for i in range(0, len(ranges), _RANGES))
    return "(?:[" + "]|[".join(classes) + "])"


def _replace(kind: str, pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}
