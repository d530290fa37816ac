import json

import pytest

from moesim.errors import InputError
from moesim.system.model import Model, load_model
from moesim.system.readers.families import read_config
from moesim.system.spec import presets

CONFIG = presets("models")["deepseek-v2-lite"]["config"]
NVFP4 = {"num_bits": 4, "type": "float", "group_size": 16}
FP8 = {"num_bits": 8, "type": "float"}


def quantised(formats, **changes):
    return Model.model_validate(read_config(CONFIG | {"quantization_config": formats} | changes))


def bits(model, layer=1):
    """Of the experts, attention, the shared expert, the router and the head."""
    groups = ("attention", "shared", "router")
    own = [{each.bits for each in model.stack[layer].weights if each.group == group} for group in groups]
    return model.bits_of_experts, *(each.pop() if len(each) == 1 else each for each in own), model.head.bits


def groups(*schemes, **more):
    listed = {f"group_{n}": {"targets": targets, "weights": weights} for n, (targets, weights) in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": listed} | more


@pytest.mark.parametrize(
    ("formats", "expected"),
    [
        ({"quant_method": "fp8"}, (8, 8, 8, 16, 16)),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "o_proj"]}, (8, {8, 16}, 8, 16, 16)),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, (4.25, 8, 8, 16, 16)),
        ({"quant_method": "mxfp4"}, (4.25, 16, 16, 16, 16)),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, (4.625, 4.625, 4.625, 16, 16)),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1, "dynamic": {"-:.*attn.*": {}}}, (4, 16, 4, 16, 16)),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, (4.5, 4.5, 4.5, 16, 16)),
        ({"bits": 4, "group_size": 64, "lm_head": {"bits": 8}}, (4.5, 4.5, 4.5, 16, 8.5)),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1.self_attn*"]}, (4.5, 16, 4.5, 16, 16)),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.10.self_attn*"]}, (4.5, 4.5, 4.5, 16, 16)),
        ({"quant_algo": "NVFP4", "exclude_modules": ["mtp.layers.1*", "*.shared_expert.*"]}, (4.5, 4.5, 16, 16, 16)),
        (groups((["Linear"], NVFP4), ignore=["lm_head", "re:.*shared_experts.*"]), (4.5, 4.5, 16, 16, 16)),
        (groups((["Linear"], NVFP4), (["re:.*self_attn.*"], FP8)), (4.5, 8, 4.5, 16, 4.5)),
        (groups((["re:.*\\.experts\\.\\d+\\..*"], NVFP4)), (4.5, 16, 16, 16, 16)),
    ],
)
def test_each_group_of_tensors_has_its_own_bits(formats, expected):
    assert bits(quantised(formats)) == expected


def test_a_layer_that_is_left_out_has_larger_experts():
    model = quantised({"quant_method": "fp8", "ignored_layers": ["model.layers.26"]})
    assert model.expert_bytes.tolist() == [8_650_752] * 25 + [2 * 8_650_752]


def test_only_fp4_counts_as_native():
    integers = {"num_bits": 4, "type": "int", "group_size": 32}
    assert [quantised(groups((["Linear"], each))).integer_weights for each in (NVFP4, integers)] == [False, True]


def test_the_file_beside_the_config_gives_the_weights_and_the_caches_format(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    formats = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(formats))
    for name in (tmp_path, tmp_path / "config.json"):
        assert (load_model(name).bits_of_experts, load_model(name).kv_size) == (4.5, 27 * 576)


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("nvidia--DeepSeek-V4-Flash-NVFP4", (4.5, {8, 16}, 8, 16, 16)),
        ("nvidia--DeepSeek-V3.1-NVFP4", (4.5, {4.5, 16}, 4.5, 16, 16)),
        ("nvidia--MiniMax-M3-NVFP4", (4.5, 8.25, 8.25, 16, 16)),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4", (4.5, 8, 4.5, 16, 4.5)),
        ("moonshotai--Kimi-K3", (4.25, 16, 16, 16, 16)),
    ],
)
def test_real_checkpoints_mix_formats(shared_data, folder, expected):
    assert bits(load_model(shared_data / "configs" / folder), 3) == expected


def test_gemmas_experts_are_not_part_of_the_dense_block_beside_them(shared_data):
    config = json.loads((shared_data / "configs" / "google--gemma-4-26B-A4B" / "config.json").read_text())
    formats = {"quant_algo": "NVFP4", "ignore": [f"model.language_model.layers.{n}.mlp*" for n in range(30)]}
    model = Model.model_validate(read_config(config | {"quantization_config": formats}))
    dense = {each.bits for each in model.weights if each.group == "mlp"}
    assert (model.bits_of_experts, dense) == (4.5, {16})


@pytest.mark.parametrize(
    ("formats", "field"),
    [
        ({"quant_method": "aqlm"}, "quant_method"),
        ({"quant_method": "fp8", "routed_format": "int4"}, "routed_format"),
        ({"quant_algo": "TERNARY"}, "quant_algo"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "expert_dtype"),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.3.mlp.experts.7"]}, "layers.3.mlp.experts"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "quantization_config"),
        (groups((["Linear"], FP8), sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
    ],
)
def test_an_unknown_format_is_refused_by_name(formats, field):
    with pytest.raises(InputError, match=f"{field}`"):
        quantised(formats)
