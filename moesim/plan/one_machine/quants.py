"""llama.cpp's formats, and those that `llama-quantize` gives each kind of tensor (`src/llama-quant.cpp`)."""

import re
from typing import NamedTuple

from moesim.errors import InputError, suggest

BITS = {  # with scales
    **{"F32": 32, "F16": 16, "BF16": 16, "Q8_0": 8.5, "Q5_1": 6, "Q5_0": 5.5, "Q4_1": 5, "Q4_0": 4.5, "IQ4_NL": 4.5},
    **{"MXFP4": 4.25, "NVFP4": 4.5, "Q6_K": 6.5625, "Q5_K": 5.5, "Q4_K": 4.5, "Q3_K": 3.4375, "Q2_K": 2.625},
    **{"IQ4_XS": 4.25, "IQ3_S": 3.4375, "IQ3_XXS": 3.0625, "IQ2_S": 2.5625, "IQ2_XS": 2.3125, "IQ2_XXS": 2.0625},
    **{"IQ1_M": 1.75, "IQ1_S": 1.5625, "TQ2_0": 2.0625, "TQ1_0": 1.6875},
}
KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_BLOCK = 256  # of the K and IQ formats. A row that it does not divide falls back to a format with blocks of 32
_FALLBACK = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0", "Q3_K": "Q4_0", "Q2_K": "Q4_0"}
_DYNAMIC_BITS = 2.5  # more for the weights that every token reads, in a mix such as Unsloth's UD


class Recipe(NamedTuple):
    """`wider` is for the down projections of a `share` of the layers."""

    usual: str
    wider: str = ""
    share: float = 0
    head: str = "Q6_K"

    def is_wider(self, layer: int, layers: int) -> bool:
        if self.share == 0.5:  # the first and last eighths, and every third layer between
            return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        return layer < int(layers * self.share)


RECIPES = {
    **{name: Recipe(name, head=name) for name in ("F32", "F16", "BF16", "Q8_0")},
    **{name: Recipe(name) for name in ("Q6_K", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "IQ3_S")},
    **{name: Recipe(name) for name in ("TQ1_0", "TQ2_0")},
    **{name: Recipe(name, head="Q8_0") for name in ("MXFP4", "NVFP4")},
    **{name: Recipe(name, "Q2_K", 1 / 8, "Q5_K") for name in ("IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")},
    "Q5_K_M": Recipe("Q5_K", "Q6_K", 0.5),
    "Q5_K_S": Recipe("Q5_K"),
    "Q4_K_M": Recipe("Q4_K", "Q6_K", 0.5),
    "Q4_K_S": Recipe("Q4_K", "Q5_K", 1 / 8),
    "Q3_K_L": Recipe("Q3_K", "Q5_K", 1),
    "Q3_K_M": Recipe("Q3_K", "Q4_K", 1),
    "Q3_K_S": Recipe("Q3_K"),
    "Q2_K": Recipe("Q2_K", "Q3_K", 1),
    "Q2_K_S": Recipe("Q2_K", "Q4_K", 1 / 8),
    "IQ3_M": Recipe("IQ3_S", "Q4_K", 1 / 8),
    "IQ3_XS": Recipe("IQ3_XXS", "IQ3_S", 1),
    "IQ3_XXS": Recipe("IQ3_XXS", head="Q5_K"),
    "IQ2_M": Recipe("IQ2_S", "IQ3_S", 1 / 8, "Q5_K"),
    "IQ2_S": Recipe("IQ2_XS", "IQ3_S", 1 / 8, "Q5_K"),
}
COMMON = ("IQ2_M", "Q2_K", "IQ3_XXS", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "BF16")  # by size
USUAL = "Q4_K_M"
_ALIASES = {"FP16": "F16", "Q8_K": "Q8_0", "Q2_K_M": "Q2_K", **{f"Q{n}_K": f"Q{n}_K_M" for n in (3, 4, 5)}}
_NAME = re.compile(
    r"(?<![A-Z\d])(UD[-_])?([IT]?Q\d(?:_(?:[01K]|NL|X{0,2}[SML])(?![A-Z\d]))+|B?FP?(?:16|32)|(?:MX|NV)FP4)"
)


class Quant(NamedTuple):
    name: str
    recipe: Recipe
    dynamic: bool = False

    @property
    def shared_bits(self) -> float:
        """Of the matrices outside the routed experts, where that is not the recipe's."""
        bits = BITS[self.recipe.usual]
        return 8.5 if "FP4" in self.name else max(min(bits + _DYNAMIC_BITS, 8.5), bits) if self.dynamic else 0


def find_quant(text: str) -> Quant | None:
    """The first quantisation that is named in a label or a file's name."""
    if not (match := _NAME.search(text.upper())):
        return None
    plain = match[2] if match[2] in RECIPES else re.sub(r"_X?L$", "", match[2])
    recipe = RECIPES.get(_ALIASES.get(plain, plain))
    if recipe and plain != match[2]:
        recipe = recipe._replace(head="Q8_0")
    return Quant(match[0], recipe, bool(match[1]) or match[2].endswith("_XL")) if recipe else None


def read_quant(text: str) -> Quant:
    if not (quant := find_quant(text)):
        raise InputError(f"There is no quantisation '{text}'. {suggest(text, RECIPES)}")
    return quant


def row_bits(name: str, length: int) -> float:
    """In a matrix whose rows have that length."""
    if length % _BLOCK and (name in _FALLBACK or name.startswith(("IQ", "TQ"))):
        return BITS[_FALLBACK.get(name, "IQ4_NL")]
    return BITS[name]


def kv_bits(kv_type: str) -> float:
    """The mean of the keys' and the values', which may be written as `q8_0/f16`."""
    names = [name.strip() for name in kv_type.lower().split("/", 1)]
    if unknown := [name for name in names if name not in KV_TYPES]:
        raise InputError(f"There is no KV cache type '{unknown[0]}'. {suggest(unknown[0], KV_TYPES)}")
    return sum(BITS[name.upper()] for name in names) / len(names)


def is_codebook(name: str) -> bool:
    return name.startswith(("IQ1", "IQ2", "IQ3"))
