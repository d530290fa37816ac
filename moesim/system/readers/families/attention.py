"""The tensors and caches of attention, from a config. Tensors have the names that checkpoints give them."""

from math import inf

from moesim.system.layers import Attention, Mixer
from moesim.system.readers import mixers
from moesim.system.readers.families.config import Config
from moesim.system.readers.families.order import has_indexer, window
from moesim.system.readers.tensors import Tensor

Built = tuple[Mixer, list[Tensor]]


def attention(config: Config, kind: str, index: int) -> Built:
    if config.get("attention") == "compressed":
        return _compressed(config, kind)
    if kind not in ("full", "sliding", "sparse"):
        raise config.refusal("layer_types")
    limit = (window(config) or inf) if kind == "sliding" else inf
    mixer, tensors = (_latent if config.get("kv_lora_rank") else _grouped)(config, index, limit)
    if kind == "sparse" and config.get("index_pool_size"):
        mixer = _pooled(config, mixer, index)
    elif kind == "sparse":
        scorer, weights = _indexer(config) if has_indexer(config, index) else (None, [])
        mixer = mixers.sparse(mixer, config.size("index_topk") * config.whole("index_block_size", 1), scorer)
        tensors += weights
    if (sources := config.each_layer("kv_source_layers", index + 1)) and sources[index] != index:
        mixer = mixers.borrowing(mixer)
        tensors = [each for each in tensors if not each.name.endswith((".k_proj", ".v_proj", ".kv_a_proj_with_mqa"))]
    return mixer, [*tensors, Tensor("", "attention", config.extra("attention"))]


def _matrix(name: str, params: int, parts: float = inf) -> Tensor:
    return Tensor(f"self_attn.{name}", "attention", params, parts)


def _output(config: Config, heads: int, value: int) -> list[Tensor]:
    """The projection, and any gate before it: one for each head, or for each value."""
    hidden, gating = config.size("hidden_size"), config.get("gating")
    by_head = config.get("head_gate") or gating in (True, "per-head")
    gates = heads if by_head else heads * value if config.get("output_gate") or gating is not None else 0
    gate = "q_proj" if config.get("linear") == "delta" else "g_proj"  # Qwen's queries and gates are one matrix
    return [_matrix("o_proj", heads * value * hidden), _matrix(gate, gates * hidden)]


def _grouped(config: Config, index: int, limit: float) -> Built:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads, key = config.whole("num_key_value_heads", heads), config.whole("head_dim", hidden // heads)
    value = config.whole("v_head_dim", key)
    own_values = not (config.get("attention_k_eq_v") and limit == inf)  # the cache holds both even so
    tensors = [
        _matrix("q_proj", hidden * heads * key),
        _matrix("k_proj", hidden * kv_heads * key, kv_heads),
        _matrix("v_proj", hidden * kv_heads * value * own_values, kv_heads),
        *_output(config, heads, value),
    ]
    if config.get("attention_bias"):
        tensors.append(Tensor("", "vectors", heads * key + kv_heads * (key + value), 1))
    return mixers.grouped(heads, kv_heads, key, value, limit), tensors


def _latent(config: Config, index: int, limit: float) -> Built:
    hidden, heads, rank = map(config.size, ("hidden_size", "num_attention_heads", "kv_lora_rank"))
    rope, plain, value = config.whole("qk_rope_head_dim"), config.size("qk_nope_head_dim"), config.size("v_head_dim")
    if (rotates := config.each_layer("no_rope_layers", index + 1)) and not rotates[index]:
        rope, plain = 0, plain + rope
    queries, low = heads * (plain + rope), config.whole("q_lora_rank")
    tensors = [
        _matrix("q_a_proj", hidden * low, 1),
        _matrix("q_b_proj", low * queries) if low else _matrix("q_proj", hidden * queries),
        _matrix("kv_a_proj_with_mqa", hidden * (rank + rope), 1),
        _matrix("kv_b_proj", rank * heads * (plain + value)),
        *_output(config, heads, value),
        Tensor("", "vectors", low + rank, 1),
    ]
    return mixers.latent(heads, rank, rope, plain, value, limit), tensors


def _indexer(config: Config, stride: int = 0) -> tuple[Attention, list[Tensor]]:
    hidden, heads, width = map(config.size, ("hidden_size", "index_n_heads", "index_head_dim"))
    bits = mixers.INDEX_BITS if config.get("index_bits") is None else config.get("index_bits")
    weighs_heads = bool(config.get("kv_lora_rank") or stride)
    tensors = [
        _matrix("indexer.wq_b", config.whole("q_lora_rank", hidden) * heads * width, 1),
        _matrix("indexer.wk", hidden * width * (not stride), 1),
        Tensor("", "attention", hidden * heads * weighs_heads + config.extra("indexer"), 1),
    ]
    return mixers.indexer(heads, width, stride or config.whole("index_stride", 1), bits), tensors


def _pooled(config: Config, mixer: Mixer, index: int) -> Mixer:
    """Kolibri scores the first head's own keys, within a pool that some layers pick by the means of blocks of keys."""
    heads, width, stride = map(config.size, ("index_n_heads", "head_dim", "index_stride"))
    read = sum(map(config.whole, ("index_topk", "index_num_local_tokens", "index_num_sink_tokens")))
    scores = Attention(values=width, flops=2 * heads * width, keeps=0, reads=config.size("index_pool_size"))
    blocks = Attention(values=width, flops=2 * heads * width, keeps=0, stride=stride)
    mixer = mixers.sparse(mixer, read, scores)
    return mixer.model_copy(
        update={"attention": mixer.attention + (blocks,) * (index in config.listed("index_layers"))}
    )


def _compressed(config: Config, kind: str) -> Built:
    hidden, heads, width = map(config.size, ("hidden_size", "num_attention_heads", "head_dim"))
    low, out, groups = map(config.size, ("q_lora_rank", "o_lora_rank", "o_groups"))
    stride = 0 if kind == "sliding" else config.size(f"compress_rates.{kind}")
    tensors = [
        _matrix("q_a_proj", hidden * low, 1),
        _matrix("q_b_proj", low * heads * width),
        _matrix("kv_proj", hidden * width, 1),
        _matrix("o_a_proj", heads * width * out, groups),
        _matrix("o_b_proj", groups * out * hidden, groups),
    ]
    pooled, top_k, scorer = width * bool(stride), inf, None
    if kind == "compressed_sparse_attention":  # its pools overlap, so they take twice the width
        scorer, weights = _indexer(config, stride)
        pooled, top_k = 2 * (width + config.size("index_head_dim")), config.size("index_topk")
        tensors += weights
    tensors.append(Tensor("", "attention", pooled * (2 * hidden + stride), 1))  # values, gates and positions
    return mixers.compressed(heads, width, config.size("sliding_window"), stride, top_k, scorer), tensors
