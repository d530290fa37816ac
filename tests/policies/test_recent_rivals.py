"""Fate, FineMoE, FlashMoE, DALI and `lfu-forecast`, worked out on paper. A copy takes 10 ms; there are 2 slots."""

import numpy as np
import pytest
from simulating import figures, tokens

from moesim.policies.cache._mlp import train
from moesim.trace import Signal, Trace
from moesim.trace.coverage import chosen


def hits(routing, name, slots=2, **options):
    return figures(routing, {"cache": {"name": name, **options}}, {"budget.experts": slots})["hits"]


def signal(values):
    return Signal.encode([np.asarray(values, float)], *np.shape(values)[1:])


@pytest.mark.parametrize(("weight", "expected"), [(0, 2), (2, 3)])
def test_a_forecast_outweighs_a_rate(weight, expected):
    """When 2 arrives, expert 0 has three uses in five and expert 1 has one, but 1 comes next."""
    ids = tokens(0, 0, 0, 1, 2, 1)
    signals = dict.fromkeys(["forecast.1", "forecast.token"], signal(np.roll(chosen(ids, 4), -1, axis=0)))
    assert hits(Trace.from_requests([ids], 4, signals=signals), "lfu-forecast", weight=weight) == expected


def test_arc_keeps_an_expert_used_twice_through_a_scan_that_flushes_lru():
    scan = tokens(0, 0, 1, 2, 3, 0)
    assert (hits(scan, "lru"), hits(scan, "fate")) == (1, 2)


def test_arc_turns_to_recency_when_an_evicted_newcomer_returns():
    """1 returns from the ghost list, so the recent list may keep 2, and 0 goes. Then 2 is a hit."""
    assert hits(tokens(0, 0, 1, 2, 1, 2), "fate") == 2


@pytest.mark.parametrize(("shallow", "expected"), [(0, 0), (1, 8)])
def test_fate_holds_its_shallow_layers_whole(shallow, expected):
    cycle = np.array([0, 1, 2, 3] * 3)[:, None, None].repeat(3, axis=1)
    assert hits(cycle, "fate", slots=6, shallow=shallow) == expected


@pytest.mark.parametrize(("shared", "named"), [("1 ms", 1), ("20 ms", 2), ("90 ms", 3)])
def test_fate_prefetches_as_many_as_fit_in_a_layers_time(shared, named):
    ids = np.array([[[0, 1, 2], [0, 1, 2]]])
    trace = Trace.from_requests([ids], 4, signals={"next_gate.1": signal([[[0.5, 0.3, 0.2, 0], [0, 0, 0, 0]]])})
    row = figures(trace, {"prefetch": "fate"}, {"budget.experts": 7, "costs.shared": shared})
    assert row["prefetch_set_bytes"] == named * 100e6


@pytest.mark.parametrize(("window", "expected"), [(2, 3), (100, 2)])
def test_dali_changes_its_set_only_at_the_end_of_a_window(window, expected):
    """Its one member is 0 until a window ends. Other experts pass through the spare slot."""
    assert hits(tokens(0, 1, 1, 1, 2, 1, 3), "dali", window=window, swaps=1) == expected


def test_dali_copies_a_swapped_in_expert_that_the_cpu_has_been_running():
    policy = {"cache": {"name": "dali", "window": 3}, "prefetch": "dali", "miss": "cpu"}
    row = figures(tokens(*[1] * 10), policy, {"costs.cpu_expert": "4 ms", "costs.shared": "20 ms"})
    assert (row["cpu_experts"], row["hits"]) == (3, 7)


@pytest.mark.parametrize(("cache", "fetched"), [("none", 3), ("finemoe", 2)])
def test_finemoe_fetches_what_the_most_similar_token_used(cache, fetched):
    past = np.array([[[0], [3]], [[1], [2]]])
    trace = Trace.from_requests([past, past[[1, 0, 1]]], 4, profile=np.array([True, False]))
    row = figures(trace, {"cache": cache, "prefetch": "finemoe"}, {"costs.shared": "20 ms"})
    assert (row["prefetch_useful"], row["prefetch_wasted"]) == (fetched, 0)


def test_flashmoe_learns_beladys_choice_on_a_cycle():
    cycle = tokens(*[0, 1, 2] * 100)
    trace = Trace.from_requests([cycle, cycle[:60]], 4, profile=np.array([True, False]))
    assert hits(trace, "lru") == 0
    assert hits(trace, "flashmoe") == pytest.approx(30, abs=1)


def test_the_networks_learn_what_no_linear_model_can():
    inputs = np.random.default_rng(0).integers(0, 2, (1, 200, 2)).astype(np.float32)
    either = (inputs.sum(axis=2, keepdims=True) == 1).astype(np.float32)
    for weights in train(inputs, either, 16, 200):
        inputs = np.maximum(inputs @ weights[:, :-1] + weights[:, -1:], 0)
    assert np.abs(inputs - either).max() < 0.1
