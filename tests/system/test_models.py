import json

import numpy as np
import pandas as pd
import pytest

from moesim.errors import InputError
from moesim.system.model import Model, changed, load_model
from moesim.system.spec import presets
from moesim.trace import Trace, save_trace

KNOWN = [
    ("mixtral-8x7b", "Mixtral-8x7B-v0.1", 32, 176_160_768, 46.7),
    ("qwen3-30b-a3b", "Qwen3-30B-A3B", 48, 4_718_592, 30.5),
    ("deepseek-v2-lite", "DeepSeek-V2-Lite", 26, 8_650_752, 15.7),
    ("deepseek-v3", "DeepSeek-V3", 58, 44_040_192, 671.0),
    ("gpt-oss-120b", "gpt-oss-120b", 36, 24_883_200, 116.8),
    ("llama-4-maverick", "Llama-4-Maverick-17B-128E-Instruct", 24, 125_829_120, 400.7),
]


@pytest.mark.parametrize(("preset", "file", "layers", "expert_params", "billions"), KNOWN)
def test_presets_have_their_published_sizes(cli, preset, file, layers, expert_params, billions):
    shape = json.loads(cli("inspect", preset, "--json").out)
    assert (shape["moe_layers"], shape["expert_params"]) == (layers, expert_params)
    assert round(shape["total_params"] / 1e9, 1) == billions


@pytest.mark.parametrize(("preset", "file"), [row[:2] for row in KNOWN])
def test_presets_equal_the_real_configs(shared_data, preset, file):
    assert load_model(shared_data / "configs" / f"{file}.json").config | {"name": preset} == load_model(preset).config


def test_a_dense_model_is_refused(cli, tmp_path):
    config = {key: value for key, value in presets("models")["qwen3-30b-a3b"]["config"].items() if "expert" not in key}
    (tmp_path / "config.json").write_text(json.dumps(config))
    outcome = cli("inspect", tmp_path)
    assert (outcome.code, "dense" in outcome.err) == (2, True)


def test_mla_keeps_one_latent_vector_a_layer():
    assert load_model("DeepSeek-V3").kv_size == 70_272


def test_a_quantisation_config_overrides_the_dtype():
    assert round(load_model("gpt-oss-120b").routed_bytes / 2**30, 1) == 56.7
    assert load_model("deepseek-v3").expert_bytes[0] == 44_040_192


def test_a_sliding_window_caps_the_kv_of_its_layers():
    model = load_model("gpt-oss-20b")
    assert (model.held_bytes(np.array([100, 1128])) / model.kv_size).tolist() == [100, (1128 + 128) / 2]


def test_a_model_reads_back_from_its_mapping():
    model = load_model("gpt-oss-20b")
    assert Model.model_validate(model.config).model_dump() == model.model_dump()


def test_bits_are_every_weights_and_expert_bits_only_the_experts(cli):
    def shape(*options):
        return json.loads(cli("inspect", "deepseek-v3", "--json", *options).out)

    every, experts = shape("--bits", 4), shape("--expert-bits", 4)
    assert every["routed_bytes"] + every["shared_bytes"] == every["total_params"] // 2
    assert (experts["routed_bytes"], experts["shared_bytes"]) == (every["routed_bytes"], shape()["shared_bytes"])


@pytest.mark.parametrize(
    ("changes", "attribute", "value"),
    [
        ({"shared_params": 3 * 10**9}, "shared_bytes", 6 * 10**9),
        ({"shared_size": "5 GB"}, "shared_bytes", 5 * 10**9),
        ({"expert_params": 1000}, "routed_bytes", 48 * 512 * 2000),
        ({"expert_size": "1 MB"}, "routed_bytes", 48 * 512 * 10**6),
        ({"kv_size": "1 kB"}, "kv_growth", 1000),
        ({"kv_bits": 8}, "kv_growth", 12 * 1024),
        ({"layers": 8}, "kv_growth", 2 * 2048),
        ({"layers": 96}, "kv_growth", 24 * 2048),
    ],
)
def test_a_figure_that_is_given_replaces_the_one_that_follows_from_the_layers(changes, attribute, value):
    model = load_model("qwen3-next-80b-a3b", **changes)
    assert getattr(model, attribute) == value
    assert model.shared_bytes_each(1) == pytest.approx(model.shared_bytes)
    assert Model.model_validate(model.model_dump(mode="json")).stack == model.stack


