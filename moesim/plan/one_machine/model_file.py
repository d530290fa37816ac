"""A model as llama.cpp loads it: the bytes of each layer, read from a GGUF file or estimated from a format's name."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from moesim.errors import InputError, located
from moesim.plan.one_machine.quants import BITS, Quant, find_quant, is_codebook, row_bits
from moesim.system.layers import Layer
from moesim.system.model import Model, load_model
from moesim.system.readers.sources import is_gguf

_EXACT_GROUPS = ("router", "vectors")  # llama.cpp keeps them in F32


@dataclass(frozen=True, eq=False)
class ModelFile:
    """`model` gives the shapes. The sizes here are bytes, and stand in place of its own."""

    model: Model
    quant: str
    shared: np.ndarray  # [all layers]
    expert: np.ndarray  # [all layers] one routed expert; zero in a layer with none
    embedding: float  # zero if the head serves for both
    head: float
    largest_tensor: float  # of a layer's routed experts
    codebook: float = 0  # the share of the experts' weights in such a format
    path: Path | None = None  # without one, the sizes are estimates
    trained_context: int = 0
    drafts: int = 0  # layers that llama.cpp numbers, and does not load

    @property
    def layers(self) -> int:
        return len(self.shared)

    @cached_property
    def experts(self) -> np.ndarray:
        """`[all layers]`: every routed expert."""
        return self.expert * self.model.experts

    @property
    def size(self) -> float:
        return self.shared.sum() + self.experts.sum() + self.embedding + self.head

    @property
    def vocabulary(self) -> float:
        return self.model.head_params / max(self.model.hidden, 1)

    @property
    def expert_width(self) -> float:
        model = self.model
        return model.expert_params / model.expert_matrices / max(model.expert_hidden or model.hidden, 1)

    @cached_property
    def dense_width(self) -> float:
        """Of the widest block that every token passes through."""
        blocks = (sum(e.params for e in layer.weights if e.group in ("mlp", "shared")) for layer, _ in self.kinds)
        return max(blocks) / self.model.expert_matrices / max(self.model.hidden, 1)

    @cached_property
    def kinds(self) -> list[tuple[Layer, np.ndarray]]:
        """Each different layer, and `[all layers]` whether a layer is that one."""
        stack = self.model.stack
        distinct = {id(layer): layer for layer in stack}.values()
        return [(layer, np.array([each is layer for each in stack])) for layer in distinct]

    def resized(self, size: float) -> Self:
        """With that many bytes in all. Mixes differ in their experts, except those of a model released in MXFP4."""
        others = self.size - self.experts.sum()
        wider = np.clip((size - self.experts.sum()) / others, 0.5, 2) if keeps_experts(self.model) else 1
        scale = (size - wider * others) / self.experts.sum()
        if not 0.4 < scale < 2.5:
            raise InputError(
                f"{self.model.name} in {self.quant} is about {self.size / 2**30:.3g} GiB, not {size / 2**30:.3g} GiB. "
                "Check the model and its quantisation."
            )
        experts = {"expert": self.expert * scale, "largest_tensor": self.largest_tensor * scale}
        return replace(
            self, shared=self.shared * wider, embedding=self.embedding * wider, head=self.head * wider, **experts
        )


def read_file(path: Path) -> ModelFile:
    from moesim.system.readers.gguf_header import first_part, read_header
    from moesim.system.readers.gguf_model import read_gguf

    with located(path):
        metadata, tensors = read_header(path)
        architecture = str(metadata.get("general.architecture"))
        model = Model.model_validate({"name": path.name, **read_gguf(metadata, tensors)})
    routed = [each for name, each in tensors.items() if "_exps" in name]
    quant = find_quant(path.stem)
    counts = (metadata.get(f"{architecture}.{key}") for key in ("context_length", "nextn_predict_layers"))
    context, drafts = (each if isinstance(each, int) else 0 for each in counts)
    return replace(
        as_it_is(model),
        quant=quant.name if quant else f"{model.bits_of_experts:.3g} bits",
        codebook=sum(e.params for e in routed if is_codebook(e.format)) / max(sum(e.params for e in routed), 1),
        largest_tensor=max((each.bytes for each in routed), default=0),
        path=first_part(path),
        trained_context=context,
        drafts=drafts,
    )


def as_it_is(model: Model) -> ModelFile:
    expert = np.zeros(model.all_layers)
    expert[model.moe_layer_ids] = model.expert_bytes
    shared = np.array([layer.bytes for layer in model.stack])
    head = model.shared_bytes - shared.sum() - model.embedding.bytes  # with what else lies outside the layers
    largest = expert.max() * model.experts / model.expert_matrices
    return ModelFile(model, f"{model.bits_of_experts:g} bits", shared, expert, model.embedding.bytes, head, largest)


def quantised(model: Model, quant: Quant) -> ModelFile:
    recipe, layers = quant.recipe, model.all_layers
    inputs = model.expert_hidden or model.hidden
    if not (inputs and model.expert_params):
        raise InputError(f"{model.name} does not give its experts' shape, so it cannot be sized in {quant.name}.")
    width, usual = model.expert_params // model.expert_matrices // inputs, row_bits(recipe.usual, model.hidden)
    down = np.array(
        [row_bits(recipe.wider if recipe.is_wider(n, layers) else recipe.usual, width) for n in range(layers)]
    )
    bits = (down + (model.expert_matrices - 1) * row_bits(recipe.usual, inputs)) / model.expert_matrices
    if keeps_experts(model):
        bits = down = np.full(layers, BITS["MXFP4"])
    # Some of a layer's other matrices are widened about as much as its experts are.
    others = quant.shared_bits or (usual if keeps_experts(model) else max(usual, float(bits.mean())))
    shared = [
        sum(w.params * (32 if w.group in _EXACT_GROUPS else others) for w in each.weights) for each in model.stack
    ]
    return ModelFile(
        model,
        quant.name,
        np.array(shared) / 8,
        bits * [layer.routes for layer in model.stack] * model.expert_params / 8,
        model.embedding_params * (quant.shared_bits or usual) / 8,
        model.head_params * max(row_bits(recipe.head, model.hidden), quant.shared_bits) / 8,
        max(down.max(), bits.max()) * model.expert_params * model.experts / model.expert_matrices / 8,
        codebook=is_codebook(recipe.usual) and not keeps_experts(model),
    )


def load_file(name: str, quant: Quant | None = None, **changes: Any) -> ModelFile:
    """A GGUF file as it is, or any model in `quant`. With `bits` among the changes, every weight has that many."""
    path = Path(name).expanduser()
    if is_gguf(path) and not changes:
        file = read_file(path)
        if quant is None or quant.name == file.quant:
            return file
        return replace(quantised(file.model, quant), trained_context=file.trained_context, drafts=file.drafts)
    model = load_model(name, **changes)
    return quantised(model, quant) if quant else as_it_is(model)


def keeps_experts(model: Model) -> bool:
    """Every GGUF file of gpt-oss has its experts in MXFP4, whatever its name says."""
    return model.family == "gpt_oss"
