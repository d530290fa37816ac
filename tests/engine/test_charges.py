"""Policies pay for what they use. A copy takes 10 ms, shared work 1 ms and an expert 2 ms."""

from pathlib import Path

import numpy as np
import pytest
from simulating import figures, job, tokens

from moesim.engine.assembly.gpus import forecast_bytes
from moesim.errors import Infeasible
from moesim.policies import Cache, Usage, registry
from moesim.scenario import load_scenario

GRANITE = Path(__file__).parents[2] / "traces" / "granite-chat.safetensors"


@pytest.fixture
def using(monkeypatch):
    def choose(kind, parent, usage):
        monkeypatch.setitem(registry._registry, kind, dict(registry._registry[kind]))
        type("Using", (parent,), {"name": "using", "usage": lambda _: usage})
        return {kind: "using"}

    return choose


def test_operations_delay_each_layer_and_are_shown_as_themselves(using):
    """Two prompt tokens share a step, and a decode token follows: 3 + 2 × 2 and 3 + 2 operations."""
    policy = using("cache", Cache, Usage(3, 2))
    prompted = job(tokens(0, 0, 0)).trace.from_requests([tokens(0, 0, 0)], 4, prompt_tokens=np.array([2]))
    free, paid = (figures(prompted, policy, changes) for changes in ({}, {"costs.operation": "1 ms"}))
    assert (free["ms"], free["t_policy_s"]) == (16, 0)
    assert (paid["ms"], paid["t_policy_s"]) == (28, pytest.approx(0.012))


def test_nothing_is_decided_where_all_experts_fit(using):
    changes = {"costs.operation": "1 ms", "budget.experts": 4}
    assert figures(tokens(0), using("cache", Cache, Usage(3)), changes)["ms"] == 3


@pytest.mark.parametrize(("redundant", "paid"), [(0, 0), (2, 0.005)])
def test_a_replica_policy_pays_only_where_there_are_replicas(using, redundant, paid):
    policy = using("replica", registry.find("replica", "balanced"), Usage(5))
    changes = {"costs.operation": "1 ms", "budget.experts": None, "hardware.gpus": 2}
    row = figures(tokens(0), policy | {"placement": {"name": "eplb", "redundant": redundant}}, changes)
    assert row["t_policy_s"] == pytest.approx(paid)


def test_a_predictors_memory_takes_a_slot(using):
    assert figures(tokens(0, 1, 0, 1))["hits"] == 2
    row = figures(tokens(0, 1, 0, 1), using("cache", Cache, Usage(gpu_bytes=1000)))
    assert (row["hits"], row["peak_gpu_bytes"]) == (0, 100e6 + 1000)
    with pytest.raises(Infeasible, match="predictors take"):
        figures(tokens(0), using("cache", Cache, Usage(gpu_bytes=150_000_000)))


def test_granites_forecasts_take_the_slots_that_the_manual_says():
    comparison = load_scenario({"trace": GRANITE, "hardware": {"gpu": "rtx-4090"}, "policies": {"lru": {}}})
    model = comparison.inputs.job(comparison.runs[0].scenario, "lru", 0).system.model
    assert [-(-forecast_bytes(model, count) // model.expert_bytes[0]) for count in (0, 1, 4)] == [0, 7, 11]
