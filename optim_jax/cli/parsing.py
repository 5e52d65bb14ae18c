"""Options from dataclasses, in the one style that all commands share."""

import argparse
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import tyro

from optim_jax.text.settings import PRESETS

T = TypeVar("T")


def parse(kind: type[T], command: str, arguments: Sequence[str], default: T | None = None) -> T:
    return tyro.cli(
        kind,
        prog=f"optim-jax {command}",
        args=arguments,
        default=tyro.MISSING_NONPROP if default is None else default,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
    )


def chosen_preset(arguments: Sequence[str]) -> str:
    """It decides the other options' defaults, so it is read first."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--preset", choices=PRESETS, default="default")
    try:
        return parser.parse_known_args(arguments)[0].preset
    except argparse.ArgumentError:
        return "default"  # the full parser words the error


def without(group: Any, hidden: Collection[str]) -> type:
    """A subclass of the settings ``group``, with its values for defaults and fewer options."""
    suppress: Any = tyro.conf.Suppress
    fields = [
        (x.name, suppress[x.type] if x.name in hidden else x.type, getattr(group, x.name))
        for x in dataclasses.fields(group)
    ]
    kind, about = type(group), {"__doc__": group.__doc__}
    return dataclasses.make_dataclass(
        kind.__name__, fields, bases=(kind,), namespace=about, frozen=True
    )
