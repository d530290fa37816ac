"""Replicas and placement that know what the caches hold."""

import numpy as np
import pytest
from clusters import FREE_LINK, PCIE, figures, given, job, profiled, run
from simulating import random_ids, tokens

from moesim.engine import Fleet
from moesim.policies import Replica
from moesim.policies.cluster import EMPTY

FREE = {"hardware.nvlink": FREE_LINK, "budget.experts": 1}
EVERYWHERE = [[0, 1, 2, 3], [0, 1, 2, 3]]
OURS = {"placement": "cache-aware", "replica": "cache-aware"}


class Holder(Replica):
    name = "test-holder"
    follows_caches = True
    asked = []  # noqa: RUF012

    def choose(self, ids, homes, placement, layers):
        [layer] = layers
        self.asked.append(layer)
        held = np.array([world.held.reshape(world.layers, -1)[layer] for world in self.worlds])
        return placement.replicas[layer, ids, np.where(held.any(axis=0)[ids], held.argmax(axis=0)[ids], 1)]


def test_a_token_goes_to_the_copy_that_is_resident():
    routing = [tokens(0, -1), tokens(-1, 0)]
    nearest, ours = (figures(routing, given(EVERYWHERE, replica=name), FREE) for name in ("nearest", "cache-aware"))
    assert (nearest["ms"], ours["ms"], ours["hits"]) == (26, 16, 1)


@pytest.mark.parametrize("pair", [[0, 1], [0, 2], [0, 3]])
def test_two_misses_take_two_links(pair):
    assert figures([tokens(pair)], given(EVERYWHERE, replica="cache-aware"), FREE)["ms"] == 13


def test_a_miss_avoids_a_slow_link():
    slow = {"faults": [{"at": "0 s", "gpu": 0, "link": "pcie", "speed": 0.1}]}
    assert figures([tokens(0, 1, 2, 3)], given(EVERYWHERE, replica="cache-aware"), FREE | slow)["ms"] == 4 * 13


def test_misses_go_behind_different_switches():
    changes = FREE | {"model.experts": 8, "hardware.pcie_switch": {"gpus": 2, **PCIE}}
    assert figures([tokens([0, 1])], given([[*range(8)]] * 4, replica="cache-aware"), changes, gpus=4)["ms"] == 13


def test_a_policy_in_python_is_asked_as_each_router_fires():
    Holder.asked.clear()
    fleet = Fleet(
        job([np.zeros((2, 2, 1), int)], given(EVERYWHERE, replica="test-holder"), FREE | {"budget.experts": 2})
    )
    assert (fleet.run().figures["hits"], Holder.asked) == (2, [0, 1, 0, 1])
    assert [gpu.world.held.sum() for gpu in fleet.servers[0].stage.gpus] == [0, 2]


@pytest.fixture(scope="module")
def trace():
    ids = random_ids(np.random.default_rng(0), 400, 3, 16, 4)
    return profiled(ids[:200], [ids[200:]], 16)


@pytest.mark.parametrize("company", [{"cache": "static"}, {"cache": "lfu", "prefetch": "markov"}, {"cache": "belady"}])
def test_the_caches_hold_no_duplicates_and_misses_end_sooner(trace, company):
    changes = FREE | {"budget.experts": 6}
    fleet = Fleet(job(trace, OURS | company, changes, gpus=4))
    assert fleet.run().figures["total_s"] < figures(trace, company, changes, gpus=4)["total_s"]
    assert sum(gpu.world.held > 0 for gpu in fleet.servers[0].stage.gpus).max() == 1


def test_placement_deals_experts_that_fit_by_each_gpus_memory(trace):
    gpus = [{"memory": size, "bandwidth": "1 TB/s", "flops": "1 TFLOP/s"} for size in ("3.9 GB", "1.3 GB")]
    slots = run(trace, OURS, {"hardware.gpu": gpus, "engine.reserve": "0 B"}).arrays["placement"]
    assert (slots != EMPTY).sum(axis=2).tolist() == [[12, 4]] * 3


@pytest.mark.parametrize(("slots", "places"), [(18, 16), (24, 8)])
def test_placement_makes_replicas_only_where_experts_are_offloaded(trace, slots, places):
    assert run(trace, OURS, {"budget.experts": slots}).arrays["placement"].shape == (3, 2, places)
