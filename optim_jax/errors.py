"""The failures that optim-jax foresees. Each one's message says what to do about it.

The commands print these without a traceback. Any other exception is a bug or the device's.
"""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

# Notes and warnings about a run. The commands print them on standard error.
log = logging.getLogger("optim_jax")


@contextlib.contextmanager
def silenced(package: str) -> Iterator[None]:
    """Hide what one of the packages that log through Abseil, such as Orbax, logs meanwhile."""

    def is_shown(record: logging.LogRecord) -> bool:
        return package not in Path(record.pathname).parts

    logging.getLogger("absl").addFilter(is_shown)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_shown)


class InputError(ValueError):
    """A mistake in the user's files or settings. The message says where, and what to do."""


class OptionError(InputError):
    """An option or argument that is wrong whatever the files hold."""


class CheckpointError(OSError):
    """A checkpoint could not be written or read, or does not fit. The message says why."""


class DivergenceError(FloatingPointError):
    """Training has left the finite numbers."""


class ClusterError(ConnectionError):
    """A Ray cluster cannot be reached, or a part of the run on it has died."""


class ClusterTimeout(ClusterError, TimeoutError):
    """A Ray cluster had no room for the run."""


class MissingExtraError(ModuleNotFoundError):
    """A feature needs one of the package's optional extras."""

    @classmethod
    def naming(cls, feature: str, extra: str) -> "MissingExtraError":
        """The error for ``feature``, with the command that installs ``extra``."""
        return cls(f'{feature} needs an extra: pip install ".[{extra}]" in the checkout')


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the work. ``number`` is the signal's."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number
