"""The options for reading files. The docstrings of the fields are the command's help."""

from dataclasses import dataclass
from typing import Literal

from optim_jax.errors import OptionError


@dataclass(frozen=True)
class FileOptions:
    """How to read the files. Usually none of this is needed."""

    encoding: str = "utf-8"
    """The files' encoding, such as cp1252 or utf-16."""
    text_column: str | None = None
    """The text's column or JSON key: a name, or a number from 1."""
    label_column: str | None = None
    """The same for the label."""
    separator: str | None = None
    """The character between columns, or 'tab'."""
    header: Literal["auto", "yes", "no"] = "auto"
    """Whether the first row names the columns."""

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, UnicodeError):
            raise OptionError(f"--encoding {self.encoding!r} is not a text encoding") from None
        if self.separator not in (None, "tab", "\\t") and (
            len(self.separator or "") != 1 or self.separator in ('"', "\n", "\r")
        ):
            raise OptionError(f"--separator takes one character or 'tab', got {self.separator!r}")
