"""`expert-affinity` against `least-loaded` on recorded routing: the ratio of their mean TPOTs, so over 1 is a gain.

    python benchmarks/balancers.py [MODEL=FILE.npz ...]

Granite's requests are replayed whole, and none was tuned on. The other files hold a few long texts with no prompts, so
each text is cut into requests of 32 tokens in and 32 out; those of its first quarter are the profile.
"""

import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from printing import Table, print_tables
from real_traces import SHIPPED

import moesim
from moesim.trace import Trace, load_trace

SERVERS, ORDERS, PIECE = 4, 6, 64
SETTINGS = {  # the experts' room, and requests for each server; or under Poisson arrivals, roughly that many
    "resident, 3": (None, 3, False),
    "half offloaded, 1": ("50%", 1, True),
    "half offloaded, 2": ("50%", 2, False),
    "quarter offloaded, 3": ("75%", 3, False),
    "quarter offloaded, 2": ("75%", 2, True),
}


def shuffled(trace: Trace, seed: int) -> Trace:
    order = np.random.default_rng(seed).permutation(trace.requests)
    rows = np.concatenate([np.arange(*trace.bounds[each : each + 2]) for each in order])
    tokens = {"ids": trace.ids[rows], "token_ids": None if trace.token_ids is None else trace.token_ids[rows]}
    requests = {"prompt_tokens": trace.prompt_tokens[order], "profile": trace.profile[order]}
    bounds = np.append(0, np.diff(trace.bounds)[order].cumsum())
    return replace(trace, weights=None, signals={}, bounds=bounds, **tokens, **requests)


def cut(path: str) -> Trace:
    trace = load_trace(Path(path))
    starts = [np.arange(first, last - PIECE + 1, PIECE) for first, last in pairwise(trace.bounds)]
    profile = np.concatenate([np.arange(len(each)) < len(each) // 4 for each in starts])
    rows = (np.concatenate(starts)[:, None] + np.arange(PIECE)).ravel()
    bounds, prompts = np.arange(len(profile) + 1) * PIECE, np.full(len(profile), PIECE // 2)
    return replace(trace, ids=trace.ids[rows], bounds=bounds, prompt_tokens=prompts, profile=profile)


def gain(model: str, trace: Trace, room: str | None, each: int, poisson: bool, seed: int) -> float:
    requests = int((~trace.profile).sum())
    servers = SERVERS if requests > 30 else 2
    scenario = {
        "model": model,
        "trace": shuffled(trace, seed),
        "hardware": {"gpu": "h200-sxm", "gpus": servers},
        "servers": [{"count": servers}],
        "budget": {"experts": room},
        "workload": {"concurrency": each * servers, "prefilled": True, "requests": requests},
        "policies": {name: {"cache": "lfu", "balancer": name} for name in ("least-loaded", "expert-affinity")},
        "seed": seed,
    }
    if poisson:
        closed = moesim.run(scenario, {"policies": {"usual": {"cache": "lfu"}}}).iloc[0]
        rate = f"{0.8 * requests / closed['total_s']}/s"
        scenario["workload"] = {"arrivals": rate, "prefilled": True, "requests": requests}
    usual, ours = moesim.run(scenario)["tpot_mean_ms"]
    return usual / ours


def table(traces: dict[str, Trace]) -> Table:
    yield ["Model", *(name + ", Poisson" * poisson for name, (_, _, poisson) in SETTINGS.items())]
    for model, trace in traces.items():
        gains = [[gain(model, trace, *setting, seed) for seed in range(ORDERS)] for setting in SETTINGS.values()]
        yield [model, *(f"{np.mean(each):.3f} ± {np.std(each, ddof=1) / ORDERS**0.5:.3f}" for each in gains)]


def main() -> None:
    others = {model: cut(path) for model, _, path in (each.partition("=") for each in sys.argv[1:])}
    print_tables(table({"granite-3.1-1b-a400m": load_trace(SHIPPED / "granite-chat.safetensors")} | others))


if __name__ == "__main__":
    main()
