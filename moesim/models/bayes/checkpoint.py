"""A checkpoint: one safetensors file with the weights, the config, and the tokenizer or the names of the classes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from tokenizers import Tokenizer
from torch import Tensor

from moesim.errors import InputError
from moesim.files import atomic
from moesim.forecast import Posterior
from moesim.models.bayes.adapter import Adapter
from moesim.models.bayes.config import AdapterConfig, Config, ImageConfig
from moesim.models.bayes.image_model import ImageModel
from moesim.models.bayes.layer import moe_layers
from moesim.models.bayes.transformer import TokenModel

KEY = "moesim.checkpoint"
OPTIMIZER = "optimizer/"  # the prefix of the tensors that only an unfinished run keeps
POSTERIOR = "posterior/"

Model = ImageModel | TokenModel | Adapter


class Header(BaseModel):
    format_version: Literal[1] = 1
    config: Config
    data: str  # the folder's name
    fingerprint: str  # of the data
    classes: list[str] = []
    tokenizer: str = ""  # JSON, as the tokenizers library writes it
    gates: tuple[int, ...] = ()  # an adapter's layers, experts and hidden size
    revision: str = ""  # of its base
    step: int = 0
    devices: list[str] = []  # all that it was trained on
    metrics: dict[str, dict[str, Any]] = {}  # by split


@dataclass(frozen=True)
class Checkpoint:
    model: Model
    header: Header
    optimizer: dict[str, Tensor]
    posteriors: Sequence[Posterior] = ()  # each router's, over the training data. An unfinished run has none

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.header.tokenizer)


def build_model(header: Header) -> Model:
    config = header.config.model
    if isinstance(config, AdapterConfig):
        return Adapter(config, header.gates)
    return ImageModel(config, len(header.classes)) if isinstance(config, ImageConfig) else TokenModel(config)


def model_mapping(model: Model) -> dict[str, int]:
    """The model as a scenario spells it out."""
    if isinstance(model, Adapter):
        return dict(zip(("layers", "experts", "hidden"), model.router_shifts.shape, strict=True))
    layers = moe_layers(model)
    first = layers[0]
    expert = sum(each.numel() for each in first.experts[0].parameters())
    total = sum(each.numel() for each in model.parameters())
    return {
        "layers": len(layers),
        "experts": len(first.experts),
        "top_k": first.router.top_k if first.router else 1,
        "hidden": model.config.hidden,
        "expert_params": expert,
        "shared_params": total - len(layers) * len(first.experts) * expert,
        "bits": 16,
    }


def save_checkpoint(
    path: Path,
    model: Model,
    header: Header,
    optimizer: dict[str, Tensor] | None = None,
    posteriors: Sequence[Posterior] = (),
) -> None:
    """With the optimizer's state, everything is kept exactly. Without it, parameters are kept in 16 bits."""
    tensors = model.state_dict()
    if optimizer is None:
        tensors |= {name: value.detach().half() for name, value in model.named_parameters()}
    else:
        tensors |= {OPTIMIZER + name: value for name, value in optimizer.items()}
    for layer, posterior in enumerate(posteriors):
        tensors |= {f"{POSTERIOR}{layer}/{name}": torch.tensor(array) for name, array in vars(posterior).items()}
    data = save({name: value.cpu().contiguous() for name, value in tensors.items()}, {KEY: header.model_dump_json()})
    with atomic(path) as scratch:
        scratch.write_bytes(data)


def is_own_model(name: str) -> bool:
    """Whether a model's name is a file with all its weights, and not an adapter, a Hugging Face id or a folder."""
    if not Path(name).is_file():
        return name.endswith(".safetensors")
    try:
        with safe_open(name, "pt") as file:
            return "router_shifts" not in file.keys()  # noqa: SIM118 (it is no dict)
    except (SafetensorError, OSError):
        return True  # `load_checkpoint` says what is wrong with it


def load_checkpoint(path: Path | str, device: torch.device | str = "cpu") -> Checkpoint:
    """The model comes back in float32, ready to evaluate."""
    mend = "Give a checkpoint that `moesim train` wrote."
    try:
        with safe_open(path, "pt") as file:
            described = (file.metadata() or {}).get(KEY)
            tensors = load_file(path) if described else {}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: cannot be read as a safetensors file ({error}). {mend}") from error
    if not described:
        raise InputError(f"{path}: not one of moesim's models; it is a trace, or from another architecture. {mend}")
    optimizer = {name.removeprefix(OPTIMIZER): tensors.pop(name) for name in list(tensors) if OPTIMIZER in name}
    fitted = {name.removeprefix(POSTERIOR): tensors.pop(name) for name in list(tensors) if POSTERIOR in name}
    try:
        header = Header.model_validate_json(described)
        with torch.device("meta"):  # the header's sizes claim no memory until the weights bear them out
            model = build_model(header)
        model.load_state_dict(tensors, assign=True)
        layers = range(len(moe_layers(model)) if fitted else 0)
        posteriors = [Posterior(*(fitted[f"{at}/{part.name}"].numpy() for part in fields(Posterior))) for at in layers]
    except (ValueError, RuntimeError, KeyError) as error:
        raise InputError(f"{path}: its weights or its header are from another architecture. {mend}") from error
    return Checkpoint(model.to(device).float().eval(), header, optimizer, posteriors)
