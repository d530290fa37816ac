"""Text with no known header: a table with unknown names or with none, or a program's log."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from moesim.errors import InputError
from moesim.text import open_text
from moesim.trace.arrays import damage
from moesim.trace.importers.roles import without_reprs

_NUMBER = re.compile(r"(?:(?<![\w.-])-)?\d{1,18}(?:\.\d+)?(?:e[-+]?\d+)?")
_STAMP = re.compile(r"\b(?:\d{4}[-/])?\d\d[-/]\d\d[ T](?=\d\d:)|(?<!\d)\d\d:\d\d:\d\d(?:[.,]\d+)?")


def read_rows(path: Path) -> list[Any]:
    """A table's rows as objects if it has a header, and as lists if not. Of a log, each line's numbers but its time."""
    with open_text(path) as file:
        lines = list(_lines(file))
    cells = [[_cell(text) for text in row] for row in _split(lines)]
    titles = list(takewhile(lambda row: all(map(_is_text, row)), cells))
    header, rows = max(titles, key=lambda row: len(set(row) - {""}), default=[]), cells[len(titles) :]
    if rows and not header and not any(_is_text(cell) for row in rows for cell in row):
        return rows
    if rows and header and not any(map(_is_text, rows[len(rows) // 2][len(header) :])):
        last = len(header) - 1
        rows = [[*row[:last], row[last:]] if len(row) > len(header) else row for row in rows]
        return [dict(zip(header, row, strict=False)) for row in rows]
    numbers = ([_cell(text) for text in _NUMBER.findall(_STAMP.sub("", line))] for line in lines)
    return [row for row in numbers if len(row) > 1]


def spills(path: Path) -> bool:
    """Whether a table's first rows all run on past its header, as when its last column is a list without quotes."""
    with open_text(path) as file:
        header, *rows = _split(list(islice(_lines(file), 20)))
    return bool(rows) and all(len(row) > len(header) > 1 for row in rows)


def _lines(file: Iterable[str]) -> Iterator[str]:
    return (without_reprs(line) for line in file if line.strip() and not line.lstrip().startswith("#"))


def _split(lines: list[str]) -> list[list[str]]:
    if not lines:
        raise InputError("the file is empty. Record while requests are running.")
    some = [re.sub(r'"[^"]*"|\[[^\]]*\]', "", line) for line in lines[:20]]
    mark = max(",;\t|", key=lambda mark: sum(mark in line for line in some))  # one inside cells is not in the header
    with damage(csv.Error):
        rows = csv.reader(lines, delimiter=mark) if mark in some[-1] else (line.split() for line in lines)
        return [row for row in rows if re.search(r"\w", "".join(row))] or [[]]


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str)


def _cell(text: str) -> Any:
    items = re.split(r"[\s,;|()]+", text.strip(" []()"))
    with suppress(ValueError):
        numbers = [int(n) if (n := float(item)).is_integer() else n for item in items]
        return numbers if len(numbers) > 1 or "[" in text else numbers[0]
    return text.strip()
