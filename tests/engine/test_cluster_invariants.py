"""What must hold in any run, on clusters drawn at random."""

from itertools import cycle

import numpy as np
import pandas as pd
import pytest
from clusters import job, profiled
from simulating import random_ids

from moesim.engine import Fleet
from moesim.engine.metrics.counters import CAUSES

OPTIMISED = ("eplb", "time-aware")


def random_job(seed, pooled=False):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def link():
        return {"bandwidth": pick("1 GB/s", "4 GB/s", "20 GB/s"), "latency": pick("0 us", "100 us")}

    hardware = {"nodes": pick(1, 2), "gpus": 4, "pcie": link(), "network": link()}
    hardware |= pick({}, {"nvlink": link()}) | pick({}, {"pcie_switch": {"gpus": 2, **link()}})
    parallel = {"attention": pick(1, 1, 2), "experts": pick(1, 1, 2), "overlap": pick(False, True)}
    parallel |= {"dispatch": pick("flat", "hierarchical", "per-expert"), "fp8_dispatch": pick(False, True)}
    redundant = pick(0, 3, 8)
    policy = {
        "placement": pick("round-robin", "affinity", *({"name": name, "redundant": redundant} for name in OPTIMISED)),
        "replica": pick("nearest", "random", "balanced", "fewest-experts", "time-aware"),
        "prefetch": pick("none", "oracle", "markov"),
    }
    workload = {"requests": 8, "prompt_tokens": pick(0, 5), "output_tokens": 6, "max_batch_tokens": pick(4, 64)}
    workload |= pick({"concurrency": 3}, {"concurrency": 8}, {"arrivals": "20/s"}) | {"warmup": pick(0, 0, 2)}
    how = pick({"speed": 0.5}, {"speed": 0.5, "link": "pcie"}, {}, {"recovery": "skip"})
    sections = {
        "hardware": hardware,
        "parallel": parallel,
        "workload": workload,
        "budget": pick({}, {"experts": 3}),
        "rebalance": pick(None, {"every": 2}),
        "faults": pick([], [{"at": "30 ms", "gpu": pick(0, 3), **how}]),
    }
    if pooled:
        hardware["nvlink"], sections["budget"] = {"bandwidth": "100 GB/s"}, {"experts": pick(2, 4)}
        policy |= {"miss": {"name": pick("fetch", "fetch", "hybrid"), "multipath": True}}
        policy |= pick({}, {"replica": "cache-aware"}, {"placement": "cache-aware", "replica": "cache-aware"})
        policy |= {"prefetch": {"name": policy["prefetch"], "chunks": pick(1, 3)}, "cache": pick("lru", "lfu")}
        policy |= {} if policy["prefetch"]["name"] == "oracle" else {"batching": "affinity"}
    ids = random_ids(rng, 200, 3, 16, 3)
    changes = {"model.expert_size": pick("2 MB", "20 MB"), "model.kv_size": "1 MB", "costs.cpu_expert": "4 ms"}
    return job(profiled(ids[:100], [ids[100:]], 16), policy, changes, seed=seed, **sections)


@pytest.mark.parametrize("seed", [*range(22), 83, 407, *range(1000, 1016)])  # 83 and 407 overlap on a saturated link
def test_time_adds_up_links_are_never_overfull_and_each_request_ends_once(seed):
    fleet = Fleet(random_job(seed, pooled=seed >= 1000))
    outcome, [server] = fleet.run(), fleet.servers
    row, arrays = outcome.figures, outcome.arrays
    assert sum(row[f"t_{cause}_s"] for cause in CAUSES) == pytest.approx(row["total_s"])
    assert min(row[f"t_{cause}_s"] for cause in CAUSES) > -1e-12
    assert arrays["link_use"].max() <= 1 + 1e-9
    requests = fleet.requests
    assert server.scheduler.finished - requests.under_way == 8 and np.isfinite(server.progress.last_token_at).all()
    assert not server.scheduler.running.any() and not server.scheduler.kv.used.any()
    if not fleet.job.workload.warmup:
        assert np.bincount(arrays["token_requests"]).tolist() == np.bincount(requests.number, requests.decode).tolist()
    if not (fleet.job.workload.warmup or fleet.job.system.faults):
        assert (
            arrays["expert_tokens"].sum()
            == (requests.prompt[requests.under_way :].sum() + requests.decode.sum()) * 3 * 3
        )


@pytest.mark.parametrize("seed", [*range(100, 116), 208])  # in the last, a request arrives during a reload
def test_no_result_depends_on_where_the_server_stops(seed):
    def tick(env):
        for wait in cycle([0.0013, 0.00037, 0.0, 0.011]):
            yield env.timeout(wait)

    whole, fleet = Fleet(random_job(seed)).run(), Fleet(random_job(seed))
    fleet.env.process(tick(fleet.env))
    stopped = fleet.run()
    pd.testing.assert_frame_equal(*(pd.DataFrame([each.figures]) for each in (stopped, whole)), rtol=1e-9, atol=1e-12)
    for name, array in whole.arrays.items():
        np.testing.assert_allclose(stopped.arrays[name], array, rtol=1e-9, err_msg=name)
