"""What decides the order of a source's batches: random generators, and the epoch that it was told.

Those are the global generators of Python, NumPy and PyTorch, and whichever are attributes of the
source or of its parts, such as its sampler.
"""

import contextlib
import random
import sys
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np

# The state of each generator and each epoch, by its path. A global one goes by its library.
Randomness: TypeAlias = dict[str, Hashable]
_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset", "transform", "collate_fn")
_EPOCHS = ("epoch", "_epoch", "iteration")  # where a set_epoch may keep its argument


def parts_of(whole: Any, path: str, depth: int = 5) -> dict[str, Any]:
    """``whole`` and the loaders, samplers, datasets and transforms inside it, by their paths."""
    parts = {path: whole}
    attributes = getattr(whole, "__dict__", {})
    for name in _PARTS if depth else ():
        if attributes.get(name) is not None:
            parts |= parts_of(attributes[name], f"{path}.{name}", depth - 1)
    return parts


def randomness_of(parts: dict[str, Any]) -> Randomness:
    """The present state of the global generators, and of those in ``parts``."""
    states = {path: _state_of(generator) for path, generator in _generators(parts).items()}
    return states | {path: epoch for path, (_, epoch) in _epochs(parts).items()}


def set_randomness(parts: dict[str, Any], saved: Randomness) -> None:
    """Undo :func:`randomness_of`, as far as ``saved`` goes."""
    for path, (part, epoch) in _epochs(parts).items():
        if saved.get(path, epoch) != epoch:
            part.set_epoch(saved[path])
    for path, generator in _generators(parts).items():
        if path in saved:
            _set_state(generator, saved[path])


@contextlib.contextmanager
def borrowed_randomness(parts: dict[str, Any]) -> Iterator[None]:
    """Leave the global generators, and those in ``parts``, as they were."""
    saved = randomness_of(parts)
    try:
        yield
    finally:
        set_randomness(parts, saved)


def _generators(parts: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"random": random, "numpy": np.random}
    kinds: tuple[type, ...] = random.Random, np.random.RandomState, np.random.Generator
    torch = sys.modules.get("torch")
    if torch is not None:
        found["torch"] = torch.default_generator
        kinds = (*kinds, torch.Generator)
    for path, part in parts.items():
        for name, x in list(getattr(part, "__dict__", {}).items()):
            if issubclass(type(x), kinds) and not isinstance(x, random.SystemRandom):
                found[f"{path}.{name}"] = x
    return found


def _epochs(parts: dict[str, Any]) -> dict[str, tuple[Any, int]]:
    found = {}
    for path, part in parts.items():
        for name in _EPOCHS if hasattr(part, "set_epoch") else ():
            epoch = getattr(part, name, None)
            if isinstance(epoch, int | np.integer):
                found[f"{path}.set_epoch"] = part, int(epoch)
                break
    return found


def _state_of(generator: Any) -> Hashable:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return frozen(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return frozen(generator.get_state(legacy=False))
    return generator.get_state().numpy().tobytes()


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _thawed(state)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_thawed(state))
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def frozen(state: Any) -> Hashable:
    """The state of one of NumPy's generators, in a form that can be compared and hashed."""
    if isinstance(state, dict):
        return "dict", tuple((key, frozen(value)) for key, value in state.items())
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _thawed(state: Any) -> Any:
    if not isinstance(state, tuple):
        return state
    kind, content = state
    if kind == "dict":
        return {key: _thawed(value) for key, value in content}
    return np.frombuffer(content, kind)
