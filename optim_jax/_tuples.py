"""Results that have grown since their release. Programs unpack them, so their lengths are fixed."""

from typing import Any, Self


class WithAttributes:
    """Put this before a named tuple among a class's bases, to keep further results beside it."""

    def _replace(self, **changes: Any) -> Self:
        """As a named tuple's, which would lose the attributes."""
        extra = {name: changes.pop(name, value) for name, value in vars(self).items()}
        result = super()._replace(**changes)  # type: ignore[misc]
        vars(result).update(extra)
        return result
