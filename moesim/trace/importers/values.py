"""Any dump as plain lists, objects and numbers, which is what `--select` sees."""

import csv
import json
import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import jmespath
import numpy as np
from jmespath.exceptions import JMESPathError

from moesim.errors import InputError
from moesim.text import open_text
from moesim.trace.arrays import damage, is_array_file, natural
from moesim.trace.documents import is_json, read_documents

MAX_BYTES, MAX_LISTS = 512 << 20, 1 << 22
_TWO_NUMBERS = re.compile(r"(\D*\d+)(\D+\d+\D*)")
_NUMBER = re.compile(r"(?:(?<![\w.-])-)?\d{1,18}(?:\.\d+)?(?:e[-+]?\d+)?")
_WRAPPER = re.compile(r"\b(?:np\.\w+|tensor|array)(?=\()|, (?:device|dtype)=[^,)]+")
_STAMP = re.compile(r"\b(?:\d{4}[-/])?\d\d[-/]\d\d[ T](?=\d\d:)|(?<!\d)\d\d:\d\d:\d\d(?:[.,]\d+)?")
_SIZES = {
    "experts": r"(n|num|total)(local|routed)?experts?|experts|expertcount",
    "layers": r"(n|num)(moe)?layers?|layers",
}


def check_size(size: int = 0, lists: int = 0) -> None:
    if size > MAX_BYTES or lists > MAX_LISTS:
        raise InputError(
            f"a nested dump is read whole, up to {MAX_BYTES >> 20} MiB and {MAX_LISTS:,} lists of ids. Save the ids as "
            "an .npy of [tokens, layers, k], which is streamed."
        )


def read_value(path: Path) -> Any:
    """A file of several JSON values, or of rows, is the list of them."""
    check_size(path.stat().st_size)
    if is_array_file(path):
        with damage():
            if zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    check_size(sum(member.file_size for member in archive.infolist()))
                with np.load(path) as arrays:
                    return dict(arrays)
            return np.load(path, mmap_mode="r")
    if path.suffix.lower() == ".safetensors":
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        with damage(SafetensorError):
            return load_file(path)
    if path.suffix.lower() == ".parquet":
        from pyarrow import parquet

        with damage():
            return parquet.read_table(path).to_pylist()
    if is_json(path):
        documents = list(read_documents(path))
        return documents[0] if len(documents) == 1 else documents
    with open_text(path) as file:
        return _rows(list(_lines(file)))


def plain(value: Any) -> Any:
    """Arrays become lists, and a mask the ids that it marks. Numbered keys come in order: 2, then 10."""
    if isinstance(value, np.ndarray):
        check_size(lists=math.prod(value.shape[:-1]))
        if value.dtype == bool and value.ndim:
            return [plain(row) for row in value] if value.ndim > 1 else np.flatnonzero(value).tolist()
        if value.dtype.kind == "f" and value.ndim > 1 and value.shape[-1] > 1024:  # hidden states
            return f"{value.dtype.name} {list(value.shape)}"
        return value.tolist()
    if isinstance(value, dict):
        names = {str(name): item for name, item in value.items()}
        names = _nested_keys(names)
        numbered = all(re.search("[0-9]", name) for name in names)
        return {name: plain(names[name]) for name in (sorted(names, key=natural) if numbered else names)}
    if isinstance(value, list) and not set(map(type, value)) <= {int, float}:
        return [plain(item) for item in value]
    return value


def _nested_keys(items: dict[str, Any]) -> dict[str, Any]:
    """Keys of two counters, such as "token3.layer7", are two levels."""
    nested: dict[str, dict[str, Any]] = {}
    for name, item in items.items():
        if not (match := _TWO_NUMBERS.fullmatch(name)):
            return items
        nested.setdefault(match[1], {})[match[2]] = item
    return nested if 1 < len(nested) < len(items) else items


def selected(value: Any, expression: str) -> Any:
    try:
        return jmespath.search(expression, value)
    except (JMESPathError, TypeError, ValueError) as error:
        raise InputError(f"--select is not JMESPath that fits this file: {str(error)[:300]}") from error


def stated(value: Any, what: str, depth: int = 2) -> int | None:
    """The number of `experts` or of `layers`, if the file's metadata gives it."""
    if isinstance(value, list):
        return stated(value[0], what, depth) if value and isinstance(value[0], dict) else None
    if not isinstance(value, dict):
        return None
    for name, item in value.items():
        bare = re.sub(r"[\W_]", "", name.lower())
        if (
            type(item) is int
            and item > 0
            and re.fullmatch(_SIZES[what], bare)
            and (bare != what or "layer" not in value)
        ):
            return item
    inner = (stated(item, what, depth - 1) for item in value.values() if depth and isinstance(item, dict))
    return next(filter(None, inner), None)


def structure(value: Any, depth: int = 7) -> str:
    """The shape of a value, with one example of whatever repeats, and none of its text."""
    if isinstance(value, list | dict) and value and not depth:
        return "…"
    if isinstance(value, list) and value:
        kinds = dict.fromkeys(structure(item, depth - 1) for item in (*value[:4], value[-1]))
        if len(value) <= 4 and len(kinds) > 1:
            return f"[{', '.join(structure(item, depth - 1) for item in value)}]"
        return f"[{len(value):,} × {' or '.join(list(kinds)[:2])}]"
    if isinstance(value, dict):
        shown = 1 if all(re.search("[0-9]", name) for name in value) and len(value) > 3 else 12
        fields = [f"{json.dumps(name[:40])}: {structure(value[name], depth - 1)}" for name in list(value)[:shown]]
        return f"{{{', '.join(fields + [f'… {len(value):,} keys'] * (len(value) > shown))}}}"
    return {int: "integer", float: "number", bool: "boolean", list: "[]", type(None): "null"}.get(type(value), "text")


def spills(path: Path) -> bool:
    """Whether a table's first rows all run on past its header, as when its last column is a list without quotes."""
    with open_text(path) as file:
        header, *rows = _split(list(islice(_lines(file), 20)))
    return bool(rows) and all(len(row) > len(header) > 1 for row in rows)


def unwrapped(text: str) -> str:
    """Without what Python prints around numbers, as in `np.int64(3)` and `tensor([3], device='cuda:0')`."""
    return _WRAPPER.sub("", text) if "(" in text else text


def _lines(file: Iterable[str]) -> Iterator[str]:
    return (unwrapped(line) for line in file if line.strip() and not line.lstrip().startswith("#"))


def _split(lines: list[str]) -> list[list[str]]:
    if not lines:
        raise InputError("the file is empty. Record while requests are running.")
    some = [re.sub(r'"[^"]*"|\[[^\]]*\]', "", line) for line in lines[:20]]
    mark = max(",;\t|", key=lambda mark: sum(mark in line for line in some))  # one inside cells is not in the header
    with damage(csv.Error):
        rows = csv.reader(lines, delimiter=mark) if mark in some[-1] else (line.split() for line in lines)
        return [row for row in rows if re.search(r"\w", "".join(row))] or [[]]


def _rows(lines: list[str]) -> list[Any]:
    """A table's rows as objects if it has a header, and as lists if not. Of a log, each line's numbers but its time."""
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


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str)


def _cell(text: str) -> Any:
    items = re.split(r"[\s,;|()]+", text.strip(" []()"))
    with suppress(ValueError):
        numbers = [int(n) if (n := float(item)).is_integer() else n for item in items]
        return numbers if len(numbers) > 1 or "[" in text else numbers[0]
    return text.strip()
