"""What `vllm bench serve` prints or saves, as rows of whole servers (`vllm/benchmarks/serve.py`)."""

import re
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import Any

import pandas as pd

from moesim.accuracy.validation.servers import Server
from moesim.errors import InputError
from moesim.text import json_objects

_TITLE = "Serving Benchmark Result"
_PRINTED = {
    "Successful requests": "completed",
    "Maximum request concurrency": "max_concurrency",
    "Request rate configured (RPS)": "request_rate",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Mean TTFT (ms)": "mean_ttft_ms",
    "Median TTFT (ms)": "median_ttft_ms",
    "Mean TPOT (ms)": "mean_tpot_ms",
    "Acceptance length": "spec_decode_acceptance_length",
}
_BY_DRAFT = "spec_decode_per_position_acceptance_rates"
_NEEDED = ("completed", "duration", "total_input_tokens", "total_output_tokens", "mean_tpot_ms")


def is_vllm_bench(text: str) -> bool:
    return _TITLE in text or '"total_output_tokens"' in text


def read_vllm_bench(path: Path, text: str) -> pd.DataFrame:
    """It does not know the server. Any of a server's columns that were given as `--metadata` are kept."""
    rows = {}
    for line, result in _printed(text) if _TITLE in text else json_objects(text):
        figures = pd.to_numeric(pd.Series({name: result.get(name) for name in _PRINTED.values()}, dtype=str), "coerce")
        if missing := [name for name in _NEEDED if not 0 < figures[name] < inf]:
            raise InputError(f"{path}, line {line}: this result has no `{missing[0]}` above zero. Remove it.")
        stated = {name: str(result[name]) for name in Server.columns() if result.get(name) is not None}
        named = {"model": result["model_id"]} if "model_id" in result else {}
        rows[line] = {"engine": "vllm", **named, **_load(figures), **_speculation(figures, result), **stated}
    if not rows:
        raise InputError(f"{path} has no whole result of vllm bench serve. Give the file that --save-result wrote.")
    return pd.DataFrame.from_dict(rows, orient="index")


def _printed(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    before, *blocks = text.split(_TITLE)
    line = 1 + before.count("\n")
    for block in blocks:
        figures = re.findall(r"(?m)^\s*([^:\n]+): +([\d.]+)\s*$", block.split("\n" + "=" * 50)[0])
        result = {_PRINTED[label]: figure for label, figure in figures if label in _PRINTED}
        yield line, result | {_BY_DRAFT: [figure for label, figure in figures if label.startswith("Position ")]}
        line += block.count("\n")


def _load(figures: pd.Series) -> dict[str, Any]:
    """Requests that came at a rate count as a closed loop with the same mean number in flight (Little's law)."""
    requests, output = figures["completed"], figures["total_output_tokens"] / figures["completed"]
    in_flight = pd.Series([requests, figures["max_concurrency"]]).min()
    if figures["request_rate"] < inf:
        latency = pd.Series([figures["mean_ttft_ms"], figures["mean_tpot_ms"] * (output - 1)]).sum() / 1e3
        in_flight = min(in_flight, latency * requests / figures["duration"])
    return {
        "prompt_tokens": round(figures["total_input_tokens"] / requests),
        "output_tokens": round(output),
        "concurrency": max(round(in_flight), 1),
        "average": "median",
        "measured_ttft_ms": figures["median_ttft_ms"],
        "measured_ms": figures["mean_tpot_ms"],
    }


def _speculation(figures: pd.Series, result: dict[str, Any]) -> dict[str, Any]:
    if not (accepted := figures["spec_decode_acceptance_length"]) > 0:
        return {"speculation": "none"}
    rates = result.get(_BY_DRAFT)
    return {
        "speculation": "drafts",
        "accepted": accepted,
        "drafts": len(rates) if isinstance(rates, list) and rates else "",
    }
