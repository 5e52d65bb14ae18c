"""Word vectors from GloVe, word2vec-text and ``word<TAB>numbers`` files."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from optim_jax.data.examples import MAX_TEXT_CHARACTERS
from optim_jax.data.formats import refuse_other_formats
from optim_jax.data.reading import undecodable
from optim_jax.errors import InputError, log

# Words may hold other kinds of space, such as the thin one in "10 000".
_SPACES = re.compile("[ \t]+")


def read_vectors(
    path: Path, ids: Mapping[str, int], normalize: Callable[[str], str], encoding: str
) -> dict[int, np.ndarray]:
    """Read the vectors of the words in ``ids``, by id. The file is streamed.

    A word that is spelt as in ``ids`` wins over others that ``normalize`` turns into it.
    """
    refuse_other_formats(path)
    lines = _lines(path, encoding)
    top = list(itertools.islice(lines, 2))
    if len(top) == 2 and _is_count_line(top[0][1], top[1][1]):
        del top[0]
    if not top or not (size := _count_numbers(top[0][1])):
        where = f", line {top[0][0]}" if top else ""
        raise InputError(f"{path}{where}: expected a word and then numbers, with spaces between")

    vectors: dict[int, np.ndarray] = {}
    exact: set[int] = set()
    for number, line in itertools.chain(top, lines):
        word, *rest = _SPACES.split(line, maxsplit=1)
        if (i := ids.get(normalize(word))) is None or i in exact:
            continue
        fields = _SPACES.split(rest[0]) if rest else []
        if len(fields) > size and not _is_number(fields[0]):
            continue  # a phrase that starts with this word
        try:
            with np.errstate(over="ignore"):
                vector = np.array(fields, np.float32)
        except ValueError:
            vector = np.array([np.nan])
        if len(vector) != size or not np.isfinite(vector).all():
            raise InputError(
                f"{path}, line {number}: expected {size} finite numbers after {word!r}"
            )
        if word in ids:
            exact.add(i)
        if i in exact or i not in vectors:
            vectors[i] = vector
    if not vectors:
        raise InputError(f"{path} has no word of the training texts")
    log.info("%s: vectors of size %d for %d of %d words", path, size, len(vectors), len(ids))
    return vectors


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_CHARACTERS), ""), 1):
                if len(line) == MAX_TEXT_CHARACTERS:
                    raise InputError(f"{path}, line {number}: over {len(line):,} characters")
                if (line := line.removeprefix("\ufeff").strip(" \t\n")).strip():
                    yield number, line
    except UnicodeError:
        raise undecodable(path, encoding) from None


def _is_count_line(first: str, second: str) -> bool:
    fields = _SPACES.split(first)
    return (
        len(fields) == 2
        and all(map(str.isdecimal, fields))
        and int(fields[1]) == _count_numbers(second)
    )


def _count_numbers(line: str) -> int:
    """How many numbers end the line. Its first field is the word, even if that is ``1990``."""
    return len(list(itertools.takewhile(_is_number, reversed(_SPACES.split(line)[1:]))))


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True
