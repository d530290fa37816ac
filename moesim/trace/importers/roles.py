"""What the names and values of a home-made dump's columns or fields mean."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from moesim.tables import key
from moesim.trace.arrays import Part
from moesim.trace.trace import MAX_LAYERS

ROLES = {  # names in order of preference
    "request": "request request_id req_id req rid seq_id sequence_id seq sequence prompt_id prompt_idx sample_id "
    "sample conversation_id conversation turn",
    "token": "position pos token_pos token_position token_idx token_index tok_idx step token tok token_id",
    "phase": "phase stage is_decode is_prefill is_prompt",
    "layer": "layer layer_id layer_idx layer_index moe_layer layer_name layer_num layer_no il l lyr blk block "
    "router module module_name",
    "slot": "slot k rank choice slot_idx k_idx topk_rank topk_slot",
    "experts": "experts expert_ids topk_ids topk_experts topk_indices topk_idx selected_experts routed_experts "
    "expert_indices expert expert_id expert_idx expert_index ids e",
    "weights": "weights weight topk_weights gate_weights gate_weight routing_weights expert_weights",
    "count": "count counts load token_count logical_count frequency freq tokens_routed routed_tokens "
    "activation_count",  # makes it a load table
}
_ROLE_OF = {key(name): role for role, names in ROLES.items() for name in names.split()}
_PROMPT = ("0", "false", "no", "prefill", "prompt", "extend", "context", "p", "pp")
_DECODE = ("1", "true", "yes", "decode", "generate", "generation", "gen", "output", "d", "tg")
_WRAPPER = re.compile(r"\b(?:np\.\w+|tensor|array)(?=\()|, (?:device|dtype)=[^,)]+")
_SIZES = {
    "experts": r"(n|num|total)(local|routed)?experts?|experts|expertcount",
    "layers": r"(n|num)(moe)?layers?|layers",
}


def role_of(name: str) -> str:
    return _ROLE_OF.get(key(name), "")


def by_role(names: Iterable[str], given: Mapping[str, str]) -> dict[str, str]:
    """The one of `names` that has each role. `given` is the user's word, in which an empty name drops the role."""
    free = {key(name): name for name in names if key(name)}
    found = {role: free[key(name)] for role, name in given.items() if key(name) in free}
    for usual, role in _ROLE_OF.items():
        if role not in given and usual in free and free[usual] not in found.values():
            found.setdefault(role, free[usual])
    return found


def is_decode(name: str, value: Any) -> bool | None:
    """From the value of a phase that has this name. None if it is no known word."""
    if (word := as_text(value).lower()) not in _PROMPT + _DECODE:
        return None
    return (word in _DECODE) != (key(name) in ("isprefill", "isprompt"))


def layer_number(value: Any) -> int | None:
    """Also from the name of a module or a tensor, such as model.layers.3.mlp or ffn_moe_topk-3."""
    text = as_text(value)
    match = re.search(r"layers?[._]?(\d+)", text) or re.fullmatch(r"(?!-)\D*(\d+)(?:\D*|\.[A-Za-z].*)", text)
    return int(match[1]) if match and len(match[1]) < 5 and int(match[1]) < MAX_LAYERS else None


def as_text(value: Any) -> str:
    """A column of whole numbers that has an empty row comes as floats."""
    return unicodedata.normalize("NFKC", str(value)).strip().removesuffix(".0")


def as_shares(weights: np.ndarray) -> np.ndarray:
    """Gate weights `[..., k]` as a Trace keeps them."""
    return (weights * (255 / weights.sum(axis=-1, keepdims=True).clip(min=1e-30))).round().astype(np.uint8)


def without_reprs(text: str) -> str:
    """Without what Python prints around numbers, as in `np.int64(3)` and `tensor([3], device='cuda:0')`."""
    return _WRAPPER.sub("", text) if "(" in text else text


def stated(value: Any, what: str, depth: int = 2) -> int | None:
    """The number of `experts` or of `layers`, if the file's metadata gives it."""
    if isinstance(value, list):
        return stated(value[0], what, depth) if value and isinstance(value[0], dict) else None
    if not isinstance(value, dict):
        return None
    for name, item in value.items():
        bare = key(name)
        if (
            type(item) is int
            and item > 0
            and re.fullmatch(_SIZES[what], bare)
            and (bare != what or "layer" not in value)
        ):
            return item
    inner = (stated(item, what, depth - 1) for item in value.values() if depth and isinstance(item, dict))
    return next(filter(None, inner), None)


def stated_experts(value: Any, parts: Iterable[Part]) -> int | None:
    """A number that the ids reach is k, or something else."""
    experts = stated(value, "experts")
    return experts if experts and all(part.ids.max() < experts for part in parts) else None
