"""From texts to token ids.

Stored models depend on how a text is split, so a change to that needs a new format version.
"""

import array
import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import regex

from optim_jax.models.ensemble import Spelled
from optim_jax.models.packing import BEGIN, END, RESERVED, UNKNOWN, Packed

# Scripts that are written without spaces: each of their characters is a token.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc"
_TOKEN = regex.compile(rf"[\w--[{_UNSPACED}]]+|[^\s\p{{Cf}}]\p{{M}}*", regex.V1)
# The quotes and dashes that word processors put in the place of typed ones.
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")


def normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_PLAIN)


def tokenize(text: str) -> list[str]:
    """Lower-case words, and each other character alone.

    >>> tokenize("Can't pay 5€ 今日")
    ['can', "'", 't', 'pay', '5', '€', '今', '日']
    """
    return _TOKEN.findall(normalize(text))


class Corpus(NamedTuple):
    """Rows of token ids end to end. Row ``i`` is ``tokens[starts[i]:starts[i + 1]]``."""

    tokens: np.ndarray
    starts: np.ndarray
    cut: int  # rows that lost their end
    spellings: np.ndarray | None = None  # for an ensemble: each id's rows of the embedding table

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of ``rows`` end to end, and the rows' lengths."""
        lengths = self.starts[rows + 1] - self.starts[rows]
        shifts = np.repeat(self.starts[rows] - (np.cumsum(lengths) - lengths), lengths)
        return self.tokens[shifts + np.arange(len(shifts))], lengths

    def inputs(self, packed: Packed) -> Packed | Spelled:
        """What the network takes for a batch of these ids."""
        return packed if self.spellings is None else Spelled(packed, self.spellings[packed.words])


class Vocabulary:
    """Words and their ids, which come after the reserved ones."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.ids = {word: i for i, word in enumerate(self.words, RESERVED)}

    def __len__(self) -> int:
        return RESERVED + len(self.words)

    def encode(self, texts: Iterable[str], max_tokens: int) -> Corpus:
        return encode(texts, max_tokens, lambda x: map(self.ids.get, x, itertools.repeat(UNKNOWN)))


def encode(
    texts: Iterable[str], max_tokens: int, look_up: Callable[[list[str]], Iterable[int]]
) -> Corpus:
    """The ids of each text's first ``max_tokens`` tokens, between the begin and end marks."""
    tokens, starts, cut = array.array("i"), array.array("q", [0]), 0
    for text in texts:
        words = tokenize(text)
        cut += len(words) > max_tokens
        tokens.append(BEGIN)
        tokens.extend(look_up(words[:max_tokens]))
        tokens.append(END)
        starts.append(len(tokens))
    return Corpus(np.array(tokens, np.int32), np.array(starts), cut)


def frequent_words(texts: Iterable[str], max_tokens: int) -> list[str]:
    """All the words, the most frequent first and ties in alphabetical order."""
    counts = Counter(word for text in texts for word in tokenize(text)[:max_tokens])
    return sorted(counts, key=lambda word: (-counts[word], word))
