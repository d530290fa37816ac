"""From a model's tensors, however they were found, to the fields of a Model."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from math import inf
from typing import Any, NamedTuple

from moesim.errors import InputError
from moesim.system.layers import FeedForward, Group, Layer, Mixer, Weights

DENSE = "this model is dense: it has no routed experts. Choose a Mixture-of-Experts model."
_MIXER_GROUPS = ("attention", "state", "vectors")


class Tensor(NamedTuple):
    """An `expert` tensor is one routed expert's. A tensor with no name is never quantised."""

    name: str
    group: Group
    params: float
    parts: float = inf
    bits: float = 0


@dataclass
class LayerOutline:
    """A layer whose weights are still single tensors."""

    mixer: Mixer
    feed_forward: FeedForward
    tensors: list[Tensor]


@dataclass
class Outline:
    """A model whose weights are still single tensors."""

    fields: dict[str, Any]
    layers: list[LayerOutline]
    outer: list[Tensor]  # the embedding, the head, and anything else outside the layers

    def assemble(self) -> dict[str, Any]:
        """The commonest bits become the model's, so only other formats are written out."""
        experts = [_total(layer.tensors, "expert") for layer in self.layers if layer.feed_forward.kind == "moe"]
        if not experts:
            raise InputError(DENSE)
        if len({params for params, _ in experts}) > 1:
            raise InputError("its experts differ in shape between layers. Spell it out, with a list as `expert_size`.")
        formats = Counter[float]()
        for tensor in (each for layer in self.layers for each in layer.tensors if each.group != "expert"):
            formats[tensor.bits] += round(tensor.params)
        bits = formats.most_common(1)[0][0] if formats else 16
        fields = self.fields | {"bits": bits} | _experts(experts, bits)
        for group in ("embedding", "head"):
            params, size = _total(self.outer, group)
            fields[f"{group}_params"] = params
            if size != params * bits / 8:
                fields[f"{group}_bits"] = 8 * size / params
        rest = _weights((each for each in self.outer if each.group not in ("embedding", "head")), bits)
        fields["rest"] = [each.written for each in rest]
        return fields | _listing([_layer(layer, bits) for layer in self.layers])


def _total(tensors: list[Tensor], group: str) -> tuple[int, float]:
    """Parameters and bytes."""
    chosen = [each for each in tensors if each.group == group]
    return round(sum(each.params for each in chosen)), sum(each.params * each.bits / 8 for each in chosen)


def _experts(experts: list[tuple[int, float]], bits: float) -> dict[str, Any]:
    params, sizes = experts[0][0], [round(size) for _, size in experts]
    own = round(8 * sum(size for _, size in experts) / len(experts) / params, 3)
    fields: dict[str, Any] = {"layers": len(sizes), "expert_params": params}
    if own != bits:
        fields["expert_bits"] = own
    if set(sizes) != {round(params * own / 8)}:
        fields["expert_size"] = [f"{size} B" for size in (sizes if len(set(sizes)) > 1 else sizes[:1])]
    return fields


def _weights(tensors: Iterable[Tensor], bits: float) -> tuple[Weights, ...]:
    summed: dict[tuple[Group, float, float], float] = {}
    for each in tensors:
        key = each.group, 0 if each.bits == bits else each.bits, each.parts
        summed[key] = summed.get(key, 0) + each.params
    return tuple(
        Weights(group=group, params=round(params), bits=own, parts=parts)
        for (group, own, parts), params in sorted(summed.items())
        if params
    )


def _layer(layer: LayerOutline, bits: float) -> Layer:
    shared = [each for each in layer.tensors if each.group != "expert"]
    mixing = _MIXER_GROUPS if layer.mixer.kind != "none" else ()
    return Layer(
        mixer=layer.mixer.model_copy(update={"weights": _weights((t for t in shared if t.group in mixing), bits)}),
        feed_forward=layer.feed_forward.model_copy(
            update={"weights": _weights((t for t in shared if t.group not in mixing), bits)}
        ),
    )


def _listing(layers: list[Layer]) -> dict[str, Any]:
    names, seen = dict[Layer, str](), Counter[str]()
    for layer in dict.fromkeys(layers):
        name = "-".join(part.kind for part in (layer.mixer, layer.feed_forward) if part.kind != "none") or "none"
        seen[name] += 1
        names[layer] = name if seen[name] == 1 else f"{name}-{seen[name]}"
    runs = [(names[layer], len(list(run))) for layer, run in groupby(layers)]
    return {
        "kinds": {name: layer.written for layer, name in names.items()},
        "order": " ".join(name if count == 1 else f"{name}*{count}" for name, count in runs),
    }
