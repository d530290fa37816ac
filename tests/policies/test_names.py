"""A policy's name decides nothing, and `super()` reaches the kernel that the engine would have called."""

import json

import numpy as np
import pytest
from simulating import random_ids, run

from moesim.policies import registry
from moesim.trace import Signal, Trace

LAYERS, EXPERTS = 3, 8
SIGNALS = ["scores", "access", "next_gate.1", "forecast.1", "forecast.token"]
BUILT_IN = [(kind, name) for kind in registry.DEFAULTS for name in registry._built_in_names(kind)]
OFFLOADING = {"budget.experts": 9, "costs.cpu_expert": "7 ms", "costs.forecast": "1 us", "costs.shared": "15 ms"}
CLUSTER = {"budget.experts": None, "hardware.gpus": 2, "workload.concurrency": 2}
DECISIONS = ["observe", "victim", "worth", "predict", "guess", "on_cpu"]  # compiled, until a subclass overrides them
COMPANY = [
    {"cache": "static", "prefetch": "none", "miss": "fetch"},
    {"cache": "posterior", "prefetch": "posterior", "miss": "fetch"},
    {"cache": "none", "prefetch": "none", "miss": "cpu"},
]


@pytest.fixture(scope="module")
def trace():
    rng = np.random.default_rng(0)
    ids = random_ids(rng, 60, LAYERS, EXPERTS, 2)
    chosen = (ids[..., None] == np.arange(EXPERTS)).any(axis=2)
    signals = {name: Signal.encode([(chosen + rng.random(chosen.shape)) / 2], LAYERS, EXPERTS) for name in SIGNALS}
    return Trace.from_requests(np.split(ids, 5), EXPERTS, profile=np.arange(5) == 0, signals=signals)


def through_super(parent, method):
    return lambda self, *given: getattr(parent, method)(self, *given)


@pytest.mark.parametrize("overrides", [False, True], ids=["renamed", "through super"])
@pytest.mark.parametrize(("kind", "name"), BUILT_IN)
def test_a_subclass_that_changes_nothing_gives_the_same_results(kind, name, overrides, trace, monkeypatch, tmp_path):
    parent, options = registry.find(kind, name), {}
    monkeypatch.setitem(registry._registry, kind, dict(registry._registry[kind]))
    methods = {each: through_super(parent, each) for each in DECISIONS if overrides and hasattr(parent, each)}
    type("Renamed", (parent,), {"name": "renamed", **methods})
    if name == "file":
        options["path"] = str(path := tmp_path / "placement.json")
        path.write_text(json.dumps({"physical_to_logical_map": [[7, 0, 6, 1, 5, 2, 4, 3]] * LAYERS}))
    if kind in ("placement", "replica"):
        settings = [({"placement": {"name": "eplb", "redundant": 2}}, CLUSTER)]
    else:
        settings = [(company, OFFLOADING) for company in COMPANY]
    for company, changes in settings:
        theirs, ours = (run(trace, company | {kind: {"name": each, **options}}, changes) for each in (name, "renamed"))
        np.testing.assert_equal((ours.figures, ours.arrays), (theirs.figures, theirs.arrays))
        assert [note.replace("`renamed`", f"`{name}`") for note in ours.notes] == theirs.notes
