"""The options for reading files. The docstrings of the fields are the command's help."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from optim_jax.errors import OptionError


@dataclass(frozen=True)
class FileOptions:
    """How to read the files. Usually none of this is needed."""

    encoding: str = "utf-8"
    """The files' encoding, such as cp1252 or utf-16."""
    text_column: str | None = None
    """The text's column or JSON key: a name, or a number from 1. Join several with title,body."""
    label_column: str | None = None
    """The label's column or JSON key."""
    separator: str | None = None
    """The character between columns, or 'tab'. With 'space', a line's first word is its label."""
    header: Literal["auto", "yes", "no"] = "auto"
    """Whether the first row names the columns."""
    sheet: str | None = None
    """The sheet of a workbook that has several: a name, or a number from 1."""

    @property
    def delimiter(self) -> str | None:
        """The character that ``separator`` stands for."""
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(self.separator or "", self.separator)

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, UnicodeError):
            raise OptionError(f"--encoding {self.encoding!r} is not a text encoding") from None
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\n\r'):
            raise OptionError(
                f"--separator takes one character or 'tab', or 'space', got {self.separator!r}"
            )


class Labelling(NamedTuple):
    """Whether a row may have any number of labels, and which column holds its weight."""

    multi_label: bool = False
    weight_column: str | None = None
