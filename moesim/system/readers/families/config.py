"""A `config.json` seen through its family's entry in `presets/families.yaml`: one name for each field."""

import re
from collections.abc import Iterator
from copy import copy
from functools import cache
from math import prod
from typing import Any, Self

from moesim.errors import InputError
from moesim.system.spec import presets

MEND = "Give the model's GGUF file, or in a scenario spell out its `layers`, `experts`, `top_k` and `expert_size`."
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED = ("tie_word_embeddings", "quantization_config", "quantization", "expert_dtype", "dtype", "torch_dtype")
_WHOLE = ("per_layer_config", "quantization_config", "quantization")  # mappings that are not flattened
# An unknown whole number or list of them always counts as a size. Other values do if their name says so.
_SIZING_NAMES = {
    bool: "gate|shared|moe|mla|sparse|tie|latent|expert|window|kv|_eq_|mlp|wide",
    int: "size|dim|rank|width|head|layer|expert|window|num_|^n_",
    float: "size|dim|rank|width|ratio|mult|expand",
    str: "pattern|layers|(?<!torch)(?<!^expert)_dtype|(attention|attn|mlp|ffn|moe|expert|layer|mixer)_(type|kind)",
    list: "pattern|layer|types",
}
_LISTS = ("layer_types", "indexer_types")  # their aliases say the same in another notation
_LARGEST = 2**31


@cache
def families() -> dict[str, dict[str, Any]]:
    """Each one's entry, by `model_type`."""
    entries = presets("families")["families"]
    return {name: entry for first, entry in entries.items() for name in (first, *entry.get("also", ()))}


@cache
def _names() -> dict[str, str]:
    return {alias: name for name, aliases in presets("families")["aliases"].items() for alias in aliases}


