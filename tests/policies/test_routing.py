import numpy as np
import pytest
from simulating import figures, job, run

from moesim.engine import check_needs
from moesim.errors import Infeasible
from moesim.trace import Signal, Trace

TWO_NODES = {
    "hardware.nodes": 2,
    "hardware.network": {"bandwidth": "1 GB/s", "latency": "0 us"},
    "budget.experts": "100%",
}


def scored(requests, top_k, **signals):
    """A trace from each request's scores, `[tokens, experts]` or `[tokens, layers, experts]`."""
    requests = [np.array(each, float).reshape(len(each), -1, np.shape(each)[-1]) for each in requests]
    scores = np.concatenate(requests)
    scores /= scores.sum(axis=2, keepdims=True)
    best = -np.sort(-scores)[..., :top_k]
    signals = {name: np.reshape(values, scores.shape) for name, values in {"scores": scores, **signals}.items()}
    return Trace.from_requests(
        [(-each).argsort(kind="stable")[..., :top_k] for each in requests],
        scores.shape[2],
        weights=np.rint(255 * best / best.sum(axis=2, keepdims=True)).astype(np.uint8),
        signals={name: Signal.encode([values], *scores.shape[1:], step=0.07) for name, values in signals.items()},
    )


def random_scores(requests, tokens, layers, experts):
    return np.exp(np.random.default_rng(0).normal(size=(requests, tokens, layers, experts)))


def ran(trace, routing, changes=None, **policy):
    """The tokens that each expert ran, and the share of weight changed."""
    outcome = run(trace, {"routing": routing, **policy}, changes)
    return outcome.arrays["expert_tokens"].sum(axis=0).tolist(), round(outcome.figures["weight_changed"], 2)


def test_capacity_drops_the_later_tokens_and_second_choices_first():
    trace = scored([[[2, 8, 0, 0]], [[6, 0, 4, 0]], [[7, 0, 0, 3]], [[9, 1, 0, 0]]], 2)
    # Eight choices among four experts make room for two. Expert 0 keeps the second and third tokens.
    routing = {"name": "capacity", "factor": 1}
    assert ran(trace, routing, {"workload.concurrency": 4}) == ([2, 2, 1, 1], pytest.approx((0.2 + 0.9) / 4, abs=0.006))
    assert ran(trace, routing | {"factor": 2}, {"workload.concurrency": 4}) == ([4, 2, 1, 1], 0)


def test_node_limited_takes_the_node_with_the_best_sum_and_not_the_best_expert():
    trace = scored([[[40, 2, 30, 28]]], 2)
    assert ran(trace, "node-limited", TWO_NODES) == ([0, 0, 1, 1], round(4 / 7, 2))
    assert ran(trace, {"name": "node-limited", "nodes": 2}, TWO_NODES) == ([1, 0, 1, 0], 0)


def test_nearby_leaves_its_node_only_for_more_weight_than_the_bonus():
    trace = scored([[[20, 10, 60, 40]]], 2)  # at home, the experts' shares would be 0.2 and 0.1
    for bonus, experts in ((0.15, [0, 0, 1, 1]), (0.25, [1, 0, 1, 0]), (0.55, [1, 1, 0, 0])):
        assert ran(trace, {"name": "nearby", "bonus": bonus, "to": "weight"}, TWO_NODES)[0] == experts
    assert ran(trace, {"name": "nearby", "bonus": np.log(2.5), "to": "logit"}, TWO_NODES)[0] == [1, 0, 1, 0]


def test_node_limited_follows_the_placement():
    assert ran(scored([[[40, 2, 30, 28]]], 2), "node-limited", TWO_NODES, placement="round-robin") == ([1, 0, 1, 0], 0)


@pytest.mark.parametrize(
    ("options", "experts"),
    [
        ({"strength": 0.3}, [1, 1, 1, 1]),
        ({"strength": 0.4}, [2, 1, 1, 0]),
        ({"strength": 9}, [2, 1, 1, 0]),
        ({"strength": 9, "keep": 0}, [2, 2, 0, 0]),
        ({"strength": 9, "keep": 2}, [1, 1, 1, 1]),
    ],
)
def test_cache_prior_swaps_once_its_bonus_covers_the_gap(options, experts):
    # Both ranges are ln 8. Resident expert 0 is ln 2 behind expert 3: a third of that.
    trace = scored([[[8, 4, 2, 1], [2, 1, 8, 4]]], 2)
    assert ran(trace, {"name": "cache-prior", **options})[0] == experts


def test_a_policy_that_reads_scores_refuses_a_trace_without_them():
    with pytest.raises(Infeasible, match="needs the signal 'scores'"):
        check_needs(job(np.zeros((2, 1, 1), int), {"routing": "cache-prior"}))


def test_a_fixed_k_keeps_the_heaviest():
    assert ran(scored([[[1, 5, 0, 4]]], 3), {"name": "dynamic-k", "by": "fixed", "mean_k": 2}) == ([0, 1, 0, 1], 0.1)


