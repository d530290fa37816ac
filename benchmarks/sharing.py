"""Offloading on four GPUs, and with 16 requests in flight: ours against the best published combination.

    python benchmarks/sharing.py links|batching [--public FOLDER] [--only TEXT]

Each side picks its policies on profile requests, one kind at a time, and then runs on the other requests. Prints
Markdown tables, and each side's choice to stderr. docs/findings/clusters.md has the method.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from printing import Table, print_tables
from real_traces import SHIPPED, public_traces

import moesim
from moesim.engine.gpu.multipath import relay_bytes
from moesim.errors import InputError
from moesim.policies import Batching, Ready
from moesim.policies.registry import find, names
from moesim.scenario import load_scenario
from moesim.system.deployment import amount_bytes
from moesim.system.topology import Topology
from moesim.trace import Trace, load_trace

Line = dict[str, Any]  # of a scenario's `policies`
Cost = Callable[[Any], float]  # of a row of results
SHORT = ("olmoe-1b-7b.npy", "qwen3-30b-a3b.route.csv")  # too few tokens for four requests
STRETCH = 64  # tokens
GPU = {"preset": "a100-sxm", "memory": "200 GB"}  # so that the budget alone decides what fits
CACHE_AWARE = {"placement": "cache-aware", "replica": "cache-aware"}
POSTERIOR = [{"cache": "posterior"}, {"cache": "posterior", "prefetch": "posterior"}]


class BatchWait(Batching):
    """TensorRT-LLM's `batch_wait_timeout_iters` and `batch_wait_max_tokens_ratio`: prompts wait to fill a step."""

    name = "batch-wait"
    steps: int = 32
    ratio: float = 0.5
    _waited = 0

    def choose(self, ready: Ready) -> list[int]:
        few = len(ready.decoding) + sum(ready.prompts.values()) < self.ratio * ready.room
        waits = ready.decoding and ready.prompts and few and self._waited < self.steps
        self._waited = self._waited + 1 if waits else 0
        return ready.decoding if waits else ready.requests


