"""Whether a file is a flat table, and then its tokens or its loads."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from moesim.errors import InputError
from moesim.tables import THOUSANDS, Column, refuse, to_numbers
from moesim.trace.documents import read_documents
from moesim.trace.importers.dump import Dump, Loads, Options, Refusal
from moesim.trace.importers.nested.text_rows import spills
from moesim.trace.importers.roles import layer_number, stated_experts
from moesim.trace.importers.table.columns import Columns, UnknownColumns
from moesim.trace.importers.table.grid import Grid
from moesim.trace.importers.table.rows import Rows
from moesim.trace.loads import counts_of
from moesim.trace.trace import MAX_EXPERTS, MAX_LAYERS, check_shape


def read_flat(path: Path, is_json: bool, options: Options) -> Dump | Loads | None:
    """None if its columns have unknown names, or its rows are not flat."""
    try:
        columns = Columns.find(path, options.columns)
    except InputError as error:
        if is_json or isinstance(error, UnknownColumns):
            return None
        raise
    preamble = columns.table.preamble
    if is_json and not columns.fit(islice(_records(path), len(preamble), 200)):
        return None
    if not is_json and all(line.startswith("#") for line in preamble) and spills(path):
        return None
    if "count" in columns.names:
        return _read_loads(columns, options)
    try:
        return _read_tokens(columns)
    except InputError:
        if is_json and not columns.fit(islice(_records(path), len(preamble), None)):
            return None  # other kinds of record come later, such as a summary
        raise


def _records(path: Path) -> Iterator[Any]:
    for document in read_documents(path):
        yield from document if isinstance(document, list) else [document]


def _read_tokens(columns: Columns) -> Dump:
    """What stands above the header may give the model's name and sizes."""
    with TemporaryFile() as spool:
        rows = Rows(columns, Grid(spool))
        for chunk in columns.table.chunks(columns.wanted):
            rows.add(chunk)
        rows.finish()
    heading = "\n".join(columns.table.preamble)
    model, count = (re.search(pattern, heading) for pattern in (r"\bmodel=([^\s,;]+)", r"\bn_expert=(\d{1,9})\b"))
    sizes = {int(layer): int(size) for layer, size in re.findall(r"\blayer=(\d{1,4}) expert_bytes=(\d{1,15})", heading)}
    experts = int(count[1]) if count else None
    with suppress(ValueError):  # it is no line of JSON
        experts = stated_experts(json.loads(heading.partition("\n")[0]), rows.parts()) or experts
    notes = [columns.note, *rows.notes]
    return Dump("a table", rows.parts, rows.grid.layers, model[1] if model else "", experts, sizes, notes)


def _read_loads(columns: Columns, options: Options) -> Loads:
    """Summed over any other column."""
    names, experts = columns.names, options.model.experts if options.model else options.experts or 1
    if options.expert_map is not None:
        raise InputError("--expert-map maps the ids of tokens, and this table has only loads. Leave it out.")
    if "experts" not in names:
        cause = f"'{names['count']}' makes this a load table, with no expert column. Add --column count="
        raise Refusal(cause, {"columns": {**columns.given, "count": ""}})
    wanted = columns.wanted | {names["experts"]: Column(int), names["count"]: Column(str)}
    totals = np.zeros((MAX_LAYERS, MAX_EXPERTS))  # only the pages that are written take memory
    layers = set[int]()
    for rows in columns.table.chunks(wanted):
        ids, text = rows[names["experts"]], rows[names["count"]]
        small = text.str.fullmatch(r"\d{1,3}")  # beside which 1.403 may be a count with a thousands separator
        counts = to_numbers(text, whole=small.any() and (small | text.str.fullmatch(THOUSANDS)).all())
        refuse((ids < 0) | (ids >= MAX_EXPERTS), ids, f"is outside 0 to {MAX_EXPERTS - 1}")
        refuse(counts < 0, counts, "is negative")
        layer = columns.numbers(rows, "layer", layer_number)
        layers, experts = layers | set(layer.tolist()), max(experts, int(ids.max()) + 1)
        check_shape(1, len(layers), 1, experts)
        np.add.at(totals, (layer, ids.to_numpy()), counts.to_numpy())
    return Loads(counts_of(totals[sorted(layers), :experts].tolist()), sorted(layers))
