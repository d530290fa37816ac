"""The tensors and state of linear attention, state-space and convolution layers, from a config."""

from collections.abc import Callable

from moesim.system.layers import MixerKind
from moesim.system.readers import mixers
from moesim.system.readers.families.attention import Built
from moesim.system.readers.families.config import Config
from moesim.system.readers.quantisation import DTYPE_BITS
from moesim.system.readers.tensors import Tensor


def recurrent(config: Config) -> Built:
    if not (kind := config.get("linear")):
        raise config.refusal("layer_types")
    return _KINDS[kind](config, config.size("hidden_size"))


def _built(config: Config, kind: MixerKind, heads: int, values: int, channels: int, matrices: dict[str, int]) -> Built:
    """`channels` pass through a short convolution. The state is float32 unless the config says otherwise."""
    if not (bits := DTYPE_BITS.get(config.get("state_dtype") or "float32")):
        raise config.refusal("state_dtype")
    kernel = config.size("conv_kernel") if channels else 0
    tensors = [Tensor(name, "state", params) for name, params in matrices.items()]
    tensors.append(Tensor("", "vectors", channels * kernel))
    return mixers.recurrent(kind, values, bits, channels * (kernel - 1), heads), tensors


def _delta(config: Config, hidden: int) -> Built:
    """Gated DeltaNet, as in Qwen3-Next."""
    heads, key = config.size("linear_num_value_heads"), config.size("linear_key_head_dim")
    keys, values = config.size("linear_num_key_heads") * key, heads * config.size("linear_value_head_dim")
    matrices = {
        "linear_attn.in_proj_qkv": hidden * (2 * keys + values),
        "linear_attn.in_proj_z": hidden * values,
        "linear_attn.in_proj_a": hidden * heads,
        "linear_attn.in_proj_b": hidden * heads,
        "linear_attn.out_proj": values * hidden,
    }
    return _built(config, "linear", heads, key * values, 2 * keys + values, matrices)


def _kda(config: Config, hidden: int) -> Built:
    """Kimi Delta Attention. Its decay and its gate go through a low rank, unless the family says otherwise."""
    heads = config.whole("linear_num_heads") or config.size("num_attention_heads")
    width = config.whole("linear_head_dim") or config.size("head_dim")
    full, low = hidden * heads * width, width * (hidden + heads * width)
    matrices = {f"self_attn.{name}_proj": full for name in "qkvo"} | {
        "self_attn.f_proj": full if config.get("full_rank_decay") else low,
        "self_attn.g_proj": full if config.get("full_rank_gate") else low,
        "self_attn.b_proj": hidden * heads,
    }
    return _built(config, "linear", heads, heads * width * width, 3 * heads * width, matrices)


def _lightning(config: Config, hidden: int) -> Built:
    """MiniMax-Text-01."""
    heads = config.size("num_attention_heads")
    width = config.whole("head_dim", hidden // heads)
    full = hidden * heads * width
    matrices = {"self_attn.qkv_proj": 3 * full, "self_attn.output_gate": full, "self_attn.out_proj": full}
    return _built(config, "linear", heads, heads * width * width, 0, matrices)


def _mamba(config: Config, hidden: int) -> Built:
    inner, state = config.size("mamba_expand") * hidden, config.size("mamba_d_state")
    rank = -(-hidden // 16) if config.get("mamba_dt_rank") == "auto" else config.size("mamba_dt_rank")
    matrices = {
        "mamba.in_proj": 2 * hidden * inner,
        "mamba.x_proj": inner * (rank + 2 * state),
        "mamba.dt_proj": rank * inner,
        "mamba.out_proj": inner * hidden,
        "": inner * (state + 3),  # decays, skips and biases
    }
    return _built(config, "state-space", inner, inner * state, inner, matrices)


def _mamba2(config: Config, hidden: int) -> Built:
    heads, state = config.size("mamba_num_heads"), config.size("mamba_d_state")
    inner = config.whole("mamba_expand") * hidden or heads * config.size("mamba_head_dim")
    channels = inner + 2 * config.size("mamba_n_groups") * state
    matrices = {"mamba.in_proj": hidden * (inner + channels + heads), "mamba.out_proj": inner * hidden}
    return _built(config, "state-space", heads, inner * state, channels, matrices | {"": inner + channels})


def _convolution(config: Config, hidden: int) -> Built:
    """LFM2."""
    matrices = {"conv.in_proj": 3 * hidden * hidden, "conv.out_proj": hidden * hidden}
    return _built(config, "convolution", hidden, 0, hidden, matrices)


_KINDS: dict[str, Callable[[Config, int], Built]] = {
    "delta": _delta,
    "kda": _kda,
    "lightning": _lightning,
    "mamba": _mamba,
    "mamba2": _mamba2,
    "convolution": _convolution,
}
