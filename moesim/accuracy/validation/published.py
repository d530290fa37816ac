"""The bundled table of published figures. Each row is an ordinary scenario, run as `moesim run` would."""

from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from moesim import units
from moesim.accuracy.validation.base import attempt
from moesim.engine import simulate
from moesim.scenario import load_scenario
from moesim.system.deployment import ends
from moesim.trace import Trace

TITLE = "Published figures"
_RATES, _TIMES = ("decode", "prefill"), ("dispatch", "combine")
_SETS = 2**15  # of uniformly routed experts; a longer run reuses them
Entry = dict[str, Any]


def sweeps() -> list[Entry]:
    return yaml.load(files(__package__).joinpath("published.yaml").read_bytes(), yaml.CSafeLoader)


def predict_published(presets: Path | None = None) -> pd.DataFrame:
    """A rate of tokens becomes the time of one token."""
    records = []
    for sweep in sweeps():
        for row in sweep["rows"]:
            seconds, reason = np.nan, row.get("reason")
            if not reason:
                seconds, reason = attempt(partial(run, sweep, row, presets), np.nan)
            about = {"family": sweep["family"], "sweep": sweep["sweep"], "setting": row["setting"]}
            figures = {"measured_ms": 1e3 * measured(row), "predicted_ms": 1e3 * seconds, "reason": reason}
            records.append(about | {"is_fitted": row.get("fitted", False), "source": sweep["source"]} | figures)
    return pd.DataFrame(records)


def measured(row: Entry) -> float:
    what = _what(row)
    return units.seconds(row[what]) if what in _TIMES else 1 / units.parse(row[what], units.FREQUENCIES, "20/s")


def run(sweep: Entry, row: Entry, presets: Path | None = None) -> float:
    what, written = _what(row), {"policies": {"it": {}}, "presets": presets} | sweep["scenario"]
    comparison = load_scenario(written, row.get("set"))
    if row.get("routing", sweep.get("routing")) == "uniform":
        model = comparison.runs[0].scenario.model
        uniform = {"trace": _uniform(model.layers, model.experts, model.top_k), "profile": "25%"}
        comparison = load_scenario(written | uniform, row.get("set"))
    job = comparison.inputs.job(comparison.runs[0].scenario, "it", 0, timeline=what in _TIMES)
    outcome = simulate(job)
    figures, nodes = outcome.figures, job.system.hardware.nodes
    if what in _TIMES:
        return float(np.mean([span.end - span.start for span in outcome.timeline or [] if span.name == what]))
    tokens = (job.workload.concurrency or 1) / nodes  # at once, in each node
    if what == "decode":
        return figures["tpot_mean_ms"] / 1e3 / tokens
    return figures["ttft_mean_ms"] / 1e3 / tokens / max(ends(job.workload.prompt_tokens or 1))


def _what(row: Entry) -> str:
    return next(key for key in (*_RATES, *_TIMES) if key in row)


@cache
def _uniform(layers: int, experts: int, top_k: int) -> Trace:
    scores = np.random.default_rng(0).random((4, _SETS // layers // 4, layers, experts), np.float32)
    return Trace.from_requests(list(scores.argpartition(top_k - 1)[..., :top_k]), experts)
