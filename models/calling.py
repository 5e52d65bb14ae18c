"""Calling a model as its signature asks: with one input or several, and with its mode."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# The usual names of a model's mode, with the value that each has in training.
_MODES = {"train": True, "training": True, "is_training": True}
_MODES |= {"deterministic": False, "use_running_average": False}


def modes(names: Iterable[str], training: bool) -> dict[str, Any]:
    """The value for each of ``names`` that stands for a model's mode."""
    return {name: _MODES[name] == training for name in names if name in _MODES}


def call(fn: Callable[..., Any], signature: inspect.Signature, inputs: Any, **more: Any) -> Any:
    """Give ``fn`` its ``inputs`` as one argument, unless the signature asks for their entries."""
    takes_one = _binds(signature, inputs, **more)
    if isinstance(inputs, tuple | list) and not takes_one:
        return fn(*inputs, **more)
    if not isinstance(inputs, Mapping) or not all(isinstance(key, str) for key in inputs):
        return fn(inputs, **more)
    if not takes_one:
        return fn(**more | dict(inputs))
    first = next(iter(signature.parameters))
    if first not in inputs or not _binds(signature, **more | dict(inputs)):
        return fn(inputs, **more)
    # Only the model can tell whether its argument x is the dict {"x": ...} or the entry in it.
    with contextlib.suppress(TypeError, AttributeError, ValueError, KeyError):
        return fn(inputs, **more)
    return fn(**more | dict(inputs))


def _binds(signature: inspect.Signature, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
