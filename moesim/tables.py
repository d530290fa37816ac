"""Tables in CSV or JSONL, read by the names of their columns, and written safely for spreadsheets.

    read_table(path, {"time": Column(float, ("timestamp",)), "note": Column(str, optional=True)})

A frame's index is the line of the file, for messages. Columns that were not asked for keep their names.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from moesim.errors import InputError, located
from moesim.files import atomic
from moesim.text import NOT_UTF8, open_text, parse_json

HEADER_LINES = 2000  # the header is looked for this far down
CHUNK_BYTES = 8 << 20
THOUSANDS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234 is a thousand to some and a little over one to others
_ROWS_SEEN = 50  # under a likely header, in case that was a title
_NEEDS_GUARD = re.compile(r"^[=+\-@#'\s]|\s$")


@dataclass(frozen=True)
class Column:
    """A wanted column. Names match whatever their letter case, spaces and punctuation."""

    kind: type = str  # int, float, str, or object for cells as pandas or JSON gives them
    aliases: tuple[str, ...] = ()
    optional: bool = False  # it may be absent, and its cells may be empty: NaN for numbers, "" for text


@dataclass(frozen=True)
class Table:
    """A file whose header has been found."""

    path: Path
    names: list[str]
    preamble: list[str]  # the titles and comments above the header
    delimiter: str | None  # None for JSONL
    line_bytes: int  # of the longest line seen, which sets the rows in a chunk

    def chunks(self, columns: Mapping[str, Column]) -> Iterator[pd.DataFrame]:
        """The rows, a few megabytes at a time, with `columns` renamed, converted and checked."""
        with located(self.path), open_text(self.path) as file:
            sources = self._sources(columns)
            as_text = [name for wanted, name in sources.items() if columns[wanted].kind is not object]
            rows = max(CHUNK_BYTES // max(8 * len(self.names), self.line_bytes), 1)
            empty = True
            for cells in filter(len, self._csv(file, rows, as_text) if self.delimiter else self._jsonl(file, rows)):
                converted = {wanted: _convert(cells[name], columns[wanted]) for wanted, name in sources.items()}
                yield pd.DataFrame(converted | {name: cells[name] for name in cells if name not in sources.values()})
                empty = False
            if empty:
                raise InputError("there are no rows under the header.")

    def _sources(self, columns: Mapping[str, Column]) -> dict[str, str]:
        """The file's name for each wanted column that it has."""
        sources, by_key = {}, dict[str, list[str]]()
        for name in self.names:
            by_key.setdefault(key(name), []).append(name)
        for wanted, column in columns.items():
            spellings = (wanted, *column.aliases)
            found = next((by_key[key(each)] for each in spellings if key(each) in by_key), [])
            found = [name for name in found if name in spellings] or found
            if len(found) > 1:
                raise InputError(f"the header has '{found[0]}' twice. Rename or remove one.")
            if found:
                sources[wanted] = found[0]
            elif not column.optional:
                raise InputError(
                    f"there is no column {' or '.join(map(repr, spellings))}. "
                    f"The header has: {', '.join(self.names)[:200]}. Add or rename a column."
                )
        return sources

    def _csv(self, file: TextIO, rows: int, as_text: list[str]) -> Iterator[pd.DataFrame]:
        places = {name: self.names.index(name) for name in self.names if name}
        spare, first = len(self.names), len(self.preamble) + 2
        for _ in range(first - 1):  # `skiprows` would take a quote in a title as the start of a cell
            file.readline()
        try:
            for cells in pd.read_csv(
                file,
                sep=self.delimiter,
                names=range(spare + 1),  # the spare column catches rows that are too long
                dtype={places[name]: str for name in as_text},
                na_values=[""],
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
                chunksize=rows,
            ):
                if not isinstance(cells.index, pd.RangeIndex):  # pandas took the surplus cells as an index
                    raise InputError(f"line {first}: there are more cells than the header has names.")
                cells = _without_comments(cells.set_axis(cells.index + first).dropna(how="all"))
                refuse(cells[spare].notna(), cells[spare], "lies past the last column. Quote cells with commas")
                yield cells[list(places.values())].set_axis(list(places), axis=1)
        except pd.errors.ParserError as error:
            cause = str(error).rpartition("error: ")[2].strip()
            raise InputError(f"counting from under the header: {cause}. Check its quotes and commas.") from error

    def _jsonl(self, file: TextIO, rows: int) -> Iterator[pd.DataFrame]:
        spelling = {key(name): name for name in self.names}
        usual = cache(lambda name: name if name in self.names else spelling.get(key(name), name))
        below = islice(enumerate(_lines(file), 1), len(self.preamble), None)
        lines = ((number, line) for number, line in below if line.strip() and not line.lstrip().startswith("#"))
        while batch := dict(islice(lines, rows // 4 + 1)):  # objects take more room than cells
            records = [{usual(name): cell for name, cell in _record(batch[n], n).items()} for n in batch]
            cells = pd.DataFrame(records, index=list(batch), dtype=object)
            yield cells.reindex(columns=list(dict.fromkeys([*self.names, *cells])))


def read_table(path: Path, columns: Mapping[str, Column]) -> pd.DataFrame:
    known = {key(name) for wanted, column in columns.items() for name in (wanted, *column.aliases)}
    table = pd.concat(open_table(path, lambda name: key(name) in known).chunks(columns))
    for name in table.select_dtypes(exclude="number").columns.difference(list(columns)):
        table[name] = table[name].map(_unguard)
    return table


def open_table(path: Path, known: Callable[[str], bool]) -> Table:
    """The header is the first line with the most names that are `known`, and its delimiter the one that parts them."""
    head: list[str] = []
    best, names, delimiter, at = (-1, False, False), list[str](), None, 0
    with located(path), open_text(path) as file:
        for line in islice(_lines(file), HEADER_LINES):
            if "\0" in line:  # UTF-16 with no mark at its start decodes as UTF-8
                raise InputError(NOT_UTF8)
            head.append(line.rstrip("\n"))
            for mark, cells in _splits(head[-1], len(head)).items():
                score = (sum(map(known, cells)), not line.lstrip().startswith("#"), len(cells) > 1)
                if mark is None and delimiter is None and best[0] > 0:  # a later record may have more keys
                    names += [name for name in cells if key(name) not in map(key, names)]
                elif any(cells) and score > best:
                    best, names, delimiter, at = score, cells, mark, len(head) - 1
            if min(best) > 0 and len(head) > at + _ROWS_SEEN:
                break
    if not names:
        raise InputError(f"{path}: the file is empty. It needs a header and some rows.")
    return Table(path, names, head[:at], delimiter, 1 + max(map(len, head)))


def to_numbers(cells: pd.Series, whole: bool = False) -> pd.Series:
    """With a decimal point or a decimal comma. Empty cells are NaN."""
    text = cells.dropna().astype(str).str.strip().str.replace("−", "-")
    text = text[text != ""]
    comma, unclear = text.str.contains(",", regex=False), text.str.fullmatch(THOUSANDS)
    if not whole:  # the column's other cells show which mark is the decimal one
        unclear &= ~comma if (comma & ~unclear).any() else comma
    refuse(unclear, text, "is ambiguous. Write decimals with a point, and no thousands separator")
    plain = text.str.replace(",", ".", regex=False)
    refuse(
        ~plain.str.fullmatch(r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)"),
        text,
        "is not a number. Write digits only, with no unit or thousands separator",
    )
    numbers = plain.astype(float)
    if whole:
        refuse((numbers % 1 != 0) | (numbers.abs() > 2**53), text, "must be a whole number, under 2^53")
    return numbers.reindex(cells.index)


def refuse(bad: pd.Series | np.ndarray, cells: pd.Series, cause: str) -> None:
    """Name the first of `cells` that is `bad`, if one is."""
    if bad.any():
        row, column = int(bad.argmax()), f" in '{cells.name}'" * isinstance(cells.name, str)
        raise InputError(f"line {cells.index[row]}: {str(cells.iloc[row])[:60]!r}{column} {cause}.")


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write CSV atomically. Text that a spreadsheet would run gets a leading apostrophe, which reading removes."""
    guarded = frame.copy()
    for name in frame.select_dtypes(exclude="number"):
        guarded[name] = frame[name].astype(object).map(_guard)
    with atomic(path) as scratch:
        guarded.rename(columns=_guard).to_csv(scratch, index=False, encoding="utf-8", lineterminator="\n")


def key(name: str) -> str:
    """What is left of a column's name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def _convert(cells: pd.Series, column: Column) -> pd.Series:
    if column.kind is str:
        codes, distinct = pd.factorize(cells.fillna("").astype(str))
        cells = pd.Series(distinct.map(_unguard)[codes], cells.index, name=cells.name)
    elif column.kind is not object:
        cells = to_numbers(cells, whole=column.kind is int)
    if column.optional:
        return cells
    if (empty := cells == "" if column.kind is str else cells.isna()).any():
        raise InputError(f"line {empty.idxmax()}: '{cells.name}' is empty. Fill it or remove the row.")
    return cells.astype(np.int64) if column.kind is int else cells


def _without_comments(cells: pd.DataFrame) -> pd.DataFrame:
    """A line of one cell that starts with # is a comment. pandas' `comment` would also cut a cell such as `run #3`."""
    if cells[0].dtype.kind in "iufb":
        return cells
    marked = cells[0].astype(str).str.startswith("#", na=False)
    rows = ~marked | (cells.count(axis=1) > 1)
    if not marked[rows].all():  # where every row starts so, it is part of a name
        refuse(marked & rows, cells[0], "may be a row or a comment. Remove the line, or its #")
    return cells[rows]


def _splits(line: str, number: int) -> dict[str | None, list[str]]:
    """The names that a line would give as a header, under each delimiter. numpy writes its header as a comment."""
    if line.lstrip().startswith("{"):
        return {None: list(_record(line, number))}
    bare = line.lstrip("# ")[: csv.field_size_limit()]
    readers = {mark: csv.reader([bare], delimiter=mark, skipinitialspace=True) for mark in ",;\t|"}
    return {mark: list(map(_unguard, next(reader))) for mark, reader in readers.items()}


def _lines(file: TextIO) -> Iterator[str]:
    """A JSON list of objects counts as one line for each."""
    is_list = re.match(r"\s*\[\s*\{", file.read(100))
    file.seek(0)
    return map(json.dumps, parse_json(file.read(), "the list")) if is_list else file


def _record(line: str, number: int) -> dict[str, Any]:
    if not isinstance(record := parse_json(line, f"line {number}"), dict):
        raise InputError(f"line {number}: this is not a JSON object. Write one object a line.")
    return record


def _guard(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _NEEDS_GUARD.search(cell) else cell


def _unguard(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    return cell[1:] if cell.startswith("'") and _NEEDS_GUARD.search(cell[1:]) else cell.strip()
