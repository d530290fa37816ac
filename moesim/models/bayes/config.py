"""What a training config may say. Every key but `model.kind` has a default."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

RouterName = Literal["monte-carlo", "expected", "top-k", "switch", "dense"]
ROUTERS: tuple[RouterName, ...] = get_args(RouterName)
MAX_EXPERT_PARAMS = 2_000_000_000  # with gradients and Adam's moments, 32 GB


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LayerConfig(Section):
    """One MoE layer. `dense` stands one network, as wide as `top_k` experts, in its place."""

    router: RouterName = "monte-carlo"
    experts: int = Field(16, ge=2, le=1024)
    top_k: int = Field(2, ge=1)
    hidden: int = Field(ge=2, le=16384)
    expert_hidden: int = Field(ge=1, le=65536)
    capacity_factor: float = Field(1.25, gt=0)  # switch only
    prior_scale: float = Field(1.0, gt=0)  # the prior's standard deviation of a logit, for features of unit size

    @model_validator(mode="after")
    def _is_sparse_and_fits(self) -> Self:
        size = getattr(self, "layers", 1) * self.experts * 2 * self.hidden * self.expert_hidden
        if size > MAX_EXPERT_PARAMS:
            raise ValueError(
                f"The experts have {size:,} weights, past the limit of {MAX_EXPERT_PARAMS:,}. Shrink them."
            )
        if self.top_k >= self.experts:
            raise ValueError(f"top_k ({self.top_k}) must be less than experts ({self.experts}).")
        return self


class ImageConfig(LayerConfig):
    kind: Literal["image"]
    hidden: int = Field(32, ge=2, le=16384)
    expert_hidden: int = Field(64, ge=1, le=65536)
    width: int = Field(64, ge=1, le=256)  # channels of the ResNet's first stage
    pixels: int = Field(32, ge=8, le=512)  # images are cropped square and kept at this size
    upscale: int = Field(2, ge=1, le=8)  # the ResNet strides by 32, which leaves too little of a small image
    init: str = "scratch"  # or a ResNet-18: a Hugging Face id, or a safetensors file


class TokenConfig(LayerConfig):
    kind: Literal["token"]
    hidden: int = Field(128, ge=2, le=16384)
    expert_hidden: int = Field(192, ge=1, le=65536)
    layers: int = Field(6, ge=1, le=128)
    heads: int = Field(4, ge=1)
    context: int = Field(128, ge=2, le=32768)
    vocabulary: int = Field(2048, ge=256, le=262144)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.hidden % (2 * self.heads):
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of twice heads ({self.heads}).")
        return self


class AdapterConfig(Section):
    """Only the routers of a pretrained model are trained."""

    kind: Literal["adapter"]
    base: str  # a Hugging Face id or folder
    context: int = Field(128, ge=2, le=32768)
    prior_scale: float = Field(1.0, gt=0)  # the prior's standard deviation of a change in a logit
    router: ClassVar[str] = "adapter"


class MachineConfig(Section):
    scenario: str  # relative to the config file
    weight: float = Field(0.05, ge=0)  # the loss, in nats, of one expert that is not at hand in every layer


class Schedule(Section):
    steps: int = Field(1000, ge=1)
    batch: int = Field(16, ge=2, le=65536)  # images, or windows of `context` tokens
    learning_rate: float = Field(3e-3, gt=0)
    warmup: float = Field(0.05, ge=0, le=1)  # share of the steps
    cooldown: float = Field(1.0, ge=0, le=1)  # share of the steps after the warm-up over which the rate falls to 0
    weight_decay: float = Field(0.1, ge=0)
    beta: float = Field(1.0, ge=0)  # weight of the KL term; 1 gives the ELBO
    anneal: float = Field(0.3, ge=0, le=1)  # share of the steps over which β rises from 0
    balance: float = Field(0.01, ge=0)  # weight of the load-balancing loss
    save_every: int = Field(200, ge=1)


class Config(Section):
    model: Annotated[ImageConfig | TokenConfig | AdapterConfig, Field(discriminator="kind")]
    train: Schedule = Schedule.model_validate({})
    data: str = ""  # a folder, relative to the config file
    seed: int = Field(0, ge=0, lt=2**31)
    init: str = ""  # a token model's checkpoint to go on from, relative to the config file
    machine: MachineConfig | None = None

    @model_validator(mode="after")
    def _suits_the_model(self) -> Self:
        if self.init and self.model.kind != "token":
            raise ValueError(
                "`init` is for a token model. An image model has `model.init`, and an adapter `model.base`."
            )
        if self.machine and (self.model.kind == "image" or self.model.router in ("dense", "switch")):
            raise ValueError("`machine` is for an adapter, or a token model whose router is not `dense` or `switch`.")
        return self

    def with_paths(self, change: Callable[[str, str], str]) -> Self:
        """`change` is given the key and the path of `init` and of `machine.scenario`."""
        machine = self.machine and self.machine.model_copy(
            update={"scenario": change("machine.scenario", self.machine.scenario)}
        )
        return self.model_copy(update={"init": self.init and change("init", self.init), "machine": machine})
