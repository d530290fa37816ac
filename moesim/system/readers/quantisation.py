"""The bits of each tensor, from a config's `quantization_config` and any `hf_quant_config.json` beside it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import translate
from functools import cached_property
from itertools import product
from typing import Any

from moesim.errors import InputError
from moesim.system.readers.tensors import Outline, Tensor

DTYPE_BITS = {"float32": 32, "bfloat16": 16, "float16": 16}
MXFP4, NVFP4, MXFP8 = 4 + 8 / 32, 4 + 8 / 16, 8 + 8 / 32  # an 8-bit scale for each 32 or 16 weights
# By a word in the format's name, the first that matches. Scales for a whole tensor, row or large block are left out.
_FORMATS = {"NVFP4": NVFP4, "MXFP4": MXFP4, "MXFP8": MXFP8, "W4A": 4, "INT4": 4, "FP8": 8, "INT8": 8, "W8A": 8}
_LEFT_OUT = (
    "ignore",
    "exclude_modules",
    "exclude",
    "modules_to_not_convert",
    "ignored_layers",
    "llm_int8_skip_modules",
)
_OF_EXPERTS = ("moe_quant_algo", "expert_dtype", "store_dtype")
_UNSIZED = ("modules_in_block_to_quantize", "modules_to_convert", "layer_quant_config", "layer_type_quant_config")
_PREFIXES = ("", "model.", "backbone.", "language_model.", "language_model.model.", "model.language_model.")
_PREFIX = re.compile(r"^((model|backbone|language_model|thinker|transformer)\.)+")
_OTHER_NAMES = {  # that checkpoints give to a part of a tensor's name
    "self_attn": ("attn", "attention", "mixer", "self_attn.0"),
    "mamba": ("mixer",),
    "mlp": ("block_sparse_moe", "feed_forward", "ffn", "mixer", "moe"),
    "moe": ("",),
    "experts": ("switch_mlp",),
    "0": ("",),  # all experts may be one module
    "shared_experts": ("shared_expert", "share_expert", "shared_mlp"),
    "gate_proj": ("w1", "gate_up_proj"),
    "up_proj": ("w3", "gate_up_proj"),
    "down_proj": ("w2",),
    "in_proj_qkv": ("in_proj_qkvz",),
    "in_proj_z": ("in_proj_qkvz",),
    "in_proj_a": ("in_proj_ba",),
    "in_proj_b": ("in_proj_ba",),
    "indexer": ("",),
    "wq_b": ("index_q_proj",),
    "wk": ("index_k_proj",),
    "lm_head": ("head",),
    "embed_tokens": ("embeddings",),
}
_MEND = "Give the folder that holds its weights, or name the unquantised model and set `bits`."


class Modules:
    """Modules named in full or in part, by a glob, or by a regular expression after `re:`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = list(patterns)
        text = " ".join(self.patterns)
        wild = [each for each in self.patterns if each.startswith("re:") or "*" in each]
        self._plain = {_PREFIX.sub("", each).removesuffix(".weight") for each in self.patterns}
        expressions = [
            each[3:] if each.startswith("re:") else f"{translate(each)}|{translate(f'{each}.*')}" for each in wild
        ]
        self._wild = re.compile("|".join(f"(?:{each})" for each in expressions)) if wild else None
        self._names = {part: [name for name in names if name in text] for part, names in _OTHER_NAMES.items()}

    def __contains__(self, name: str) -> bool:
        layer, rest = re.findall(r"^(layers\.\d+\.|)(.*)", name)[0]
        for spelling in product(*([part, *self._names.get(part, ())] for part in rest.split("."))):
            parts = [part for part in (*layer.split("."), *spelling) if part]
            runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
            if not self._plain.isdisjoint(runs):
                return True
            if self._wild and any(self._wild.match(prefix + ".".join(parts)) for prefix in _PREFIXES):
                return True
        return False

    def check_whole_layers(self, experts: int) -> None:
        named = defaultdict(set)
        for each in self.patterns:
            if found := re.search(r"(.*\.experts)\\?\.(\d+)", each):
                named[found[1]].add(found[2])
        for block, some in named.items():
            if len(some) < experts:
                raise InputError(f"`quantization_config` gives only some of `{block}` a format. {_MEND}")


