"""Each policy is asked directly which GPU gets each token."""

import itertools

import numpy as np
import pytest
from clusters import FREE_LINK, given, job, profiled, run
from simulating import random_ids, tokens

from moesim.engine import Fleet
from moesim.policies.placement.base import Placement
from moesim.policies.replica._expert_times import Curves
from moesim.policies.replica._tables import single_copies
from moesim.trace import NO_EXPERT

FREE = {"hardware.nvlink": FREE_LINK}
BUILT_IN = ["nearest", "random", "balanced", "fewest-experts", "time-aware", "cache-aware", "lplb"]
COMPUTE_BOUND = {
    "costs": None,
    "model": {"layers": 1, "experts": 3, "top_k": 1, "expert_params": 10**9, "activation_size": "1 B"},
    "hardware": {
        "gpu": {"memory": "1 TB", "bandwidth": "1000 TB/s", "flops": "1 TFLOP/s"},
        "gpus": 2,
        "nvlink": FREE_LINK,
    },
}


def policy(name, layout, changes=None, nodes=1, **sections):
    experts = {"model.experts": int(np.max(layout)) + 1}
    made = job(
        [tokens(0)], given(layout, replica=name), experts | (changes or {}), len(layout) // nodes, nodes, **sections
    )
    return Fleet(made).servers[0].stage.plan.counter.replica


