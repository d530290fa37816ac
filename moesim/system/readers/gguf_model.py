"""From a GGUF header to a model's layers. Names and layouts are llama.cpp's (`src/llama-hparams.cpp`)."""

import re
from collections import defaultdict
from math import inf
from typing import Any

from moesim.errors import InputError
from moesim.system.layers import FeedForward, Group, Mixer
from moesim.system.readers import mixers
from moesim.system.readers.families.config import families
from moesim.system.readers.families.order import MAX_DEPTH
from moesim.system.readers.gguf_header import Stored
from moesim.system.readers.tensors import DENSE, LayerOutline, Outline, Tensor

_GROUPS: dict[str, Group] = {  # the first that matches
    r"ffn_(gate|up|down|gate_up)(_exps|\.\d+)\.": "expert",
    r"ffn_gate_inp.*weight": "router",
    r".*(norm|bias|scale|sinks|conv1d|\.conv\.)|ssm_[ad]$|exp_probs_b|rope_": "vectors",
    r".*_shexp": "shared",
    r"ffn_": "mlp",
    r"ssm_|shortconv": "state",
    r"(per_layer_)?token_embd": "embedding",
    r"output\.": "head",
    r"": "attention",
}
_UNSPLIT = re.compile(r"attn_q_a|attn_kv_a|indexer|ffn_latent")
# Where the header has a window and no pattern: each layer of this many attends to everything. 1 is no window at all.
_FULL_EVERY = {"gpt-oss": 2, "llama4": 4, "afmoe": 4, "exaone-moe": 4, "smallthinker": 4, "llama": 1, "phimoe": 1}
_LLAMA4_CHUNK = 8192
# An architecture is a `model_type` but for punctuation, except for these. Two also run a family that a tensor tells.
_FAMILIES = {
    **{"llama": "mixtral", "deepseek2": "deepseek_v2", "deepseek32": "deepseek_v32", "deepseek4": "deepseek_v4"},
    **{"glm-dsa": "glm_moe_dsa", "nemotron_h_moe": "nemotron_h", "granitehybrid": "granitemoehybrid"},
    **{"hunyuan-moe": "hunyuan_v1_moe", "bailingmoe2": "bailing_moe", "mimo2": "mimo_v2_flash", "step35": "step3p5"},
}
_OTHER_FAMILY = {"deepseek2": ("exp_probs_b", "deepseek_v3"), "granitemoe": ("_shexp", "granitemoeshared")}
_UNDERSTOOD = re.compile(
    r"attention\.(head_count(_kv)?|(key|value)_length(_mla|_swa)?|(q|kv)_lora_rank|sliding_window(_pattern)?|causal"
    r"|indexer\.(head_count|key_length|top_k)|.*(epsilon|scale|bias|clamp_kqv|temperature_length))"
)
_MEND = "Give the model's config.json, and set `bits`."


