"""Every MoE config that transformers ships is read as the model that transformers builds from it, or is refused."""

import csv
import json
import re
from functools import cache
from importlib import import_module

import pytest
import torch
from pytest import approx
from transformers import CONFIG_MAPPING, PreTrainedModel

from moesim.errors import InputError
from moesim.system.model import Model, load_model
from moesim.system.readers.families import read_config
from moesim.system.spec import presets
from tests.tiny_models import _has_experts

MIXTRAL = presets("models")["mixtral-8x7b"]["config"]
# What these defaults need before transformers can build them, or before they have experts.
COMPLETED = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 64, "top_k_experts": 8, "moe_intermediate_size": 512},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
}


@cache
def language_configs():
    """The class of each language model's config, by type. A config that wraps one gives its inner class."""
    kinds = (CONFIG_MAPPING[family] for family in CONFIG_MAPPING if _has_experts(family))
    return {kind.model_type: kind for kind in kinds if not {"text_config", "thinker_config"} & kind.sub_configs.keys()}


def built(config):
    """MoE layers, routed parameters and all others, of the model on the meta device."""
    module = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    classes = [
        kind
        for name, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel) and re.search("(?<!PreTrained)Model$", name)
    ]
    kind = next((kind for kind in classes if re.search("(?<!Talker)TextModel$", kind.__name__)), classes[0])
    with torch.device("meta"):
        sizes = {name: each.numel() for name, each in kind(config).named_parameters()}
    routed = {name: size for name, size in sizes.items() if ".experts." in name and "norm" not in name}
    headed = getattr(config, "tie_word_embeddings", False) is False and config.model_type != "openai_privacy_filter"
    others = sum(sizes.values()) - sum(routed.values()) + headed * config.vocab_size * config.hidden_size
    return len({name.split(".experts.")[0] for name in routed}), sum(routed.values()), others


def read(fields):
    """The same counts, or None for a refusal."""
    try:
        model = Model.model_validate(read_config(json.loads(json.dumps(fields))))
    except InputError:
        return None
    return model.layers, model.total_params - model.shared_params, model.shared_params


def agree(ours, config):
    return ours == approx(built(config), rel=0.002)


@cache
def defaults():
    return {family: kind(**COMPLETED.get(family, {})) for family, kind in language_configs().items()}


def test_no_default_config_is_silently_wrong_and_most_are_read():
    counts = {family: read(config.to_dict()) for family, config in defaults().items()}
    assert [family for family, ours in counts.items() if ours and not agree(ours, defaults()[family])] == []
    assert sum(bool(ours) for family, ours in counts.items() if family not in COMPLETED) >= 60


def resized(config):
    """Each width, rank and count of experts is scaled by a factor of its own, so that no two are equal by chance."""
    fields = {name: value for name, value in config.to_dict().items() if name != "qk_head_dim"}  # a sum of two others
    names = "intermediate_size|ffn_hidden_size|rank$|(v|nope|index|key|value)_head_dim|experts$|vocab_size|latent_size"
    sizes = sorted(name for name, value in fields.items() if type(value) is int and re.search(names, name))
    changes = {name: fields[name] * (2 + index) for index, name in enumerate(sizes) if "top_k" not in name}
    return type(config).from_dict(fields | changes)


def test_other_sizes_of_the_same_families_are_read_rightly_too():
    configs = [resized(config) for config in defaults().values() if read(config.to_dict())]
    counts = [read(config.to_dict()) for config in configs]
    assert [c.model_type for c, ours in zip(configs, counts, strict=True) if ours and not agree(ours, c)] == []
    assert sum(map(bool, counts)) >= 60


