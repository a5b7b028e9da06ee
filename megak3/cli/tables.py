"""Tables for the terminal."""

from collections.abc import Sequence
from itertools import zip_longest


def print_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Columns of figures are set to the right, and the others to the left. Nothing is cut or wrapped."""
    table = [list(column) for column in zip_longest(columns, *rows, fillvalue="")]
    for column in table:
        width, figures = max(map(len, column)), not any(cell[:1].isalpha() for cell in column[1:2])
        column[:] = [cell.rjust(width) if figures else cell.ljust(width) for cell in column]
    print("\n".join("  ".join(line).rstrip() for line in zip(*table, strict=True)), end="\n\n")
