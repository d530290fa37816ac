"""A step that needs more experts than the cache holds does not flush it."""

import numpy as np
import pytest
from simulating import figures, random_ids

import moesim
from moesim.policies.cache.base import RankedCache
from moesim.policies.registry import find, names
from moesim.trace import Signal, Trace

RANKED = [name for name in names("cache") if issubclass(find("cache", name), RankedCache)]
LAYERS, EXPERTS, BATCH, STEPS, SLOTS = 6, 16, 32, 10, 24


@pytest.mark.parametrize("cache", RANKED)
@pytest.mark.parametrize("routing", ["skewed", "every step alike"])
def test_a_ranking_cache_keeps_most_of_its_slots_from_step_to_step(cache, routing):
    ids = random_ids(np.random.default_rng(0), BATCH * STEPS, LAYERS, EXPERTS, 4, skew=0.3)
    if routing == "every step alike":
        ids = ids[:BATCH].repeat(STEPS, axis=0)
    scores = Signal.encode([(ids[..., None] == np.arange(EXPERTS)).mean(axis=2)], LAYERS, EXPERTS)
    signals = dict.fromkeys(["scores", "forecast.1", "forecast.token"], scores)
    profile = np.arange(BATCH) < find("cache", cache)().needs_profile()
    trace = Trace.from_requests(np.split(ids, BATCH), EXPERTS, signals=signals, profile=profile)
    pooled = {"per_layer": False} if hasattr(find("cache", cache), "per_layer") else {}
    row = figures(trace, {"cache": {"name": cache, **pooled}}, {"budget.experts": SLOTS, "workload.concurrency": BATCH})
    assert row["hits"] > 0.8 * SLOTS * (STEPS - 1)


def test_lfu_keeps_up_with_layer_lru_on_olmoe_with_32_in_flight(shared_data):
    scenario = {
        "trace": shared_data / "routing" / "olmoe-1b-7b.npy",
        "model": "olmoe-1b-7b",
        "hardware": {"gpu": "rtx-4090"},
        "budget": {"experts": "25%"},
        "workload": {"concurrency": 32, "requests": 32, "output_tokens": 20},
        "policies": {name: {"cache": name} for name in ("lru", "layer-lru", "lfu")},
    }
    rows = moesim.run(scenario).set_index("policy")
    assert rows.hit_rate["lfu"] >= rows.hit_rate["layer-lru"] > 0.25
    assert "less than one step's experts" in rows.notes["lru"]
