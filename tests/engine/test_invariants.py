"""What must hold in any run, on seeded random traces, policies and machines."""

from dataclasses import replace

import libcachesim
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from simulating import figures, job, random_ids

from moesim.engine import Fleet, simulate
from moesim.engine.metrics.counters import CAUSES
from moesim.errors import Infeasible
from moesim.policies.registry import find, names
from moesim.trace import Signal, Trace

LAYERS, EXPERTS, LENGTH = 3, 8, 12
SIGNALS = ["scores", "next_gate.1", "forecast.1", "forecast.2", "forecast.token"]
LOSSLESS = {
    kind: [name for name in names(kind) if not find(kind, name).lossy] for kind in ("cache", "prefetch", "miss")
}
MACHINES = [
    {},
    {"hardware.pcie.latency": "1 ms", "costs.shared": "15 ms"},
    {"hardware.host": {"bandwidth": "12 GB/s"}},
    {"hardware.disk": {"bandwidth": "4 GB/s"}, "budget.host": 10},
    {"hardware.gpus": 2, "hardware.nvlink": {"bandwidth": "1 GB/s"}},
    {"hardware.gpus": 2, "hardware.pcie_switch": {"gpus": 2, "bandwidth": "10 GB/s"}, "costs.shared": "15 ms"},
    {"model.expert_size": ["100 MB", "60 MB", "80 MB"]},
]


def arrays(seed, top_k):
    """Ids, token ids and signals for five requests."""
    rng = np.random.default_rng(seed)
    ids = random_ids(rng, 5 * LENGTH, LAYERS, EXPERTS, top_k)
    return [ids, rng.integers(0, 9, len(ids)), *rng.random((len(SIGNALS), len(ids), LAYERS, EXPERTS)) ** 3]


def trace_of(ids, token_ids, *signals):
    """The first request is the profile."""
    return Trace.from_requests(
        np.split(ids, 5),
        EXPERTS,
        prompt_tokens=np.array([2, 0, 3, 1, 0]),
        profile=np.arange(5) == 0,
        token_ids=token_ids.astype(np.int32),
        signals={name: Signal.encode([each], LAYERS, EXPERTS) for name, each in zip(SIGNALS, signals, strict=True)},
    )


@st.composite
def settings(draw, cache, prefetch):
    prefetch = {"name": prefetch or draw(st.sampled_from(LOSSLESS["prefetch"])), "chunks": draw(st.integers(1, 3))}
    cache = cache or draw(st.sampled_from(LOSSLESS["cache"]))
    policy = {"cache": cache, "prefetch": prefetch, "miss": draw(st.sampled_from(["fetch", *LOSSLESS["miss"]]))}
    changes = {"budget.experts": draw(st.integers(1, 14)), "costs.cpu_expert": "7 ms", "costs.forecast": "1 us"}
    return policy, changes | draw(st.sampled_from(MACHINES)) | {"workload.concurrency": draw(st.integers(1, 3))}


def outcome_of(job, *processes):
    try:
        fleet = Fleet(job)
        for process in processes:
            fleet.env.process(process(fleet))
        return fleet.run()
    except Infeasible:
        assume(False)


EACH_POLICY = [(name, None) for name in LOSSLESS["cache"]] + [(None, name) for name in LOSSLESS["prefetch"]]


@pytest.mark.parametrize(("cache", "prefetch"), EACH_POLICY)
@given(data=st.data(), seed=st.integers(0, 99), top_k=st.integers(1, 3))
def test_memory_bytes_and_time_all_add_up(cache, prefetch, data, seed, top_k):
    policy, changes = data.draw(settings(cache, prefetch))
    work = job(trace_of(*arrays(seed, top_k)), policy, changes, timeline=True)
    budget, sizes = changes["budget.experts"] * 100e6, work.system.model.expert_bytes

    def watch(fleet):
        while True:
            for gpu in fleet.servers[0].stage.gpus:
                assert (gpu.world.held.reshape(LAYERS, -1) > 0).sum(axis=1) @ sizes <= budget
            yield fleet.env.timeout(0.0047)

    outcome = outcome_of(work, watch)
    row = outcome.figures
    assert row["peak_gpu_bytes"] <= budget + 2 * 2**20 * (policy["miss"] == "multipath")  # a relay's two buffers
    assert sum(row[f"t_{cause}_s"] for cause in CAUSES) == pytest.approx(row["total_s"])
    assert min(row[f"t_{cause}_s"] for cause in CAUSES) > -1e-12
    assert outcome.arrays["link_use"].max() <= 1 + 1e-9
    assert np.bincount(outcome.arrays["token_requests"]).tolist() == [12, 9, 11, 12]
    copies = row["misses"] - row["prefetch_late"] - row["cpu_experts"] + row["prefetch_issued"]
    assert row["fetched_bytes"] <= copies * 100e6
    if policy["prefetch"]["chunks"] == 1 and "model.expert_size" not in changes:
        assert row["fetched_bytes"] == copies * 100e6
    for gpu in range(work.system.gpus):
        for lane in ("copies", "compute"):
            spans = sorted((span.start, span.end) for span in outcome.timeline if span[:2] == (gpu, lane))
            assert (np.diff(np.ravel(spans)) > -1e-9).all(), f"two things at once in {lane}"