def test_tensor_parallelism_does_not_split_what_every_gpu_needs():
    model = load_model("deepseek-v3", bits=8)
    whole = 61 * (7168 * (1536 + 576) + 1536 + 512 + 2 * 7168) + 58 * 256 * 7168 + 7168  # latents, norms and routers
    assert model.shared_bytes_each(8) == whole + (model.shared_bytes - whole) / 8


def test_a_model_stored_as_averages_keeps_its_sizes():
    stored = {"layers": 23, "experts": 32, "top_k": 4, "expert_params": 24883200, "shared_params": 1797488640}
    stored |= {"kv_size": "49152 B", "kv_heads": 8, "window": 128, "window_share": 0.5, "dense_layer_ids": [0]}
    model = Model.model_validate(stored)
    assert (model.shared_bytes, model.moe_layer_ids) == (2 * 1797488640, list(range(1, 24)))
    assert model.held_bytes(1128, 16) == (1128 + 128) / 2 * 49152 / 8
    assert Model.model_validate(changed(stored, {"kv_bits": 8})).kv_growth == 49152 / 4


@pytest.mark.parametrize("order", ["other", "full-moe*x", "full-moe*99999999999", ""])
def test_a_bad_order_of_layers_is_refused(order):
    with pytest.raises(InputError, match=r"`order`|limit"):
        load_model("mixtral-8x7b", order=order)


@pytest.mark.parametrize(
    ("folder", "layers", "experts", "top_k"),
    [("Qwen--Qwen3.5-35B-A3B", 40, 256, 8), ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4", 23, 128, 6)],
)
def test_a_hybrid_model_runs_and_its_resolved_scenario_gives_the_same(
    cli, tmp_path, shared_data, folder, layers, experts, top_k
):
    ids = np.random.default_rng(0).random((2, 8, layers, experts)).argsort()[..., :top_k]
    save_trace(Trace.from_requests(list(ids), experts=experts), tmp_path / "trace.safetensors")
    scenario = {
        "model": str(shared_data / "configs" / folder),
        "trace": "trace.safetensors",
        "hardware": {"gpu": "rtx-4080"},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(scenario))
    for source, out in (("run.yaml", "first"), ("first/scenario.resolved.yaml", "again")):
        assert cli("run", tmp_path / source, "--out", tmp_path / out, "--no-report", "--jobs", 1).code == 0
    first, again = (pd.read_csv(tmp_path / out / "results.csv") for out in ("first", "again"))
    assert first.tpot_mean_ms[0] == again.tpot_mean_ms[0] > 0


@pytest.mark.parametrize("content", ["[]", "{", '{"num_experts": "8"}', '{"num_experts": 8}', "\xff"])
def test_a_file_that_is_no_config_is_refused(tmp_path, content):
    (path := tmp_path / "config.json").write_text(content)
    with pytest.raises(InputError, match=r"config\.json"):
        load_model(path)


@pytest.mark.parametrize("name", ["modle.gguf", "models/config.json", "./absent"])
def test_a_missing_file_is_not_taken_for_a_misspelt_preset(name):
    with pytest.raises(InputError, match="There is no file or folder"):
        load_model(name)


def test_an_impossible_shape_is_refused_in_one_plain_sentence():
    with pytest.raises(InputError, match=r"^mixtral-8x7b: top_k is 9, but a layer has only 8 experts\.$"):
        load_model("mixtral-8x7b", top_k=9)
