from itertools import combinations

import numpy as np
import pytest
from pytest import approx
from simulating import figures, random_ids

from moesim.engine.gpu.expert_cache import can_miss

SECTIONS = {"hardware": {"gpu": "h200-sxm"}, "costs": None, "engine": {"offload": "1 ms"}}


def paying(budget, cache, layers=10, experts=10):
    """The layers' worth of `engine.offload` in a step, and the router's time."""
    ids = random_ids(np.random.default_rng(0), 4, layers, experts, 1)
    changes = {"budget.experts": budget, "model.experts": experts}
    row = figures(ids, {"cache": cache, "miss": "cpu"}, changes, **SECTIONS)
    return row["t_offload_s"] / 4e-3, row["t_router_s"]


@pytest.mark.parametrize(
    ("budget", "cache", "layers"),
    [
        ("100%", "lru", 0),
        ("99%", "lru", 1),
        ("99%", "layer-lru", 1),
        ("99%", {"name": "static", "by": "layer"}, 1),
        ("99%", "none", 10),
        ("70%", {"name": "static", "by": "layer"}, 3),
        ("70%", "layer-lru", 10),
        ("10%", "lru", 10),
    ],
)
def test_only_layers_that_can_miss_pay_and_not_as_router_time(budget, cache, layers):
    assert paying(budget, cache) == approx((layers, paying("100%", cache)[1]))


@pytest.mark.parametrize("slots", range(10))
def test_in_a_shared_cache_a_layer_pays_as_often_as_it_lacks_an_expert(slots):
    unpinned = np.array([3, 0, 1, 4])
    layer_of = np.arange(4).repeat(unpinned)
    held = [np.bincount(layer_of[list(each)], minlength=4) for each in combinations(range(8), min(slots, 8))]
    assert can_miss(unpinned, slots) == approx((np.array(held) < unpinned).mean(axis=0))
