"""Load tables: how many tokens each expert got, with no tokens."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from moesim.errors import InputError
from moesim.files import write_text
from moesim.trace.documents import is_json, numbers, read_documents
from moesim.trace.imatrix import is_imatrix, read_imatrix
from moesim.trace.torch_files import is_torch_file, read_torch
from moesim.trace.trace import check_shape


def save_loads(loads: np.ndarray, path: Path) -> None:
    write_text(path, json.dumps({"logical_count": loads.tolist()}) + "\n")


def routed(counts: np.ndarray) -> np.ndarray:
    return counts[counts.any(axis=1)]


def first_document(path: Path) -> Any:
    """What a `.pt` file or an imatrix holds, or a JSON file's first value. None for any other file."""
    if is_torch_file(path):
        return read_torch(path)
    with path.open("rb") as file:
        if is_imatrix(file.read(32)):
            return {"logical_count": read_imatrix(path)}
    documents = read_documents(path) if is_json(path) else iter(())
    first = next(documents, None)
    if is_load_table(first) and (second := next(documents, None)) is not None:
        if isinstance(first, list):  # a line for each token, of which these two show the shape
            return [first, second]
        raise InputError('it holds one table after another. Join them as {"logical_count": [TABLE, TABLE]}.')
    return first


def is_load_table(document: Any) -> bool:
    if isinstance(document, list):
        row = document[0] if document else None
        return isinstance(row, list) and bool(row) and all(isinstance(cell, int | float) for cell in row)
    return isinstance(document, dict) and "logical_count" in document


def counts_of(document: Any) -> np.ndarray:
    """`[all layers, experts]`, summed over any steps. Dense layers are zeros."""
    if not is_load_table(document):
        raise InputError('this is not a load table. Give JSON such as {"logical_count": [[...], ...]}, a row a layer.')
    if isinstance(document, list):  # in three dimensions it could as well be expert ids
        counts = numbers(document, "a bare list of loads", (2,), "iuf")
    else:
        counts = numbers(document["logical_count"], "logical_count", (2, 3), "iuf")
    if not ((counts >= 0) & (counts < 2**53)).all() or not counts.any():
        raise InputError("loads must be finite, not negative, and not all zero. Record while requests are running.")
    check_shape(1, counts.shape[-2], 1, counts.shape[-1])
    return counts.reshape(-1, *counts.shape[-2:]).sum(axis=0, dtype=float if counts.dtype.kind == "f" else np.int64)
