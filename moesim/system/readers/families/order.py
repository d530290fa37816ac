"""Which mixer and which feed-forward part each layer has, in the many ways that configs say it."""

from typing import Any

from moesim.errors import InputError
from moesim.system.readers.families.config import Config

MAX_DEPTH = 1024
_MIXERS = {
    "full": ("full_attention", "attention", "hybrid", "*"),
    "sliding": ("sliding_attention", "chunked_attention", "hybrid_sliding"),
    "sparse": ("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse"),
    "linear": ("linear_attention", "mamba", "conv", "M"),
    "compressed_sparse_attention": ("compressed_sparse_attention", 4),
    "heavily_compressed_attention": ("heavily_compressed_attention", 128),
    "moe": ("moe", "E"),
    "dense": ("mlp", "-"),
}
_FEED_FORWARD = {"moe": ("sparse", "moe", "hash_moe", 1), "dense": ("dense", 0)}


def layer_kinds(config: Config) -> list[tuple[str, str]]:
    """A mixer and a feed-forward part for each layer."""
    if config.get("one_part"):
        kinds = _named(config, "layer_types", _checked(len(config.listed("layer_types"))), _MIXERS) or []
        return [("none", kind) if kind in _FEED_FORWARD else (kind, "none") for kind in kinds]
    depth = _checked(config.whole("num_layers") or config.size("num_hidden_layers"))
    mixers = _mixers(config, depth)
    if _FEED_FORWARD.keys() & set(mixers):
        raise config.refusal("layer_types")
    if config.get("attention") == "sparse":
        mixers = ["sparse" if kind == "full" else kind for kind in mixers]
    return list(zip(mixers, _feed_forward(config, depth), strict=True))


def window(config: Config) -> int:
    if config.get("use_sliding_window") is False:
        return 0
    return config.whole("sliding_window") or config.whole("sliding_window_size") or config.whole("attention_chunk_size")


def has_indexer(config: Config, index: int) -> bool:
    """A sparse layer without one reuses an earlier layer's choice of tokens."""
    if listed := _named(config, "indexer_types", index + 1, {"full": ("full", "F"), "shared": ("shared", "S")}):
        return listed[index] == "full"
    return max(index - config.whole("index_skip_topk_offset") + 1, 0) % config.whole("index_topk_freq", 1) == 0


def _checked(depth: int) -> int:
    if depth > MAX_DEPTH:
        raise InputError(f"it has {depth:,} layers (`num_hidden_layers`); the limit is {MAX_DEPTH:,}.")
    return depth


def _named(config: Config, field: str, depth: int, spellings: dict[str, Any]) -> list[str] | None:
    kinds = {spelling: kind for kind, known in spellings.items() for spelling in known}
    if (listed := config.each_layer(field, depth)) is None:
        return None
    if unknown := [each for each in listed if each not in kinds]:
        raise InputError(f"moesim cannot size a layer whose entry in `{field}` is {unknown[0]!r:.60}.")
    return [kinds[each] for each in listed]


def _mixers(config: Config, depth: int) -> list[str]:
    if listed := _named(config, "layer_types", depth, _MIXERS):
        return listed
    if config.get("attention") == "compressed":
        if listed := _named(config, "compress_ratios", depth, _MIXERS | {"sliding": (0,)}):
            return listed
        raise config.refusal("layer_types")
    local = config.get("local") or "sliding"
    if local == "full" or (local in ("sliding", "listed") and not window(config)):
        return ["full"] * depth
    return [local if flag else "full" for flag in _local_layers(config, depth, local)]


def _local_layers(config: Config, depth: int, local: str) -> list[bool]:
    """Whether each layer has the family's cheaper mixer."""
    layers = range(depth)
    if flags := config.each_layer("local_layers", depth) or config.each_layer("no_rope_layers", depth):
        return [bool(flag) for flag in flags]
    if numbers := config.get("kda_layers"):
        return [index + 1 in numbers for index in layers]
    if period := config.whole("attn_layer_period"):
        return [index % period != config.whole("attn_layer_offset") for index in layers]
    if period := config.whole("full_attention_interval"):
        return [(index + 1) % period != 0 for index in layers]
    if config.get("local"):
        raise config.refusal("layer_types")
    return [index >= config.whole("max_window_layers") for index in layers]


def _feed_forward(config: Config, depth: int) -> list[str]:
    if listed := _named(config, "mlp_layer_types", depth, _FEED_FORWARD):
        return listed
    if isinstance(config.get("moe_layer_freq"), list):
        return _named(config, "moe_layer_freq", depth, _FEED_FORWARD) or []
    return ["moe" if _routes(config, index) else "dense" for index in range(depth)]


def _routes(config: Config, index: int) -> bool:
    if (listed := config.get("moe_layers")) is not None:
        return index in (map(int, listed.split(",")) if isinstance(listed, str) else listed)
    last = config.get("moe_layer_end_index")
    return (
        index >= config.whole("first_k_dense_replace")
        and (last in (None, -1) or index <= last)
        and index % config.whole("moe_layer_freq", 1) == 0
        and index % config.whole("expert_layer_period", 1) == config.whole("expert_layer_offset")
        and (index + 1) % config.whole("decoder_sparse_step", 1) == 0
        and index not in config.listed("mlp_only_layers")
    )
