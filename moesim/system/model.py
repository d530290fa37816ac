"""A model as a system sees it: a list of layers, and the routed experts of those that have them."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, ValidationError, field_validator, model_serializer, model_validator

from moesim import units
from moesim.errors import InputError
from moesim.system.layers import PLAIN_OPERATIONS, Attention, Bits, FeedForward, Layer, Mixer, Reach, Weights
from moesim.system.readers.sources import model_fields
from moesim.system.spec import Count, Size, Spec, Whole

MAX_LAYERS = 4096
_AVERAGES = ("kv_heads", "attention_flops", "window", "window_share", "operations", "dense_layer_ids")
_OUTDATED = {
    "bits": ("expert_bits", "expert_size", "embedding_bits", "head_bits"),
    "expert_bits": ("expert_size",),
    "expert_params": ("expert_size",),
}


class Model(Spec):
    """Sizes follow from the layers, unless they are given. With no `kinds`, all layers share the totals evenly."""

    name: str = ""
    family: str = Field("", description="Its config's `model_type`, for default synthetic routing and launch flags")
    layers: Count = Field(le=1024, description="MoE layers. It cuts a preset's list short, or repeats it")
    experts: Count = Field(le=16384, description="Routed experts in each layer")
    top_k: Count = Field(description="Experts that a token takes in a layer")
    groups: Count = Field(1, description="Groups of experts, if the router first picks among groups")
    top_groups: Count = 1
    hidden: Whole = 0
    heads: Whole = Field(0, description="Of attention's queries, which tensor parallelism must divide")
    draft_layers: Whole = Field(0, description="For multi-token prediction. No size counts them")
    expert_params: Whole = 0
    expert_matrices: Count = Field(3, description="3 if an expert is gated, else 2")
    expert_hidden: Whole = Field(0, description="The width of an expert's input, if it is a latent and not `hidden`")
    shared_params: Whole = Field(0, description="All parameters outside the routed experts")
    embedding_params: Whole = Field(0, description="The part of them that is looked up, not multiplied")
    head_params: Whole = Field(0, description="The part of them that turns the last hidden state into logits")
    bits: Bits = Field(16, description="For each weight; may be fractional")
    expert_bits: Bits | None = Field(None, description="For each weight of a routed expert, if that differs")
    embedding_bits: Bits | None = None
    head_bits: Bits | None = None
    integer_weights: bool = Field(False, description="Its 4-bit weights are not FP4, so every GPU unpacks them")
    kv_bits: Bits = Field(16, description="For each value in the KV cache")
    expert_size: list[Size] = Field([], description="One size, or one for each layer")
    shared_size: Size | None = Field(None, description="All weights outside the routed experts")
    activation_size: Size | None = Field(None, description="A token, each way")
    kv_size: Size = Field(0, description="A token, over all layers, while no window is full")
    kinds: dict[str, Layer] = Field({}, description="Each different layer, by a name")
    order: str = Field("", description="The layers' names in order, with spaces between; NAME*3 is three of them")
    rest: list[Weights] = Field([], description="What lies outside the layers, the embedding and the head")
    skipped_size: Size = Field(0, description="What the model's files hold besides: draft layers, a vision tower")
    # With no `kinds`, these describe the average layer.
    kv_heads: Count = Field(1, description="Tensor parallelism cuts the KV cache into at most this many parts")
    attention_flops: Whole = Field(0, description="For each pair of a token and an earlier one, over all layers")
    window: Whole = Field(0, description="Tokens that a sliding-window layer attends to")
    window_share: float = Field(0, ge=0, le=1, description="The share of attention layers that have the window")
    operations: Count = Field(PLAIN_OPERATIONS, description="Kernels in a layer's shared work")
    dense_layer_ids: list[Whole] = Field([], max_length=MAX_LAYERS, description="Layers that have no routed experts")

    @field_validator("expert_size", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_k > self.experts:
            raise InputError(f"top_k is {self.top_k}, but a layer has only {self.experts} experts.")
        if len(self.expert_size) not in (0, 1, self.layers):
            raise InputError(f"expert_size lists {len(self.expert_size)} sizes. List one, or all {self.layers}.")
        if not self.expert_bytes.all():
            raise InputError("The size of an expert is unknown or zero. Add `expert_size`, such as '100 MB'.")
        if self.kinds or self.order:
            self._derive()
        return self

    def _derive(self) -> None:
        """Fill in the totals that were not given."""
        if averages := [key for key in _AVERAGES if key in self.model_fields_set]:
            raise InputError(f"`{averages[0]}` is for a model with no `kinds`. This one's layers say it: leave it out.")
        outer = self.embedding_params + self.head_params + sum(each.params for each in self.rest)
        totals = {
            "shared_params": round(sum(layer.params for layer in self._listed) + outer),
            "kv_size": round(_kv_size(self.stack)),
            "dense_layer_ids": [index for index, layer in enumerate(self.stack) if not layer.routes],
        }
        self.__dict__.update({key: value for key, value in totals.items() if key not in self.model_fields_set})

    @model_serializer(mode="wrap")
    def _compact(self, dump: Any) -> Any:
        """Totals that follow from the layers are left out, so that they still follow when the mapping is changed."""
        if not self.kinds:
            return dump(self)
        derived = {"shared_params", "kv_size", *_AVERAGES} - self.model_fields_set
        short = {
            "kinds": {name: layer.written for name, layer in self.kinds.items()},
            "rest": [e.written for e in self.rest],
        }
        return {key: short.get(key, value) for key, value in dump(self).items() if key not in derived}

    @cached_property
    def _listed(self) -> list[Layer]:
        """The layers as they are written. `layers` cuts them short, or repeats them."""
        if not (self.kinds or self.order):
            return self._averaged()
        written: list[Layer] = []
        for word in self.order.split():
            name, _, count = word.partition("*")
            if name not in self.kinds or not (count or "1").isdecimal():
                raise InputError(f"`order` has '{word}'. Name one of `kinds`, as NAME or as NAME*COUNT.")
            written += [self.kinds[name]] * min(int(count or 1), MAX_LAYERS + 1 - len(written))
        if not (routing := sum(layer.routes for layer in written)):
            raise InputError("`order` must name a layer whose `feed_forward` has `kind: moe`.")
        if len(written) * max(self.layers / routing, 1) > MAX_LAYERS:
            raise InputError(f"That makes more layers than the limit of {MAX_LAYERS:,}.")
        if routing == self.layers:
            return written
        listed, left = [], self.layers
        for layer in cycle(written):
            listed.append(layer)
            if not (left := left - layer.routes):
                break
        return listed

    def _averaged(self) -> list[Layer]:
        count = self.layers + len(self.dense_layer_ids)
        values, flops = self.kv_size * 8 / self.kv_bits / count, self.attention_flops / count
        attention = tuple(
            Attention(values=values * share, flops=flops * share, keeps=limit, reads=limit, parts=self.kv_heads)
            for share, limit in ((1 - self.window_share, np.inf), (self.window_share, self.window))
            if share
        )
        weights = (Weights(group="attention", params=1),)  # `stack` scales it
        mixer = Mixer(kind="full", weights=weights, attention=attention, operations=self.operations)
        dense, moe = (Layer(mixer=mixer, feed_forward=FeedForward(kind=kind)) for kind in ("dense", "moe"))
        routing = set(sorted(set(range(count)) - set(self.dense_layer_ids))[: self.layers])
        return [moe if index in routing else dense for index in range(count)]

    @cached_property
    def stack(self) -> tuple[Layer, ...]:
        """Every layer in order, with all its bits filled in, and scaled to any totals that were given."""
        plain, params, values = self._settled(), 1.0, 1.0
        if self.shared_size is not None:
            params = _scale(self.shared_size - sum(e.bytes for e in self._outer), sum(e.bytes for e in plain))
        elif "shared_params" in self.model_fields_set or not self.kinds:
            params = _scale(self.shared_params - sum(e.params for e in self._outer), sum(e.params for e in plain))
        if "kv_size" in self.model_fields_set:
            values = _scale(self.kv_size, _kv_size(plain))
        return plain if params == values == 1 else self._settled(params, values)

    def _settled(self, params: float = 1, values: float = 1) -> tuple[Layer, ...]:
        kinds = {id(layer): layer for layer in self._listed}
        settled = {key: layer.settled(self.bits, self.kv_bits, params, values) for key, layer in kinds.items()}
        return tuple(settled[id(layer)] for layer in self._listed)

    @property
    def _outer(self) -> list[Weights]:
        rest = (each.model_copy(update={"bits": each.bits or self.bits}) for each in self.rest)
        return [self.embedding, self.head, *rest]

    @property
    def embedding(self) -> Weights:
        """Empty if the head's weights serve for both."""
        return Weights(group="embedding", params=self.embedding_params, bits=self.embedding_bits or self.bits)

    @property
    def head(self) -> Weights:
        return Weights(group="head", params=self.head_params, bits=self.head_bits or self.bits)

    @cached_property
    def weights(self) -> Counter[Weights]:
        """All but the routed experts, and how many times each occurs."""
        return Counter([*self._outer, *(each for layer in self.stack for each in layer.weights)])

    @cached_property
    def router(self) -> dict[str, Any]:
        """What synthetic routing follows, besides the shape.

        `shared` is the share of a token's feed-forward weights in a MoE layer that every token meets.
        """
        weights = (each for layer in self.stack if layer.routes for each in layer.weights)
        beside = sum(each.params for each in weights if each.group in ("shared", "mlp"))
        routed = self.layers * self.top_k * self.expert_params
        shared = beside / (beside + routed) if routed else 0
        return {"groups": self.groups, "top_groups": self.top_groups, "family": self.family, "shared": shared}

    @cached_property
    def expert_bytes(self) -> np.ndarray:
        """`[layers]`."""
        sizes = self.expert_size or [round(self.expert_params * self.bits_of_experts / 8)]
        return np.broadcast_to(np.array(sizes, np.int64), self.layers)

    @property
    def bits_of_experts(self) -> float:
        return self.expert_bits or self.bits

    @property
    def routed_bytes(self) -> int:
        """All routed experts, once each."""
        return sum(self.expert_bytes.tolist()) * self.experts

    @property
    def shared_bytes(self) -> int:
        return round(self.shared_bytes_each(1)) if self.shared_size is None else self.shared_size

    def shared_bytes_each(self, split: int) -> float:
        """The weights outside the routed experts, on each of `split` GPUs under tensor parallelism."""
        return sum(each.bytes * count / min(split, each.parts) for each, count in self.weights.items())

    @property
    def activation_bytes(self) -> int:
        return 2 * self.hidden if self.activation_size is None else self.activation_size

    @property
    def expert_activation_bytes(self) -> int:
        """A token on its way to or from a routed expert."""
        return 2 * self.expert_hidden if self.expert_hidden and self.activation_size is None else self.activation_bytes

    @cached_property
    def _held(self) -> tuple[Counter[tuple[Reach, int]], Counter[int]]:
        """Bytes over all layers: of an entry, by its reach and parts; and of state, by its parts."""
        entries, states = Counter[Any](), Counter[int]()
        for layer in self.stack:
            for term in layer.mixer.attention:
                entries[term.kept, term.parts] += term.bytes  # type: ignore[assignment]
            states[layer.mixer.state.parts] += layer.mixer.state.bytes
        return entries, states

    @property
    def state_bytes(self) -> int:
        """What a request holds whatever its length."""
        return self._held[1].total()

    @property
    def kv_growth(self) -> int:
        """What a token adds to the KV cache once every window is full."""
        return round(sum(size / reach.stride for (reach, _), size in self._held[0].items() if reach.limit == np.inf))

    def held_bytes(self, tokens: np.ndarray | float, split: int = 1) -> np.ndarray:
        """The KV cache and state of requests of these lengths, on each of `split` GPUs under tensor parallelism."""
        entries, states = self._held
        held = np.full(np.shape(tokens), sum(size / min(split, parts) for parts, size in states.items()))
        for (reach, parts), size in entries.items():
            held += reach.entries(tokens) * (size / min(split, parts))
        return held

    @property
    def total_params(self) -> int:
        return self.shared_params + self.layers * self.experts * self.expert_params

    @property
    def active_params(self) -> int:
        return self.shared_params + self.layers * self.top_k * self.expert_params

    @property
    def all_layers(self) -> int:
        return len(self.stack)

    @property
    def moe_layer_ids(self) -> list[int]:
        return [index for index, layer in enumerate(self.stack) if layer.routes]

    @property
    def config(self) -> dict[str, Any]:
        """This model as a scenario's mapping."""
        return self.model_dump(exclude_defaults=True)