def gpus(name, layout, experts, homes=None, **options):
    """The GPU for each token of one step, from each one's expert or experts."""
    placement = Placement(np.array([layout]), int(np.max(layout)) + 1)
    homes = np.zeros(len(experts), int) if homes is None else np.array(homes)
    slots = policy(name, layout, **options).choose(tokens(*experts)[None], homes, placement, np.arange(1))
    return (slots.ravel() // placement.places).tolist()


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_token_gets_a_copy_of_its_own_expert_or_nowhere(name):
    rng = np.random.default_rng(0)
    slots = np.array([[rng.permutation(8)[:3] for _ in range(4)] for _ in range(2)])  # some experts have no copy
    ids = random_ids(rng, 60, 2, 8, 3).reshape(3, 20, 2, 3).astype(np.int8)
    ids[rng.random(ids.shape) < 0.1] = NO_EXPERT
    replica = policy(name, np.arange(8).reshape(4, 2).tolist(), nodes=2)
    for layer in range(2):
        own = ids[:, :, layer : layer + 1]
        chosen = replica.choose(own, np.arange(20) % 4, Placement(slots[layer : layer + 1], 8), np.arange(1))
        got = np.append(slots[layer], NO_EXPERT)[chosen]
        assert np.array_equal(got, np.where(np.isin(own, slots[layer]), own, NO_EXPERT))


def test_nearest_takes_its_own_gpu_then_its_node_then_deals_out_the_rest():
    layout = [[0], [1], [2], [0], [3], [4]]
    assert gpus("nearest", layout, [0] * 6, range(6), nodes=3) == [0, 0, 3, 3, 0, 3]


def test_random_spreads_tokens_evenly_wherever_they_start():
    counts = np.bincount(gpus("random", [[0], [0], [1], [0]], [0] * 3000))
    assert counts == pytest.approx([1000, 1000, 0, 1000], abs=80)


def test_balanced_fills_up_the_gpu_with_fewer_tokens():
    assert np.bincount(gpus("balanced", [[0, 1], [0, 2]], [0] * 6 + [1] * 4)).tolist() == [5, 5]


def test_fewest_experts_keeps_an_experts_tokens_together_on_the_emptier_gpu():
    assert gpus("fewest-experts", [[0, 1], [0, 2]], [0] * 6 + [1]) == [1] * 6 + [0]


def test_time_aware_finds_the_chain_of_moves_that_greedy_misses():
    """On a ring, expert 0 takes GPU 0 and expert 1 takes GPU 1. Those are the two that have expert 2."""
    layout, experts = [[0, 2], [1, 2], [0, 1]], [0, 0, 0, 1, 1, 2]
    assert len(set(gpus("fewest-experts", layout, experts))) == 2
    chosen = gpus("time-aware", layout, experts, changes=FREE)
    assert len(set(chosen)) == len(set(zip(experts, chosen, strict=True))) == 3


@pytest.mark.parametrize("seed", range(3))
def test_while_memory_bound_time_aware_matches_an_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    layout = np.column_stack([np.arange(8).reshape(4, 2), (np.arange(4) * 2 + rng.integers(2, 8, (2, 4))).T % 8])
    placement, ids = Placement(layout[None], 8), random_ids(rng, 120, 1, 8, 2, skew=0).reshape(40, 3, 1, 2)
    slots = policy("time-aware", layout.tolist(), FREE).choose(ids, np.arange(3), placement, np.arange(1))
    for wanted, chosen in zip(ids, slots, strict=True):
        holders = [np.flatnonzero((layout == expert).any(axis=1)) for expert in np.unique(wanted)]
        best = min(np.bincount(each).max() for each in itertools.product(*holders))
        assert np.bincount(np.unique(chosen) // 4).max() == best


def test_while_compute_bound_time_aware_splits_an_expert():
    chosen = gpus("time-aware", [[0, 1], [0, 2]], [0] * 600 + [1] * 200, **COMPUTE_BOUND)
    assert np.bincount(chosen) == pytest.approx([400, 400], abs=1)


@pytest.mark.parametrize(("bandwidth", "stays"), [("1 GB/s", True), ("100 GB/s", False)])
def test_time_aware_reads_an_expert_twice_only_if_that_saves_more_on_the_links(bandwidth, stays):
    """Eight tokens on each GPU want both experts: 2 ms more to run both at home, or 16 MB to exchange."""
    changes, homes = {"hardware.nvlink.bandwidth": bandwidth}, [0] * 8 + [1] * 8
    assert (gpus("time-aware", [[0, 1], [0, 1]], [0, 1] * 8, homes, changes=changes) == homes) == stays


def test_under_overlap_time_aware_runs_the_two_halves_on_different_copies():
    changes = FREE | {"parallel.overlap": True}
    assert sorted(gpus("time-aware", [[0, 1], [0, 1]], [0, 0], changes=changes)) == [0, 1]
    assert gpus("time-aware", [[0, 1], [0, 1]], [0, 0], changes=FREE) == [0, 0]


def test_time_aware_balances_inside_each_node_when_the_network_is_slow():
    """Every GPU has both experts. Staying home would run both on each, and sharing over all four needs the network."""
    changes = {"hardware.nvlink.bandwidth": "100 GB/s", "hardware.network.latency": "10 ms"}
    homes, experts = [0, 0, 1, 1, 2, 2, 3, 3], [0, 1] * 4
    chosen = gpus("time-aware", [[0, 1]] * 4, experts, homes, changes=changes, nodes=2)
    assert [gpu // 2 for gpu in chosen] == [home // 2 for home in homes]
    assert len(set(zip(chosen, experts, strict=True))) == len(set(chosen)) == 4


def test_time_aware_steers_round_a_gpu_that_a_fault_has_slowed():
    faults = [{"at": "1 ms", "gpu": 0, "speed": 0.1}]
    outcome = run([tokens(0, 0)], given([[0, 1, 2, 3]] * 2, replica="time-aware"), faults=faults)
    assert outcome.arrays["token_seconds"] == pytest.approx([0.003, 0.010 + 0.004])


@pytest.mark.parametrize("seed", range(5))
def test_lplb_reaches_the_optimum_of_its_linear_program(seed):
    """By max-flow min-cut, that is the most, over sets of GPUs, of the mean load that cannot leave the set."""
    rng, layout = np.random.default_rng(seed), [[0, 4, 3], [1, 5, 0], [2, 6, 1], [3, 7, 2]]
    experts = rng.choice(8, 2000, p=rng.dirichlet(np.ones(8)))
    loads = np.bincount(experts, minlength=8)
    sets = [set(each) for size in range(1, 5) for each in itertools.combinations(range(4), size)]
    holders = [{gpu for gpu in range(4) if expert in layout[gpu]} for expert in range(8)]
    optimum = max(loads[[where <= some for where in holders]].sum() / len(some) for some in sets)
    assert np.bincount(gpus("lplb", layout, experts)).max() == pytest.approx(optimum, abs=2)


def test_lplb_pays_for_its_solver():
    routing, changes = [tokens(0)], {"hardware.gpu": "h100-sxm"}
    row = run(routing, given([[0, 1, 2], [0, 3, 2]], replica="lplb"), changes).figures
    assert row["t_policy_s"] == pytest.approx(100e-6 + 2 * 4.31e-6)


def on_slow_launches(experts, **sections):
    """Both GPUs have all four experts, of 2 ms each. The profile uses them in every pair. A launch takes 0.1 ms."""
    pairs = tokens(*itertools.permutations(range(4), 2))
    gpu = {"memory": "1 TB", "bandwidth": "1 TB/s", "flops": "1 TFLOP/s", "launch": "0.1 ms"}
    changes = FREE | {"hardware.gpu": gpu, "parallel.dispatch": "all-gather", "costs.expert": experts}
    return run(
        profiled(pairs, [pairs], 4), given([[0, 1, 2, 3]] * 2, replica="time-aware"), changes, **sections
    ).figures


def test_time_aware_chooses_only_where_that_saves_more_than_its_launches():
    """A fixed table puts a third of the pairs on one GPU, so choosing saves a third of an expert for 0.3 ms."""
    assert on_slow_launches("2 ms")["t_policy_s"] == pytest.approx(12 * 0.3e-3)
    assert on_slow_launches("0.2 ms")["t_policy_s"] == 0


def test_time_aware_chooses_again_once_a_fault_slows_a_gpu():
    assert on_slow_launches("0.2 ms", faults=[{"at": "1 ms", "gpu": 0, "speed": 0.1}])["t_policy_s"] > 0


def test_a_table_of_single_copies_gives_each_gpu_one_expert_where_greed_would_not():
    """On a ring of three GPUs, with the hottest experts first on the same one."""
    cluster = policy("time-aware", layout := [[0, 1], [0, 2], [2, 1]]).cluster
    placement, ids = Placement(np.array([layout]), 3), tokens(0, 0, 0, 1, 1, 2)[:, None]
    table = single_copies(cluster.system, placement, ids, Curves.of(cluster, 2))
    assert placement.slots.ravel()[table[0, 0, :3]].tolist() == [0, 1, 2]
    assert sorted(table[0, 0, :3] // 2) == [0, 1, 2]
