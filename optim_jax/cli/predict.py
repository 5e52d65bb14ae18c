"""``optim-jax predict``."""

import codecs
import io
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from optim_jax import _checks
from optim_jax.cli.parsing import parse
from optim_jax.text.classifier import Classifier
from optim_jax.text.examples import MAX_TEXT_CHARACTERS, InputError
from optim_jax.text.reading import undecodable
from optim_jax.text.settings import FileOptions


@dataclass(frozen=True)
class Predict:
    """Label each line of standard input. Prints the label, a tab and its probability."""

    run: tyro.conf.Positional[Path]
    """The run folder."""
    top_k: int = 1
    """Print this many labels for each line, the likeliest first."""
    encoding: str = "utf-8"
    """The input's encoding."""


def run(arguments: Sequence[str]) -> int:
    options = parse(Predict, "predict", arguments)
    _checks.counting(top_k=options.top_k)
    encoding = FileOptions(options.encoding).encoding
    classifier = Classifier.load(options.run)
    for lines in _arriving(sys.stdin.buffer, encoding):
        for guesses in classifier.top(lines, options.top_k):
            print("\t".join(f"{label}\t{probability:.4f}" for label, probability in guesses))
        sys.stdout.flush()
    return 0


def _arriving(stream: Any, encoding: str) -> Iterator[list[str]]:
    """All the whole lines that have come so far: many from a file, one from a person typing."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    unfinished, done = "", 0
    while True:
        data = stream.read1(2**18)
        try:
            *lines, unfinished = (unfinished + decoder.decode(data, final=not data)).split("\n")
        except UnicodeError as error:
            line = done + data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise undecodable(f"standard input, line {line}", encoding) from None
        for number, text in enumerate([*lines, unfinished], done + 1):
            if len(text) > MAX_TEXT_CHARACTERS:
                raise InputError(
                    f"standard input, line {number}: over {MAX_TEXT_CHARACTERS:,} characters"
                )
        done += len(lines)
        yield lines
        if not data:
            yield [unfinished] if unfinished else []
            return