class _Metadata:
    """The architecture's own keys."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.architecture = str(metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self.values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}

    def get(self, key: str, layer: int = 0, default: int | None = None) -> int:
        """A number, which may be listed for each layer. With no default it must be there, and not be zero."""
        value = self.values.get(key)
        value = (value[layer] if layer < len(value) else None) if isinstance(value, list) else value
        if isinstance(value, int) and value > 0:
            return value
        if value or default is None:
            raise InputError(f"its header has no usable `{self.architecture}.{key}`. {_MEND}")
        return default


def read_gguf(metadata: dict[str, Any], sizes: dict[str, Stored]) -> dict[str, Any]:
    """The fields of a Model, from a header. Draft layers, which a plain run does not load, count as skipped."""
    header = _Metadata(metadata)
    if (experts := header.get("expert_count", default=0)) < 2:
        raise InputError(DENSE)
    for key, value in header.values.items():
        if value and (key == "experts_per_group" or (key.startswith("attention.") and not _UNDERSTOOD.fullmatch(key))):
            raise InputError(f"moesim does not know what `{header.architecture}.{key}` does to its size. {_MEND}")
    if (depth := header.get("block_count") - header.get("nextn_predict_layers", default=0)) > MAX_DEPTH:
        raise InputError(f"it has {depth:,} layers; the limit is {MAX_DEPTH:,}.")
    layers, skipped = defaultdict[int | None, list[Tensor]](list), 0
    for name, (params, size, _) in sizes.items():
        block = re.match(r"blk\.(\d+)\.(.*)", name)
        index, name = (int(block[1]), block[2]) if block else (None, name)
        if index is not None and index >= depth:
            skipped += size
        elif params:
            group = next(group for pattern, group in _GROUPS.items() if re.match(pattern, name))
            parts = 1 if group in ("router", "vectors") or _UNSPLIT.match(name) else inf
            layers[index].append(
                Tensor(name, group, params / experts if group == "expert" else params, parts, 8 * size / params)
            )
    outer = layers[None]
    if not any(each.group == "head" for each in outer):
        outer = [each._replace(group="head") if each.name.startswith("token_embd.") else each for each in outer]
    gated = any(re.search(r"ffn_gate(_up)?(_exps|\.\d)", name) for name in sizes)
    fields = {
        "experts": experts,
        "top_k": header.get("expert_used_count"),
        "groups": header.get("expert_group_count", default=1),
        "top_groups": header.get("expert_group_used_count", default=1),
        "hidden": header.get("embedding_length"),
        "expert_matrices": 3 if gated else 2,
        "expert_hidden": header.get("moe_latent_size", default=0),
        "integer_weights": not any("FP4" in each.format for each in sizes.values()),
        "skipped_size": f"{skipped} B",
        "family": _family(header.architecture, " ".join(sizes)),
    }
    return Outline(fields, [_layer(header, index, layers[index]) for index in range(depth)], outer).assemble()


def _family(architecture: str, names: str) -> str:
    """The `model_type` of the config that the file was made from, if that is known."""
    mark, other = _OTHER_FAMILY.get(architecture, ("", ""))
    if mark and mark in names:
        return other
    alike = (name for name in families() if name.replace("_", "") == re.sub("[-_]", "", architecture))
    return _FAMILIES.get(architecture) or next(alike, "")


def _layer(header: _Metadata, index: int, tensors: list[Tensor]) -> LayerOutline:
    if not tensors:
        raise InputError(f"it has no tensor of layer {index}, though `block_count` counts that layer. {_MEND}")
    groups, names = {each.group for each in tensors}, " ".join(each.name for each in tensors)
    block = mixers.MOE_BLOCK if "expert" in groups else mixers.DENSE_BLOCK if "mlp" in groups else FeedForward()
    if "state" in groups:
        tensors = [each._replace(group="state") if each.group == "attention" else each for each in tensors]
        return LayerOutline(_recurrent(header, index, names), block, tensors)
    return LayerOutline(_attention(header, index, names) if "attention" in groups else Mixer(), block, tensors)


def _recurrent(header: _Metadata, index: int, names: str) -> Mixer:
    """llama.cpp keeps all of the state in float32."""
    if "shortconv" in names:
        hidden = header.get("embedding_length")
        return mixers.recurrent("convolution", 0, 32, hidden * (header.get("shortconv.l_cache") - 1), hidden, 32)
    kept = header.get("ssm.conv_kernel") - 1
    if width := header.get("kda.head_dim", default=0):
        heads = header.get("attention.head_count", index)
        return mixers.recurrent("linear", heads * width * width, 32, 3 * kept * heads * width, heads, 32)
    inner, state = header.get("ssm.inner_size"), header.get("ssm.state_size")
    channels = inner + 2 * header.get("ssm.group_count", default=0) * state
    delta = "ssm_ba" in names or "ssm_beta" in names
    heads = header.get("ssm.time_step_rank", default=inner)
    return mixers.recurrent("linear" if delta else "state-space", inner * state, 32, kept * channels, heads, 32)


def _attention(header: _Metadata, index: int, names: str) -> Mixer:
    def get(key: str, default: int | None = None) -> int:
        return header.get(f"attention.{key}", index, default)

    heads, window = get("head_count"), _window(header, index)
    key = get("key_length", header.get("embedding_length") // heads)
    value = get("value_length", key)
    if "attn_kv_a_mqa" in names and "attn_k_b" in names:  # an older file has no attn_k_b, and caches every head
        rope = header.get("rope.dimension_count", default=0)
        mixer = mixers.latent(heads, get("kv_lora_rank"), rope, get("key_length_mla") - rope, get("value_length_mla"))
    else:
        if window < inf:
            key, value = get("key_length_swa", key), get("value_length_swa", value)
        mixer = mixers.grouped(heads, get("head_count_kv", heads), key, value, window)
    if not (top_k := get("indexer.top_k", 0)):
        return mixer
    scorer = mixers.indexer(get("indexer.head_count"), get("indexer.key_length"), bits=0)
    return mixers.sparse(mixer, top_k, scorer if "indexer" in names else None)


def _window(header: _Metadata, index: int) -> float:
    window = header.values.get("attention.sliding_window", _LLAMA4_CHUNK * (header.architecture == "llama4"))
    if not window:
        return inf
    if isinstance(header.values.get("attention.sliding_window_pattern"), list):
        return window if header.get("attention.sliding_window_pattern", index, 0) else inf
    every = header.get("attention.sliding_window_pattern", default=_FULL_EVERY.get(header.architecture))
    full_first = header.architecture == "smallthinker"
    return window if (index + (not full_first)) % every else inf
