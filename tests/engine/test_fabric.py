"""Link sharing, against a fluid that is stepped through time by brute force."""

import numpy as np
import pytest
import simpy

from moesim.engine.fabric import Fabric
from moesim.engine.fleet.event_loop import EventLoop


def landings(capacity, flows, slow=None):
    """When each flow `(usage, size, start)` lands. `slow` is a time, a link and its speed from then on."""
    env = simpy.Environment()
    fabric = Fabric(env, np.array(capacity), np.zeros(len(capacity)))
    EventLoop(fabric, [])
    events = [fabric.send(*flow) for flow in flows]
    if slow:
        env.run(slow[0])
        fabric.slow(*slow[1:])
    env.run()
    assert fabric.busy == 0
    return [event.value for event in events]


def poured(capacity, usage):
    """Max-min rates: raise the flows together in ever smaller drops, and stop those whose link overflows."""
    rates, rising = np.zeros(len(usage)), np.ones(len(usage), bool)
    while rising.any():
        for drop in 0.5 ** np.arange(-3, 24):
            if ((rates + drop * rising) @ usage <= capacity).all():
                rates += drop * rising
        rising &= ~usage[:, (rates + 1e-6 * rising) @ usage > capacity].any(axis=1)
    return rates


def stepped(capacity, usage, sizes, starts, tick=5e-4):
    left, ends, now, known = sizes.copy(), np.full(len(sizes), np.nan), 0.0, {}
    while np.isnan(ends).any():
        active = (starts <= now) & np.isnan(ends)
        if active.tobytes() not in known:
            known[active.tobytes()] = poured(capacity, usage[active])
        left[active] -= known[active.tobytes()] * tick
        now += tick
        ends[active & (left <= 0)] = now
    return ends


@pytest.mark.parametrize("seed", range(6))
def test_random_flows_land_when_a_stepped_fluid_says(seed):
    rng = np.random.default_rng(seed)
    capacity, sizes, starts = rng.uniform(0.5, 2, 5), rng.uniform(0.2, 1, 8), rng.uniform(0, 1.5, 8)
    usage = np.zeros((8, 5))
    for row in usage:  # plain routes, and collectives that load some links more than others
        links = rng.choice(5, rng.integers(1, 4), replace=False)
        row[links] = 1 if rng.random() < 0.6 else rng.uniform(0.3, 1, len(links))
    routes = [{link: share for link, share in enumerate(row) if share} for row in usage]
    ends = landings(capacity, zip(routes, sizes, starts, strict=True))
    assert ends == pytest.approx(stepped(capacity, usage, sizes, starts), abs=0.004)


def test_a_flow_held_back_elsewhere_leaves_its_share_to_the_others():
    assert landings([10, 2], [({0: 1}, 8, 0), ({0: 1, 1: 1}, 2, 0)]) == pytest.approx([1, 1])


def test_a_flow_speeds_up_when_another_lands():
    assert landings([1, 1], [({0: 1}, 1, 0), ({0: 1}, 3, 0)]) == pytest.approx([2, 4])


def test_the_two_directions_of_a_link_do_not_compete():
    assert landings([1, 1], [({0: 1}, 1, 0), ({1: 1}, 1, 0)]) == pytest.approx([1, 1])


def test_slowing_a_link_slows_the_flows_on_it_both_ways():
    assert landings([1, 1], [({0: 1}, 2, 0), ({1: 1}, 3, 0)], slow=(1, 0, 0.5)) == pytest.approx([3, 5])