def test_real_configs_have_the_sizes_that_transformers_builds(shared_data):
    with (shared_data / "configs" / "sizes.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        model = load_model(shared_data / "configs" / row["model"])
        ours = model.layers, model.total_params - model.shared_params, model.shared_params, model.bits_of_experts
        assert ours == approx([float(value) for value in list(row.values())[1:]], rel=0.001), row["model"]
    assert len(rows) >= 36


@pytest.mark.parametrize(
    ("folder", "billions", "mixers"),
    [  # the totals of the model cards, less any vision tower
        ("moonshotai--Kimi-K3", 2800, {"linear", "latent"}),
        ("MiniMaxAI--MiniMax-M3", 428, {"full", "sparse"}),
        ("nvidia--MiniMax-M3-NVFP4", 428, {"full", "sparse"}),
        ("stepfun-ai--Step-3.7-Flash-FP8", 196, {"full", "sliding"}),
        ("Qwen--Qwen3-VL-235B-A22B-Instruct", 235, {"full"}),
    ],
)
def test_configs_that_transformers_does_not_build_are_read(shared_data, folder, billions, mixers):
    model = load_model(shared_data / "configs" / folder)
    assert model.total_params / 1e9 == approx(billions, rel=0.01)
    assert {layer.mixer.kind for layer in model.stack} == mixers


@pytest.mark.parametrize(
    ("folder", "tokens", "split", "held"),
    [
        # 10 layers keep 2 heads of 256, twice. 30 have 32 matrices of 128 × 128 in float32, and 3 inputs of 8,192.
        ("Qwen--Qwen3.5-35B-A3B", 1000, 1, 1000 * 10 * 2048 + 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)),
        ("Qwen--Qwen3.5-35B-A3B", 1000, 8, 1000 * 10 * 2048 / 2 + 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2) / 8),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4", 10, 1, 10 * 6 * 512 + 23 * (4096 * 128 * 4 + 3 * 6144 * 2)),
        # The latent, and the indexer's key in FP8 with its scale. Every GPU holds them whole.
        ("deepseek-ai--DeepSeek-V3.2", 4096, 8, 4096 * 61 * (576 * 2 + 132)),
        ("zai-org--GLM-5.2", 4096, 1, 4096 * (78 * 576 * 2 + 21 * 132)),
        # 43 windows of 128; 21 layers keep each 4th token and its key, and 20 each 128th.
        ("deepseek-ai--DeepSeek-V4-Flash", 4096, 1, 43 * 128 * 1024 + 21 * 1024 * (1024 + 132) + 20 * 32 * 1024),
        ("google--gemma-4-26B-A4B", 4096, 1, 25 * 1024 * 8 * 512 * 2 + 5 * 4096 * 2 * 1024 * 2),
        ("XiaomiMiMo--MiMo-V2-Flash", 4096, 8, 39 * 128 * 320 * 2 + 9 * 4096 * 320 * 2),
    ],
)
def test_a_request_holds_each_layers_own_cache_and_state(shared_data, folder, tokens, split, held):
    assert load_model(shared_data / "configs" / folder).held_bytes(tokens, split) == held


def test_sparse_attention_keeps_every_token_and_reads_a_few(shared_data):
    main, indexer = load_model(shared_data / "configs" / "deepseek-ai--DeepSeek-V3.2").stack[0].mixer.attention
    assert (main.keeps, main.reads, main.flops) == (float("inf"), 2048, 2 * 128 * (576 + 512))
    assert (indexer.reads, indexer.flops) == (float("inf"), 2 * 64 * 128)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"engram_slots": 1_000_000}, "engram_slots"),
        ({"moe_latent_size": 1024}, "moe_latent_size"),  # other families have it, and Mixtral's code does not
        ({"num_shared_experts": 1}, "num_shared_experts"),
        ({"use_gated_attention": True}, "use_gated_attention"),
        ({"memory": {"width": 64}}, "memory.width"),
        ({"num_experts": 16}, "num_experts"),
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"intermediate_size": [14336, 7168] * 16}, "intermediate_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "novel_moe"}, "model_type"),
        ({"model_type": "gpt_oss", "layer_types": ["retention"] * 32}, "layer_types"),
        ({"model_type": "gpt_oss", "layer_types": ["full_attention"] * 3}, "layer_types"),
        ({"attention_type": "retention"}, "attention_type"),
        ({"kv_compression_factor": 4}, "kv_compression_factor"),
        ({"torch_dtype": "int3"}, "dtype"),
    ],
)
def test_what_may_change_a_size_and_is_not_understood_is_refused_by_name(change, field):
    with pytest.raises(InputError, match=f"`{field}`"):
        read_config(MIXTRAL | change)


def test_fields_that_size_nothing_are_passed_over():
    extra = {"rope_theta": 10**6, "eos_token_id": [2, 7], "vision_config": {"depth": 27}, "num_mtp_modules": 3}
    assert read_config(MIXTRAL | extra | {"engram_slots": 0}) == read_config(MIXTRAL)


def test_another_familys_field_did_nothing_in_a_model_that_transformers_built():
    assert read_config(MIXTRAL | {"moe_intermediate_size": 64}, built=True) == read_config(MIXTRAL)
    with pytest.raises(InputError, match="moe_intermediate_size"):
        read_config(MIXTRAL | {"moe_intermediate_size": 64, "auto_map": {"AutoModel": "own.Model"}}, built=True)


def test_a_model_with_its_own_type_on_a_known_familys_code_is_read():
    own = read_config(MIXTRAL | {"model_type": "own", "architectures": ["MixtralForCausalLM"]})
    assert own == read_config(MIXTRAL) | {"family": "own"}
