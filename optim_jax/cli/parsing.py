"""Options from dataclasses, in the one style that all commands share."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import tyro

T = TypeVar("T")


def parse(
    kind: Any,
    command: str,
    arguments: Sequence[str],
    defaults: Mapping[str, Any] | None = None,
    hidden: Collection[str] = (),
    first: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the options that ``arguments`` give, by the names of their fields.

    Those are the fields of ``kind`` and of the dataclasses that it holds, each of which is a group
    in the help. That shows ``defaults`` in the place of the fields' own, nothing of the ``hidden``
    fields, and those named ``first`` ahead of all groups. A field's metadata may hold the
    ``metavar`` that stands for its value.
    """
    groups = {x.name: x.type for x in dataclasses.fields(kind) if dataclasses.is_dataclass(x.type)}
    own = [x for x in _fields(kind) if x not in groups]
    fields = {name: x for group in (kind, *groups.values()) for name, x in _fields(group).items()}

    def options(names: Collection[str]) -> list[Any]:
        return [_option(fields[name], defaults or {}) for name in names]

    top = options([*own, *first])
    for name, group in groups.items():
        shown = [x for x in _fields(group) if x not in (*hidden, *first, *own)]
        form = _subclass([group], options(shown))
        titled = Annotated[form, tyro.conf.arg(name=name)]  # type: ignore[valid-type]
        top.append((f"{name}_group", titled, dataclasses.field(default=form())))
    parsed: Any = tyro.cli(
        _subclass([*groups.values(), kind], top),
        prog=f"optim-jax {command}",
        args=arguments,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
    )
    given = dict(vars(parsed))
    for name in groups:
        given |= vars(given.pop(f"{name}_group"))
    return {name: value for name, value in given.items() if value is not None}


def filled(kind: type[T], given: Mapping[str, Any]) -> T:
    """Build ``kind``, and the dataclasses that it holds, from what :func:`parse` returned."""
    values = {}
    for name, field in _fields(kind).items():
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            values[name] = filled(field.type, given)
        elif name in given:
            values[name] = given[name]
    return kind(**values)


def _fields(kind: Any) -> dict[str, Any]:
    return {field.name: field for field in dataclasses.fields(kind)}


def _option(field: dataclasses.Field[Any], defaults: Mapping[str, Any]) -> tuple[Any, ...]:
    """A field that is None unless its option is given."""
    default = defaults.get(field.name, field.default)
    if default is dataclasses.MISSING:
        return field.name, field.type
    text = " ".join(default) if isinstance(default, tuple) else str(default)
    hint = "" if default is None or default is False or not text else f"(default: {text})"
    shown: Any = field.type
    about = tyro.conf.arg(help_behavior_hint=hint, metavar=field.metadata.get("metavar"))
    return field.name, Annotated[shown | None, about], None


def _subclass(bases: list[Any], fields: list[Any]) -> Any:
    """A dataclass with only these fields, whose help comes from ``bases``, and with no checks."""
    names = {field[0] for field in fields}
    left_out = [(x, ClassVar[Any]) for base in bases for x in _fields(base) if x not in names]
    return dataclasses.make_dataclass(
        "_",
        [*fields, *dict.fromkeys(left_out)],
        bases=tuple(reversed(bases)),
        namespace={"__doc__": bases[-1].__doc__, "__post_init__": lambda self: None},
        frozen=True,
        kw_only=True,
    )
