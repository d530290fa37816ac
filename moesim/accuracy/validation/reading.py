"""A file of measurements: which kind of table it is, and its rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from moesim.accuracy.validation.base import FOLDER, Predictor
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
PREDICTORS: tuple[type[Predictor], ...] = (Kernels, Collectives, Servers, LlamaRuns)


def read_measurements(path: Path, given: Mapping[str, Any]) -> tuple[type[Predictor], pd.DataFrame] | None:
    """Its kind, as a Predictor, and its rows with the `given` columns. None is a log of requests."""
    predictor: type[Predictor] | None
    if is_llama_bench(text := read_text(path, MAX_BYTES)):
        predictor, table = LlamaRuns, read_llama_bench(path, text, given)
    elif is_vllm_bench(text):
        predictor, table = Servers, read_vllm_bench(path, text)
    elif predictor := _predictor_of(path):
        table = _read_rows(path, predictor)
    else:
        return None
    kinds, measured = predictor.row.columns(), f"measured_{predictor.figure}"
    if unknown := [name for name in given if name not in kinds]:
        raise InputError(f"--set: the rows of {path} have no column '{unknown[0]}'. {suggest(unknown[0], kinds)}")
    table = table.assign(**{name: str(value) for name, value in given.items()}, **{FOLDER: path.parent})
    if missing := [name for name in _required(predictor) if name not in table]:
        mend = " ".join(f"--set {name}=…" for name in missing)
        raise InputError(
            f"{path}: there is no column {', '.join(map(repr, missing))}. Add or rename it, or add {mend}."
        )
    return predictor, table.reindex(columns=[*table.columns.drop(measured, errors="ignore"), measured])


def _predictor_of(path: Path) -> type[Predictor] | None:
    """The one with the most of its columns in the header."""
    wanted: dict[type[Predictor] | None, list[str]] = {
        predictor: [*_required(predictor), f"measured_{predictor.figure}"] for predictor in PREDICTORS
    }
    wanted[None] = [each for name, column in LOG_COLUMNS.items() for each in (name, *column.aliases)]
    keys = {predictor: set(map(key, names)) for predictor, names in wanted.items()}
    header = set(map(key, open_table(path, lambda name: any(key(name) in each for each in keys.values())).names))
    best = max(keys, key=lambda predictor: (len(keys[predictor] & header), -len(keys[predictor])))
    if len(keys[best] & header) < 2:
        choices = "; ".join(f"{predictor.title}: {', '.join(wanted[predictor])}" for predictor in PREDICTORS)
        raise InputError(
            f"{path}: the header is not that of any measurements. Give the columns of one of these. {choices}. Or give "
            f"the output of llama-bench or of vllm bench serve, or a log of requests: {', '.join(LOG_COLUMNS)}."
        )
    return best


def _read_rows(path: Path, predictor: type[Predictor]) -> pd.DataFrame:
    """Cells may be empty, so that one such row gets its reason and the others their predictions."""
    kinds = predictor.row.columns()
    measured = {f"measured_{name}": float for name in (*predictor.also, predictor.figure)}
    table = read_table(path, {name: Column(kind, optional=True) for name, kind in (kinds | measured).items()})
    return table.astype({name: "Int64" for name in table if kinds.get(name) is int})


def _required(predictor: type[Predictor]) -> list[str]:
    return [name for name, field in predictor.row.model_fields.items() if field.is_required()]
