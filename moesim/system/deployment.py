"""How a model is laid over the hardware and served: parallelism, memory budgets, load and faults."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, WithJsonSchema, field_validator, model_validator

from moesim import units
from moesim.errors import InputError
from moesim.system.model import Model
from moesim.system.spec import Count, Fraction, Frequency, Size, Spec, Time, Whole

CLOCK_UNITS = {unit: units.TIMES[unit] for unit in ("s", "ms", "us", "ns", "min", "h")} | {"days": 86_400.0}
Dispatch = Literal["flat", "hierarchical", "per-expert", "all-gather", "deepep"]
MAX_REQUESTS = 1_000_000
MAX_REQUEST_TOKENS = 10_000_000
_Tokens = Annotated[Whole, Field(le=MAX_REQUEST_TOKENS)]


class Parallel(Spec):
    """A layer's experts are spread over all the GPUs of its stage. A group is that many neighbouring GPUs."""

    pipeline: Count = Field(1, description="Stages, each with its share of a server's layers and GPUs")
    attention: Count = Field(
        1, description="GPUs in a tensor-parallel group, which all-reduces twice a layer; groups are data-parallel"
    )
    experts: Count = Field(1, description="GPUs that each expert is sliced across. Placement treats them as one")
    dispatch: Dispatch = Field(
        "flat",
        description="A token goes once to each GPU, node or expert; to all; or as in DeepEP. An engine has its own",
    )
    fp8_dispatch: bool = Field(
        False, description="Dispatch sends 8 bits, and a 32-bit scale for each 128; combine stays at 16"
    )
    overlap: bool = Field(
        False,
        description="Two half batches hide each other's traffic. Each reads the weights, so it pays only if large",
    )

    def for_role(self, role: str) -> Self:
        """With DeepEP in its mode for such a server: low-latency for decode alone, and otherwise normal."""
        if self.dispatch != "deepep":
            return self
        mode = {"dispatch": "per-expert" if role == "decode" else "hierarchical"}
        return self.model_copy(
            update=mode | ({} if "fp8_dispatch" in self.model_fields_set else {"fp8_dispatch": True})
        )


def _check_amount(value: Any) -> int | str:
    text = str(value).strip()
    if text.isdecimal() and int(text) < 2**31:
        return int(text)
    if isinstance(value, int | float):
        raise InputError(f"'{value}' is not a number of slots. Write slots (64), a share ('50%') or a size ('8 GiB').")
    if text.endswith("%"):
        if units.parse(text, units.SHARES, "50%") > 1:
            raise InputError(f"'{text}' is more than all the experts.")
    else:
        units.size(text)
    return text


Amount = Annotated[int | str, BeforeValidator(_check_amount), WithJsonSchema({"type": ["integer", "string"]})]


def amount_bytes(amount: int | str, model: Model) -> int:
    """Slots, a share of all routed experts, or a size, as bytes. A slot holds the largest expert."""
    if isinstance(amount, int):
        return amount * int(model.expert_bytes.max())
    if amount.endswith("%"):
        return round(units.parse(amount, units.SHARES, "50%") * model.routed_bytes)
    return units.size(amount)


class Budget(Spec):
    """Memory. With no `experts`, they all stay resident if they fit beside the longest request's KV cache.

    If not, the KV cache takes what a full batch needs, up to half of the free memory, and experts get the rest.
    """

    experts: Amount | None = Field(
        None, description="For each GPU: slots (64), a share of all routed experts (50%), or a size (8 GiB)"
    )
    gpu: Size | None = Field(
        None, description="For each GPU's weights and KV cache in all. Default: its memory less `engine.reserve`"
    )
    kv: Size | None = Field(None, description="For each GPU. Default: what the experts leave")
    host: Amount | None = Field(None, description="For each node's experts, in the same forms; the disk holds the rest")


class Arrivals(Spec):
    """A Poisson rate, or a file of real arrivals with their lengths."""

    rate: Frequency | None = None
    file: str | None = None
    unit: Literal["s", "ms", "us", "ns", "min", "h", "days"] | None = Field(
        None, description="Of a file's times, if they are numbers. A spreadsheet's day numbers are days"
    )
    speedup: float = Field(1.0, gt=0, description="Plays a file this many times faster")

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {"rate" if key == "poisson" else key: each for key, each in value.items()}
        is_rate = not isinstance(value, str) or value.replace(" ", "").endswith(tuple(units.FREQUENCIES))
        return {"rate" if is_rate else "file": value}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.rate is None) == (self.file is None):
            raise InputError("Give either `rate`, such as '20/s', or `file`.")
        return self


class Slo(Spec):
    """A request is good if it meets both. Its TPOT is the mean over its tokens."""

    ttft: Time | None = Field(None, description="Time to first token")
    tpot: Time | None = Field(None, description="Time per output token")


