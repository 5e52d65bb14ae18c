"""A pretrained encoder's tokenizer, through Hugging Face's ``tokenizers`` before and after 1.0."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from optim_jax.errors import MissingExtraError
from optim_jax.text import tokenizer_files
from optim_jax.text.vocabulary import Corpus

MARKS = 2  # one before a text, and one after it
_TEXTS_AT_ONCE = 256
_WORD_STARTS = "\u0120\u2581"  # what byte pairs and SentencePiece write for a space
_CHARACTERS_PER_TOKEN = 100  # far more than any text has, so that the rest need not be tokenized


def library() -> ModuleType:
    try:
        import tokenizers
    except ImportError:
        raise MissingExtraError.naming("An encoder", "encoder") from None
    return tokenizers


class Tokenizer:
    """Runs a ``specification``, which is the text of a ``tokenizer.json``."""

    def __init__(self, specification: str) -> None:
        self.specification, parse = specification, library().Tokenizer.from_str
        try:
            parsed = parse(specification)
            self._engine = parsed.compile() if hasattr(parsed, "compile") else parsed
            self.size, marks = self._engine.get_vocab_size(), len(self._engine.encode("").ids)
        except Exception as error:  # the library raises no narrower type
            raise ValueError(f"its tokenizer is damaged ({error})") from error
        if marks != MARKS:
            raise ValueError("its tokenizer does not put a mark before and after a text")

    @classmethod
    def of_model(cls, folder: Path) -> "Tokenizer":
        """Read the tokenizer in a model's folder."""
        try:
            return cls(json.dumps(tokenizer_files.specification(folder)))
        except (TypeError, KeyError, AttributeError) as error:  # a file has another structure
            raise ValueError(f"its tokenizer is damaged ({error!r})") from error

    def encode(self, texts: Sequence[str], max_tokens: int) -> Corpus:
        """Number each text's first ``max_tokens`` tokens, between the marks."""
        parts, lengths, cut, room = [np.empty(0, np.int32)], [0], 0, max_tokens + MARKS
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            heads = [x[: room * _CHARACTERS_PER_TOKEN].encode(errors="replace") for x in some]
            rows = [row.ids for row in self._engine.encode_batch([*map(bytes.decode, heads)])]
            cut += sum(len(row) > room for row in rows)
            rows = [row[: room - 1] + row[-1:] if len(row) > room else row for row in rows]
            parts.append(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
            lengths += map(len, rows)
        return Corpus(np.concatenate(parts), np.cumsum(lengths), cut)

    def words(self) -> list[str]:
        """The tokens that are whole words, in the order of their ids."""
        ids = tokenizer_files.vocabulary(json.loads(self.specification))
        words = (token.lstrip(_WORD_STARTS) for token in sorted(ids, key=ids.__getitem__))
        return list(dict.fromkeys(word for word in words if len(word) > 1 and word.isalpha()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.specification,)