class Setting:
    """A scenario with no policies, in which each GPU has its share of half of the experts."""

    def __init__(self, source: dict[str, Any], gpus: int, workload: dict[str, Any], cpu: bool) -> None:
        self.scenario = source | {"hardware": {"gpu": GPU, "gpus": gpus}, "workload": workload}
        loaded = load_scenario(self.scenario).runs[0].scenario
        self.gpus, self.cpu, self.experts = gpus, cpu, loaded.model.experts
        self.room, self.staging = amount_bytes(f"{50 / gpus}%", loaded.model), relay_bytes(Topology(loaded.hardware))
        self.refused: set[str] = set()
        self._rows: dict[str, Any] = {}

    def run(self, line: Line, tuning: bool = False) -> Any:
        """Its row of results. A line that relays copies gives up experts for its staging."""
        if (key := json.dumps([line, tuning], sort_keys=True)) not in self._rows:
            relays = line.get("miss", {}).get("multipath")
            budget = {"experts": f"{self.room - self.staging * bool(relays):.0f} B"}
            scenario = self.scenario | {"budget": budget, "tuning": tuning, "policies": {"line": line}}
            workload = self.scenario["workload"]
            requests = max(workload["requests"] // (1 + tuning), workload["concurrency"])
            self._rows[key] = moesim.run(scenario, {"workload.requests": requests}).iloc[0]
        return self._rows[key]

    def best(self, start: Line, rounds: list[list[Line]], cost: Cost) -> Line:
        """Keep the best change of each round, or none."""

        def tuned(line: Line) -> float:
            try:
                return cost(self.run(line, tuning=True))
            except InputError as reason:  # most often a signal that the trace lacks
                self.refused.add(str(reason).split(": ", 2)[-1].split(",")[0])
                return float("inf")

        for changes in rounds:
            start = min((start | change for change in [{}, *changes]), key=tuned)
        return start

    def sides(self, caches: list[Line], prefetchers: list[Line], own: list[Line], cost: Cost) -> tuple[Line, Line]:
        """The best published line, and ours, which starts from its cache and prefetcher and may take `own`."""
        miss, several = "hybrid" if self.cpu else "fetch", self.gpus > 1
        misses = [{"miss": {"name": "hybrid", "credit": credit}} for credit in (0, 0.1)] * self.cpu
        misses += [
            {"miss": {"name": "cpu"}, "cache": {"name": "static", "by": by}} for by in ("use", "layer")
        ] * self.cpu
        eplb = {"name": "eplb", "redundant": self.experts // 2}
        layouts = [{"placement": name} for name in ("round-robin", "eplb", "affinity")] * several
        layouts += [{"placement": eplb, "replica": name} for name in ("nearest", "fewest-experts", "lplb")] * several
        start = {"cache": "lfu", "miss": {"name": miss}}
        rival = self.best(start, [misses, prefetchers, caches, layouts], cost)
        kept = {kind: rival[kind] for kind in ("cache", "prefetch") if kind in rival}
        pooled = kept | {"miss": rival["miss"] | {"multipath": several}}
        ours = self.best(pooled, [own, [CACHE_AWARE, *layouts[:3]] * several], cost)
        return rival, min(ours, rival, key=lambda line: cost(self.run(line, tuning=True)))


def published(kind: str) -> list[Line]:
    policies = [find(kind, name) for name in names(kind) if name != "posterior"]
    lines: list[Line] = [{kind: each.name} for each in policies if not each.bound]
    if kind == "cache":
        return [*lines, {kind: {"name": "lfu", "per_layer": True}}, {kind: {"name": "lfu", "half_life": 64}}]
    return lines + [{kind: {"name": name, "chunks": 3, "distance": 2}} for name in ("next-gate", "top-b")]


def links(name: str, source: dict[str, Any], cpu: bool) -> Iterator[float]:
    """For 1 and 4 requests: the rival's p99 TPOT, our gain on it and on sliced experts, and that of no misses."""
    source, requests = _in_stretches(source)
    for batch in (1, 4):
        workload = {"concurrency": batch, "requests": requests, "output_tokens": STRETCH, "prefilled": True}
        setting = Setting(source, 4, workload, cpu)

        def cost(row: Any) -> float:
            return row.tpot_mean_ms * row.tpot_p99_ms

        rival, ours = setting.sides(published("cache"), published("prefetch"), POSTERIOR, cost)
        print(name, f"cpu={cpu} batch={batch}", rival, ours, sorted(setting.refused), sep="\n  ", file=sys.stderr)
        whole = {kind: choice for kind, choice in rival.items() if kind not in ("placement", "replica")}
        rounds = [[{"cache": {"name": "lfu", "per_layer": each}} for each in (False, True)], [{"prefetch": "none"}]]
        others = (
            rival,
            setting.best(whole | {"set": {"parallel.experts": 4}}, rounds, cost),
            {"set": {"budget.experts": "100%"}},
        )
        theirs, sliced, resident, mine = (setting.run(line).tpot_p99_ms for line in (*others, ours))
        yield from (theirs, theirs / mine, sliced / mine, theirs / resident)


def batching(name: str, source: dict[str, Any], cpu: bool) -> Iterator[float]:
    """For 1 and 4 GPUs: ours over the rival in tokens a second, p99 latency and p99 TTFT; then over `batch-wait`."""
    lengths = {"prompt_tokens": {"min": 64, "max": 256}, "output_tokens": {"min": 32, "max": 160}}
    caches = [line for line in published("cache") if line["cache"] in ("static", "lru", "lfu-forecast")]
    prefetchers = [{"prefetch": name} for name in ("top-b", "markov", "finemoe")]
    waits = [{"batching": {"name": "batch-wait", "steps": steps}} for steps in (8, 32)]
    for gpus in (1, 4):
        setting = Setting(source, gpus, {"concurrency": 16, "requests": 64} | lengths, cpu)

        def cost(row: Any) -> float:
            return row.total_s

        rival, ours = setting.sides(caches, prefetchers, [], cost)
        waiting = setting.best(rival, [waits], cost)
        print(name, f"cpu={cpu} gpus={gpus}", waiting, ours, sep="\n  ", file=sys.stderr)
        theirs, waited, mine = map(setting.run, (rival, waiting, ours | {"batching": "affinity"}))
        yield from (mine[column] / theirs[column] for column in ("tokens_per_s", "request_p99_ms", "ttft_p99_ms"))
        yield mine.tokens_per_s / waited.tokens_per_s


HEADS = {
    links: ("1 request: rival (ms)", "Gain", "On sliced", "Resident", "4: rival (ms)", "Gain", "On sliced", "Resident"),
    batching: ("1 GPU: tokens/s", "Latency", "TTFT", "On waiting", "4: tokens/s", "Latency", "TTFT", "On waiting"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["links", "batching"])
    parser.add_argument("--public", type=Path, metavar="FOLDER", help="holds the public traces of real_traces.py")
    parser.add_argument("--only", default="", help="keep the traces whose name has this text")
    options = parser.parse_args()
    measure = links if options.table == "links" else batching
    sources = {name: source for name, source in _sources(options.public) if options.only in name}
    print_tables(_tables(measure, sources))


def _tables(measure: Callable[..., Iterator[float]], sources: dict[str, dict[str, Any]]) -> Table:
    for cpu in (False, True):
        yield [f"{'With' if cpu else 'Without'} the CPU", *HEADS[measure]]
        rows = []
        for name, source in sources.items():
            rows.append(list(measure(name, source, cpu)))
            yield [name, *(f"{cell:.2f}" for cell in rows[-1])]
        yield ["Geometric mean", *(f"{geometric_mean(column):.2f}" for column in zip(*rows, strict=True))]
        yield []


def _sources(folder: Path | None) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "granite-chat, forecasts", {"trace": load_trace(SHIPPED / "granite-chat.safetensors")}
    yield from ((Path(name).stem, source) for name, source in public_traces(folder) if name not in SHORT)


def _in_stretches(source: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """A trace of few requests as many short ones, and how many to replay so that no token comes twice."""
    trace = source["trace"]
    if trace.signals:
        return source, 16
    halves = [trace.ids[trace.tokens_of(marks)] for marks in (trace.profile, ~trace.profile)]
    profile, others = (np.split(ids, range(STRETCH, len(ids) + 1, STRETCH))[:-1] for ids in halves)
    marks = np.arange(len(profile + others)) < len(profile)
    cut = Trace.from_requests(profile + others, trace.experts, profile=marks, experts_known=trace.experts_known)
    return source | {"trace": cut}, min(len(others) // 4 * 4, 16)


if __name__ == "__main__":
    main()