class Range(Spec):
    """Each request's length is drawn uniformly, both ends included."""

    min: _Tokens
    max: _Tokens

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise InputError(f"`min` is {self.min}, which is more than `max`, {self.max}. Lower it, or swap them.")
        return self


def ends(length: int | Range) -> tuple[int, int]:
    """The shortest and the longest."""
    return (length.min, length.max) if isinstance(length, Range) else (length, length)


def _length(value: Any) -> int | Range | None:
    """Validates only the form that was written, so that a fault is reported once and at its own key."""
    if isinstance(value, dict | Range):
        return Range.model_validate(value)
    if isinstance(value, list) or re.fullmatch(r"\d+ *(-|–|\.\.|to) *\d+", str(value)):
        raise InputError("Write a range as {min: 819, max: 1024}. To run each of several lengths, use `sweep`.")
    return None if value is None else TypeAdapter(_Tokens).validate_python(value)


Length = Annotated[int | Range | None, BeforeValidator(_length)]


class Workload(Spec):
    """By default each of the trace's requests is replayed once, one at a time, at its own length."""

    concurrency: Count | None = Field(
        None,
        le=MAX_REQUESTS,
        description="Requests in flight in the whole fleet. Default: 1, or no limit with `arrivals`",
    )
    arrivals: Arrivals | None = None
    requests: Count | None = Field(
        None,
        le=MAX_REQUESTS,
        description="Default: the trace's, but at least `concurrency`, and at least 200 for a rate",
    )
    prompt_tokens: Length = Field(None, description="A number, or a range. Default: the trace's")
    output_tokens: Length = Field(None, description="A number, or a range. Prefill yields the first of them")
    shared_tokens: _Tokens = Field(0, description="Every prompt begins with the same tokens, this many")
    start: Literal["settled", "together"] | None = Field(
        None, description="A closed loop begins with its requests out of step, or with all of them at their prompts"
    )
    prefilled: bool = Field(False, description="Prompts arrive as KV cache, as at a decode-only server")
    max_batch: Count = Field(256, description="Requests that an attention group runs together. An engine has its own")
    max_batch_tokens: Count = Field(2048, description="Tokens in its step, likewise; prompts are cut to fit")
    warmup: Whole = Field(0, description="Steps left out of the figures")
    slo: Slo | None = Field(None, description="Limits on latency, for goodput")

    @field_validator("output_tokens")
    @classmethod
    def _some_output(cls, length: int | Range | None) -> int | Range | None:
        if length is not None and ends(length)[0] < 1:
            raise InputError("A request has at least one output token. Write 1 or more.")
        return length


class Pool(Spec):
    """Servers that are alike. Their `parallel` and `budget` are the scenario's, with these changes."""

    role: Literal["prefill", "decode", "both"] = "both"
    count: Count = Field(1, description="Servers")
    gpus: Count | None = Field(None, description="Of each. Left out, they share those that no other server names")
    parallel: Parallel = Parallel()
    budget: Budget = Budget()
    max_batch: Count | None = Field(None, description="In place of the workload's")
    max_batch_tokens: Count | None = Field(None, description="In place of the workload's")


class Speculation(Spec):
    """Each decode step verifies a request's drafted tokens beside its own."""

    drafts: Count = Field(le=64, description="Drafted tokens of a request in each step")
    accepted: float = Field(ge=1, description="The mean tokens that a step yields, from 1 to drafts + 1")

    @model_validator(mode="after")
    def _within_reach(self) -> Self:
        if self.accepted > self.drafts + 1:
            raise InputError(f"With {self.drafts} drafts a step yields at most {self.drafts + 1} tokens.")
        return self


class Kv(Spec):
    """How servers keep the KV cache."""

    paged: bool | None = Field(
        None, description="Requests grow, and are preempted. Default: the engine's, if experts fit and a batch may not"
    )
    prefix_cache: bool | None = Field(
        None, description="Default: on with `hash_ids` or `workload.shared_tokens`. True also matches a trace's tokens"
    )
    host: Size = Field(0, description="RAM for each server's prefix cache, behind that of its GPUs")


class Rebalance(Spec):
    """Runs the placement policy again on recent routing, and copies what moves in the background."""

    every: Count = Field(description="Steps between placements, each made for the routing since the last")
    trigger: Literal["timer", "ids", "variance"] = Field(
        "timer",
        description="`ids` skips one unless the last 8 or more requests' loads changed; `variance` asks the routers",
    )


class Fault(Spec):
    """A GPU, or one of its links, slows or fails. It takes effect with the first step that starts after `at`."""

    at: Time = Field(description="Simulated time")
    gpu: Whole = Field(description="Its number, from 0")
    link: Literal["pcie", "pcie_switch", "nvlink", "network"] | None = Field(
        None, description="Left out, the GPU itself"
    )
    speed: Fraction | None = Field(
        None, description="The share of its healthy speed, so 1 recovers. Left out, it fails for good"
    )
    recovery: Literal["reload", "skip"] = Field("reload", description="For lost experts that have no other replica")
