"""A snapshot of all that a Python function can read, to tell whether its trace still holds.

``jax.jit`` goes by the function alone, and so misses a global or an attribute that has changed.
"""

import contextlib
import dis
import enum
import functools
import site
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

Snapshot: TypeAlias = dict[tuple[Any, ...], Any]  # by the way from the function to each value

_MOST_VALUES = 5000
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_TRUSTED = {"jax", "jaxlib", "numpy", "scipy", "optax", "chex", *sys.stdlib_module_names}
_CHANGING = ("random", "numpy.random", "time", "os")
_STATELESS = (type(None), types.ModuleType, type)  # owners of a method that is written in C
_PLAIN = (type(None), bool, int, str, bytes, range, slice, np.dtype, enum.Enum, type(...))


class _Unknown(Exception):
    """The function can read something whose state is hidden, or too much."""


class _Same:
    """Equal only for one and the same object, which it keeps alive so that none takes its id."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    __hash__ = None  # type: ignore[assignment]


def snapshot(root: Any) -> Snapshot | None:
    """What can be reached from ``root``, or None if some of it could change unseen."""
    found: Snapshot = {}
    seen: dict[int, Any] = {}
    waiting: list[tuple[tuple[Any, ...], Any, frozenset[str]]] = [((), root, frozenset())]
    with contextlib.suppress(_Unknown):
        while waiting:
            path, value, names = waiting.pop()
            found[path] = _mark(value)
            if isinstance(value, types.FunctionType):
                names = _names(value.__code__)[1]
            if id(value) not in seen or isinstance(value, types.ModuleType):
                seen[id(value)] = value
                waiting += (((*path, key), x, names) for key, x in _parts(value, names))
            if len(found) + len(waiting) > _MOST_VALUES:
                raise _Unknown
        return found
    return None


def differences(one: Snapshot, other: Snapshot) -> set[tuple[Any, ...]]:
    """The paths at which two snapshots differ."""
    return {path for path in one | other if path not in one or one[path] != other.get(path)}


def _mark(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise _Unknown
    if isinstance(value, (*_PLAIN, float, complex, np.generic)):
        return type(value), value.hex() if isinstance(value, float) else value
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            raise _Unknown
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return value.dtype, value.shape, zlib.crc32(content.data)
    if isinstance(value, list | tuple | set | frozenset | Mapping):
        return type(value), None if isinstance(value, Mapping) else len(value)
    if isinstance(value, types.FunctionType):
        return _Same(value.__code__)
    return type(value) if _attributes(value) is not None else _Same(value)


def _parts(value: Any, names: frozenset[str]) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, (*_PLAIN, float, complex, np.generic, np.ndarray, jax.Array)):
        return
    if isinstance(value, list | tuple | set | frozenset | Mapping):
        if len(value) > _MOST_VALUES:
            raise _Unknown
        yield from value.items() if isinstance(value, Mapping) else enumerate(value)
    elif isinstance(value, types.FunctionType):
        yield from _read_by(value)
    elif isinstance(value, types.ModuleType | type):
        yield from _members(value, names)
    elif (attributes := _attributes(value)) is not None:
        yield from attributes.items()
    elif not callable(value) or not isinstance(getattr(value, "__self__", None), _STATELESS):
        raise _Unknown


def _members(owner: types.ModuleType | type, names: frozenset[str]) -> Iterator[tuple[Any, Any]]:
    """What a class defines, or those of ``names`` that a module does."""
    if isinstance(owner, type):
        for i, base in enumerate(x for x in owner.__mro__ if not _is_trusted(x.__module__)):
            own = (
                (k, x)
                for k, x in vars(base).items()
                if not k.startswith(("__", "_abc")) or callable(x)
            )
            yield from (((i, name), value) for name, value in own)
    elif owner.__name__ in _CHANGING or (owner is np and "random" in names):
        raise _Unknown
    elif not _is_trusted(owner.__name__):
        yield from ((name, value) for name, value in vars(owner).items() if name in names)


def _attributes(value: Any) -> dict[str, Any] | None:
    """The whole state of an object, if Python shows it."""
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, staticmethod | classmethod | property):
        return {"function": value.fget if isinstance(value, property) else value.__func__}
    if isinstance(value, jax.custom_jvp | jax.custom_vjp | types.SimpleNamespace):
        return vars(value)
    if isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__"):
        return None
    kind = type(value)  # one from a library may keep its state in C
    if any(getattr(base, "__slots__", ()) for base in kind.__mro__) or _is_installed(kind):
        is_function = callable(value) and ("__wrapped__" in vars(value) or not vars(value))
        if not is_function and not isinstance(value, jax.Array | jax.numpy.ufunc | np.ufunc):
            raise _Unknown
        return None
    return vars(value) | {"__class__": kind}


def _read_by(function: types.FunctionType) -> Iterator[tuple[Any, Any]]:
    if _is_trusted(function.__module__) and not function.__closure__:
        return
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents
    if not _is_trusted(function.__globals__.get("__name__")):
        yield "attributes", vars(function)
        for name in sorted(_names(function.__code__)[0] & function.__globals__.keys()):
            yield name, function.__globals__[name]


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code reads, and all the names that it uses."""
    inner = [_names(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    loads = (x for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    own = frozenset(x.argval for x in loads), frozenset(code.co_names)
    return own[0].union(*(x[0] for x in inner)), own[1].union(*(x[1] for x in inner))


def _is_trusted(module: str | None) -> bool:
    """Whether a module belongs to a library whose globals change no result."""
    return (module or "").split(".")[0] in _TRUSTED


def _is_installed(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return _is_trusted(kind.__module__) or file.startswith(_LIBRARIES)