@pytest.mark.parametrize(("by", "kept", "lost"), [("weight", 1, 2), ("margin", 2, 1), ("posterior", 2, 1)])
def test_dynamic_k_gives_the_second_expert_to_the_heavy_or_to_the_certain(by, kept, lost):
    sure, unsure = [1, 0, 1, 0], [0.9, 0.5, 0.3, 0.3]
    trace = scored([[[6, 4, 3.8, 1], [7, 1, 3, 1]] * 50], 2, access=[unsure, sure] * 50)
    counts, _ = ran(trace, {"name": "dynamic-k", "by": by, "mean_k": 1.5})
    assert counts[0] == 100 and counts[kept] >= 49 and counts[lost] <= 1


@pytest.mark.parametrize("by", ["fixed", "weight", "margin", "posterior"])
def test_dynamic_k_meets_its_mean(by):
    scores = random_scores(10, 30, 2, 8)
    trace = scored(scores, 4, access=scores / (1 + scores))
    counts, _ = ran(trace, {"name": "dynamic-k", "by": by, "mean_k": 2.3}, {"workload.concurrency": 10})
    assert sum(counts) / 600 == pytest.approx(2.3, abs=0.04)


@pytest.mark.parametrize(("tpot", "experts", "ms"), [("50 ms", 3, 33), ("30 ms", 2, 23), ("20 ms", 1, 13)])
def test_posterior_waits_for_the_heaviest_experts_that_its_deadline_has_room_for(tpot, experts, ms):
    trace, routing = scored([[[5, 3, 2, 0]]], 3), {"name": "posterior", "tpot": tpot}
    assert ran(trace, routing, {"budget.experts": 3})[0] == [1] * experts + [0] * (4 - experts)
    assert figures(trace, {"routing": routing}, {"budget.experts": 3})["ms"] == ms


def test_posterior_spends_its_budget_on_the_slowest_tokens():
    trace, changes = scored(random_scores(1, 400, 6, 8), 3), {"budget.experts": 30}
    exact = run(trace, {"cache": "layer-lru"}, changes).arrays["token_seconds"][50:]
    lossy = run(trace, {"cache": "layer-lru", "routing": {"name": "posterior", "budget": 0.02}}, changes)
    seconds = lossy.arrays["token_seconds"][50:]
    assert lossy.figures["weight_changed"] == pytest.approx(0.02, rel=0.35)
    assert np.percentile(seconds, 99) < 0.8 * np.percentile(exact, 99)
    assert np.percentile(seconds, 10) == pytest.approx(np.percentile(exact, 10), rel=0.1)


def test_posterior_drops_the_lightest_transfers_between_nodes():
    # One request, on node 0. Its remote expert is heavy and light in turn.
    counts, changed = ran(scored([[[5, 0, 5, 0], [9, 0, 0, 1]] * 50], 2), "posterior", TWO_NODES)
    assert counts[0] == 100 and counts[2] >= 49 and counts[3] <= 1 and changed == pytest.approx(0.05, abs=0.011)


@pytest.mark.parametrize("dispatch", ["flat", "hierarchical", "per-expert"])
def test_posterior_keeps_the_share_of_internode_bytes_that_it_is_given(dispatch):
    trace = scored(random_scores(8, 25, 2, 16), 4)
    changes = TWO_NODES | {"hardware.gpus": 2, "workload.concurrency": 8, "parallel.dispatch": dispatch}
    exact = figures(trace, {}, changes)["internode_bytes"]
    lossy = figures(trace, {"routing": {"name": "posterior", "internode": 0.4}}, changes)["internode_bytes"]
    assert lossy / exact == pytest.approx(0.4, abs=0.025)


def test_low_precision_fetches_whole_quantised_or_not_at_all():
    # The weights before each expert are 0, 0.7 and 0.95. A whole copy takes 10 ms, and one of 4.5 bits 2.8125 ms.
    trace = scored([[[70, 25, 5, 0]] * 2], 3)
    outcome = run(trace, {"miss": "low-precision"})
    assert outcome.arrays["token_seconds"].tolist() == pytest.approx([15.8125e-3, 5e-3])  # 1 + 10 + 2.8 + 2; 1 + 2 + 2
    row = outcome.figures
    assert (row["fetched_bytes"], row["hits"], row["misses"]) == (128.125e6, 2, 2)
    assert row["weight_changed"] == pytest.approx(0.3, abs=0.005)
    assert outcome.arrays["memory_bytes"][0, 1] == 128.125e6


def test_low_precision_fetches_an_expert_whole_once_it_matters():
    row = figures(scored([[[7, 3, 0, 0], [3, 7, 0, 0]]], 2), {"miss": "low-precision"}, {"budget.experts": 3})
    assert row["fetched_bytes"] == 228.125e6
    assert row["weight_changed"] == pytest.approx(0.15, abs=0.005)  # expert 0 stays whole, though it matters less


def test_low_precision_needs_fewer_bits_than_the_experts_have():
    with pytest.raises(Infeasible, match="for scales, and the experts have 4"):
        run(scored([[[7, 3, 0, 0]]], 2), {"miss": "low-precision"}, {"model.expert_bits": 4})


def test_posterior_keeps_to_its_budget_where_no_deadline_would():
    """Misses that come in no pattern keep raising false alarms."""
    ids = np.random.default_rng(0).random((1500, 6, 16)).argsort(axis=2)[..., :2]
    changes = {"model.experts": 16, "budget.experts": "75%"}
    row = figures(ids, {"cache": "layer-lru", "routing": {"name": "posterior", "budget": 0.005}}, changes)
    assert 0 < row["weight_changed"] <= 1.3 * 0.005
