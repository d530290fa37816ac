"""What a scenario says of compute: times of its own, and the serving software's overheads."""

import numpy as np
from pydantic import Field, PositiveFloat

from moesim.system.cost_table import FORECAST, ONCE, SHARED, CostTable
from moesim.system.deployment import Dispatch
from moesim.system.formulas import FIXED, REACHES
from moesim.system.hardware import Gpu
from moesim.system.spec import Count, Preset, Ratio, Size, Spec, Time


class Costs(Spec):
    """Each time replaces its own part of the GPU's. Without a GPU, what is left out is zero."""

    shared: Time | None = Field(None, description="A layer of a step, with its share of the head and of `engine.step`")
    expert: Time | None = Field(None, description="Each distinct expert that a GPU runs, with its share of launches")
    cpu_expert: Time | None = Field(None, description="Each distinct expert that the CPU runs, likewise")
    forecast: Time | None = Field(None, description="A layer, if a policy predicts")
    draft: Time | None = Field(None, description="Each drafted token of a step, for all its requests together")
    operation: Time | None = Field(None, description="Each operation of a policy's decisions, on the host")

    def over(self, table: CostTable) -> CostTable:
        """That table, with these times in place of its own."""
        parts = table.parts.copy()
        if self.forecast is not None:
            parts[FORECAST] = 0
            parts[FORECAST, :, FIXED] = self.forecast
        if self.shared is not None:
            parts[ONCE:] = 0
            parts[SHARED:, :, FIXED] = self.shared
            table = table._replace(issue=0.0)
        if self.expert is not None:
            table = table._replace(experts=_fixed(table.experts, self.expert), launch=np.zeros_like(table.launch))
        if self.cpu_expert is not None:
            table = table._replace(cpu=_fixed(table.cpu, self.cpu_expert), cpu_launch=0.0)
        if self.operation is not None:
            table = table._replace(operation=self.operation)
        if self.draft is not None:
            table = table._replace(draft=self.draft, draft_layers=0.0, draft_heads=0.0)
        return table._replace(parts=parts)


def _fixed(coefficients: np.ndarray, seconds: float) -> np.ndarray:
    fixed = np.zeros_like(coefficients)
    fixed[..., FIXED] = seconds
    return fixed


def no_costs(layers: int, gpus: int) -> CostTable:
    """The table in which nothing takes any time."""
    return CostTable(
        parts=np.zeros((SHARED + 1, gpus, REACHES + 2)),
        part_of=np.full(layers, SHARED),
        reaches=np.array([[1, np.inf, np.inf]]),
        experts=np.zeros((1, gpus, 5)),
        cpu=np.zeros((1, 3)),
        row_of=np.zeros(layers, np.int64),
        launch=np.zeros(gpus),
    )


class Limits(Spec):
    """An engine's own limits on a step, on GPUs with at least that much memory."""

    memory: Size = 0
    unless: str = Field("", description="Not on a GPU whose name has this in it")
    max_batch: Count
    max_batch_tokens: Count


class Engine(Preset):
    """What the serving software adds to the hardware's own times, and what it does unless it is told otherwise."""

    presets_file = "engines"

    step: Time = Field(0.0, description="Scheduling, each step")
    request: Time = Field(0.0, description="Sampling and bookkeeping, for each request of a step")
    kernels: Ratio = Field(0.0, description="Kernel launches for each operation of a layer")
    casts: Ratio = Field(0.0, description="Operations that quantise inputs, in a layer with FP8 or FP4 shared weights")
    indexer: Ratio = Field(0.0, description="Further operations of a layer that picks the tokens to attend to")
    expert: Time = Field(0.0, description="Starting on each expert that has tokens")
    edge: Ratio = Field(0.0, description="An expert's slice multiplies as if it were this many columns wider")
    eager: Time = Field(0.0, description="The host issues each operation of a step with prompts: no CUDA graph does")
    read_speed: PositiveFloat = Field(1.0, description="Of reading weights, relative to the GPU's measured kernels")
    math_speed: PositiveFloat = Field(1.0, description="Of matrix arithmetic")
    attention_speed: PositiveFloat = Field(1.0, description="Of attention, both its reads and its arithmetic")
    tuned: bool = Field(False, description="It runs the kernels of the GPU's `stack`")
    age: float = Field(0.0, ge=0, le=10, description="Years from its release to June 2026, when those were current")
    fp4: bool = Field(True, description="It multiplies FP4 weights as they are, on a GPU that can")
    ring: Ratio = Field(1.0, description="The share of a ring's hops that the engine's own all-reduce waits for")
    offload: Time = Field(0.0, description="The host reads the router's choice, in each layer that can miss")
    reserve: Size = Field(0, description="GPU memory for activations and the runtime")
    headroom: Ratio = Field(0.0, lt=1, description="The share of memory that the KV cache leaves free besides")

    front: Time = Field(0.0, description="A request's way through the HTTP server and back")
    tokenise: Time = Field(0.0, description="Each token of its prompt")
    lag: Ratio = Field(0.0, description="Decode steps by which scheduling ahead and streaming delay its first token")
    handoff: Time = Field(0.0, description="Arranging to move its KV cache, on a split fleet")
    acceptance: float = Field(0.6, ge=0, le=1, description="Of each draft in turn, for `plan` and `validate`")

    paged: bool = Field(True, description="It admits a request with room for its prompt alone, and preempts")
    mixes: bool = Field(True, description="Requests decode in a step that has their attention group's prompts")
    poll: Count = Field(1, description="While requests decode, it starts new prompts only every this many steps")
    balance: Count = Field(1, description="The same with several attention groups, unless each has a prompt")
    dispatch: Dispatch = Field("flat", description="The default of `parallel.dispatch`")
    limits: tuple[Limits, ...] = Field((), description="The defaults of `workload`. The last that suits the GPU holds")
    cuts_chunk: bool = Field(False, description="Their `max_batch_tokens` is shared by a server's attention groups")

    def accepted(self, drafts: int) -> float:
        """The mean tokens that a step yields, if a draft counts only once those before it are accepted."""
        return sum(self.acceptance**draft for draft in range(drafts + 1))

    def limits_on(self, gpu: Gpu, groups: int = 1) -> dict[str, int]:
        """`max_batch` and `max_batch_tokens` for each of a server's attention `groups`, if it has its own."""
        suited = [
            each for each in self.limits if gpu.memory >= each.memory and not (each.unless and each.unless in gpu.name)
        ]
        if not suited:
            return {}
        tokens = suited[-1].max_batch_tokens // (groups if self.cuts_chunk else 1)
        return {"max_batch": suited[-1].max_batch, "max_batch_tokens": max(tokens, 1)}
