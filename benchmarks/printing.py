"""Markdown tables, printed a row at a time, since a row can take minutes."""

from collections.abc import Iterable, Iterator

Table = Iterator[list[str]]


def print_tables(rows: Iterable[list[str]]) -> None:
    """The first row is a heading. An empty row ends a table, and another heading follows."""
    heading = True
    for cells in rows:
        if cells:
            line = f"| {' | '.join(cells)} |"
            print(f"\n{line}\n{'|---' * len(cells)}|" if heading else line, flush=True)
        heading = not cells


def joined(values: Iterable[float], digits: int = 2) -> str:
    """Several figures in one cell."""
    return "/".join(f"{value:.{digits}f}" for value in values)
