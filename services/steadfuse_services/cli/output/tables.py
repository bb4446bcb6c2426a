"""Prints tables to the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

REDIRECTED_WIDTH = 200  # in characters, when standard output is not a terminal


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` under `headings`. The first column is left-aligned, and the others are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        # Names come from user files, so they must not be interpreted as markup or as terminal control sequences.
        table.add_row(*(cell if cell.isprintable() else repr(cell) for cell in row))
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = REDIRECTED_WIDTH
    console.print(table)
