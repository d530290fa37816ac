"""A run's requests split among identical servers, so that a real model can serve them all in one batch."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from moesim.engine import Job, Outcome
from moesim.engine.outcome import latency_figures
from moesim.engine.requests import make_requests
from moesim.errors import InputError

BATCHES_PER_SHARD = 4  # by default
MOST_SHARDS = 16


def replayed_requests(job: Job) -> np.ndarray:
    """`[requests]`: those of the trace that the job replays. Each must be replayed once, as it was recorded."""
    trace, own = job.trace, np.flatnonzero(~job.trace.profile)
    whole = job.workload.model_copy(update={"start": "together"})
    requests = make_requests(trace, whole, job.schedule, np.random.default_rng(0))
    if len(requests) > len(own):
        raise InputError(
            f"The workload has {len(requests)} requests, and the trace has {len(own)} to replay. "
            f"Set `workload.requests`, and any `concurrency`, to {len(own)} or fewer."
        )
    own = own[: len(requests)]
    if (requests.prompt != trace.prompt_tokens[own]).any() or (
        requests.prompt + requests.decode != np.diff(trace.bounds)[own]
    ).any():
        raise InputError(
            "A real model needs each request at its own length. Remove `workload.prompt_tokens`, "
            "`workload.output_tokens` and any file of arrivals."
        )
    if any(fault.speed is None and fault.recovery == "skip" for fault in job.system.faults):
        raise InputError("The quality of experts skipped after a failure is not measured. Use `recovery: reload`.")
    return np.isin(np.arange(trace.requests), own)


def split(job: Job, shards: int | None) -> list[Job]:
    """Each shard's job. Arrivals, a warm-up, faults and rebalancing cannot be split, so they make one shard."""
    own, workload = np.flatnonzero(replayed_requests(job)), job.workload
    batches = len(own) // (workload.concurrency or 1)
    timed = workload.arrivals or workload.warmup or job.system.faults or job.system.rebalance
    count = 1 if timed else max(min(shards or min(batches // BATCHES_PER_SHARD, MOST_SHARDS), batches), 1)
    return [
        replace(
            job,
            trace=replace(job.trace, profile=~np.isin(np.arange(job.trace.requests), part)),
            workload=workload.model_copy(update={"requests": len(part), "start": "together"}),
        )
        for part in np.array_split(own, count)
    ]


def join(shards: list[Outcome]) -> Outcome:
    """One outcome, as if the shards had run one after another."""
    each = {name: [shard.arrays[name] for shard in shards] for name in shards[0].arrays}
    seconds, tokens = ([shard.figures[name] or 1e-30 for shard in shards] for name in ("total_s", "tokens"))
    firsts = np.cumsum([0, *map(len, each["ttft_seconds"])], dtype=np.int32)
    arrays = shards[0].arrays | {
        **{name: np.concatenate(each[name]) for name in ("token_seconds", "ttft_seconds")},
        **{name: np.sum(each[name], axis=0) for name in ("link_bytes", "expert_tokens")},
        "token_requests": np.concatenate(
            [part + first for part, first in zip(each["token_requests"], firsts, strict=False)]
        ),
        "token_ends": np.concatenate(
            [part + start for part, start in zip(each["token_ends"], np.cumsum([0, *seconds]), strict=False)]
        ),
        "link_use": np.average(each["link_use"], axis=0, weights=seconds),
        "memory_bytes": np.max(each["memory_bytes"], axis=0),
    }
    figures = {
        name: _joined(name, [shard.figures[name] for shard in shards], seconds, tokens) for name in shards[0].figures
    }
    ttft = arrays["ttft_seconds"]
    figures |= latency_figures("tpot", arrays["token_seconds"]) | latency_figures("ttft", ttft[np.isfinite(ttft)])
    figures["hit_rate"] = figures["hits"] / (figures["hits"] + figures["misses"] or np.nan)
    return Outcome(figures, arrays, list(dict.fromkeys(note for shard in shards for note in shard.notes)), None)


def _joined(name: str, values: list[Any], seconds: list[float], tokens: list[float]) -> Any:
    """One figure over all shards. Its name and type say whether it is a peak, a rate, a total or a mean."""
    if isinstance(values[0], str):
        return Counter(values).most_common(1)[0][0]
    if name.startswith("peak_"):
        return max(values)
    if name.endswith("_per_s"):
        return float(np.average(values, weights=seconds))
    if name.endswith("_s") or isinstance(values[0], int):
        return sum(values)
    return float(np.average(values, weights=tokens))
