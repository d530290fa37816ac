import numpy as np
import pytest
from pytest import approx

from moesim.system.cost_table import ONCE, SHARED
from moesim.system.costs import Engine
from moesim.system.deployment import Parallel
from moesim.system.hardware import Gpu, Hardware
from moesim.system.model import Model
from moesim.system.system import System

# An expert of 1.5 G weights takes 3 ms to read, and 10 µs of arithmetic for each token.
GPU = {
    "memory": "100 GB",
    "bandwidth": "1 TB/s",
    "flops": "300 TFLOP/s",
    "bandwidth_efficiency": 1,
    "flops_efficiency": 1,
    "launch": "2 us",
}
MODEL = {"layers": 2, "experts": 4, "top_k": 1, "expert_params": 1_500_000_000}


def costs(gpu=None, model=None, engine=None, gpus=1, **parallel):
    hardware = Hardware.model_validate({"gpu": GPU | (gpu or {}), "gpus": gpus, "nvlink": "nvlink4"})
    model, engine = Model.model_validate(MODEL | (model or {})), Engine.model_validate(engine or {})
    return System(model, hardware, engine=engine, parallel=Parallel(**parallel)).costs


def expert_ms(costs, tokens):
    return 1e3 * costs.expert(np.full((1, 1, 1), tokens), slice(1))[0, 0, 0]


def parts(costs, tokens=1, requests=1, entries=0, pairs=0):
    """The seconds of each part on the first GPU, with the same counts for every reach."""
    attention = np.multiply.outer([entries, pairs], np.ones(len(costs.reaches)))
    return costs.step(tokens, requests, *attention)[:, 0]


@pytest.mark.parametrize(("tokens", "ms"), [(0, 0), (1, 3), (400, 5), (100_000, 1000)])
def test_an_expert_goes_from_its_reading_time_to_its_arithmetic_by_a_rounded_knee(tokens, ms):
    assert expert_ms(costs(), tokens) == approx(ms, rel=1e-4)


def test_tokens_are_padded_to_a_tile_unless_they_are_few():
    tiled = costs({"tile": 400})
    assert expert_ms(tiled, 51) == expert_ms(tiled, 400) == approx(5)
    assert expert_ms(tiled, 1) == expert_ms(tiled, 50) == approx(10**0.5)


def test_slicing_an_expert_halves_its_weights_and_not_the_tokens_that_it_reads():
    sliced = costs(model={"activation_size": "1 MB"}, gpus=2, experts=2)
    assert expert_ms(sliced, 400) == approx(2.5 + 400 * 2e-3)


def test_fp8_weights_use_the_fp8_rate_only_on_a_gpu_that_has_one():
    fast = {"fp8_flops": "1200 TFLOP/s", "fp8_efficiency": 0.5}
    assert expert_ms(costs(fast, {"bits": 8}), 100_000) == approx(500, rel=1e-4)
    assert expert_ms(costs(None, {"bits": 8}), 100_000) == approx(1000, rel=1e-4)


def test_narrow_weights_are_read_at_their_own_speed():
    assert expert_ms(costs({"narrow_read": 0.5}, {"bits": 4}), 1) == approx(1.5, rel=1e-3)


def test_an_engine_pays_for_launches_and_for_issuing_them():
    engine = costs(engine={"step": "1 ms", "kernels": 2, "eager": "10 us"}, model={"operations": 5})
    assert parts(engine, tokens=4, requests=4)[[SHARED, ONCE]] == approx((5 * 2 * 2e-6, 1e-3))
    assert engine.issue == approx(2 * (5 + 6) * 10e-6)  # two layers, each with the six kernels of its experts
    assert not parts(engine, tokens=0, requests=0).any()


def test_tensor_parallelism_cannot_cut_the_kv_cache_finer_than_its_heads():
    split = costs(model={"kv_size": "2 MB", "kv_heads": 2}, gpus=8, attention=8)
    assert parts(split, entries=1000)[SHARED] == approx(0.5e-3)


def test_a_presets_dense_products_do_not_share_its_experts_efficiency():
    gpu = Gpu.model_validate(GPU | {"flops_efficiency": 0.25, "dense_efficiency": 0.5})
    assert (gpu.rates(16, dense=False)[1], gpu.rates(16, dense=True)[1]) == approx((75e12, 150e12))
