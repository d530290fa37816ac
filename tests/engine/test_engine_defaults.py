"""What a named engine does unless it is told otherwise. Given compute times switch all of it off."""

import pytest
from pytest import approx
from simulating import figures, tokens

from moesim.scenario import load_scenario
from moesim.system.hardware import Hardware

# Nothing takes time but what a test gives the engine.
INSTANT = {"memory": "10 GB", "bandwidth": "1e9 TB/s", "flops": "1e12 TFLOP/s", "launch": "0 s"}
BARE = {"costs": None, "budget": {}, "hardware": {"gpu": INSTANT}}
PAIR = {"gpu": INSTANT, "gpus": 2, "nvlink": {"bandwidth": "1 GB/s"}}


def spelled(**sections):
    return load_scenario({"model": "mixtral-8x7b", **sections}).runs[0].scenario


@pytest.mark.parametrize(
    ("engine", "hardware", "batch", "chunk"),
    [
        ("vllm", {"gpu": "h100-sxm"}, 1024, 8192),
        ("vllm", {"gpu": "a100-sxm"}, 256, 2048),
        ("sglang", {"gpu": "b200-sxm"}, 2048, 16384),
        ("sglang", {"gpu": "h200-sxm", "gpus": 8}, 2048, 1024),  # its chunk is cut among 8 attention groups
    ],
)
def test_a_batch_has_the_limits_of_the_engine_on_that_gpu(engine, hardware, batch, chunk):
    scenario = spelled(engine=engine, hardware=hardware)
    assert (scenario.workload.max_batch, scenario.workload.max_batch_tokens) == (batch, chunk)
    assert scenario.parallel.dispatch == "all-gather"


def test_what_a_scenario_says_and_given_costs_keep_the_engines_defaults_out():
    own = spelled(hardware="dgx-h100", parallel={"dispatch": "flat"}, workload={"max_batch": 256})
    given = spelled(hardware="dgx-h100", costs={"shared": "1 ms", "expert": "1 ms"})
    for scenario in (own, given):
        assert (scenario.parallel.dispatch, scenario.workload.max_batch) == ("flat", 256)


def test_deepep_takes_its_mode_from_each_servers_role():
    servers = [{"role": "prefill"}, {"role": "decode"}]
    prefill, decode = spelled(hardware="dgx-h100", parallel={"dispatch": "deepep"}, servers=servers).servers
    assert (prefill.parallel.dispatch, decode.parallel.dispatch) == ("hierarchical", "per-expert")
    assert prefill.parallel.fp8_dispatch and decode.parallel.fp8_dispatch


@pytest.mark.parametrize("experts", [(0, 2), (2, 0)])
def test_all_gather_sends_every_token_to_every_gpu_wherever_its_experts_are(experts):
    sections = BARE | {"hardware": PAIR, "engine": {"dispatch": "all-gather"}, "workload": {"concurrency": 2}}
    run = figures([tokens(expert) for expert in experts], **sections)
    assert (run["comm_bytes"], run["total_s"]) == approx((4e6, 2e-3))


def test_an_all_reduce_across_nodes_uses_every_nic():
    hardware = PAIR | {"nodes": 2, "nvlink": {"bandwidth": "1000 GB/s"}, "network": {"bandwidth": "1 GB/s"}}
    run = figures([tokens(0)], **BARE | {"hardware": hardware, "engine": {}, "parallel": {"attention": 4}})
    assert run["total_s"] == approx(2 * 1.5e-3 / 2)  # twice, 1.5 MB leave each node by its two NICs


def served(engine, **workload):
    load = {"prompt_tokens": 4, "output_tokens": 11} | workload
    return figures([tokens(0, 1, 2, 3)], **BARE, engine={"step": "1 ms"} | engine, workload=load)


@pytest.mark.parametrize(("eager", "ms"), [("10 us", 1), ("1 ms", 14)])
def test_a_step_with_prompts_takes_the_longer_of_the_gpus_time_and_the_hosts(eager, ms):
    run = served({"eager": eager})
    assert (run["ttft_mean_ms"], run["tpot_mean_ms"]) == approx((ms, 1))


def test_the_front_end_delays_the_first_token_and_no_other():
    run = served({"front": "5 ms", "tokenise": "1 ms", "lag": 2})
    assert (run["ttft_mean_ms"], run["tpot_mean_ms"], run["total_s"]) == approx((1 + 5 + 4 + 2, 1, 0.011))


def test_the_front_ends_lag_counts_mean_steps_as_in_validate():
    loop = {"concurrency": 4, "requests": 40, "output_tokens": {"min": 30, "max": 60}}
    prompt, lagging = (served({"mixes": False, "lag": lag}, **loop) for lag in (0, 2))
    assert prompt["tpot_mean_ms"] > 1.05 * prompt["tpot_p50_ms"]
    assert lagging["ttft_mean_ms"] - prompt["ttft_mean_ms"] == approx(2 * prompt["tpot_mean_ms"])


def test_an_engine_that_does_not_mix_stalls_decode_and_one_that_polls_makes_prompts_wait():
    loop = {"concurrency": 4, "requests": 40, "output_tokens": {"min": 30, "max": 60}}
    mixed, apart, polled = (served(each, **loop) for each in ({}, {"mixes": False}, {"poll": 9}))
    assert (mixed["tpot_mean_ms"], mixed["ttft_mean_ms"]) == approx((1, 1))
    assert apart["tpot_mean_ms"] == approx(1 + 3 / 44, rel=0.02)
    assert polled["ttft_mean_ms"] == approx(5, rel=0.25) and polled["tpot_mean_ms"] == approx(1)


@pytest.mark.parametrize(("gpu", "count", "domain"), [("h200-sxm", 20, 8), ("gb200", 144, 72), ("mi355x", 4, 4)])
def test_a_gpu_comes_in_its_own_nodes_and_racks(gpu, count, domain):
    hardware = Hardware.of(gpu, count)
    assert hardware.domain == domain and 0 <= hardware.count - count < hardware.gpus
