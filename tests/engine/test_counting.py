"""Masks and running totals must give what counting token by token gives."""

import numpy as np
import pytest
from simulating import random_ids, run

from moesim.engine.stage.step_plan import StepPlan
from moesim.trace import NO_EXPERT, Trace

LINKS = {"nvlink": {"bandwidth": "50 GB/s"}, "network": {"bandwidth": "5 GB/s"}}


@pytest.mark.parametrize(
    ("nodes", "gpus", "parallel"),
    [
        (1, 1, {}),
        (1, 4, {"attention": 2, "overlap": True}),
        (2, 2, {"dispatch": "hierarchical"}),
        (2, 4, {"dispatch": "hierarchical", "attention": 2, "experts": 2}),
        (2, 3, {"dispatch": "hierarchical", "attention": 2}),
        (2, 2, {"dispatch": "per-expert"}),
    ],
)
def test_a_reused_trace_is_counted_exactly(nodes, gpus, parallel, monkeypatch):
    trace = Trace.from_requests([random_ids(np.random.default_rng(0), 700, 3, 12, 3)], 12)
    sections = {
        "hardware": {"nodes": nodes, "gpus": gpus, **LINKS},
        "parallel": parallel,
        "budget": {},
        "workload": {"requests": 400, "concurrency": 300, "prompt_tokens": 70, "output_tokens": 9, "max_batch": 300},
    }
    summed = run(trace, **sections)
    monkeypatch.setattr(StepPlan, "keep_totals", lambda self: None)
    counted = run(trace, **sections)
    assert summed.figures == pytest.approx(counted.figures, nan_ok=True)
    for name in ("expert_tokens", "link_bytes"):
        np.testing.assert_allclose(summed.arrays[name], counted.arrays[name])


@pytest.mark.parametrize("chunk", [333, 70_000])
def test_long_prompts_count_each_token_though_the_totals_wrap(chunk):
    ids = random_ids(np.random.default_rng(0), 100_016, 1, 4, 3)
    ids[::7, :, 2] = NO_EXPERT
    trace = Trace.from_requests([ids], 4, prompt_tokens=np.array([100_016]))
    workload = {"requests": 4, "prompt_tokens": 100_016, "output_tokens": 1, "max_batch_tokens": chunk}
    outcome = run(trace, budget={}, workload=workload)
    once = np.bincount(ids[ids != NO_EXPERT])
    assert once.max() > 2**16 and outcome.arrays["expert_tokens"].tolist() == [(4 * once).tolist()]
