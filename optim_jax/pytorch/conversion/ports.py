"""What is known of the model that a run is ported to, beyond the shapes of its weights.

A conversion is given only ``params``, which are plain dicts of arrays. ``as_function`` therefore
notes here, for as long as each array lives, the settings of the layer that it came from.
"""

import weakref
from collections.abc import Mapping
from typing import Any

_settings: dict[int, Mapping[str, Any]] = {}


def note(leaf: Any, settings: Mapping[str, Any]) -> None:
    """Remember the settings of an array's layer. They must not refer to the array."""
    if not settings:
        return
    if id(leaf) not in _settings:
        weakref.finalize(leaf, _settings.pop, id(leaf))
    _settings[id(leaf)] = settings


def settings_of(leaf: Any) -> Mapping[str, Any]:
    """The settings of an array's layer, under Flax's names, or none if they were not noted."""
    return _settings.get(id(leaf), {})


class Renaming(dict[str, str]):
    """A model's own ``rename``.

    Attributes:
        config: For entries of Hugging Face's ``config.json``, the values that this model follows.
    """

    def __init__(self, names: Mapping[str, str], config: Mapping[str, tuple[Any, ...]]) -> None:
        super().__init__(names)
        self.config = config