class Config:
    """Only the fields that the family has can be read. The rest must size nothing, which `check` sees to."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.raw, types = _language_model(raw)
        known = [name for name in types if name in families()] or _by_architecture(raw)
        self.unknown_type = types[0] if types and not known else ""
        table, family = presets("families"), known[0] if known else ""
        self.entry = families()[family]
        self._fixed = self.entry.get("fixed", {})
        self._defaults = table["sets"]["base"] | self.entry.get("reads", {}) | table["defaults"].get(family, {})
        self._given: dict[str, Any] = {}
        self._spelled: dict[str, str] = {}
        self._layer: dict[str, Any] = {}
        for key, value in _flatten(self.raw):
            name = _names().get(key, key)
            if self._given.get(name) is None:
                self._given[name], self._spelled[name] = value, key
            elif value not in (None, self._given[name]) and name in self._defaults and name not in _LISTS:
                raise InputError(f"`{self._spelled[name]}` and `{key}` disagree. Remove the one that is wrong.")

    @property
    def has_experts(self) -> bool:
        """An unknown family may have its own name for them."""
        if self.unknown_type:
            return any(re.search("expert|moe", key) and value for key, value in self._given.items())
        return self.whole("num_experts") > 1 and self.get("enable_moe_block") is not False

    def get(self, name: str) -> Any:
        if name in self._layer:
            return self._layer[name]
        if name in self._fixed or name not in self._defaults:
            return self._fixed.get(name)
        if name not in self._given and self._defaults[name] == "required":
            raise InputError(f"the config has no `{name}`. {MEND}")
        return self._given.get(name, self._defaults[name])

    def whole(self, name: str, default: int = 0) -> int:
        """A size that may be null or zero."""
        value = self.get(name)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):  # the same for each layer
            value = value[0]
        if value is not None and (type(value) not in (int, float) or not 0 <= value < _LARGEST or value % 1):
            raise self.refusal(name, "It must be one whole number, with no quotes.")
        return int(value or default)

    def size(self, name: str) -> int:
        if not (value := self.whole(name)):
            raise self.refusal(name, "Give it the model's own value.")
        return value

    def listed(self, name: str) -> Any:
        """Null stands for the family's own list, so it will not do for one that is required."""
        if self.get(name) is None and self._defaults.get(name) == "required":
            raise self.refusal(name)
        return self.get(name) or ()

    def each_layer(self, name: str, depth: int) -> list[Any] | None:
        """A list may go on past the last layer, for draft layers."""
        if not (values := self.listed(name)):
            return None
        if not isinstance(values, list | str) or len(values) < depth:
            raise InputError(f"`{self._spelled[name]}` must have an entry for each of the {depth} layers.")
        return list(values[:depth])

    def extra(self, place: str) -> int:
        """The parameters of the family's small matrices there."""
        products = self.entry.get("extra", {}).get(place, ())
        return sum(
            prod(int(word) if word.isdigit() else self.whole(word) for word in each.split()) for each in products
        )

    def at(self, index: int, sliding: bool) -> Self:
        """With the fields that this layer has of its own."""
        own: dict[str, Any] = {}
        if (listed := self.get("per_layer_config")) is not None:
            own = next((dict(fields) for key, fields in listed.items() if int(key) == index), {})
            if unknown := own.keys() - self._defaults.keys():
                raise InputError(f"moesim does not know what `per_layer_config.{min(unknown)}` does. {MEND}")
        else:
            prefix = "swa_" if sliding else "global_"
            names = [name for name in self._defaults if name.startswith(prefix) and self.get(name)]
            own = {name.removeprefix(prefix): self.size(name) for name in names}
            if self.get("attention_k_eq_v") is False:  # Gemma's global layers then keep the usual heads
                own.pop("num_key_value_heads", None)
        if sliding and (multiple := self.get("swa_kv_multiple")):
            own.setdefault("num_key_value_heads", multiple * self.size("num_key_value_heads"))
        if heads := self.each_layer("num_attention_heads_per_layer", index + 1):
            own["num_attention_heads"] = heads[index]
        layer = copy(self)
        layer._layer = own
        return layer

    def refusal(self, name: str, mend: str = MEND) -> InputError:
        if name not in self._given:
            return InputError(f"the config has no `{name}`. {MEND}")
        value = f"{self._layer.get(name, self._given[name])!r:.60}"
        return InputError(f"moesim cannot size a model whose `{self._spelled[name]}` is {value}. {mend}")

    def check(self, built: bool) -> None:
        """Refuse what may change a size and is not understood.

        Where transformers' own code has `built` the model, fields of other families are known to have done nothing.
        """
        idle = {name for entry in families().values() for name in entry.get("reads", ())} if built else set()
        ignored = [self.entry["ignores"]] if "ignores" in self.entry else []
        harmless = re.compile("|".join([*presets("families")["harmless"], *ignored]))
        unknown = [
            f"`{key}`"
            for name, key in self._spelled.items()
            if name not in self._defaults and name not in self._fixed and name not in _WHOLE[1:] and name not in idle
            if _may_size(key, self._given[name]) and not (harmless.search(key) or harmless.search(name))
        ]
        if self.unknown_type:
            among = f", or its {', '.join(unknown[:8])}" if unknown else ""
            raise InputError(
                f"moesim does not know the `model_type` '{self.unknown_type}'{among}. If it is built just like a known "
                f"family, such as mixtral or deepseek_v3, name that one. Otherwise: {MEND}"
            )
        if unknown:
            raise InputError(f"moesim does not know what {', '.join(unknown[:8])} does to this model's size. {MEND}")
        for name, value in self._fixed.items():
            if self._given.get(name) not in (None, value) and name not in idle:
                raise self.refusal(name)


def _language_model(raw: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The language model's own fields, and its `model_type` followed by those of the models around it."""
    types = [str(raw["model_type"]).removesuffix("_text")] if raw.get("model_type") else []
    for key in _NESTED:
        if isinstance(raw.get(key), dict):
            inner, inner_types = _language_model(raw[key])
            if raw.get("tie_word_embeddings") and inner.get("tie_word_embeddings") is False:
                raise InputError(f"`tie_word_embeddings` is true, but false in `{key}`. Remove the one that is wrong.")
            inherited = {name: raw[name] for name in _INHERITED if raw.get(name) is not None}
            return inner | inherited, inner_types + types
    return raw, types


def _by_architecture(raw: dict[str, Any]) -> list[str]:
    """A model may have a type of its own and run on another family's code."""
    classes = {str(name).lower().removesuffix("forcausallm") for name in raw.get("architectures") or ()}
    return [name for name in families() if name.replace("_", "") in classes]


def _flatten(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict) and key not in _WHOLE:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _may_size(key: str, value: Any) -> bool:
    if not value:
        return False
    if any(type(each) is int and each > 1 for each in (value if isinstance(value, list) else [value])):
        return True
    return bool(re.search(_SIZING_NAMES.get(type(value), ""), key))
