"""Times each feature, small and large, through the Python API and the command line. Prints Markdown tables.

    python benchmarks/speed.py [PART ...]

Times are CPU seconds, the least of a few repeats, so compiling and a busy machine count for little.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import libcachesim
import numpy as np

import moesim
from moesim.engine import simulate
from moesim.policies import Cache
from moesim.policies.registry import find, names
from moesim.scenario import load_scenario
from moesim.trace import load_trace, save_trace
from moesim.trace.synth import synthesise

ROOT = Path(__file__).parent.parent
GRANITE = ROOT / "traces" / "granite-chat.safetensors"
DEMO = ROOT / "scenarios" / "demo.yaml"
SMALL = ("--set", "workload.requests=1", "--set", "budget.experts=50%", "--set", "policies={lru: {cache: lru}}")
OFFLOADED = {
    "trace": GRANITE,
    "hardware": {"pcie": {"bandwidth": "25 GB/s"}},
    "costs": {"shared": "30 us", "expert": "4 us", "cpu_expert": "60 us", "forecast": "5 us"},
    "budget": {"experts": "50%"},
}
SERVING = {
    "model": "qwen3-30b-a3b",
    "hardware": {"gpu": "h200-sxm", "gpus": 4},
    "parallel": {"attention": 4},
    "workload": {"arrivals": "20/s", "requests": 20_000, "prompt_tokens": 256, "output_tokens": 128},
}
_SERVED = 20_000 * 128
_LENGTHS = {"min": 819, "max": 1024}
FLEET = {
    "model": "deepseek-v3",
    "hardware": {"preset": "dgx-h200", "nodes": 9},
    "servers": [
        {"role": "prefill", "count": 3, "gpus": 8, "parallel": {"attention": 8}, "max_batch_tokens": 8192},
        {"role": "decode", "gpus": 48},
    ],
    "workload": {"concurrency": 4096, "requests": 8192, "prompt_tokens": _LENGTHS, "output_tokens": _LENGTHS},
}
MOONCAKE = ROOT.parent / "shared" / "data" / "arrivals" / "mooncake_conversation.jsonl"
Row = tuple[str, str]


def cpu_seconds(work: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return min(times), result


def simulated(scenario: dict[str, Any], policy: dict[str, Any] | None = None, repeats: int = 2) -> tuple[float, Any]:
    """The seconds of one run with its trace already in memory, and its figures."""
    comparison = load_scenario(scenario | {"policies": {"timed": policy or {}}})
    job = comparison.inputs.job(comparison.runs[0].scenario, "timed", 0)
    seconds, outcome = cpu_seconds(lambda: simulate(job), repeats)
    return seconds, outcome.figures | {"routed": int(outcome.arrays["expert_tokens"].sum())}


def accesses(scenario: dict[str, Any], policy: dict[str, Any] | None = None, repeats: int = 2) -> float:
    seconds, figures = simulated(scenario, policy, repeats)
    return (figures["hits"] + figures["misses"]) / seconds


_TIMER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, "-m", "moesim", *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
"""


def command(*arguments: Any, repeats: int = 3, **environment: str) -> str:
    """A child inherits its parent's peak memory, so a small process stands between this one and the command."""
    timer = [sys.executable, "-c", _TIMER, *map(str, arguments)]
    runs = [
        tuple(map(float, subprocess.check_output(timer, env=os.environ | environment).split())) for _ in range(repeats)
    ]
    return "{:.2f} s, {:.2f} CPU-s, {:.0f} MB".format(*min(runs))


class PythonLru(Cache):
    name = "python-lru"

    def victim(self, resident: Any, protected: Any) -> int | None:
        return next((key for key in resident if key not in protected), None)


