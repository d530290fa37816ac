"""Nothing beats a bound, in the columns where the docs call it one."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulating import figures, job, random_ids, run, tokens

import moesim
from moesim.engine import simulate
from moesim.engine.job import check_needs
from moesim.errors import Infeasible
from moesim.policies.registry import find, names
from moesim.trace import Signal, Trace

EXPERTS = 6


def rivals(kind):
    return [name for name in names(kind) if not find(kind, name).bound and find(kind, name).__module__[:7] == "moesim."]


def rows_of(trace, kind, options, changes):
    for option in options:
        try:
            check_needs(work := job(trace, {kind: option}, changes))
            yield option, simulate(work).figures
        except Infeasible:
            continue


def random_trace(seed, layers, top_k, profiled):
    rng = np.random.default_rng(seed)
    ids = random_ids(rng, 8 * 6, layers, EXPERTS, top_k, skew=seed % 3)
    scores = Signal.encode([rng.random((len(ids), layers, EXPERTS))], layers, EXPERTS)
    marks = {"prompt_tokens": rng.integers(0, 3, 8), "profile": np.arange(8) < 2 * profiled}
    return Trace.from_requests(np.split(ids, 8), EXPERTS, signals={"scores": scores}, **marks)


TRACES = st.builds(random_trace, st.integers(0, 999), st.integers(1, 3), st.integers(1, 3), st.booleans())


@settings(max_examples=30)
@given(trace=TRACES, batch=st.integers(1, 6), slots=st.integers(1, 12), gpus=st.integers(1, 2))
def test_no_cache_has_more_hits_or_fetches_less_than_belady(trace, batch, slots, gpus):
    changes = {"budget.experts": slots, "workload.concurrency": batch, "hardware.gpus": gpus}
    bound = figures(trace, {"cache": "belady"}, changes)
    for cache, row in rows_of(trace, "cache", rivals("cache"), changes):
        assert row["hits"] <= bound["hits"] and row["hit_rate"] <= bound["hit_rate"], cache
        assert row["misses"] >= bound["misses"] and row["fetched_bytes"] >= bound["fetched_bytes"], cache


@settings(max_examples=10)
@given(trace=TRACES, batch=st.integers(1, 6), gpus=st.integers(2, 3))
def test_no_placement_is_faster_than_perfect_balance(trace, batch, gpus):
    changes = {"budget.experts": None, "workload.concurrency": batch, "hardware.gpus": gpus}
    bound = figures(trace, {"placement": "oracle"}, changes)
    options = [name for name in rivals("placement") if name != "file"] + [{"name": "eplb", "redundant": gpus}]
    for placement, row in rows_of(trace, "placement", options, changes):
        for column in ("total_s", "tpot_mean_ms", "tpot_p99_ms", "ttft_mean_ms", "comm_bytes", "load_imbalance"):
            assert row[column] >= bound[column] * (1 - 1e-9), (placement, column)


def test_belady_ends_a_layer_on_the_expert_that_it_needs_next():
    assert figures(tokens([0, 1], [0, -1]), {"cache": "belady"}, {"budget.experts": 1})["hits"] == 1


def test_belady_is_not_beaten_on_granite_with_48_in_flight():
    scenario = {
        "trace": Path(__file__).parents[2] / "traces" / "granite-chat.safetensors",
        "hardware": {"gpu": "rtx-4090"},
        "budget": {"experts": "10%"},
        "workload": {"concurrency": 48, "prefilled": True, "output_tokens": 20},
        "policies": {name: {"cache": name} for name in ("belady", "least-stale", "layer-lru", "static")},
    }
    rows = moesim.run(scenario)
    assert rows.tpot_mean_ms.idxmin() == rows.hits.idxmax() == 0


@pytest.mark.parametrize(
    ("miss", "changes"),
    [("fetch", {"model.expert_size": ["100 MB", "50 MB"]}), ("hybrid", {"costs.cpu_expert": "9 ms"})],
)
def test_belady_says_where_it_is_no_bound(miss, changes):
    notes = run(np.zeros((2, 2, 1), int), {"cache": "belady", "miss": miss}, changes).notes
    assert any("no bound" in note for note in notes)


def fewest_misses(sets, slots):
    """By trying every choice of victims. A layer's misses are copied in order, and the last one stays."""
    best = {frozenset(): 0}
    for wanted in map(frozenset, sets):
        before, best = best, {}
        for held, misses in before.items():
            missing, both = wanted - held, wanted | held
            for kept in map(frozenset, combinations(both, min(slots, len(both)))):
                if not missing or max(missing) in kept:
                    best[kept] = min(best.get(kept, np.inf), misses + len(missing))
    return min(best.values())


@settings(max_examples=100)
@given(seed=st.integers(0, 9999), top_k=st.integers(2, 4), slots=st.integers(1, 4))
def test_no_choice_of_victims_misses_less_than_belady(seed, top_k, slots):
    ids = random_ids(np.random.default_rng(seed), 12, 1, EXPERTS, top_k, skew=0)
    row = figures(Trace.from_requests([ids], EXPERTS), {"cache": "belady"}, {"budget.experts": slots})
    assert row["misses"] <= fewest_misses(ids[:, 0].tolist(), slots)
