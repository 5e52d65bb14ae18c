"""Choosing parameters by patterns over their paths."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeAlias

Patterns: TypeAlias = str | Iterable[str]


def as_tuple(argument: str, patterns: Patterns) -> tuple[str, ...]:
    """One pattern or several, as a tuple."""
    many = isinstance(patterns, Iterable) and not isinstance(patterns, str | Mapping)
    result = tuple(patterns) if many else (patterns,)
    if not all(isinstance(pattern, str) for pattern in result):
        raise ValueError(f"{argument} takes strings such as 'embed' or '*/bias', got {patterns!r}")
    return tuple(map(str, result))


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern names a parameter, or a module above it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern + "[/.]*")


def select(argument: str, patterns: Patterns, names: Iterable[str]) -> set[str]:
    """The names that match. A pattern that matches none is a mistake."""
    names, chosen = list(names), set()
    for pattern in as_tuple(argument, patterns):
        found = {name for name in names if matches(name, pattern)}
        if not found:
            raise ValueError(f"{argument} has {pattern!r}, which matches none of {listing(names)}")
        chosen |= found
    return chosen


def listing(names: Iterable[str]) -> str:
    """Names for an error message."""
    return ", ".join(names) or "nothing"
