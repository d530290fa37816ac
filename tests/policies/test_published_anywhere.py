"""Every published policy serves every kind of run."""

import numpy as np
import pytest
from simulating import figures, job, random_ids

from moesim.engine import check_needs
from moesim.errors import Infeasible
from moesim.policies.registry import find
from moesim.trace import NO_EXPERT, Signal, Trace

LAYERS, EXPERTS, TOP_K = 3, 128, 4  # 128 is the most experts whose ids fit in a byte
ON_IDS = [
    *({"cache": name} for name in ("lfu", "layer-lru", "least-stale", "activation-matrix")),
    {"cache": {"name": "activation-matrix", "per_layer": True}, "prefetch": "activation-matrix"},
    {"cache": {"name": "lfu", "per_layer": True}, "prefetch": {"name": "markov", "chunks": 3, "distance": 2}},
    {"cache": "fate"},
    *({"cache": name, "prefetch": name} for name in ("dali", "finemoe", "posterior")),
    {"cache": "lfu", "prefetch": "markov", "miss": "hybrid"},
]
ON_PROFILE = [
    {"cache": {"name": "flashmoe", "steps": 5}},
    {"cache": "static", "miss": "hybrid"},
    {"cache": {"name": "layer-lru", "weights": "profile"}},
]
ON_SIGNALS = [
    {"cache": "score"},
    *({"prefetch": name} for name in ("next-gate", "top-b", "coverage", "fate", "prescope")),
]
ON_SIGNALS += [{"cache": "lfu-forecast"}]
RUNS = {
    "batch 1": {},
    "prefill beside decode": {"workload.concurrency": 3, "workload.max_batch_tokens": 4},
    "two GPUs": {"workload.concurrency": 4, "hardware.gpus": 2},
}


def make_trace(profile=False, signals=False):
    rng = np.random.default_rng(0)
    ids = random_ids(rng, 72, LAYERS, EXPERTS, TOP_K, skew=3)
    ids[::7, 1, 1:] = NO_EXPERT
    pieces = [piece for _ in range(6) for piece in (4, rng.dirichlet(np.full(EXPERTS, 0.05), (8, LAYERS)))]
    names = ("scores", "next_gate.1", "forecast.1", "forecast.2", "forecast.token") if signals else ()
    return Trace.from_requests(
        np.split(ids, 6),
        EXPERTS,
        prompt_tokens=np.full(6, 5),
        profile=np.arange(6) < 2 * profile,
        signals=dict.fromkeys(names, Signal.encode(pieces, LAYERS, EXPERTS)),
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    ("policy", "profile", "signals"),
    [(policy, profile, False) for policy in ON_IDS for profile in (False, True)]
    + [(policy, True, False) for policy in ON_PROFILE]
    + [(policy, False, True) for policy in ON_SIGNALS],
    ids=str,
)
def test_it_serves_the_same_accesses_as_lru_within_its_budget(policy, profile, signals, run):
    trace, changes = make_trace(profile, signals), RUNS[run] | {"budget.experts": 30, "costs.cpu_expert": "8 ms"}
    row, plain = figures(trace, policy, changes), figures(trace, None, changes)
    assert (row["tokens"], row["hits"] + row["misses"]) == (plain["tokens"], plain["hits"] + plain["misses"])
    assert row["hits"] > 0
    assert row["peak_gpu_bytes"] <= 30 * 100e6


@pytest.mark.parametrize("policy", ON_SIGNALS, ids=str)
def test_it_names_the_signal_that_a_trace_lacks(policy):
    [(kind, name)] = policy.items()
    with pytest.raises(Infeasible, match=find(kind, name)().signals()[0]):
        check_needs(job(make_trace(), policy))
