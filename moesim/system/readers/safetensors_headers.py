"""Exact sizes from the headers of a checkpoint's safetensors files. No weight is read."""

import json
import re
from collections import Counter, defaultdict
from math import prod
from pathlib import Path
from typing import NamedTuple

from moesim.errors import InputError
from moesim.system.layers import Group
from moesim.system.readers.tensors import Outline, Tensor

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MEND = "Give its config.json to size it from that alone."
_ELSEWHERE = re.compile(r"vision|visual|audio|image|projector|patch_merge|talker|code2wav|(^|\.)mtp|nextn")
_LAYER = re.compile(r"((?:.*?\.)??)(?:layers|blocks)\.(\d+)\.(.*)")
_SCALE = re.compile(r"(scale(?!r)\w*|scales|zeros|zero_point|g_idx|weight_shape|biases|absmax|quant_\w+(\.\w+)?|SCB)$")
_GROUPS: dict[Group, re.Pattern[str]] = {
    "router": re.compile(r"router|(mlp|moe|ffn|mixer|feed_forward)\.gate\.|expert_gate"),
    "shared": re.compile(r"shared?_(expert|mlp)"),
    "expert": re.compile(r"\.experts\.|^experts\.|switch_mlp|put_linear|^moe\.(gate|up|down)_proj"),
    "mlp": re.compile(r"^(mlps?|ffn|feed_forward|block_sparse_moe)\.|latent_proj|^mixer\.(up|down)_proj"),
}


class Stored(NamedTuple):
    dtype: str
    shape: list[int]
    bytes: int

    @property
    def packed(self) -> bool:
        return not self.dtype.startswith(("F", "BF"))


def read_folder(folder: Path) -> dict[str, Stored]:
    """Every tensor by name; none if the folder does not hold all the weights."""
    index = folder / "model.safetensors.index.json"
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        paths = [folder / name for name in sorted(names)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not an index of weights. {_MEND}") from error
    if not all(path.is_file() for path in paths):
        return {}
    return {name: tensor for path in paths for name, tensor in _read_header(path).items()}


def _read_header(path: Path) -> dict[str, Stored]:
    """The safetensors package would need the weights to be there, and gives no sizes in bytes."""
    try:
        with path.open("rb") as file:
            if (length := int.from_bytes(file.read(8), "little")) > MAX_HEADER_BYTES:
                raise ValueError(length)
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        return {name: stored(**entry) for name, entry in header.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} has no safetensors header: it may be cut short, or a Git LFS pointer. {_MEND}"
        ) from error


def stored(dtype: str, shape: list[int], data_offsets: tuple[int, int]) -> Stored:
    return Stored(dtype, shape, data_offsets[1] - data_offsets[0])


def measure(model: Outline, tensors: dict[str, Stored]) -> None:
    """Give each group of each layer its stored bytes. Only where weights are packed does the config count them."""
    found: dict[int | None, dict[Group, dict[str, Stored]]] = defaultdict(lambda: defaultdict(dict))
    own, experts = _language_model(tensors), model.fields["experts"]
    skipped = 0
    for name, tensor in tensors.items():
        layer = _LAYER.match(name)
        if name not in own or (layer and int(layer[2]) >= len(model.layers)):
            skipped += tensor.bytes
        elif layer:
            recurrent = bool(model.layers[int(layer[2])].mixer.state.bytes)
            found[int(layer[2])][_group(layer[3], tensor, experts, recurrent)][name] = tensor
        else:
            found[None][_outer_group(name)][name] = tensor
    outer = found[None]
    if "embedding" in outer and not any(each.params for each in model.outer if each.group == "embedding"):
        skipped += sum(each.bytes for each in outer.get("head", {}).values())  # a tied head that was saved twice
        outer["head"] = outer.pop("embedding")
    model.outer = _measured(model.outer, outer, 1, "outside the layers")
    for index, each in enumerate(model.layers):
        each.tensors = _measured(each.tensors, found[index], experts, f"of layer {index}")
    model.fields["skipped_size"] = f"{skipped} B"


def _language_model(tensors: dict[str, Stored]) -> set[str]:
    """It has the largest stack of layers. Any other module with a stack of its own is a tower or a draft."""
    stacks = Counter[str]()
    for name, tensor in tensors.items():
        if (layer := _LAYER.match(name)) and not _ELSEWHERE.search(name):
            stacks[layer[1]] += tensor.bytes
    main = max(stacks, key=stacks.__getitem__, default="")
    beside = (stack.removeprefix(main) for stack in stacks if stack.startswith(main) and stack != main)
    others = tuple(f"{main}{stack.split('.')[0]}." for stack in beside)
    own = {
        name for name in tensors if name.startswith(main) or (_outer_group(name) == "head" and not _LAYER.match(name))
    }
    return {name for name in own if not (name.startswith(others) or _ELSEWHERE.search(name))}


def _group(name: str, tensor: Stored, experts: int, recurrent: bool) -> Group:
    group = next((group for group, pattern in _GROUPS.items() if pattern.search(name)), None)
    if group == "mlp" and len(tensor.shape) == 3 and tensor.shape[0] == experts:
        return "expert"
    vector = group != "expert" and len(tensor.shape) < 2 and not _SCALE.search(name)
    if vector or re.search(r"\..*norm|correction_bias|conv1d", name):
        return "vectors"
    return group or ("state" if recurrent else "attention")


def _outer_group(name: str) -> Group:
    if re.search(r"(^|\.)(lm_)?head\.", name):
        return "head"
    return (
        "embedding" if re.search(r"(embed|embed_tokens|embeddings|wte)\.", name) and "norm" not in name else "vectors"
    )


def _measured(listed: list[Tensor], found: dict[Group, dict[str, Stored]], experts: int, where: str) -> list[Tensor]:
    measured = []
    for group, tensors in found.items():
        copies = experts if group == "expert" else 1
        own = [each for each in listed if each.group == group and each.params]
        params = expected = sum(each.params for each in own)
        weights = [each for name, each in tensors.items() if not _SCALE.search(name)] or list(tensors.values())
        if not (own and any(each.packed for each in weights)):
            params = sum(prod(each.shape) for each in weights) / copies
        size = sum(each.bytes for each in tensors.values()) / copies
        own = own or [Tensor("", group, 1, 1)]
        share = params / (expected or 1)
        measured += [each._replace(params=each.params * share, bits=8 * size / params) for each in own if params]
    said, held = (sum(t.params for t in each if t.group == "expert") for each in (listed, measured))
    if not measured or abs(held - said) > 0.25 * said or any(each.bits < 1 for each in measured):  # biases add a little
        raise InputError(f"the weights {where} are not those that config.json describes. {_MEND}")
    return measured
