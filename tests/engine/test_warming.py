"""Caches start as the profile left them. A copy takes 10 ms, shared work 1 ms and an expert 2 ms."""

import json

import numpy as np
import pytest
from simulating import figures, random_ids, run, tokens

from moesim.policies import Cache
from moesim.policies.registry import find, names
from moesim.trace import Signal, Trace, save_trace

KEEPING = [name for name in names("cache") if find("cache", name).retains and name != "score"]


def after(profile, *requests, experts=4):
    return Trace.from_requests([profile, *requests], experts, profile=np.arange(1 + len(requests)) == 0)


@pytest.mark.parametrize("cache", [*KEEPING, "static"])
def test_every_cache_starts_with_what_the_profile_used_and_pays_nothing_for_it(cache):
    row = figures(after(tokens(0, 1, 0, 1), tokens(1, 0)), {"cache": cache}, {"budget.experts": 3})
    assert (row["hits"], row["fetched_bytes"], row["ms"]) == (2, 0, 6)


@pytest.mark.parametrize(("cache", "hits"), [("lru", 0), ("lfu", 1), ("none", 0)])
def test_the_policy_decides_what_is_left(cache, hits):
    assert figures(after(tokens(0, 0, 0, 1, 2), tokens(0)), {"cache": cache})["hits"] == hits


def test_a_users_policy_sees_the_profile_and_chooses_its_victims():
    class Highest(Cache):
        name = "evicts-the-highest"

        def start(self):
            self.seen = {}

        def observe(self, fired):
            self.seen |= {key: key for key in fired.keys}

        def victim(self, resident, protected):
            return max(set(resident) - protected, key=self.seen.__getitem__, default=None)

    assert figures(after(tokens(0, 1, 2, 3), tokens(0, 3)), {"cache": "evicts-the-highest"})["hits"] == 2


def test_each_gpu_is_warmed_with_its_own_experts():
    changes = {"hardware.gpus": 2, "budget.experts": 1}
    assert figures(after(tokens(0, 3, 1, 2), tokens(1, 2)), changes=changes)["hits"] == 2


def test_an_expert_from_early_in_a_long_profile_is_still_there():
    assert figures(after(tokens(1, *[0] * 500), tokens(1)))["hits"] == 1


@pytest.mark.parametrize("cache", ["lru", "lfu", "posterior"])
def test_a_load_table_warms_caches_as_it_fills_static(cache, tmp_path):
    (table := tmp_path / "loads.json").write_text(json.dumps({"logical_count": [[0, 0, 50, 50]]}))
    assert figures(tokens(2, 3), {"cache": cache}, profile=table)["hits"] == 2


def test_a_profile_file_need_not_have_the_traces_signals(tmp_path):
    save_trace(Trace.from_requests([tokens(2, 3)], 4), path := tmp_path / "profile.safetensors")
    trace = Trace.from_requests([tokens(2, 3)], 4, signals={"scores": Signal.encode([np.ones((2, 1, 4))], 1, 4)})
    assert figures(trace, {"cache": "score"}, profile=path)["hits"] == 2


def test_where_nothing_is_ever_copied_the_profile_leaves_nothing():
    outcome = run(after(tokens(0), tokens(0)), {"miss": "cpu"}, {"costs.cpu_expert": "3 ms"})
    assert outcome.figures["hits"] == 0 and any("stayed empty" in note for note in outcome.notes)


def test_belady_starts_with_what_it_needs_first():
    assert figures(after(tokens(0, 1), tokens(2, 3, 0, 2)), {"cache": "belady"})["hits"] == 3


def test_lru_goes_on_as_if_the_profile_had_been_served():
    profile, request = np.split(random_ids(np.random.default_rng(0), 400, 3, 16, 1), [380])
    changes = {"budget.experts": 20}
    served = figures(Trace.from_requests([profile, request], 16), changes=changes | {"workload.warmup": 380})
    assert figures(after(profile, request, experts=16), changes=changes)["hits"] == served["hits"]


def test_a_layer_with_one_small_slot_is_warmed_too():
    ids, changes = np.zeros((1, 2, 1), int), {"model.expert_size": ["100 MB", "50 MB"], "budget.experts": "150 MB"}
    assert figures(after(ids, ids), {"cache": "layer-lru"}, changes)["hits"] == 2
