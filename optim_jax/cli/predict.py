"""``optim-jax predict``."""

import codecs
import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from optim_jax import _checks
from optim_jax.cli.parsing import parse
from optim_jax.data.examples import MAX_TEXT_CHARACTERS
from optim_jax.data.options import FileOptions
from optim_jax.data.reading import undecodable
from optim_jax.errors import InputError


@dataclass(frozen=True)
class Predict:
    """Label each line of standard input. Prints the label, a tab and its probability."""

    run: tyro.conf.Positional[Path]
    """The run folder."""
    top_k: int = 1
    """Print this many labels for each line, the likeliest first."""
    encoding: str = "utf-8"
    """The input's encoding."""


def read_options(arguments: Sequence[str]) -> Predict:
    options = parse(Predict, "predict", arguments)
    _checks.counting(top_k=options.top_k)
    FileOptions(options.encoding)  # checks it
    return options


def run(options: Predict) -> int:
    from optim_jax.text.classifier import Classifier

    classifier = Classifier.load(options.run)
    for lines in _arriving(sys.stdin.buffer, options.encoding):
        for guesses in classifier.top(lines, options.top_k):
            print("\t".join(f"{label}\t{probability:.4f}" for label, probability in guesses))
        sys.stdout.flush()
    return 0


def _arriving(stream: Any, encoding: str) -> Iterator[list[str]]:
    """All the whole lines that have come so far: many from a file, one from a person typing.

    Only a line feed ends a line. The lines before one that is refused are all given first.
    """
    decoder, unfinished, done = codecs.getincrementaldecoder(encoding)(), "", 0
    while True:
        data = stream.read1(2**18)
        text, is_whole = _decode(decoder, data)
        *lines, unfinished = (unfinished + text).split("\n")
        sizes = [len(line.removesuffix("\r")) for line in (*lines, unfinished)]
        too_long = next((i for i, size in enumerate(sizes) if size > MAX_TEXT_CHARACTERS), None)
        lines = [line.removesuffix("\r") for line in lines[:too_long]]
        yield lines
        done += len(lines)
        where = f"standard input, line {done + 1}"
        if too_long is not None:
            raise InputError(f"{where}: over {MAX_TEXT_CHARACTERS:,} characters")
        if not is_whole:
            raise undecodable(where, encoding)
        if not data:
            yield [unfinished.removesuffix("\r")] if unfinished else []
            return


def _decode(decoder: codecs.IncrementalDecoder, data: bytes) -> tuple[str, bool]:
    """The text of ``data`` up to its first invalid byte, and whether that is all of it."""
    before = decoder.getstate()
    try:
        return decoder.decode(data, final=not data), True
    except UnicodeError:
        decoder.setstate(before)
    parts = []
    with contextlib.suppress(UnicodeError):
        for i in range(len(data)):
            parts.append(decoder.decode(data[i : i + 1]))
    return "".join(parts), False
