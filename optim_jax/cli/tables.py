"""Plain tables on standard output."""

from collections.abc import Iterable, Sequence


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