def _kv_size(layers: Iterable[Layer]) -> float:
    return sum(term.bytes / term.stride for layer in layers for term in layer.mixer.attention if term.keeps)


def _scale(wanted: float, found: float) -> float:
    return max(wanted, 0) / found if found else 1.0


def load_model(name: str | Path, /, **changes: Any) -> Model:
    """A preset, a `config.json`, a checkpoint's folder, a GGUF file or a Hugging Face id."""
    fields = changed(model_fields(str(name), Path()), changes)
    try:
        return Model.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place, cause = ".".join(map(str, first["loc"])), first.get("ctx", {}).get("error", f"{first['msg']}.")
        raise InputError(": ".join(map(str, filter(None, (name, place, cause))))) from error


def changed(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A model's fields with `changes` laid over them, and without the figures that those outdate."""
    stale = {field for key in changes for field in _OUTDATED.get(key, ())}
    kept = {field: value for field, value in fields.items() if field not in stale}
    if "bits" in changes:
        kept |= {field: _without_bits(kept[field]) for field in ("kinds", "rest") if field in kept}
    if (
        "kv_bits" in changes
        and "kv_size" in kept
        and isinstance(bits := changes["kv_bits"], int | float)
        and 0 < bits <= 64
    ):
        kept["kv_size"] = f"{round(units.size(kept['kv_size']) * bits / kept.get('kv_bits', 16))} B"
    return kept | changes


def _without_bits(value: Any) -> Any:
    """Weights lose their own bits. Caches keep theirs."""
    if isinstance(value, dict):
        return {key: _without_bits(each) for key, each in value.items() if key != "bits" or "group" not in value}
    return [_without_bits(each) for each in value] if isinstance(value, list) else value
