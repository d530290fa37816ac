"""A row of results and its arrays, from the counters of every stage."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from moesim.engine.job import Job
from moesim.engine.metrics.counters import CAUSES, PER_STAGE, Counters
from moesim.engine.metrics.timeline import Span
from moesim.engine.outcome.latency import latencies
from moesim.engine.outcome.notes import notes_on
from moesim.engine.requests import routing_reuse
from moesim.engine.server import Server
from moesim.engine.stage import Stage
from moesim.policies.placement.base import EMPTY
from moesim.system.system import System
from moesim.system.topology import NO_LINK

COLUMNS = (
    *("total_s", "tokens", "tokens_per_s"),
    *(f"{name}_{which}_ms" for name in ("tpot", "ttft") for which in ("mean", "p50", "p99")),
    *("hits", "misses", "hit_rate", "fetched_bytes"),
    *(f"prefetch_{fate}" for fate in ("issued", "useful", "late", "wasted")),
    *(f"t_{cause}_s" for cause in CAUSES),
    *("comm_bytes", "internode_bytes", "load_imbalance", "peak_gpu_bytes", "bottleneck"),
)
_LOAD_LINKS = ("pcie", "pcie switch", "host memory", "disk")
_GPU_PORTS = ("pcie", "nvlink", "network")


@dataclass(frozen=True)
class Outcome:
    """`figures` is a row of the results table. `arrays` holds, in seconds and bytes:

    | Array | Shape | Holds |
    |---|---|---|
    | `token_seconds`, `token_ends`, `token_requests` | `[decode tokens]` | Each one's TPOT, time and request |
    | `ttft_seconds` | `[requests]` | NaN for those of the warm-up |
    | `request_accesses`, `request_misses` | `[requests]` | Those of a step are shared evenly by its requests |
    | `link_bytes`, `link_use` | `[links]` | Numbered as in `Topology`; use is a share of the link's capacity |
    | `expert_tokens` | `[layers, experts]` | |
    | `placement` | `[layers, units, places]` | As the run began, on the first server that decodes |
    | `placement_N` | The same | On the first server of pool N, if there are several pools |
    | `memory_bytes` | `[gpus, 4]` | At their peaks: shared weights, experts, KV cache, staging |
    | `routing_reuse` | `[2, 3]` | See `routing_reuse` |
    """

    figures: dict[str, Any]
    arrays: dict[str, np.ndarray]
    notes: list[str]
    timeline: list[Span] | None


def conclude(job: Job, servers: list[Server], hints: list[str]) -> Outcome:
    progress, topology = servers[0].progress, job.system.topology
    stages, requests = [stage for server in servers for stage in server.stages], progress.requests
    total = float(progress.last_token_at.max()) - stages[0].counters.start
    counters = _summed(stages, total)
    figures, arrays = latencies(progress, job, stages, total)
    link_bytes = np.sum([_link_bytes(stage) for stage in stages], axis=0)
    memory = np.concatenate([_peak_memory(server, stage) for server in servers for stage in server.stages])
    link_use = link_bytes / topology.capacity / (total or 1.0)
    figures |= {
        **_cache_figures(job.system, stages, counters),
        **{f"t_{cause}_s": max(getattr(counters, cause), 0.0) for cause in CAUSES},
        **_traffic_figures(job.system, counters, stages[-1].placer.evens_out),
        "peak_gpu_bytes": round(memory.sum(axis=1).max()),
        "bottleneck": _bottleneck(counters, np.array(topology.kinds, str), link_use),
        "peak_batch": max(server.scheduler.most_running for server in servers),
        **_changes(counters),
        "cached_tokens": counters.cached_tokens,
        "preemptions": sum(server.scheduler.preempted for server in servers),
        "kv_moved_bytes": round(counters.kv_moved_bytes),
    }
    arrays |= {
        "request_accesses": np.bincount(requests.number, progress.accesses).astype(np.float32),
        "request_misses": np.bincount(requests.number, progress.misses).astype(np.float32),
        "link_bytes": link_bytes,
        "link_use": link_use,
        "expert_tokens": sum(np.vstack([stage.counters.usage()[:, :-1] for stage in each.stages]) for each in servers),
        **placements(servers),
        "memory_bytes": memory,
        "routing_reuse": routing_reuse(job.trace, requests, job.workload.prefilled),
    }
    spans = (each.timeline.spans(job.trace.experts, each.site.gpus[0], each.site.layers[0]) for each in stages)
    timeline = [span for some in spans for span in some] if job.timeline else None
    figures = {name: figures[name] for name in (*COLUMNS, *figures)}
    return Outcome(figures, arrays, notes_on(job, servers, figures, hints), timeline)


def _summed(stages: list[Stage], total: float) -> Counters:
    """Counts add up. Times are the mean over all GPUs, and a stage that finishes early is idle for the rest."""
    if len(stages) == 1:
        return stages[0].counters
    counters, gpus = Counters(stages[0].system), [len(stage.site.gpus) for stage in stages]
    for name in counters._fields.keys() - {"start", "each_gpu", *PER_STAGE}:
        values = [getattr(stage.counters, name) for stage in stages]
        is_time = name in (*CAUSES, "stalled", "cpu_wait")
        setattr(counters, name, np.average(values, weights=gpus) if is_time else sum(values))
    counters.idle = 0.0
    busy = sum(getattr(counters, cause) for cause in CAUSES)
    if busy > total:  # a step that is under way as the warm-up ends is counted whole
        counters.assign(**{cause: getattr(counters, cause) * total / busy for cause in CAUSES})
    counters.idle = max(total - busy, 0.0)
    return counters


def placements(servers: list[Server]) -> dict[str, np.ndarray]:
    firsts = {f"placement_{server.site.pool_number}": server for server in reversed(servers)}
    named = {"placement": next(server for server in servers if not server.scheduler.hands_over)}
    return {name: _placement(server) for name, server in (named | (firsts if len(firsts) > 1 else {})).items()}


def _placement(server: Server) -> np.ndarray:
    slots = [stage.first_placement.slots.astype(np.int16) for stage in server.stages]
    widths = ([(0, 0), (0, 0), (0, max(other.shape[2] for other in slots) - each.shape[2])] for each in slots)
    return np.vstack([np.pad(each, width, constant_values=EMPTY) for each, width in zip(slots, widths, strict=True)])


def _cache_figures(system: System, stages: list[Stage], counters: Counters) -> dict[str, Any]:
    loaded = sum(int(stage.counters.fetched_bytes.sum()) for stage in stages)
    named = counters.prefetch_named / max(counters.prefetch_lists, 1)
    never_judged = counters.prefetch_evicted + sum(gpu.cache.speculative.count for each in stages for gpu in each.gpus)
    prefetches = {
        "prefetch_useful": counters.prefetch_useful,
        "prefetch_late": counters.prefetch_late,
        "prefetch_wasted": counters.prefetch_wasted + never_judged,
    }
    return {
        "hits": counters.accesses - counters.misses,
        "misses": counters.misses,
        "hit_rate": 1 - counters.misses / counters.accesses if counters.accesses else np.nan,
        "fetched_bytes": loaded + counters.reloaded_bytes + counters.migrated_bytes,
        "prefetch_issued": sum(prefetches.values()),
        **prefetches,
        "prefetch_set_bytes": named * float(system.model.expert_bytes.mean()) / stages[-1].system.parallel.experts,
        "cpu_experts": counters.cpu_experts,
        "disk_bytes": int(counters.disk_bytes.sum()) + loaded * system.hardware.unified,
    }


def _traffic_figures(system: System, counters: Counters, evens_out: bool) -> dict[str, Any]:
    kinds = np.array(system.topology.kinds, str)
    sending = np.arange(len(kinds)) % 2 == 1
    return {
        "comm_bytes": round(counters.exchanged[sending & np.isin(kinds, _GPU_PORTS)].sum()),
        "internode_bytes": round(counters.exchanged[sending & (kinds == "network")].sum()),
        "load_imbalance": 1.0 if evens_out else counters.busiest_tokens / (counters.mean_tokens or np.nan),
    }


def _changes(counters: Counters) -> dict[str, Any]:
    changed = np.nan if counters.skipped else counters.changed_weight / (counters.gate_weight or 1)
    return {"migrated_bytes": counters.migrated_bytes, "skipped": counters.skipped, "weight_changed": changed}


def _link_bytes(stage: Stage) -> np.ndarray:
    counters, topology = stage.counters, stage.system.topology
    link_bytes = counters.exchanged + counters.moved
    for gpu in stage.gpus:
        gpu.copier.count_bytes(link_bytes)
    for host in {gpu.host for gpu in stage.gpus}:
        if host.dram != NO_LINK and stage.system.costs.cpu[:, 1].all():  # a given time may beat the DRAM
            link_bytes[host.dram] += counters.cpu_bytes[host.node]
        if host.pages:
            link_bytes[host.disk] = min(
                counters.disk_bytes[host.node], topology.capacity[host.disk] * (stage.now - counters.start)
            )
    return link_bytes


def _peak_memory(server: Server, stage: Stage) -> np.ndarray:
    ledger, system, kv = stage.ledger, stage.system, server.scheduler.kv
    memory = np.empty((system.gpus, 4))
    memory[:, 0], memory[:, 1], memory[:, 3] = ledger.shared, ledger.placed, ledger.staging
    for gpu in stage.gpus:  # with what its policies keep
        memory[gpu.number, 1] = gpu.cache.peak_bytes + int(ledger.experts[gpu.number]) - gpu.world.room
    # Reloaded experts may have taken some of the KV cache's room.
    memory[:, 2] = np.minimum(kv.peak, kv.room).repeat(system.parallel.attention)
    if len(server.stages) > 1 and kv.needs.any():  # the KV cache counts the bytes of its tightest stage
        longest = (server.progress.requests.prompt if server.scheduler.hands_over else server.progress.length).max()
        memory[:, 2] *= system.kv_bytes(longest) / kv.needs.max()
    return memory


def _bottleneck(counters: Counters, kinds: np.ndarray, link_use: np.ndarray) -> str:
    """The resource behind the most exposed time."""

    def busiest(links: np.ndarray) -> str:
        return str(kinds[np.where(links, link_use, -1).argmax()]) if links.any() else "links"

    # Waiting for a GPU that is itself waiting for weights is the link's doing.
    behind_loads = counters.sync * counters.stalled / (counters.stalled + counters.expert or 1.0)
    suspects = [
        (counters.shared + counters.router + counters.dispatch + counters.expert - counters.cpu_wait, "gpu"),
        (counters.cpu_wait, "cpu"),
        (counters.offload, "offload"),
        (counters.policy, "policy"),
        (counters.transfer + behind_loads, busiest(np.isin(kinds, _LOAD_LINKS))),
        (counters.comm, busiest(counters.exchanged > 0)),
        (counters.sync - behind_loads, "imbalance"),
    ]
    return max(suspects, key=lambda suspect: suspect[0])[1]