class Quantisation:
    """Routers, norms and convolutions keep the model's dtype. So do the embedding and the head, unless named."""

    def __init__(self, config: dict[str, Any], beside: dict[str, Any]) -> None:
        own = config.get("quantization_config") or config.get("quantization") or {}
        given = own | own.get("quantization", {}) | beside.get("quantization", beside)
        self.given = {key: value for key, value in given.items() if value}
        self.dtype = str(config.get("dtype") or config.get("torch_dtype") or "bfloat16").removeprefix("torch.")
        self.expert_dtype = next(filter(None, map(self.given.get, _OF_EXPERTS)), config.get("expert_dtype"))
        self.method = str(self.given.get("quant_method", "mlx" if "bits" in self.given else "")).lower()

    @property
    def kv_bits(self) -> float:
        scheme = self.given.get("kv_cache_quant_algo") or self.given.get("kv_cache_scheme")
        if isinstance(scheme, dict):
            return _scheme_bits(scheme)
        return _named_bits(scheme, "kv_cache_quant_algo") if scheme else 16

    @property
    def integers(self) -> bool:
        """Whether its narrow weights are anything but FP4."""
        if self.method in ("awq", "gptq", "auto-round", "mlx", "bitsandbytes") or self.given.get("load_in_4bit"):
            return True
        schemes = [group.get("weights") or {} for group in self.given.get("config_groups", {}).values()]
        return "AWQ" in self.given.get("quant_algo", "") or any(each.get("type") == "int" for each in schemes)

    def apply(self, model: Outline) -> None:
        if self.dtype not in DTYPE_BITS:
            raise InputError(f"moesim cannot size weights whose `dtype` is '{self.dtype}'. {_MEND}")
        sparse = self.given.get("sparsity_config", {}).get("format", "dense") != "dense"
        unsized = [key for key in _UNSIZED if key in self.given] + ["sparsity_config"] * sparse
        if self.method == "fp8":  # a narrower format may hide under a key of its own
            strange = {key: value for key, value in self.given.items() if key not in _OF_EXPERTS}
            unsized += [
                key for key, value in strange.items() if re.fullmatch(r"\w*(fp|int)[2-6]\w*", str(value).lower())
            ]
        if unsized:
            raise InputError(f"moesim cannot size `quantization_config.{unsized[0]}`. {_MEND}")
        try:
            for modules, _ in self._rules:
                modules.check_whole_layers(model.fields["experts"])
        except re.error as error:
            raise InputError(f"`quantization_config` has a pattern that does not parse ({error}).") from error
        for index, layer in enumerate(model.layers):
            layer.tensors = [each._replace(bits=self._bits(each, f"layers.{index}.")) for each in layer.tensors]
        model.outer = [each._replace(bits=self._bits(each, "")) for each in model.outer]

    def _bits(self, tensor: Tensor, layer: str) -> float:
        plain = DTYPE_BITS[self.dtype]
        if not tensor.name:
            return plain
        for modules, bits in self._rules:
            if layer + tensor.name in modules:
                return bits or plain
        if tensor.group == "expert" and self.expert_dtype:
            known = DTYPE_BITS | {"fp4": MXFP4, "bf16": 16}
            return known.get(self.expert_dtype) or _named_bits(self.expert_dtype, "expert_dtype")
        takes_head = self.method in ("mlx", "compressed-tensors") or self.given.get("lm_head")
        takes = {"head": takes_head, "embedding": self.method == "mlx"}.get(tensor.group, True)
        return (self._usual or plain) if takes and (self.method != "mxfp4" or tensor.group == "expert") else plain

    @cached_property
    def _rules(self) -> list[tuple[Modules, float]]:
        """The first that names a tensor gives its bits; 0 is the model's dtype."""
        given, named = self.given, defaultdict[float, list[str]](list)
        for name, entry in given.get("quantized_layers", {}).items():
            named[_named_bits(entry["quant_algo"], "quant_algo", entry.get("group_size"))].append(name)
        if not (named and self.method == "fp8"):  # else what the second format leaves out is still FP8
            named[0] += [name for key in _LEFT_OUT for name in given.get(key, ())]
        for group in {} if "quantized_layers" in given else given.get("config_groups", {}).values():
            bits = _scheme_bits(group["weights"]) if group.get("weights") else 0
            named[bits] += ["embed_tokens" if name == "Embedding" else name for name in group.get("targets", ())]
        each_module = given if self.method == "mlx" else given.get("extra_config", {}) | given.get("dynamic", {})
        for name, entry in each_module.items():
            if name.startswith("-:"):  # GPTQModel's regular expressions
                named[0].append(f"re:{name[2:]}")
            elif isinstance(entry, dict):
                name = f"re:{name.removeprefix('+:')}" if ".*" in name or name.startswith("+:") else name
                named[self._integer_bits(given | {"mode": "affine"} | entry)].append(name)
        return [(Modules(names), bits) for bits, names in named.items() if names]

    @cached_property
    def _usual(self) -> float:
        """The bits of a matrix that no rule names."""
        given = self.given
        if "quantized_layers" in given or not given:
            return 8 if self.method == "fp8" else 0
        if groups := given.get("config_groups"):
            general = (each for each in groups.values() if "Linear" in each.get("targets", ["Linear"]))
            return next((_scheme_bits(each["weights"]) for each in general if each.get("weights")), 0)
        if "quant_algo" in given:
            return _named_bits(given["quant_algo"], "quant_algo", given.get("group_size"))
        if self.method == "quark":
            weight = given["global_quant_config"]["weight"]
            return 4 + 8 / weight["group_size"] if weight["dtype"] == "fp4" else _named_bits(weight["dtype"], "dtype")
        if given.get("load_in_4bit"):  # a scale for each 64 weights: 32 bits, or 8 with 32 more for each 256 scales
            return 4 + (8 + 32 / 256 if given.get("bnb_4bit_use_double_quant") else 32) / 64
        if self.method in ("awq", "gptq", "auto-round", "mlx"):
            return self._integer_bits(given)
        formats = {"fp8": 8, "fbgemm_fp8": 8, "w8a8_fp8": 8, "w8a8_int8": 8, "mxfp8": MXFP8, "mxfp4": MXFP4}
        if given.get("load_in_8bit") or self.method in formats:
            return formats.get(self.method, 8)
        if self.method in ("", "modelopt", "compressed-tensors") and self.kv_bits != 16:  # only the cache is quantised
            return 0
        raise InputError(f"moesim cannot size weights whose `quant_method` is '{self.method}'. {_MEND}")

    def _integer_bits(self, given: dict[str, Any]) -> float:
        """Each group has a 16-bit scale, and a zero point: 16 bits in MLX, else as wide as a weight."""
        bits, group = given["bits"], given.get("group_size", 0)
        if given.get("mode", "affine") != "affine":
            return _named_bits(given["mode"], "mode")
        return bits + ((16 + (16 if self.method == "mlx" else bits)) / group if group > 0 and bits < 16 else 0)


def _named_bits(name: str, field: str, group: int | None = None) -> float:
    word = next((word for word in _FORMATS if word in name.upper()), None)
    if word is None:
        raise InputError(f"moesim cannot size values whose `{field}` is '{name}'. {_MEND}")
    if word == "NVFP4" and group:
        return 4 + 8 / group
    return 4 + 16 / (group or 128) if _FORMATS[word] == 4 else _FORMATS[word]


def _scheme_bits(scheme: dict[str, Any]) -> float:
    """A scheme of compressed-tensors. Small groups of floats have 8-bit scales."""
    bits, group = scheme["num_bits"], scheme.get("group_size") or 0
    scale = 8 if scheme.get("type") == "float" and group <= 32 else 16
    zero = bits if scheme.get("symmetric") is False else 0
    return bits + ((scale + zero) / group if group > 0 else 0)
