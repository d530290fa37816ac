import pytest

from moesim.errors import InputError
from moesim.scenario import load_scenario
from moesim.scenario.own_presets import KINDS
from moesim.system.model import load_model
from moesim.system.spec import presets


@pytest.mark.parametrize("kind", KINDS)
def test_every_preset_is_valid_and_names_its_source(kind):
    assert all(KINDS[kind].model_validate(name).source for name in presets(kind))


@pytest.mark.parametrize(
    ("name", "billions"),
    [("olmoe-1b-7b", 7), ("qwen3-235b-a22b", 235), ("qwen3-next-80b-a3b", 80), ("mixtral-8x22b", 141)],
)
def test_a_model_has_the_size_that_it_is_known_by(name, billions):
    assert round(load_model(name).total_params / 1e9) == billions


def with_own(tmp_path, text, hardware):
    (tmp_path / "own.yaml").write_text(text)
    (tmp_path / "run.yaml").write_text(f"model: olmoe-1b-7b\npresets: own.yaml\nhardware: {hardware}")
    return load_scenario(tmp_path / "run.yaml").runs[0].scenario


def test_own_presets_reach_the_parts_that_a_machine_and_the_defaults_imply(tmp_path):
    text = "links: {nvlink4: {hop: 9 us}}\ngpus: {h100-sxm: {launch: 7 us}}\nengines: {vllm: {step: 2 ms}}"
    scenario = with_own(tmp_path, text, "dgx-h100")
    [gpu] = scenario.hardware.gpu
    assert (scenario.hardware.nvlink.hop, gpu.launch, scenario.engine.step) == pytest.approx((9e-6, 7e-6, 2e-3))
    assert gpu.bandwidth == 3350e9


def test_a_gpu_named_by_its_number_is_pointed_to_its_preset(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'rtx-4090'"):
        with_own(tmp_path, "gpus: {}", "{gpu: 4090}")


def test_own_presets_may_add_a_gpu(tmp_path):
    text = "gpus: {Mine: {memory: 8 GB, bandwidth: 1 TB/s, flops: 9 TFLOP/s}}"
    assert with_own(tmp_path, text, "{gpu: mine}").hardware.gpu[0].flops == 9e12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu: {}", "line 1.*Did you mean 'gpus'"),
        ("gpus:\n  t4:\n    lanch: 1 us", "own.yaml, line 3.*Did you mean 'launch'"),
        ("gpus: {new: {memory: 8 GB}}", "gpus.new.bandwidth: This key is missing"),
        ("gpus: [t4]", "must map names to figures"),
        ("", "not a file of presets"),
    ],
)
def test_a_fault_in_own_presets_is_named_with_its_place(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        with_own(tmp_path, text, "{gpu: t4}")
