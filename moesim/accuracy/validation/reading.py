"""A file of measurements: which layout it has, and its rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from moesim.accuracy.validation.base import FOLDER, Layout
from moesim.accuracy.validation.collectives import Collectives
from moesim.accuracy.validation.kernels import Kernels
from moesim.accuracy.validation.llama_bench import is_llama_bench, read_llama_bench
from moesim.accuracy.validation.llama_runs import LlamaRuns
from moesim.accuracy.validation.request_log import COLUMNS as LOG_COLUMNS
from moesim.accuracy.validation.servers import Servers
from moesim.accuracy.validation.vllm_bench import is_vllm_bench, read_vllm_bench
from moesim.errors import InputError, suggest
from moesim.tables import Column, key, open_table, read_table
from moesim.text import read_text

MAX_BYTES = 20_000_000
LAYOUTS: tuple[type[Layout], ...] = (Kernels, Collectives, Servers, LlamaRuns)


def read_measurements(path: Path, given: Mapping[str, Any]) -> tuple[type[Layout], pd.DataFrame] | None:
    """Its layout and rows, in which each column that is `given` has that value. None is a log of requests."""
    layout: type[Layout] | None
    if is_llama_bench(text := read_text(path, MAX_BYTES)):
        layout, table = LlamaRuns, read_llama_bench(path, text, given)
    elif is_vllm_bench(text):
        layout, table = Servers, read_vllm_bench(path, text)
    elif layout := _layout_of(path):
        table = _read_rows(path, layout)
    else:
        return None
    kinds, measured = layout.row.columns(), f"measured_{layout.figure}"
    if unknown := [name for name in given if name not in kinds]:
        raise InputError(f"--set: the rows of {path} have no column '{unknown[0]}'. {suggest(unknown[0], kinds)}")
    table = table.assign(**{name: str(value) for name, value in given.items()}, **{FOLDER: path.parent})
    if missing := [name for name in _required(layout) if name not in table]:
        mend = " ".join(f"--set {name}=…" for name in missing)
        raise InputError(
            f"{path}: there is no column {', '.join(map(repr, missing))}. Add or rename it, or add {mend}."
        )
    return layout, table.reindex(columns=[*table.columns.drop(measured, errors="ignore"), measured])


def _layout_of(path: Path) -> type[Layout] | None:
    """The one with the most of its columns in the header."""
    wanted: dict[type[Layout] | None, list[str]] = {
        layout: [*_required(layout), f"measured_{layout.figure}"] for layout in LAYOUTS
    }
    wanted[None] = [each for name, column in LOG_COLUMNS.items() for each in (name, *column.aliases)]
    keys = {layout: set(map(key, names)) for layout, names in wanted.items()}
    header = set(map(key, open_table(path, lambda name: any(key(name) in each for each in keys.values())).names))
    best = max(keys, key=lambda layout: (len(keys[layout] & header), -len(keys[layout])))
    if len(keys[best] & header) < 2:
        choices = "; ".join(f"{layout.title}: {', '.join(wanted[layout])}" for layout in LAYOUTS)
        raise InputError(
            f"{path}: the header is not that of any measurements. Give the columns of one of these. {choices}. Or give "
            f"the output of llama-bench or of vllm bench serve, or a log of requests: {', '.join(LOG_COLUMNS)}."
        )
    return best


def _read_rows(path: Path, layout: type[Layout]) -> pd.DataFrame:
    """Cells may be empty, so that one such row gets its reason and the others their predictions."""
    kinds = layout.row.columns()
    measured = {f"measured_{name}": float for name in (*layout.also, layout.figure)}
    table = read_table(path, {name: Column(kind, optional=True) for name, kind in (kinds | measured).items()})
    return table.astype({name: "Int64" for name in table if kinds.get(name) is int})


def unread_columns(table: pd.DataFrame, layout: type[Layout]) -> list[str]:
    """Those that no prediction heeds, and that are not results."""
    read, results = (
        {*layout.row.columns(), FOLDER},
        ("measured", "predicted", "lowtokens", "hightokens", "reason", "errorpercent"),
    )
    return [name for name in table.columns if name not in read and not key(name).startswith(results)]


def _required(layout: type[Layout]) -> list[str]:
    return [name for name, field in layout.row.model_fields.items() if field.is_required()]
