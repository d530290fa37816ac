"""Times worked by hand from a list of layers, on a GPU of 1 TB/s and 300 TFLOP/s."""

import numpy as np
import pytest
from pytest import approx

from moesim.system.cost_table import DISPATCH, FORECAST, ONCE, ROUTER, SHARED
from moesim.system.formulas import cpu_seconds
from tests.simulating import figures, tokens
from tests.system.test_roofline import costs, expert_ms, parts

G = 10**9
MANY = 10**7  # tokens, so that arithmetic is all that counts
FP4 = {"fp8_flops": "600 TFLOP/s", "fp8_efficiency": 1, "fp4_flops": "2400 TFLOP/s", "fp4_efficiency": 0.5}


def weights(params, bits=16, group="attention", **more):
    return [{"group": group, "params": params, "bits": bits, **more}]


def moe(**mixer):
    return {"mixer": {"kind": "full", **mixer}, "feed_forward": {"kind": "moe"}}


def one_kind(**mixer):
    return {"kinds": {"e": moe(**mixer)}, "order": "e"}


def test_a_moe_layer_takes_in_the_layers_before_it_and_the_last_ones_go_with_the_head():
    dense = {"feed_forward": {"kind": "dense", "weights": weights(2 * G, 8, "mlp")}}
    model = {"layers": 3, "kinds": {"e": moe(weights=weights(G // 2)), "d": dense}, "order": "d d e e e d"}
    table = costs(model=model | {"head_params": 4 * G, "embedding_params": 4 * G})
    assert parts(table)[[*table.part_of, ONCE]] == approx([5e-3, 1e-3, 1e-3, 10e-3], rel=1e-4)
    assert len(table.parts) == SHARED + 2


def test_each_group_of_tensors_goes_at_the_rate_of_its_own_bits_and_is_cut_only_as_far_as_it_can_be():
    model = one_kind(weights=weights(3 * G) + weights(3 * G, 8, parts=2) + weights(G, group="vectors", parts=1))
    assert parts(costs(FP4, model))[SHARED] == approx(11e-3, rel=1e-4)
    assert parts(costs(FP4, model), MANY)[SHARED] == approx(MANY * (20e-6 + 10e-6))
    assert parts(costs(FP4, model, gpus=4, attention=4), MANY)[SHARED] == approx(MANY * (5e-6 + 5e-6))


@pytest.mark.parametrize(("requests", "ms"), [(1, 3), (400, 5)])
def test_the_head_runs_once_for_each_request_however_long_its_prompt(requests, ms):
    table = costs(model={"head_params": 3 * G, "shared_params": 3 * G}, gpus=2, attention=2)
    assert parts(table, 5000, requests)[ONCE] == approx(ms / 1e3, rel=1e-4)


def test_a_state_is_read_and_written_for_each_request_and_updated_for_each_token():
    model = one_kind(state={"bytes": 10**6, "flops": 3 * G, "parts": 2})
    table = costs(model=model, engine={"attention_speed": 0.5}, gpus=4, attention=4)
    assert parts(table, tokens=100, requests=7)[SHARED] == approx(7 * 2e-6 + 100 * 10e-6)


def test_decode_meets_the_knee_of_its_absorbed_flops_and_a_prompt_pays_the_plain_ones():
    term = {"values": 1500, "flops": 600_000, "absorbed_flops": 2_400_000}
    table = costs(model=one_kind(attention=[term]), gpus=2, attention=2)
    assert parts(table, entries=1000, pairs=1000)[SHARED] == approx(5e-6)
    assert parts(table, pairs=1000)[SHARED] == approx(1e-6)


def test_each_layer_reads_as_far_as_its_own_attention_reaches():
    terms = {"full": {}, "window": {"keeps": 10, "reads": 10}, "packed": {"stride": 4}, "lent": {"keeps": 0}}
    kinds = {name: moe(attention=[{"values": 500_000} | term]) for name, term in terms.items()}
    gpu = {"memory": "9 GB", "bandwidth": "1 GB/s", "bandwidth_efficiency": 1, "flops": "1 TFLOP/s"}
    sections = {"hardware": {"gpu": gpu}, "costs": None, "budget": {}, "engine": "ideal"}
    model = {"layers": 4, "experts": 4, "top_k": 1, "expert_size": "1 MB", "kinds": kinds, "order": " ".join(kinds)}
    workload = {"prompt_tokens": 99, "output_tokens": 2, "prefilled": True}
    row = figures(np.zeros((1, 4, 1), int), model=model, workload=workload, **sections)
    assert row["t_shared_s"] == approx((100 + 10 + 25 + 100) * 1e-3)


def test_each_operation_moves_a_tokens_activations():
    assert parts(costs(model={"hidden": 500_000, "operations": 5}), 10, 10)[SHARED] == approx(5 * 10 * 1e-6)


@pytest.mark.parametrize(("count", "ms"), [(1, 3), (400, 5)])
def test_a_forecast_is_two_launches_and_a_product_of_twenty_gates_on_every_gpu(count, ms):
    table = costs(model={"hidden": 7500, "experts": 10_000}, gpus=2, attention=2)
    assert parts(table, count)[FORECAST] == approx(ms / 1e3 + 2 * 2e-6, rel=1e-5)


def test_routing_is_a_launch_and_sorting_is_two_and_a_sum_at_the_experts_own_width():
    table = costs(model={"hidden": 10**6, "expert_hidden": 500_000, "top_k": 3}, gpus=2, attention=2)
    assert parts(table, 10)[[ROUTER, DISPATCH]] == approx([2e-6, 4e-6 + 10 * 3 * 1e-6 / 2])


@pytest.mark.parametrize(("matrices", "latent"), [(3, 0), (2, 0), (2, 100)])
def test_an_expert_moves_its_input_and_an_inner_vector_for_each_matrix(matrices, latent):
    width = latent or 400
    model = {"hidden": 400, "expert_hidden": latent, "expert_params": matrices * width * 1000}
    table = costs({"flops": "1e9 TFLOP/s", "activation_speed": 0.5}, model)
    assert expert_ms(table, 2) - expert_ms(table, 1) == approx(1e3 * 2 * 2 * (width + matrices * 1000) / 0.5e12)


def test_latent_experts_send_their_own_width_between_gpus():
    hardware = {"gpus": 2, "nvlink": {"bandwidth": "1 GB/s"}}
    model = {"layers": 1, "experts": 4, "top_k": 1, "expert_size": "1 MB", "hidden": 4000, "expert_hidden": 1000}
    row = figures([tokens(2), tokens(0)], model=model, hardware=hardware, workload={"concurrency": 2})
    assert row["comm_bytes"] == 2 * 2 * 2000


def test_experts_of_different_sizes_take_their_own_times_on_the_gpu_and_the_cpu():
    host = {"bandwidth": "100 GB/s", "flops": "1 TFLOP/s", "launch": "7 us"}
    table = costs({"host": host}, {"expert_size": ["4 GB", "2 GB"], "expert_params": 0}, gpus=2, experts=2)
    assert table.expert(np.ones((2, 2, 1), int))[:, 0, 0] == approx([2e-3, 1e-3], rel=1e-4)
    first, second = table.cpu[table.row_of]
    assert [cpu_seconds(first, 1), cpu_seconds(second, 1), cpu_seconds(second, 100)] == approx([0.02, 0.01, 0.15])
    assert table.cpu_launch == approx(7e-6)


@pytest.mark.parametrize(
    ("gpu", "model", "engine", "microseconds", "launches"),
    [
        (FP4, {"bits": 16}, {}, 10, 3),
        (FP4, {"bits": 16}, {"math_speed": 0.5}, 20, 3),
        (FP4, {"bits": 8}, {}, 5, 5),
        (FP4, {"bits": 4.5}, {}, 2.5, 5),
        (FP4, {"expert_bits": 4.25}, {}, 2.5, 5),
        (FP4, {"bits": 4.125}, {}, 20, 3),
        (FP4, {"bits": 4.5, "integer_weights": True}, {}, 20, 3),
        (FP4, {"bits": 4.5}, {"preset": "llama.cpp", "math_speed": 1, "read_speed": 1}, 20, 3),
        ({}, {"bits": 4.5}, {}, 20, 3),
        ({}, {"bits": 8}, {}, 10, 3),
    ],
)
def test_fp4_is_native_only_if_the_gpu_the_format_and_the_engine_allow(gpu, model, engine, microseconds, launches):
    table = costs(gpu | {"narrow_math": 0.5}, model, engine)
    assert (expert_ms(table, MANY) * 1e3 / MANY, table.launch[0]) == approx((microseconds, launches * 2e-6))


@pytest.mark.parametrize("gpu", ["b200-sxm", "b300-sxm", "rtx-pro-6000", "rtx-5090", "rtx-5080", "rtx-5070-ti"])
@pytest.mark.parametrize("prompt", [64, 8192])
def test_on_blackwell_a_prompt_is_faster_in_fp4_than_in_fp8(gpu, prompt):
    ids = (np.arange(64 * 2 * 8).reshape(2, 64, 8) % 128).swapaxes(0, 1)

    def ttft(bits):
        model = {"preset": "qwen3-235b-a22b", "layers": 2, "bits": bits}
        workload = {"prompt_tokens": prompt, "output_tokens": 1, "max_batch_tokens": prompt}
        return figures(ids, model=model, hardware={"gpu": gpu}, costs=None, budget={}, workload=workload)["total_s"]

    assert ttft(4.5) < 0.95 * ttft(8)
