from dataclasses import replace

import numpy as np
import pytest
from clusters import figures, job

from moesim.engine import check_needs
from moesim.errors import Infeasible
from moesim.policies.drift import p_value
from moesim.trace import Trace

FAST_LINK = {"hardware.nvlink.bandwidth": "1000 GB/s", "workload.concurrency": 1}


def requests(rng, count, features, shift=0.0):
    """Of unequal lengths, with features that move together."""
    tokens = rng.integers(20, 100, (count, 1))
    means = shift + rng.normal(size=(count, features)) + 0.5 * rng.normal(size=(count, 1))
    return np.hstack([tokens, tokens * means])


@pytest.mark.parametrize("features", [1, 200])
def test_false_alarms_come_at_about_the_stated_rate_and_a_shift_is_seen(features):
    rng = np.random.default_rng(0)
    same = [p_value(requests(rng, 24, features), requests(rng, 8, features)) for _ in range(400)]
    assert 0.04 < np.mean(np.less(same, 0.1)) < 0.16
    assert p_value(requests(rng, 24, features), requests(rng, 8, features, shift=4)) < 0.002


def traffic(later):
    """A profile of 8 requests and 16 to replay that favour expert 0, and then 24 that favour `later`."""
    rng, favourites = np.random.default_rng(0), [0] * 24 + [later] * 24
    ids = [np.where(rng.random((10, 1, 1)) < 0.6, each, rng.integers(4, size=(10, 1, 1))) for each in favourites]
    variance = np.repeat(favourites, 10) + rng.normal(size=480)
    return Trace.from_requests(ids, 4, profile=np.arange(48) < 8, log_variance=variance)


@pytest.mark.parametrize("trigger", ["ids", "variance"])
def test_evidence_starts_a_rebalance_only_when_the_traffic_changes(trigger):
    def migrated(later, trigger):
        changes = FAST_LINK | {"rebalance": {"every": 10, "trigger": trigger}}
        return figures(traffic(later), {"placement": "eplb"}, changes)["migrated_bytes"]

    assert migrated(0, trigger) == 0 < migrated(3, trigger) < migrated(0, "timer")


def test_a_trigger_on_variance_needs_a_trace_that_has_it():
    changes = {"rebalance": {"every": 10, "trigger": "variance"}}
    with pytest.raises(Infeasible, match="trigger: ids"):
        check_needs(job(replace(traffic(0), log_variance=None), None, changes))
