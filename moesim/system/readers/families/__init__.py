"""From a Hugging Face `config.json` to a model's layers: right, or refused with the name of the field."""

from typing import Any

from moesim.errors import InputError
from moesim.system.layers import FeedForward, Group, Mixer
from moesim.system.readers import mixers
from moesim.system.readers.families.attention import attention
from moesim.system.readers.families.config import Config
from moesim.system.readers.families.order import layer_kinds
from moesim.system.readers.families.recurrent import recurrent
from moesim.system.readers.quantisation import Quantisation
from moesim.system.readers.tensors import DENSE, LayerOutline, Outline, Tensor

_BLOCKS = {"expert": "mlp.experts.0", "shared": "mlp.shared_experts", "mlp": "mlp"}
_MALFORMED = (TypeError, AttributeError, ArithmeticError, LookupError, ValueError, RecursionError)


def read_config(config: dict[str, Any], built: bool = False) -> dict[str, Any]:
    """The fields of a Model. The config of a capture has been `built` into one."""
    return outline(config, built=built).assemble()


def outline(
    raw: dict[str, Any], beside: dict[str, Any] | None = None, measured: bool = False, built: bool = False
) -> Outline:
    """`beside` is any `hf_quant_config.json`. If the tensors will be `measured`, their format need not be known."""
    try:
        config = Config(raw)
        if not config.has_experts:
            raise InputError(DENSE)
        config.check((built or measured) and "auto_map" not in raw)
        shapes = _shapes(config)
        formats = Quantisation(config.raw, beside or {})
        shapes.fields |= {"kv_bits": formats.kv_bits, "integer_weights": formats.integers}
        shapes.fields["family"] = str(raw.get("model_type") or "").removesuffix("_text")
        if not measured:
            formats.apply(shapes)
        return shapes
    except InputError:
        raise
    except _MALFORMED as error:
        raise InputError(f"this is not a model's config ({str(error).splitlines()[0]}).") from error


def _shapes(config: Config) -> Outline:
    hidden, experts, top_k = map(config.size, ("hidden_size", "num_experts", "num_experts_per_tok"))
    if idle := config.whole("zero_expert_num"):  # LongCat's router may pick experts that do nothing
        top_k = max(round(top_k * experts / (experts + idle)), 1)
    fields = {
        "experts": experts,
        "top_k": top_k,
        "groups": config.whole("n_group", 1),
        "top_groups": config.whole("topk_group", 1),
        "hidden": hidden,
        "heads": config.whole("num_attention_heads"),
        "draft_layers": config.raw.get("num_nextn_predict_layers") or config.raw.get("mtp_num_hidden_layers") or 0,
        "expert_matrices": config.whole("matrices", 3),
        "expert_hidden": config.whole("moe_latent_size"),
    }
    layers = [
        _layer(config.at(index, mixer == "sliding"), index, mixer, block)
        for index, (mixer, block) in enumerate(layer_kinds(config))
    ]
    vocabulary = config.size("vocab_size") * hidden
    outer = [
        Tensor("embed_tokens", "embedding", 0 if config.get("tie_word_embeddings") else vocabulary),
        Tensor("", "embedding", config.extra("embedding")),
        Tensor("lm_head", "head", 0 if config.get("headless") else vocabulary),
        Tensor("", "vectors", hidden, 1),
        Tensor("", "attention", config.extra("once"), 1),
    ]
    return Outline(fields, layers, outer)


def _layer(config: Config, index: int, mixer_kind: str, block_kind: str) -> LayerOutline:
    mixer, tensors = Mixer(), list[Tensor]()
    if mixer_kind != "none":
        mixer, tensors = recurrent(config) if mixer_kind == "linear" else attention(config, mixer_kind, index)
    block, weights = _feed_forward(config, block_kind)
    copies = config.whole("blocks", 1)  # a LongCat layer has two attentions and two dense blocks around its experts
    operations = copies * mixer.operations + config.whole("more_operations")
    mixer = mixer.model_copy(update={"attention": mixer.attention * copies, "operations": operations})
    norms = copies * sum(kind != "none" for kind in (mixer_kind, block_kind)) * config.size("hidden_size")
    small = [Tensor("", "vectors", norms, 1), Tensor("", "attention", config.extra("layer"), 1)]
    return LayerOutline(mixer, block, [each for each in tensors * copies + weights + small if each.params])


def _feed_forward(config: Config, kind: str) -> tuple[FeedForward, list[Tensor]]:
    hidden = config.size("hidden_size")
    names = ("gate_proj", "up_proj", "down_proj")[-config.whole("matrices", 3) :]

    blocks = _BLOCKS | config.entry.get("names", {})

    def block(group: Group, inputs: int, width: int) -> list[Tensor]:
        return [Tensor(f"{blocks[group]}.{name}", group, inputs * width) for name in names]

    def dense() -> list[Tensor]:
        return block("mlp", hidden, config.whole("dense_intermediate_size") or config.size("intermediate_size"))

    if kind != "moe":
        return (mixers.DENSE_BLOCK, dense()) if kind == "dense" else (FeedForward(), [])
    width = config.whole("moe_intermediate_size") or config.size("intermediate_size")
    shared = config.whole("shared_intermediate_size") or config.whole("n_shared_experts") * width
    choices, latent = config.size("num_experts") + config.whole("zero_expert_num"), config.whole("moe_latent_size")
    beside = config.whole("blocks", 1) if config.get("dense_beside") else 0
    tensors = [
        Tensor("", "router", config.whole("router_hidden_size", hidden) * choices + config.extra("moe"), 1),
        *block("expert", latent or hidden, width),
        *block("shared", hidden, shared),
        *(Tensor(f"mlp.{name}_latent_proj", "mlp", hidden * latent, 1) for name in ("fc1", "fc2")),
        *(dense() * beside if beside else []),
    ]
    operations = mixers.MOE_BLOCK.operations + 2 * bool(latent) + beside * mixers.DENSE_BLOCK.operations
    return FeedForward(kind="moe", operations=operations), tensors