def replay(folder: Path) -> Iterator[Row]:
    trace = load_trace(GRANITE)
    ids = trace.ids[trace.tokens_of(~trace.profile) & trace.decode]
    keys = (ids + trace.experts * np.arange(trace.layers)[:, None]).ravel().tolist()

    def loop() -> None:
        get, request = libcachesim.LRU(trace.layers * trace.experts // 2).get, libcachesim.Request(obj_size=1)
        for request.obj_id in keys:
            get(request)

    peer = len(keys) / cpu_seconds(loop)[0]
    yield "Python loop over `libcachesim.LRU.get`", f"{peer / 1e6:.2f} M accesses/s"
    rate = accesses(OFFLOADED, repeats=4)
    yield "Timed LRU replay, Granite, batch 1", f"{rate / 1e6:.2f} M accesses/s, {rate / peer:.2f} × the loop"
    for name, scenario in {
        "batch 16": OFFLOADED | {"workload": {"concurrency": 16}},
        "Qwen3-30B-A3B, batch 1": OFFLOADED | {"trace": None, "model": "qwen3-30b-a3b"},
        "Mixtral (top-2), batch 1": OFFLOADED | {"trace": None, "model": "mixtral-8x7b"},
    }.items():
        yield f"The same, {name}", f"{accesses(scenario) / 1e6:.2f} M accesses/s"
    switch = {"gpus": 4, "pcie": "pcie4-x16", "pcie_switch": {"preset": "pcie4-x16", "gpus": 4}}
    crowded = {"hardware": switch, "budget": {"experts": "12.5%"}, "workload": {"concurrency": 4}}
    yield "The same, 4 GPUs contending for one switch", f"{accesses(OFFLOADED | crowded) / 1e6:.2f} M accesses/s"
    host = {"hardware": OFFLOADED["hardware"] | {"host": {"bandwidth": "30 GB/s"}}}
    rate = accesses(OFFLOADED | host, {"cache": "lfu", "miss": "hybrid"})
    yield "`lfu` with `hybrid`, on a DRAM link that they fill", f"{rate / 1e6:.2f} M accesses/s"
    yield "LRU as a plugin in Python", f"{accesses(OFFLOADED, {'cache': 'python-lru'}) / 1e6:.2f} M accesses/s"


def policies(folder: Path) -> Iterator[Row]:
    beside = {"cache": {}, "prefetch": {"cache": "layer-lru"}, "miss": {"cache": "static"}}
    pairs = [beside[kind] | {kind: name} for kind in beside for name in names(kind) if not find(kind, name).lossy]
    for policy in [*pairs, {"cache": "posterior", "prefetch": "posterior"}, {"cache": "belady", "prefetch": "oracle"}]:
        rate = accesses(OFFLOADED | {"workload": {"requests": 24}}, policy)
        yield ", ".join(f"{kind} `{name}`" for kind, name in policy.items()), f"{rate / 1e3:,.0f} k accesses/s"


def _decode(nodes: int, output_tokens: int = 17) -> dict[str, Any]:
    """128 tokens on each GPU."""
    requests = {"concurrency": nodes * 8 * 128, "prompt_tokens": 256, "output_tokens": output_tokens}
    hardware = {"preset": "dgx-h200", "nodes": nodes}
    return {"model": "deepseek-v3", "hardware": hardware, "workload": requests | {"prefilled": True}}


def clusters(folder: Path) -> Iterator[Row]:
    seconds, figures = simulated(_decode(4))
    yield "DeepSeek-V3, 32 GPUs, 128 tokens each", f"{figures['routed'] / seconds / 1e6:.0f} M accesses/s"
    for name, parallel in {"data-parallel": {}, "tensor-parallel": {"attention": 4}}.items():
        seconds = simulated(SERVING | {"parallel": parallel})[0]
        yield f"Qwen3-30B-A3B serving on 4 GPUs, {name} attention", f"{_SERVED / seconds / 1e6:.2f} M output tokens/s"
    if MOONCAKE.exists():
        long_prompts = {"workload": {"arrivals": str(MOONCAKE), "requests": 200}, "kv": {"prefix_cache": False}}
        yield "The same, on 72 s of Mooncake's arrivals", f"{simulated(SERVING | long_prompts)[0]:.2f} CPU-s"
    yield "DeepSeek-V3, a split fleet of 72 GPUs, 4,096 in flight", f"{simulated(FLEET, repeats=1)[0]:.1f} CPU-s"


def scaling(folder: Path) -> Iterator[Row]:
    few, many = (simulated(OFFLOADED | {"workload": {"requests": count}})[0] for count in (12, 120))
    yield "10 × the tokens", f"{many / few:.1f} × the time"
    few, many = (simulated(_decode(nodes, output_tokens=9))[0] for nodes in (2, 20))
    yield "10 × the GPUs (16 to 160), at the same load each", f"{many / few:.1f} × the time"


def first_runs(folder: Path) -> Iterator[Row]:
    """Each starts with nothing compiled."""
    out, serving = ("--out", folder / "out", "--force"), folder / "serving.yaml"
    serving.write_text(str(SERVING))
    runs = {
        "A small `run --no-report`": (DEMO, *SMALL, "--no-report"),
        "The demo, on 2 workers": (DEMO, "--jobs", 2),
        "Serving 2,000 requests": (serving, "--set", "workload.requests=2000", "--no-report"),
    }
    for name, arguments in runs.items():
        yield name, command("run", *arguments, *out, repeats=1, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=folder))


