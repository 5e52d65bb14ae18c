"""Calling a model as its signature asks: with one input or several, and with its mode."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# The usual names of a model's mode, with the value that each has in training.
_MODES = {"train": True, "training": True, "is_training": True, "is_train": True}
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
    keywords = more | dict(inputs)
    if not takes_one:
        return fn(**keywords)
    names = list(signature.parameters)
    is_named = names[0] in inputs or (inputs and set(inputs) <= set(names))
    return fn(**keywords) if is_named and _binds(signature, **keywords) else fn(inputs, **more)


def _binds(signature: inspect.Signature, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
