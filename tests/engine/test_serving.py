"""Batching, admission and arrivals. A step that runs one local expert takes 3 ms."""

import numpy as np
import pytest
from clusters import FREE_LINK, figures, job, run
from simulating import tokens

from moesim.engine import Fleet
from moesim.errors import Infeasible
from moesim.trace import Trace

ONE = {"gpus": 1}


def arrivals(folder, *rows):
    """A file of `(seconds, prompt tokens, output tokens)`."""
    lines = [("arrival_s", "prompt_tokens", "output_tokens"), *rows]
    (path := folder / "arrivals.csv").write_text("\n".join(",".join(map(str, line)) for line in lines))
    return {"arrivals": str(path)}


def test_one_server_has_the_mean_wait_of_an_md1_queue():
    service, load = 0.003, 0.5
    workload = {"arrivals": f"{load / service}/s", "requests": 6000, "max_batch": 1}
    waits = run([tokens(0)], workload=workload, **ONE).arrays["ttft_seconds"] - service
    assert waits.mean() == pytest.approx(load * service / (2 * (1 - load)), rel=0.1)  # 2.3 standard errors
    assert (waits < 1e-9).mean() == pytest.approx(1 - load, abs=0.03)


def test_each_wait_at_one_server_follows_lindleys_recursion():
    fleet = Fleet(job([tokens(0, 0)], workload={"arrivals": "140/s", "max_batch": 1}, **ONE))
    fleet.run()
    [server], waits = fleet.servers, [0.0]
    for gap in np.diff(server.progress.arrived_at):
        waits.append(max(waits[-1] + 0.006 - gap, 0))
    assert server.progress.last_token_at - server.progress.arrived_at - 0.006 == pytest.approx(waits, abs=1e-9)


def test_a_long_prompt_is_cut_to_fit_beside_the_decoding_tokens():
    trace = Trace.from_requests([tokens(*[0] * 6), tokens(*[1] * 8)], prompt_tokens=np.array([0, 7]))
    outcome = run(trace, changes={"workload.max_batch_tokens": 4}, **ONE)
    # Chunks of 3, 3 and 1, then its one decode token: four steps of two experts.
    assert outcome.arrays["ttft_seconds"] == pytest.approx([0.005, 0.015])
    first = outcome.arrays["token_seconds"][outcome.arrays["token_requests"] == 0]
    assert first == pytest.approx([0.005] * 4 + [0.003] * 2)


def test_a_request_joins_a_running_batch_at_the_next_step(tmp_path):
    workload = arrivals(tmp_path, (0, 0, 4), (0.004, 2, 1), (1, 2, 1))
    outcome = run([tokens(0)], workload=workload, **ONE)
    assert outcome.arrays["ttft_seconds"] == pytest.approx([0.003, 0.005, 0.003])
    assert (outcome.figures["total_s"], outcome.figures["t_idle_s"]) == pytest.approx((1.003, 1 - 0.012))


@pytest.mark.parametrize("gpus", [1, 2])
def test_at_most_two_requests_fit_beside_8_gb_of_weights_in_10(gpus):
    changes = {"model.shared_size": "7 GB", "model.expert_size": f"{250 * gpus} MB", "model.kv_size": "0.5 GB"}
    row = figures([tokens(0, 0)] * 8, changes=changes, gpus=gpus, budget={"gpu": "10 GB"})
    assert (row["peak_batch"], row["peak_gpu_bytes"], row["tokens"]) == (2 * gpus, 10e9, 16)


def test_a_request_goes_to_the_gpu_that_runs_the_fewest(tmp_path):
    fleet = Fleet(job([tokens(0)], workload=arrivals(tmp_path, (0, 0, 9), (0, 0, 1), (0.01, 0, 1))))
    fleet.run()
    assert fleet.servers[0].scheduler.group.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("slo", "good"), [({"ttft": "9 ms"}, 2), ({"tpot": "3 ms"}, 4), ({"tpot": "2 ms"}, 0), ({"ttft": "3 ms"}, 1)]
)
def test_goodput_counts_the_requests_within_the_slo(slo, good):
    """One at a time, their first tokens come after 3, 9, 15 and 21 ms."""
    row = figures([tokens(0, 0)] * 4, changes={"workload.max_batch": 1, "workload.slo": slo}, **ONE)
    assert (row["goodput_per_s"], row["slo_share"]) == pytest.approx((good / 0.024, good / 4))


def test_a_reused_trace_is_reported():
    notes = run([tokens(0, 1)], workload={"requests": 2}, **ONE).notes
    assert any("reused" in note for note in notes)
    assert not run([tokens(0, 1)], **ONE).notes


@pytest.mark.parametrize(
    "workload",
    [
        {"arrivals": "700/s", "max_batch": 1},
        {"arrivals": "700/s", "prompt_tokens": 64, "max_batch_tokens": 64},
        {"arrivals": "700/s", "concurrency": 1},
    ],
    ids=["places", "prefill", "concurrency"],
)
def test_twice_the_sustainable_rate_is_named_after_a_few_of_many_requests(workload):
    fleet = Fleet(job([tokens(0)], workload=workload | {"requests": 100_000}, **ONE))
    with pytest.raises(Infeasible, match="cannot sustain 700 requests a second"):
        fleet.run()
    assert fleet.servers[0].scheduler.arrived < 300


@pytest.mark.parametrize(("rate", "doubted"), [("250/s", False), ("420/s", True)])
def test_a_run_too_short_to_tell_a_small_overload_from_chance_says_so(rate, doubted):
    notes = run([tokens(0)], workload={"arrivals": rate, "max_batch": 1}, **ONE).notes
    assert any("may be unsustainable" in note for note in notes) == doubted


def test_an_unsustainable_rate_is_named_though_the_run_ends_before_a_queue_forms():
    with pytest.raises(Infeasible, match="room for 256"):
        run([tokens(*[0] * 100)], workload={"arrivals": "5000/s"}, **ONE)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "workload",
    [
        {"arrivals": "330/s", "concurrency": 1, "requests": 60},
        {"arrivals": "330/s", "concurrency": 1, "requests": 400},
        {"arrivals": "50000/s", "prompt_tokens": 4, "requests": 2000},
        {"arrivals": "17000/s", "output_tokens": 10, "requests": 2000},
    ],
    ids=["99% load, short", "99% load", "150 arrive in each step", "99.6% of the places"],
)
def test_a_sustainable_rate_is_never_refused(workload, seed):
    row = figures([tokens(0)], changes={"hardware.nvlink": FREE_LINK}, workload=workload, seed=seed)
    assert row["requests"] == workload["requests"]


@pytest.mark.parametrize(
    ("name", "outputs"), [("azure_code_2023.csv", [10, 8]), ("mooncake_conversation.jsonl", [500, 490])]
)
def test_real_arrival_files_are_served_at_their_own_lengths(shared_data, name, outputs):
    workload = {"arrivals": str(shared_data / "arrivals" / name), "requests": 2}
    made = run([tokens(0, 2)], workload=workload).arrays["token_requests"]
    assert (np.bincount(made) + 1).tolist() == outputs
