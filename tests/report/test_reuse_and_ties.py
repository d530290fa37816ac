"""Intervals know no more than the trace does, and the words claim no more than the intervals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from simulating import BY_HAND, tokens

from moesim.report.finding import finding
from moesim.report.intervals import Blocks, Sample
from moesim.report.ranking import Ranking
from moesim.report.summary import summarise
from moesim.report.terminal import print_results

ROOMY = {"set": {"budget.experts": 4}}
STEADY = {"set": {"budget.experts": 4, "costs.shared": "5 ms"}}  # 7 ms a token, against 3 or 13
UNEVEN = [tokens(*[0] * 9), tokens(*[1, 2, 3] * 3)] * 2


def entry(results):
    return Ranking(results).entries[0]


def test_200_tokens_replayed_as_200_requests_give_the_interval_of_200_tokens(compare):
    """With one slot, a token misses if it differs from the last: a fair coin between 3 ms and 13 ms."""
    widths = []
    for experts in np.random.default_rng(0).integers(2, size=(5, 200)):
        results, _ = compare({"lru": {}}, [tokens(*experts)], budget={"experts": 1}, workload={"requests": 200})
        _, low, high = entry(results).milliseconds()
        widths.append((high - low) / (2 * 1.96 * 5 / np.sqrt(200)))
    assert 0.9 < np.mean(widths) < 1.5  # Student's factor for ten stretches is 1.15
    assert results.records[0].arrays["routing_reuse"][1].tolist() == [200, 200, 1]
    assert "stretches of their tokens" in Ranking(results).notes[-1]


@pytest.mark.parametrize(("texts", "length", "spread", "together"), [(1, 200, 0, 1), (8, 20, 1, 1), (32, 20, 1, 4)])
def test_intervals_on_reused_routing_cover_the_true_mean(texts, length, spread, together):
    """Each pass starts somewhere else in the trace, and a step takes the mean of its tokens' times."""
    rng, passes, covered = np.random.default_rng(0), 12, []
    for _ in range(200):
        trace = (10 + rng.normal(0, spread, (texts, 1)) + rng.normal(0, 1, (texts, length))).ravel()
        run = np.concatenate([np.roll(trace, -7919 * each) for each in range(passes)])
        seconds = run.reshape(-1, together, length).mean(axis=1).ravel().repeat(together)
        blocks = Blocks.of(passes * texts // together, (passes, passes, texts), len(run), together, True)
        covered.append(Sample([seconds], [np.arange(len(run)) / len(run)], blocks).mean().estimate.spans(10))
    assert 0.91 <= np.mean(covered) <= 0.995


def test_more_passes_do_not_narrow_an_interval_even_if_requests_are_cut_short(compare):
    rng = np.random.default_rng(0)
    trace = [tokens(*(rng.random(20) < share).astype(int)) for share in (0, 0.1, 0.5, 0, 0.5, 0.3)]
    widths = []
    for requests in (6, 600):
        workload = {"requests": requests, "output_tokens": 10}
        _, low, high = entry(compare({"lru": {}}, trace, budget={"experts": 1}, workload=workload)[0]).milliseconds()
        widths.append(high - low)
    assert widths[1] > 0.8 * widths[0]


def test_a_batch_that_always_holds_the_whole_trace_gives_no_interval(compare):
    results, _ = compare({"lru": {}}, UNEVEN, workload={"requests": 40, "concurrency": 4})
    assert not entry(results).milliseconds().has_interval


@pytest.mark.parametrize(("trace", "has_interval"), [({}, False), ({"trace": "synthetic"}, True)])
def test_seeds_are_evidence_only_if_each_has_its_own_routing(compare, trace, has_interval):
    results, _ = compare({"lru": {}}, seeds=3, workload={"requests": 1}, **trace)
    assert entry(results).milliseconds().has_interval == has_interval


def test_stored_results_that_reused_routing_get_no_interval(compare):
    results, _ = compare({"lru": {}}, UNEVEN, workload={"requests": 40})
    del (arrays := dict(results.records[0].arrays))["routing_reuse"]
    assert not entry(replace(results, records=[replace(results.records[0], arrays=arrays)])).milliseconds().has_interval


def test_a_ratio_whose_interval_spans_one_is_a_tie_everywhere(compare, capsys):
    slow = {"set": {"budget.experts": 4, "costs.shared": "90 ms"}}
    results, folder = compare({"slow": slow, "lru": {}, "steady": STEADY}, UNEVEN, report=True)
    table = pd.read_csv(folder / "ranking.csv").astype({"tied_with": object}).fillna({"tied_with": ""})
    assert table[["policy", "rank", "tied_with"]].to_numpy().tolist() == [
        ["steady", 1, "lru"],
        ["lru", 1, "steady"],
        ["slow", 3, ""],
    ]
    print_results(results)
    for text in (" ".join(capsys.readouterr().out.split()), (folder / "report.html").read_text()):
        assert "steady ties with lru, with 13.14× the speed of slow" in text
        assert "ties with steady" in text and "fastest" not in text


def test_a_sweep_counts_its_wins_and_ties_apart(compare):
    results, _ = compare({"lru": {}, "roomy": ROOMY}, sweep={"budget.experts": [2, 4]})
    [answer] = finding(Ranking(results))
    assert "roomy is fastest at budget.experts = 2, and ties with lru at budget.experts = 4" in answer


def test_with_no_interval_none_is_called_fastest(compare):
    summary = summarise(Ranking(compare({"lru": {}, "roomy": ROOMY}, workload={"requests": 1})[0]))
    assert "roomy is ahead in this run" in summary.answer and "too few independent requests" in summary.trust[0]


def test_a_lossy_policy_within_the_noise_gains_nothing(compare):
    results, _ = compare({"lru": {}, "cheat": STEADY}, UNEVEN)
    results.records[1].row["lossy"] = True
    assert finding(Ranking(results))[-1].startswith("cheat (lossy) ties with lru")


def test_a_plan_says_which_finalists_tie(cli, tmp_path):
    np.savez(tmp_path / "ids.npz", *[tokens(*[0, 1, 2] * 3)] * 8)
    scenario = BY_HAND | {"trace": "ids.npz", "policies": {"lru": {}, "none": {"cache": "none"}}}
    (path := tmp_path / "s.yaml").write_text(yaml.safe_dump(scenario))
    command = ("plan", path, "--listed", "--no-report", "--jobs", 1, "--out", tmp_path / "out", "--force")
    assert "too few independent requests" in cli(*command, "--set", "workload.requests=1").out
    assert "it ties with `" in cli(*command).out