def commands(folder: Path) -> Iterator[Row]:
    out = ("--out", folder / "out", "--force")
    yield "`moesim --help`", command("--help")
    yield "`moesim inspect`", command("inspect", "deepseek-v3")
    yield "A small `run --no-report`", command("run", DEMO, *SMALL, *out, "--no-report")
    yield "The demo, with its report", command("run", DEMO, *out, repeats=2)
    yield "`moesim plot` of the demo", command("plot", folder / "out", repeats=1)
    yield "`moesim validate`", command("validate", "--out", folder / "validation.csv", "--force", repeats=2)
    seconds = cpu_seconds(lambda: moesim.run(OFFLOADED | {"workload": {"requests": 1}}))[0]
    yield "A small `moesim.run` in Python", f"{seconds:.2f} CPU-s"
    scenario = folder / "scenario.yaml"
    scenario.write_text(str(_decode(4)))
    yield "DeepSeek-V3 on 32 GPUs, with its synthesis", command("run", scenario, *out, "--no-report", repeats=1)


def serving(folder: Path) -> Iterator[Row]:
    scenario, out = folder / "serving.yaml", ("--out", folder / "out", "--force", "--no-report")
    scenario.write_text(str(SERVING))
    for requests in (2_000, 42_000):
        timed = command("run", scenario, "--set", f"workload.requests={requests}", *out)
        yield f"Qwen3-30B-A3B serving {requests:,} requests", timed


def long_traces(folder: Path) -> Iterator[Row]:
    scenario, path = folder / "long.yaml", folder / "long.npy"
    scenario.write_text(str(OFFLOADED | {"model": "qwen3-30b-a3b", "trace": str(path.with_suffix(".safetensors"))}))
    part = synthesise(48, 128, 8, 20, 0, 1000)
    for tokens in (100_000, 1_000_000):
        requests = np.split(part.ids, part.requests) * (tokens // part.tokens)
        save_trace(part.from_requests(requests, 128), path.with_suffix(".safetensors"))
        timed = command("run", scenario, "--out", folder / "out", "--force", "--no-report", repeats=1)
        yield f"Replay of {tokens:,} tokens × 48 layers × top-8", timed


PARTS = {
    part.__name__: part for part in (replay, policies, clusters, scaling, serving, first_runs, commands, long_traces)
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or PARTS:
            print(f"\n| {name.replace('_', ' ').capitalize()} | Measured |\n|---|---|")
            for what, measured in PARTS[name](Path(scratch)):
                print(f"| {what} | {measured} |", flush=True)
