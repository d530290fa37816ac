"""The latencies that a run's clients saw, and how many of them met the SLO."""

from typing import Any

import numpy as np

from moesim.engine.job import Job
from moesim.engine.metrics.progress import Progress
from moesim.engine.stage import Stage
from moesim.system.deployment import Slo


def latencies(progress: Progress, job: Job, stages: list[Stage], total: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """The columns and the arrays of an Outcome that are about latency."""
    start = stages[0].counters.start
    requests, tokens = progress.requests, slice(progress.tokens)
    tpot, owners = progress.token_seconds[tokens], requests.number.astype(np.int32)[progress.token_requests[tokens]]
    first_token_at, arrived_at = (each[requests.under_way :] for each in (progress.first_token_at, progress.arrived_at))
    counted = first_token_at > start if start else np.ones(len(arrived_at), bool)
    step = job.system.accepted * float(tpot.mean()) if len(tpot) else 0.0  # `engine.lag` was fitted to the mean
    step *= not any(stage.gpus for stage in stages)  # a host that must read each router cannot schedule ahead
    front = job.system.front_end(requests.prompt[requests.under_way :], step)
    ttft = np.where(counted, first_token_at - arrived_at + front, np.nan)
    # A settled loop cuts some requests in two, and each of those takes the sum of its parts.
    latency = np.bincount(requests.number, progress.last_token_at - progress.arrived_at) + front
    figures = {
        "total_s": total,
        "tokens": len(tpot),
        "tokens_per_s": len(tpot) / total if total else np.nan,
        **latency_figures("tpot", tpot),
        **latency_figures("ttft", ttft[counted]),
        "requests": int(counted.sum()),
        **latency_figures("request", latency[counted]),
        **_goodput(job.workload.slo, ttft, tpot, owners, total),
    }
    arrays = {"token_seconds": tpot, "token_ends": progress.token_ends[tokens], "token_requests": owners}
    return figures, arrays | {"ttft_seconds": ttft}


def latency_figures(name: str, seconds: np.ndarray) -> dict[str, float]:
    values = (seconds.mean(), *np.percentile(seconds, [50, 99])) if len(seconds) else (np.nan,) * 3
    return {
        f"{name}_{which}_ms": 1e3 * float(value) for which, value in zip(("mean", "p50", "p99"), values, strict=True)
    }


def _goodput(slo: Slo | None, ttft: np.ndarray, tpot: np.ndarray, owners: np.ndarray, total: float) -> dict[str, float]:
    if not slo:
        return {}
    good = int(meets(slo, ttft, tpot, owners).sum())
    return {"goodput_per_s": good / (total or np.nan), "slo_share": good / (int(np.isfinite(ttft).sum()) or np.nan)}


def meets(slo: Slo, ttft: np.ndarray, tpot: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """`[requests]`: whether each met the SLO. `owners` has each token's request."""
    mean_tpot = np.bincount(owners, tpot, len(ttft)) / np.maximum(np.bincount(owners, minlength=len(ttft)), 1)
    ttft_limit, tpot_limit = (np.inf if limit is None else limit + 1e-12 for limit in (slo.ttft, slo.tpot))
    return (ttft <= ttft_limit) & (mean_tpot <= tpot_limit)
