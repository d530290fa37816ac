"""The page's first screen, and the intervals of rates."""

from dataclasses import replace

import numpy as np
import pytest
from simulating import tokens

from moesim.report.ranking import Ranking
from moesim.report.rates import goodput, hit_rate
from moesim.report.summary import summarise

ROOMY = {"set": {"budget.experts": 3}}


def test_a_lead_is_put_down_to_the_time_that_was_saved(compare):
    """Of 36 tokens, all wait 10 ms for their expert with two slots, and three do with three."""
    summary = summarise(Ranking(compare({"lru": {}, "roomy": ROOMY})[0]))
    assert "on waiting for weights (30 ms against 360 ms). Its hit rate is 91.7%, against 0.0%." in summary.why[0]
    assert "95% interval" in summary.trust[0] and "own `costs`" in summary.trust[-1]


def test_under_arrivals_a_lead_is_put_down_to_a_tokens_time(compare):
    """Each request is alone, and with no cache every token waits 10 ms."""
    policies = {"none": {"cache": "none"}, "resident": {"set": {"budget.experts": 4}}}
    results, _ = compare(policies, workload={"arrivals": "0.01/s"})
    assert "on waiting for weights (0 µs a token against 10 ms)" in summarise(Ranking(results)).why[0]


def test_with_an_slo_the_answer_gives_the_goodput(compare):
    """Four requests of nine tokens, at 3 ms each."""
    results, _ = compare({"lru": {}, "resident": {"set": {"budget.experts": 4}}}, workload={"slo": {"tpot": "5 ms"}})
    assert summarise(Ranking(results)).qualifiers == ["Within the SLO, resident serves 37.0 requests a second."]


def test_where_only_lossy_policies_rival_the_baseline_the_fastest_is_explained(compare):
    results, _ = compare({"lru": {}, "cheat": ROOMY})
    results.records[1].row["lossy"] = True
    assert summarise(Ranking(results)).why[0].startswith("cheat (lossy) spends less time than lru")


def test_a_tie_is_given_no_cause(compare):
    [why] = summarise(Ranking(compare({"a": {}, "b": {}})[0])).why
    assert why.startswith("a computes for 23% of the time that it has work, and waits for the rest.")


def test_the_requests_share_out_every_miss_after_the_warm_up(compare):
    [record] = compare({"lru": {}}, workload={"concurrency": 3, "warmup": 4})[0].records
    assert record.arrays["request_misses"].sum() == pytest.approx(record.row["misses"])
    assert record.arrays["request_accesses"].sum() == pytest.approx(record.row["hits"] + record.row["misses"])


def test_the_intervals_of_hit_rate_and_goodput_are_as_wide_as_fresh_requests_move_them(compare):
    """Each request stays with its last expert by a chance of its own, and there is one slot."""
    estimates = []
    for rng in map(np.random.default_rng, range(30)):
        requests = [tokens(*(rng.random(12) < chance).cumsum() % 2) for chance in rng.random(40)]
        results, _ = compare({"lru": {}}, requests, budget={"experts": 1}, workload={"slo": {"tpot": "8 ms"}})
        [entry] = Ranking(results).entries
        estimates.append([hit_rate(entry), goodput(entry)])
    values, lows, highs = np.array(estimates).T
    assert (highs - lows).mean(axis=1) == pytest.approx(2 * 1.96 * values.std(axis=1, ddof=1), rel=0.3)


def test_results_without_each_requests_misses_have_no_interval_of_hit_rate(compare):
    results, _ = compare({"roomy": ROOMY})
    [record] = results.records
    arrays = {name: array for name, array in record.arrays.items() if not name.startswith("request_")}
    [entry] = Ranking(replace(results, records=[replace(record, arrays=arrays)])).entries
    assert hit_rate(entry).value == 33 / 36 and not hit_rate(entry).has_interval
