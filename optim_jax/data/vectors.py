"""Word vectors from GloVe, word2vec and ``word<TAB>numbers`` files, gzipped or not."""

import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from optim_jax._files import local_path
from optim_jax.data.examples import MAX_TEXT_CHARACTERS
from optim_jax.data.opening import opened, refuse_other_formats, suffix_of, undecodable
from optim_jax.errors import InputError, log

# Words may hold other kinds of space, such as the thin one in "10 000".
_SPACES = re.compile("[ \t]+")
_MAX_SIZE = MAX_TEXT_CHARACTERS // 4  # numbers in a binary vector: as many bytes as a line has
_MAX_WORD_BYTES = 4096

Entries = Iterator[tuple[str, np.ndarray]]


def read_vectors(
    path: Path, ids: Mapping[str, int], normalize: Callable[[str], str], encoding: str
) -> dict[int, np.ndarray]:
    """Read the vectors of the words in ``ids``, by id. The file is streamed.

    A word that is spelt as in ``ids`` wins over others that ``normalize`` turns into it.
    """
    path = local_path(path)
    vectors = dict[int, np.ndarray]()
    exact = set[int]()

    def is_wanted(word: str) -> bool:
        i = ids.get(normalize(word))
        return i is not None and i not in exact

    with opened(path) as file:
        start = file.peek(4096)[:4096]
        refuse_other_formats(path, start)
        read = _binary_entries if _is_binary(path, start) else _text_entries
        for word, vector in read(path, file, encoding, is_wanted):
            i = ids[normalize(word)]
            if word in ids:
                exact.add(i)
            if i in exact or i not in vectors:
                vectors[i] = vector
    if not vectors:
        raise InputError(f"{path} has no word of the training texts")
    size = len(next(iter(vectors.values())))
    log.info("%s: vectors of size %d for %d of %d words", path, size, len(vectors), len(ids))
    return vectors


def _is_binary(path: Path, start: bytes) -> bool:
    """Whether a count line and a word are followed by bytes that no number is written with."""
    top = re.match(rb"\d+ \d+\r?\n[^ \n]* ", start)
    if not top:
        return False
    rest = start[top.end() :]
    if suffix_of(path) == ".bin" and not re.match(rb"[-+.\deE \t\r]+(\n|\Z)", rest):
        return True
    return bool(re.search(rb"[\0-\x08\x0e-\x1b]", rest))


def _binary_entries(
    path: Path, file: io.BufferedReader, encoding: str, is_wanted: Callable[[str], bool]
) -> Entries:
    """word2vec's binary format: a count line, then each word, a space and its float32 numbers."""
    count, size = map(int, file.readline().split())
    if not 0 < size <= _MAX_SIZE:
        raise InputError(f"{path}, line 1: a vector has from 1 to {_MAX_SIZE:,} numbers")
    data = b""
    at = 0
    longest = _MAX_WORD_BYTES + 1 + 4 * size
    for number in range(1, count + 1):
        if len(data) - at < longest:
            data = data[at:] + file.read(longest + 2**20)
            at = 0
        space = data.find(b" ", at, at + _MAX_WORD_BYTES)
        if space < 0 or space + 1 + 4 * size > len(data):
            raise InputError(f"{path} is damaged or cut short at word {number:,} of {count:,}")
        # The original program cuts long words off, also in the middle of a character.
        word = data[at:space].lstrip(b"\n").decode(encoding, errors="replace")
        at = space + 1 + 4 * size
        if is_wanted(word):
            vector = np.frombuffer(data, "<f4", size, space + 1).astype(np.float32)
            if not np.isfinite(vector).all():
                raise InputError(f"{path}: the numbers after {word!r} are not all finite")
            yield word, vector
    if (data[at:] + file.read(2)).strip():
        raise InputError(f"{path} is damaged: it goes on after the {count:,} words that it counts")


def _text_entries(
    path: Path, file: io.BufferedReader, encoding: str, is_wanted: Callable[[str], bool]
) -> Entries:
    lines = _lines(path, file, encoding)
    top = list(itertools.islice(lines, 2))
    if len(top) == 2 and _is_count_line(top[0][1], top[1][1]):
        del top[0]
    if not top or not (size := _count_numbers(top[0][1])):
        where = f", line {top[0][0]}" if top else ""
        raise InputError(f"{path}{where}: expected a word and then numbers, with spaces between")
    for number, line in itertools.chain(top, lines):
        word, *rest = _SPACES.split(line, maxsplit=1)
        if not is_wanted(word):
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
        yield word, vector


def _lines(path: Path, data: io.BufferedReader, encoding: str) -> Iterator[tuple[int, str]]:
    try:
        with io.TextIOWrapper(data, encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_CHARACTERS), ""), 1):
                if len(line) == MAX_TEXT_CHARACTERS:
                    raise InputError(f"{path}, line {number}: over {len(line):,} characters")
                line = line.removeprefix("\ufeff").strip(" \t\n")
                if line.strip():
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
