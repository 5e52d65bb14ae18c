"""Character n-grams, by which rare, misspelt and unseen words borrow from others.

Stored models depend on how a word is cut, so a change to that needs a new format version.
"""

import array
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from optim_jax.models.packing import RESERVED, UNKNOWN
from optim_jax.text.vocabulary import Corpus, Tokenized, Vocabulary, tokenized

_PIECES_PER_WORD = 16
_LETTERS = 32  # only a word's first are cut into pieces


def pieces_of(word: str) -> list[str]:
    """The runs of three and of four characters, with the word's ends marked.

    >>> pieces_of("pay")
    ['<pa', 'pay', 'ay>', '<pay', 'pay>']
    """
    marked = f"<{word[:_LETTERS]}>"
    return [marked[i : i + n] for n in (3, 4) for i in range(len(marked) - n + 1)]


def shared_pieces(words: Iterable[str], most: int) -> list[str]:
    """The ``most`` pieces that are in the most words. One that a single word has adds nothing."""
    counts = Counter(piece for word in words for piece in set(pieces_of(word))) if most else {}
    return sorted((p for p, n in counts.items() if n > 1), key=lambda p: (-counts[p], p))[:most]


class Speller:
    """Finds a word's rows in an embedding table that has the words' first, then the pieces'."""

    def __init__(self, vocabulary: Vocabulary, pieces: Sequence[str]) -> None:
        self._vocabulary = vocabulary
        self._rows = {piece: i for i, piece in enumerate(pieces, len(vocabulary))}
        self._width = 1 + (_PIECES_PER_WORD if pieces else 0)

    def encode(self, texts: Iterable[str] | Tokenized, max_tokens: int) -> Corpus:
        """A corpus with ids of its own for the words, known or not, and their ``spellings``."""
        corpus, words = tokenized(texts, max_tokens)
        rows = array.array("i")
        for own in range(RESERVED):
            rows.extend([own, *[0] * (self._width - 1)])
        for word in words:
            own = self._vocabulary.ids.get(word, UNKNOWN)
            known = filter(None, map(self._rows.get, pieces_of(word)))
            padded = itertools.chain([own], known, itertools.repeat(0))
            rows.extend(itertools.islice(padded, self._width))
        return corpus._replace(spellings=np.array(rows, np.int32).reshape(-1, self._width))
