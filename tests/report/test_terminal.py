from dataclasses import replace

import pytest
from simulating import BY_HAND, tokens

from moesim.report.finding import finding
from moesim.report.ranking import Ranking
from moesim.report.terminal import print_results

ROOMY, TINY = {"set": {"budget.experts": 4}}, {"set": {"budget.gpu": "1 MB"}}


@pytest.fixture
def printed(capsys, monkeypatch):
    def lines(results):
        monkeypatch.setenv("COLUMNS", "80")
        print_results(results)
        return capsys.readouterr().out.splitlines()

    return lines


def changed(results, index, **cells):
    records = list(results.records)
    records[index] = replace(records[index], row=records[index].row | cells)
    return replace(results, records=records)


def row(lines, label):
    return next(line.split() for line in lines if line[4:].startswith(label))


def test_rows_are_ranked_by_time_with_the_speedup_over_the_first_policy(compare, printed):
    lines = printed(compare({"lru": {}, "roomy": ROOMY})[0])
    assert row(lines, "roomy")[:5] == ["1", "roomy", "3.00", "3.00", "4.33×"]
    assert row(lines, "lru")[:5] == ["2", "lru", "13.0", "13.0", "baseline"]
    assert "roomy is fastest, with 4.33× the speed of lru" in " ".join(lines)


def test_a_higher_hit_rate_does_not_win_if_it_is_slower(compare):
    results, _ = compare({"slow hits": {"set": {"budget.experts": 4, "costs.shared": "50 ms"}}, "misses": {}})
    best = Ranking(results).points[0].ranked[0]
    assert (best.label, best.figure("hit_rate")) == ("misses", 0)


def test_a_bound_is_marked_and_never_wins(compare, printed):
    lines = printed(compare({"lru": {}, "none": {"cache": "none"}, "best": {"cache": "belady"}})[0])
    assert row(lines, "best")[:3] == ["-", "best", "(bound)"]
    assert row(lines, "lru")[0] == row(lines, "none")[0] == "1"
    assert "The baseline, lru, ties with none" in " ".join(lines)


def test_a_lossy_policy_has_a_price_and_no_rank(compare, printed):
    results = changed(compare({"lru": {}, "cheat": ROOMY})[0], 1, lossy=True, weight_changed=0.125)
    lines = printed(results)
    assert row(lines, "cheat")[:3] == ["-", "cheat", "(lossy)"]
    assert "      12.5% of gate weight changed; quality not measured" in lines
    measured = changed(changed(results, 0, perplexity=8.0), 1, perplexity=8.2)
    assert finding(Ranking(measured)) == [
        "cheat (lossy) has 4.33× the speed of lru, at a price: perplexity 8.200 (+2.5%)."
    ]


def test_an_infeasible_baseline_has_its_reason_and_gives_no_speedup(compare, printed):
    model = BY_HAND["model"] | {"shared_size": "1 GB"}
    text = " ".join(printed(compare({"tiny": TINY, "lru": {}}, model=model)[0]))
    assert "cannot run: The shared weights need 1 GB" in text
    assert "×" not in text


def test_a_policy_that_fails_with_one_seed_is_not_ranked_on_the_others(compare):
    results = changed(compare({"lru": {}, "roomy": ROOMY}, seeds=3)[0], 4, status="It fell behind.")
    point = Ranking(results).points[0]
    assert (point.ranked[0].label, point.ranked[-1].reason) == ("lru", "With 1 of 3 seeds: It fell behind.")


def test_a_gain_within_the_noise_is_not_called_a_win(compare):
    requests = [tokens(*[0] * 9), tokens(*[1, 2, 3] * 3), tokens(*[0] * 9), tokens(*[1, 2, 3] * 3)]
    steady = {"set": {"budget.experts": 4, "costs.shared": "6 ms"}}  # 8 ms a token, against 3 or 13
    assert finding(Ranking(compare({"lru": {}, "steady": steady}, requests)[0]))[0].startswith("No policy is clearly")


def test_the_finding_covers_the_whole_sweep_and_not_its_best_point(compare):
    results, _ = compare({"lru": {}, "roomy": ROOMY}, sweep={"budget.experts": [2, 4]})
    assert "1.00× to 4.33×" in finding(Ranking(results))[0]


def test_a_run_that_decodes_nothing_is_ranked_by_its_first_token(compare, printed):
    workload = {"prompt_tokens": 3, "output_tokens": 1}
    assert "Ranked by mean TTFT (time to first token)." in printed(
        compare({"lru": {}, "roomy": ROOMY}, workload=workload)[0]
    )


def test_labels_stay_text_notes_come_once_and_lines_fit(compare, printed):
    labels = ["[red]x[/red]", "a\x1b[2Jb", "long " * 30]
    results, _ = compare({label: {} for label in labels}, sweep={"budget.experts": [1, 2]}, trace="synthetic")
    lines = printed(replace(results, records=[replace(record, notes=["Mind this."]) for record in results.records]))
    assert max(map(len, lines)) <= 80
    assert row(lines, "[red]x[/red]") and row(lines, r"a\x1b[2Jb")
    assert lines.count("note: Mind this.") == 1
    assert "Ranked by mean TPOT (time per output token); synthetic routing." in lines


def test_batching_policies_are_shown_with_ttft_and_tokens_a_second(compare, printed):
    plain = " ".join(printed(compare({"fifo": {}, "roomy": ROOMY})[0]))
    assert "TTFT" not in plain and "tokens a second" not in plain
    lines = printed(compare({"fifo": {}, "held": ROOMY | {"batching": "affinity"}})[0])
    assert "TTFT" in lines[lines.index("") + 1] and "tokens/s" in lines[lines.index("") + 2]
    assert "in tokens a second the gain is 4.33×" in " ".join(lines)
