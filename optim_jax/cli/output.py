"""How a command prints its tables and its failures."""

from collections.abc import Iterable, Sequence

from optim_jax import errors
from optim_jax.errors import log

_FORESEEN = errors.InputError, errors.CheckpointError, errors.ClusterError, errors.MissingExtraError
_SMALLER = "Lower --batch-size, --max-tokens or the model's sizes"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int) -> None:
    """Print ``rows`` uncut, with the first ``left`` columns set left and the others right."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(x, justify="left" if i < left else "right") for i, x in enumerate(header))
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))  # as Text, a label is never markup
    Console(width=1000).print(table)


def shortened(text: str) -> str:
    """A user's text on one line of a terminal, with no control character."""
    plain = "".join(c if c.isprintable() else " " for c in text[:91])
    return plain if len(plain) <= 90 else plain[:87] + "..."


def report(error: Exception) -> int | None:
    """Print a foreseen failure and return the exit status. For any other, return None."""
    if isinstance(error, _FORESEEN):
        log.error("%s", error)
    elif isinstance(error, errors.DivergenceError):
        skip = ", or go on with --nonfinite skip" if hasattr(error, "state") else ""
        log.error("%s. Try a lower --learning-rate or --clip-norm 1%s", error, skip)
    elif isinstance(error, OSError) and error.errno is not None:  # the system's own refusal
        log.error("%s", f"{error.filename}: {error.strerror}" if error.filename else error)
    elif isinstance(error, MemoryError):
        notes = getattr(error, "__notes__", [])
        log.error("%s", ". ".join(filter(None, ["out of memory", str(error), *notes])))
    elif getattr(error, "error_code_string", None) == "RESOURCE_EXHAUSTED":
        log.error("%s\nThe device is out of memory. %s", error, _SMALLER)
    else:
        return None
    return 2 if isinstance(error, errors.OptionError) else 1
