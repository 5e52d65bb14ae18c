"""Labels as scikit-learn's users give them, and as the text that a classifier knows them by."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from optim_jax.errors import InputError

_SEVERAL = list | tuple | set | frozenset | np.ndarray


class Targets(NamedTuple):
    """The classes in their own type, and whether a row has one, a list or a flag for each."""

    classes: list[Any]
    form: Literal["one", "lists", "flags"]

    @property
    def labels(self) -> list[str]:
        return [str(value) for value in self.classes]

    def joined(self, earlier: Sequence[Any], only_own: bool) -> "Targets":
        """Add an ``earlier`` model's classes, or with ``only_own`` just take their spelling."""
        as_text = any(isinstance(value, str) for value in self.classes)
        known = [str(value) if as_text else _number(value) for value in earlier]
        if only_own:
            known = [value for value in known if value in self.classes]
        if None in known:
            odd = earlier[known.index(None)]
            raise InputError(f"the labels are numbers, but the earlier model has {odd!r}")
        return self._replace(classes=sorted({*known, *self.classes}))

    def in_form(self, rows: Sequence[Any]) -> Any:
        """Turn what a classifier has predicted into the form in which the labels were given."""
        classes = dict(zip(self.labels, self.classes, strict=True))
        if self.form == "one":
            return np.array([classes[label] for label in rows], np.array(self.classes).dtype)
        if self.form == "lists":
            return [[classes[label] for label in own] for own in rows]
        flags = [[label in own for label in classes] for own in map(set, rows)]
        return np.array(flags, int).reshape(len(rows), len(classes))


def targets_of(labels: Iterable[Any], multi_label: bool) -> tuple[Targets, list[tuple[Any, ...]]]:
    """Find the classes and the form of ``labels``, and each row's own classes."""
    if isinstance(labels, str):
        raise TypeError("give a label for each text, not one label")
    given: Any = labels.toarray() if hasattr(labels, "toarray") else labels  # a sparse matrix
    if (is_matrix := getattr(given, "ndim", 1) == 2) and given.shape[1] == 1 and not multi_label:
        given, is_matrix = np.asarray(given)[:, 0], False
    rows = np.asarray(given).tolist() if is_matrix else list(given)
    are_lists = any(isinstance(row, _SEVERAL) for row in rows)
    own = [tuple(map(_plain, row if isinstance(row, _SEVERAL) else [row])) for row in rows]
    values = set(itertools.chain.from_iterable(own))
    if are_lists and values <= {0, 1} and len({*map(len, own)}) == 1 and (is_matrix or own[0][1:]):
        flagged = [tuple(i for i, flag in enumerate(row) if flag) for row in own]
        return Targets(list(range(len(own[0]))), "flags"), flagged
    if is_matrix:
        raise InputError("a matrix of labels must hold only 0 and 1, in a column for each label")
    for i, row in enumerate(own):
        if any(value is None or value != value for value in row):
            raise InputError(f"labels[{i}] is missing, or is not a string or a number")
    if len({isinstance(value, str) for value in values}) > 1:
        raise InputError("the labels mix strings and numbers: make them all of one type")
    form: Any = "lists" if are_lists or multi_label else "one"
    return Targets(sorted(values), form), [tuple(sorted(set(row))) for row in own]


def _number(value: Any) -> Any:
    """A class that is a number, or the number that a label from a file spells, if any."""
    if not isinstance(value, str):
        return value
    for kind in (int, float, {"True": True, "False": False}.__getitem__):
        with contextlib.suppress(ValueError, KeyError):
            if str(number := kind(value)) == value and number == number:
                return number
    return None


def _plain(value: Any) -> Any:
    """One of Python's own values, which can be saved. Anything else becomes None."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float) else None
