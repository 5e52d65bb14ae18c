"""From texts to the ids of their words, and of the character n-grams in those.

Stored models depend on how texts and words are cut, so a change to that needs a new format version.
"""

import array
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import regex

from optim_jax.models.ensemble import Spelled
from optim_jax.models.packing import BEGIN, END, RESERVED, UNKNOWN, Packed
from optim_jax.text.confidence.wording import IGNORED, UNSEEN, kind_of

# Scripts that are written without spaces: each of their characters is a token.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc"
LETTER = rf"[\w--[{_UNSPACED}]]"
SYMBOL = r"[^\s\p{Cf}]"
MARK = r"\p{M}"
_TOKEN = regex.compile(f"{LETTER}+|{SYMBOL}{MARK}*", regex.V1)
_ASCII_TOKEN = re.compile(r"\w+|\S", re.ASCII)
# The quotes and dashes that word processors put in the place of typed ones.
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")
PIECE_SIZES = 3, 4
PIECES_PER_WORD = 16
PIECE_LETTERS = 32  # only a word's first are cut into pieces


def normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_PLAIN)


def tokenize(text: str) -> list[str]:
    """Lower-case words, and each other character alone.

    >>> tokenize("Can't pay 5€ 今日")
    ['can', "'", 't', 'pay', '5', '€', '今', '日']
    """
    if text.isascii():  # the same tokens, in a quarter of the time
        return _ASCII_TOKEN.findall(text.lower())
    return _TOKEN.findall(normalize(text))


class Corpus(NamedTuple):
    """Rows of token ids end to end. Row ``i`` is ``tokens[starts[i]:starts[i + 1]]``."""

    tokens: np.ndarray
    starts: np.ndarray
    cut: int  # rows that lost their end
    spellings: np.ndarray | None = None  # for an ensemble: each id's rows of the embedding table

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of ``rows`` end to end, and the rows' lengths."""
        places, lengths = self.places(rows)
        return self.tokens[places], lengths

    def places(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As :meth:`take`, with each token's place in ``tokens``."""
        lengths = self.starts[rows + 1] - self.starts[rows]
        shifts = np.repeat(self.starts[rows] - (np.cumsum(lengths) - lengths), lengths)
        return shifts + np.arange(len(shifts)), lengths

    def table_ids(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As :meth:`take`, with the ids that the words have in the vocabulary."""
        tokens, lengths = self.take(rows)
        return tokens if self.spellings is None else self.spellings[tokens, 0], lengths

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

    def kinds(self) -> np.ndarray:
        """For each id, what it is to a model that has seen all of these words."""
        return np.array([IGNORED, IGNORED, UNSEEN, *map(kind_of, self.words)], np.int8)

    def encode(self, texts: "Iterable[str] | Tokenized", max_tokens: int) -> Corpus:
        corpus, words = tokenized(texts, max_tokens)
        known = map(self.ids.get, words, itertools.repeat(UNKNOWN))
        ids = np.fromiter(itertools.chain(range(RESERVED), known), np.int32)
        return corpus._replace(tokens=ids[corpus.tokens])


class Tokenized(NamedTuple):
    """Texts whose ids, after the reserved ones, number their own ``words``."""

    corpus: Corpus
    words: list[str]


def tokenized(texts: Iterable[str] | Tokenized, max_tokens: int) -> Tokenized:
    """Number each text's first ``max_tokens`` tokens, between the begin and end marks."""
    if isinstance(texts, Tokenized):
        return texts
    ids: dict[str, int] = defaultdict(itertools.count(RESERVED).__next__)
    tokens = array.array("i")
    starts = array.array("q", [0])
    cut = 0
    look_up = ids.__getitem__
    for words in map(tokenize, texts):
        if len(words) > max_tokens:
            cut = cut + 1
            words = words[:max_tokens]
        tokens.fromlist([BEGIN, *map(look_up, words), END])
        starts.append(len(tokens))
    return Tokenized(Corpus(np.asarray(tokens), np.asarray(starts), cut), list(ids))


def frequent_words(texts: Iterable[str] | Tokenized, max_tokens: int) -> list[str]:
    """All the words, the most frequent first and ties in alphabetical order."""
    corpus, words = tokenized(texts, max_tokens)
    counts = np.zeros(RESERVED + len(words), np.int64)
    np.add.at(counts, corpus.tokens, 1)
    return [word for _, word in sorted(zip((-counts[RESERVED:]).tolist(), words, strict=True))]


def pieces_of(word: str) -> list[str]:
    """The runs of three and of four characters, with the word's ends marked.

    >>> pieces_of("pay")
    ['<pa', 'pay', 'ay>', '<pay', 'pay>']
    """
    marked = f"<{word[:PIECE_LETTERS]}>"
    return [marked[i : i + n] for n in PIECE_SIZES for i in range(len(marked) - n + 1)]


def shared_pieces(words: Iterable[str], most: int) -> list[str]:
    """The ``most`` pieces that are in the most words. One that a single word has adds nothing."""
    counts = Counter(piece for word in words for piece in set(pieces_of(word))) if most else {}
    return sorted((p for p, n in counts.items() if n > 1), key=lambda p: (-counts[p], p))[:most]


class Speller:
    """Finds a word's rows in an embedding table that has the words' first, then the pieces'."""

    def __init__(self, vocabulary: Vocabulary, pieces: Sequence[str]) -> None:
        self._vocabulary = vocabulary
        self._rows = {piece: i for i, piece in enumerate(pieces, len(vocabulary))}
        self._width = 1 + (PIECES_PER_WORD if pieces else 0)

    def encode(self, texts: Iterable[str] | Tokenized, max_tokens: int) -> Corpus:
        """A corpus with ids of its own for the words, known or not, and their ``spellings``."""
        corpus, words = tokenized(texts, max_tokens)
        return corpus._replace(spellings=self.spellings(words))

    def spellings(self, words: Iterable[str]) -> np.ndarray:
        """The rows of the reserved ids and then of each word: its own, and its pieces' or 0."""
        rows = array.array("i")
        for own in range(RESERVED):
            rows.extend([own, *[0] * (self._width - 1)])
        for word in words:
            own = self._vocabulary.ids.get(word, UNKNOWN)
            known = filter(None, map(self._rows.get, pieces_of(word)))
            padded = itertools.chain([own], known, itertools.repeat(0))
            rows.extend(itertools.islice(padded, self._width))
        return np.array(rows, np.int32).reshape(-1, self._width)
