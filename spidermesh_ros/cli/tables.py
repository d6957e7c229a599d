"""Formatting of tables and summaries for command output."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_REDIRECTED_WIDTH = 1000


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: range) -> None:
    """Print a table, right-aligning the columns whose indices are in `numbers`.

    Cells are printed literally, without interpreting rich markup.
    """
    columns = (
        Column(Text(heading), justify="right" if index in numbers else "left", overflow="fold")
        for index, heading in enumerate(headings)
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    # When stdout is redirected, keep each row on one line.
    Console(width=None if sys.stdout.isatty() else _REDIRECTED_WIDTH).print(table)


def append_skipped_counts(line: str, skipped: str) -> str:
    """Append the description of the `skipped` frames to `line`, unless it is empty."""
    return f"{line}; left out: {skipped}" if skipped else line


def format_percent(value: float | None) -> str:
    """Format a percentage with one decimal, or as "absent" if `value` is None."""
    return "absent" if value is None else f"{value:.1f}"
