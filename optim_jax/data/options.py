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
    quote: str | None = None
    """The character around cells that hold the separator, if it is not the double quote. With
    'none', every quote is text."""
    header: Literal["auto", "yes", "no"] = "auto"
    """Whether the first row names the columns."""
    sheet: str | None = None
    """The sheet of a workbook that has several: a name, or a number from 1."""

    @property
    def delimiter(self) -> str | None:
        """The character that ``separator`` stands for."""
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(self.separator or "", self.separator)

    @property
    def quote_character(self) -> str | None:
        """The character that ``quote`` stands for, if any."""
        quote = '"' if self.quote is None else self.quote
        return {"double": '"', "single": "'", "none": None}.get(quote, quote)

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, UnicodeError):
            raise OptionError(f"--encoding {self.encoding!r} is not a text encoding") from None
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\n\r'):
            raise OptionError(
                f"--separator takes one character or 'tab', or 'space', got {self.separator!r}"
            )
        quote = self.quote_character
        if quote is not None and (len(quote) != 1 or quote.isspace() or quote == self.delimiter):
            raise OptionError(
                "--quote takes one character other than the separator, or 'single', 'double' or "
                f"'none', got {self.quote!r}"
            )


class Labelling(NamedTuple):
    """How the rows of a labelled file become examples."""

    multi_label: bool = False
    """Whether a row may have any number of labels."""
    weight_column: str | None = None
    """The column that holds a row's weight."""
    usual_weights: str | None = None
    """The same, but only if the file has it."""
    legacy: bool = False
    """Whether to give the examples that a run of formats 1 to 4 has hashed, so that it can resume.
    No row is then left out, no label is respelled, and a cell is its stored value."""
