"""Options from dataclasses, in the one style that all commands share."""

import argparse
import dataclasses
from collections.abc import Collection, Sequence
from typing import Annotated, Any, TypeVar

import tyro

from optim_jax.runs.names import rules
from optim_jax.runs.presets import PRESETS

T = TypeVar("T")


def parse(
    kind: type[T],
    command: str,
    arguments: Sequence[str],
    default: T | None = None,
    hidden: Collection[str] = (),
) -> T:
    """``hidden`` names fields of ``kind``'s groups that get no option."""
    options: Any = tyro.cli(
        _for_help(kind, default, hidden),
        prog=f"optim-jax {command}",
        args=arguments,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
    )
    return _restored(options)


def named(arguments: Sequence[str]) -> set[str]:
    """The fields for which ``arguments`` have an option."""
    options = (x[2:].partition("=")[0] for x in arguments if x.startswith("--"))
    return {option.replace("-", "_").removeprefix("no_") for option in options}


def read_early(arguments: Sequence[str]) -> argparse.Namespace:
    """Read the options that decide the other options' defaults. The full parser words any error."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--preset", choices=PRESETS, default="default")
    parser.add_argument("--out")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--from-checkpoint", "--from_checkpoint")
    try:
        return parser.parse_known_args(arguments)[0]
    except argparse.ArgumentError:
        return parser.parse_args([])


def _for_help(kind: Any, default: Any, hidden: Collection[str]) -> Any:
    """A subclass with ``default``'s values, whose help does not say "default: None"."""
    fields = []
    for field in dataclasses.fields(kind):
        value = field.default if default is None else getattr(default, field.name)
        shown: Any = field.type
        if dataclasses.is_dataclass(field.type):
            shown = _for_help(field.type, None if default is None else value, hidden)
            value = shown()
        elif field.name in hidden:
            shown = Annotated[shown, tyro.conf.Suppress]
        elif field.name in ("optimizer", "optimizers"):
            names = ", ".join(name for rule in rules() for name in rule.command_names)
            shown = Annotated[shown, tyro.conf.arg(help=f"From {names}.")]
        elif value is None or value is False or value == ():
            shown = Annotated[shown, tyro.conf.arg(help_behavior_hint="")]
        fields.append((field.name, shown, dataclasses.field(default=value)))
    about = {"__doc__": kind.__doc__}
    return dataclasses.make_dataclass("_", fields, bases=(kind,), namespace=about, frozen=True)


def _restored(options: Any) -> Any:
    if not dataclasses.is_dataclass(options):
        return options
    return type(options).__bases__[0](**{k: _restored(v) for k, v in vars(options).items()})
