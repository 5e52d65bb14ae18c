"""Labelled texts, the limits on them, and how much each counts."""

import contextlib
import functools
import gc
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optim_jax.errors import InputError, OptionError

MAX_FILE_BYTES = 2**30
MAX_TEXT_CHARACTERS = 1_000_000
MAX_LABEL_CHARACTERS = 200
MAX_LABELS = 10_000
MAX_VOCABULARY = 2_000_000


class Example(NamedTuple):
    """A text with its right labels, the line on which it starts, and its weight in training."""

    text: str
    labels: tuple[str, ...]
    line: int = 0
    weight: float = 1.0


def distinct_labels(examples: Iterable[Example]) -> set[tuple[str, ...]]:
    """Each tuple of labels that some example has."""
    return set(map(operator.itemgetter(1), examples))


def checked_text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"the text has over {MAX_TEXT_CHARACTERS:,} characters")
    return text


@functools.lru_cache(2 * MAX_LABELS)  # rows share their labels' work and memory
def checked_labels(*given: str) -> tuple[str, ...]:
    """A row's labels, each with its white space and accents in one spelling."""
    labels = [clean for label in given if (clean := clean_label(label))]
    for label in labels:
        if len(label) > MAX_LABEL_CHARACTERS:
            raise InputError(
                f"the label has over {MAX_LABEL_CHARACTERS} characters. Is it the text? "
                "Name the columns with --text-column and --label-column"
            )
        if not label.isprintable() and any(unicodedata.category(c) == "Cc" for c in label):
            raise InputError(f"the label {label!r} has a control character")
    return tuple(dict.fromkeys(labels))


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would go through all the rows so far again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def noting_memory(work: str) -> Iterator[None]:
    """Add to a ``MemoryError`` that it came from ``work`` on the data, and not from the model."""
    try:
        yield
    except MemoryError as error:
        if not getattr(error, "__notes__", None):
            error.add_note(f"It ran out while {work}: use fewer rows, or a machine with more")
        raise


def clean_label(label: str) -> str:
    return unicodedata.normalize("NFC", " ".join(label.split()))


def some(items: list[str], show: Callable[[str], str] = repr) -> str:
    """The first few of ``items``, for a message."""
    more = f" and {len(items) - 5:,} more" if len(items) > 5 else ""
    return ", ".join(show(item[:60]) for item in items[:5]) + more


def checked_weight(cell: str) -> float:
    """A row's weight, which may have a decimal comma."""
    cell = cell.strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise InputError(
            f"the weight {cell!r} could have a decimal comma or be thousands: write "
            f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
        )
    try:
        weight = float(cell.replace(",", "."))
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise InputError(f"the weight must be a number of at least 0, got {cell[:60]!r}")
    return weight


def class_weights(option: Sequence[str]) -> tuple[bool, dict[str, float]]:
    """Read ``--class-weight``: whether it asks for balance, and the weights that it names."""
    weights = {}
    for entry in option:
        label, is_pair, weight = str(entry).rpartition("=")
        if is_pair:
            try:
                weights[clean_label(label)] = checked_weight(weight)
            except InputError as error:
                raise OptionError(f"class_weight of {label!r}: {error}") from None
        elif entry not in ("balanced", "none"):
            raise OptionError(
                f"class_weight must be one of balanced, none and LABEL=WEIGHT, got {entry!r}"
            )
    return "balanced" in option, weights


def row_weights(
    source: object,
    examples: Sequence[Example],
    ids: np.ndarray,
    balanced: bool,
    factors: Sequence[float] = (),
) -> np.ndarray | None:
    """The rows' weights, scaled to a mean of 1, or None if they are all equal.

    With ``balanced``, each label's rows weigh the same together. Then each label's weight is
    multiplied by its entry of ``factors``. A row with several labels takes the mean of theirs, and
    the rows with none are a class of their own.
    """
    weights = np.fromiter((example.weight for example in examples), np.float64)
    weights /= weights.max() or 1
    if balanced or len(factors):
        has = ids >= 0
        has[:, 0] = True
        classes = ids + 1  # 0 is for no label
        totals = np.bincount(classes.ravel(), (weights[:, None] * has).ravel(), len(factors) + 1)
        shares = np.divide(1, totals, out=np.ones_like(totals), where=balanced & (totals > 0))
        shares[1 : len(factors) + 1] *= factors
        weights *= shares[classes].mean(1, where=has)
    if not weights.any():
        raise InputError(f"{source}: every training row has the weight 0")
    return None if np.ptp(weights) == 0 else (weights / weights.mean()).astype(np.float32)
