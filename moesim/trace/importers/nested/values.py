"""Any dump as plain lists, objects and numbers, which is what `--select` sees."""

import json
import math
import re
import zipfile
from pathlib import Path
from typing import Any

import jmespath
import numpy as np
from jmespath.exceptions import JMESPathError

from moesim.errors import InputError
from moesim.trace.arrays import damage, is_array_file, natural
from moesim.trace.documents import is_json, read_documents
from moesim.trace.file import is_trace_file
from moesim.trace.importers.nested.text_rows import read_rows

MAX_BYTES, MAX_LISTS = 512 << 20, 1 << 22
_TWO_NUMBERS = re.compile(r"(\D*\d+)(\D+\d+\D*)")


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
    if is_trace_file(path):
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        with damage(SafetensorError):
            return load_file(path)
    if path.suffix.lower() == ".parquet":
        from pyarrow import parquet

        with damage():
            check_size(lists=parquet.read_metadata(path).num_rows)  # it is compressed, so its size says little
            return parquet.read_table(path).to_pylist()
    if is_json(path):
        documents = list(read_documents(path))
        return documents[0] if len(documents) == 1 else documents
    return read_rows(path)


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
