"""``optim-jax predict``."""

import codecs
import contextlib
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tyro

from optim_jax import _checks
from optim_jax._files import local_path
from optim_jax.cli.parsing import filled, parse
from optim_jax.cli.using import Declining
from optim_jax.data.examples import MAX_TEXT_CHARACTERS
from optim_jax.data.labels import free_separator
from optim_jax.data.opening import undecodable
from optim_jax.data.reading import read_texts
from optim_jax.data.tables import FileOptions, Table
from optim_jax.data.writing import (
    distinct_names,
    require_output,
    write_csv,
    write_rows,
    written_header,
)
from optim_jax.errors import InputError, OptionError, log
from optim_jax.text.confidence.calibration import probabilities_of

if TYPE_CHECKING:
    from optim_jax.text.classifier import Classifier

# The end of a header with a name on each line. A name that was taken has got a number, as in "(4)".
_ANSWERS = re.compile(
    r"\nprediction( \(\d+\))*(\n(probability(_.*)?|prediction_\d+)( \(\d+\))*)+\Z"
)


@dataclass(frozen=True)
class Predict:
    """Label each line of standard input, or the rows of a file.

    For a line it prints the label, a tab and its probability. A file's rows are written back with
    these as further columns. A declined line gets "(declined)".
    """

    run: tyro.conf.Positional[Path]
    """The run folder."""
    top_k: int | None = None
    """Give this many labels. Without it: one, or all that reach their thresholds."""
    input: Path | None = None
    """A file or folder of texts, in any format that train reads, or with a text on each line."""
    output: Path | None = None
    """A .csv, .tsv, .jsonl, .json, .xlsx or .parquet file for its rows, in place of printing."""
    overwrite: bool = False
    """Replace --output even if it holds something other than earlier answers."""
    declining: Declining = field(default_factory=Declining)
    files: FileOptions = field(default_factory=FileOptions)


def read_options(arguments: Sequence[str]) -> tuple[Predict, set[str]]:
    given = parse(Predict, "predict", arguments, hidden=["label_column"])
    options = filled(Predict, given)
    _checks.counting(top_k=_checks.optional(options.top_k))
    if not options.input and (
        options.output or options.files != FileOptions(options.files.encoding)
    ):
        raise OptionError("--output and the options for columns need a file: give --input FILE")
    if options.input and options.output:
        source = local_path(options.input)
        output = local_path(options.output)
        require_output(output)
        if output.exists() and output.samefile(source):
            raise OptionError(f"--output would replace {source}, the input: give another name")
        if not (options.overwrite or _is_replaceable(output)):
            raise InputError(
                f"{output} holds something other than earlier answers: give another name, or "
                "add --overwrite"
            )
    return options, set(given)


def run(parsed: tuple[Predict, set[str]]) -> int:
    from optim_jax.text.classifier import Classifier
    from optim_jax.text.runs.origin import origin_of

    options, given = parsed
    classifier = options.declining.applied(Classifier.load(options.run))
    if options.input:
        origin = origin_of(options.run)
        files = origin.options_for(options.input, options.files, given)
        table, texts = read_texts(options.input, files, set(classifier.labels), origin.files)
        header, rows = _answered_rows(classifier, table, texts, options.top_k)
        if options.output:
            write_rows(local_path(options.output), header, rows, table)
            log.info("wrote %d row(s) to %s", len(rows), options.output)
        else:
            write_csv(sys.stdout, header, rows)
        return 0
    for lines in _arriving(sys.stdin.buffer, options.files.encoding):
        for guesses in classifier.top(lines, options.top_k):
            pairs = (f"{label}\t{probability:.4f}" for label, probability in guesses or ())
            print("(declined)" if guesses is None else "\t".join(pairs))
        sys.stdout.flush()
    return 0


def _is_replaceable(path: Path) -> bool:
    """Whether there is nothing at ``path``, or a file whose last columns are answers of ours."""
    if not path.exists() or not path.stat().st_size:
        return True
    return bool(_ANSWERS.search("\n".join(written_header(path) or ())))


def _answered_rows(
    classifier: "Classifier", table: Table, texts: list[str], top_k: int | None
) -> tuple[list[str], list[list[Any]]]:
    """The file's header and rows, with the answers as further columns."""
    if top_k is None and classifier.model.multi_label:
        added, answers = _every_label(classifier, texts)
    else:
        added, answers = _ranked(classifier, texts, top_k or 1)
    declined = ["declined"] if classifier.decline else []
    width = table.width
    rows = []
    header = table.header or (["text"] if width == 1 else [""] * width)
    for row, text, own in zip(table.rows, texts, answers, strict=True):
        cells = [*row.cells, *[None] * width][:width]
        flag = [own is None] * len(declined)
        rows.append([*cells, *flag, *(own if own and text.strip() else [None] * len(added))])
    return distinct_names([*header, *declined, *added]), rows


def _ranked(classifier: "Classifier", texts: list[str], k: int) -> tuple[list[str], list[Any]]:
    """The names and the cells of columns with a label and a probability for each rank."""
    ranks = range(1, min(k, len(classifier.labels)) + 1)
    names = [x + f"_{rank}" * (rank > 1) for rank in ranks for x in ("prediction", "probability")]
    tops = classifier.top(texts, k)
    return names, [own and [x for a, b in own for x in (a, round(b, 4))] for own in tops]


def _every_label(classifier: "Classifier", texts: list[str]) -> tuple[list[str], list[Any]]:
    """The same, with the labels that a text is given, and the probability of each label."""
    labels = classifier.labels
    separator = free_separator(labels)

    def cells(scores: np.ndarray) -> list[list[Any]]:
        chances = probabilities_of(scores, multi_label=True)
        given = (
            separator.join(itertools.compress(labels, x)) for x in classifier.is_given(chances)
        )
        rounded = chances.astype(float).round(4).tolist()
        return [[own, *row] for own, row in zip(given, rounded, strict=True)]

    return ["prediction", *(f"probability_{x}" for x in labels)], classifier.each(texts, cells)


def _arriving(stream: Any, encoding: str) -> Iterator[list[str]]:
    """All the whole lines that have come so far: many from a file, one from a person typing.

    Only a line feed ends a line. The lines before one that is refused are all given first.
    """
    decoder = codecs.getincrementaldecoder(encoding)()
    unfinished = ""
    done = 0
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