@pytest.mark.parametrize(("cache", "prefetch"), [each for each in EACH_POLICY if not {"belady", "oracle"} & set(each)])
@given(data=st.data(), seed=st.integers(0, 99), token=st.integers(4 * LENGTH + 1, 5 * LENGTH - 3))
def test_changing_the_future_changes_no_earlier_decision(cache, prefetch, data, seed, token):
    policy, changes = data.draw(settings(cache, prefetch))
    assume(policy["cache"] != "belady" and policy["prefetch"]["name"] != "oracle")
    changes["workload.concurrency"], layer = 1, seed % LAYERS
    ours, theirs = arrays(seed, 2), arrays(seed + 100, 2)
    for index, (original, changed) in enumerate(zip(ours, theirs, strict=True)):
        changed[:token] = original[:token]
        changed[(token, slice(layer)) if index != 1 else token] = original[
            (token, slice(layer)) if index != 1 else token
        ]
    first, second = (
        outcome_of(job(trace_of(*each), policy, changes, timeline=True)).timeline for each in (ours, theirs)
    )
    routers = [span.end for span in first if span.name == f"layer {layer} shared"]
    moment = routers[token - 5 * LENGTH] - 1e-9
    assert {span[:4] for span in first if span.start < moment} == {span[:4] for span in second if span.start < moment}


def ticking(seconds):
    """A process that does nothing, but stops the server from working ahead."""

    def tick(fleet):
        while True:
            yield fleet.env.timeout(seconds)

    return tick


@given(data=st.data(), seed=st.integers(0, 99), seconds=st.sampled_from([0.001, 0.0037, 0.05]))
def test_no_bit_of_a_result_depends_on_where_the_server_stops(data, seed, seconds):
    policy, changes = data.draw(settings(None, None))
    work = job(
        trace_of(*arrays(seed, 2)),
        policy,
        changes | data.draw(st.sampled_from([{}, {"workload.arrivals": "1/s", "workload.requests": 4}])),
    )
    whole, stopped = outcome_of(work), outcome_of(work, ticking(seconds))
    np.testing.assert_equal(stopped.figures, whole.figures)
    np.testing.assert_equal(stopped.arrays, whole.arrays)


def test_the_same_seed_gives_the_same_bits_and_another_does_not():
    work = job(trace_of(*arrays(0, 2)), workload={"arrivals": "2/s", "requests": 12})
    assert simulate(work).figures == simulate(work).figures != simulate(replace(work, seed=1)).figures


@pytest.mark.parametrize("slots", [1, 2, 5, 12, 30, 47])
@pytest.mark.parametrize(("ours", "theirs"), [("lru", libcachesim.LRU), ("belady", libcachesim.Belady)])
def test_hits_on_top_1_traces_equal_libcachesims(slots, ours, theirs):
    ids = random_ids(np.random.default_rng(slots), 600, 3, 16, 1)
    keys = (ids[..., 0] + 16 * np.arange(3)).ravel().tolist()
    cache, hits = theirs(slots, hashpower=10), 0
    for index, key in enumerate(keys):
        following = keys.index(key, index + 1) if key in keys[index + 1 :] else 2**62
        hits += cache.get(libcachesim.Request(obj_size=1, obj_id=key + 1, next_access_vtime=following))
    trace = Trace.from_requests(np.split(ids, 3), 16)
    assert figures(trace, {"cache": ours}, {"budget.experts": slots})["hits"] == hits


def test_a_run_that_can_never_go_on_is_named():
    fleet = Fleet(job(trace_of(*arrays(0, 1))))
    [server] = fleet.servers

    def stall():
        yield server.between_steps(3)
        server.hold(fleet.env.event())

    fleet.env.process(stall())
    with pytest.raises(Infeasible, match="Step 3 can never end"):
        fleet.run()
