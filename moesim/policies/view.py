"""All that a cache, prefetch or miss policy can see: its `World`, and the layer whose router has just `Fired`.

An expert's *key* is `layer * experts + expert`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from moesim.compiled import Floats, Hook, Ints, Struct, compiled
from moesim.policies.base import Policy
from moesim.policies.history import History
from moesim.policies.keys import ABSENT, CACHED, PINNED
from moesim.policies.step import Step
from moesim.system import formulas

__all__ = ["ABSENT", "CACHED", "NEVER", "PINNED", "Fired", "Future", "GpuPolicy", "World", "cpu_seconds"]
NEVER = 2.0**52
cpu_seconds = compiled(formulas.cpu_seconds)


class Future(Struct):
    """What will be asked for. Only a policy marked as a `bound` gets one. A *moment* is one layer of one step."""

    next_use: Floats  # [keys] the moment when each is next needed, or NEVER
    remoteness: Floats  # [keys] that, plus under one: the more, the sooner it is needed a second time
    moment: int
    bounds: Ints  # [moments + 1] in the three below
    accessed: Annotated[np.ndarray, np.int32, 1]  # keys
    following: Floats  # each one's `next_use` after that
    then: Floats  # and its `remoteness`

    def __init__(self, keys: int) -> None:
        self.next_use, self.remoteness = np.full((2, keys), NEVER)

    def keys(self, ahead: int) -> list[int]:
        """The set of the layer that many on, which is at most a step."""
        return self.accessed[self.bounds[self.moment + ahead] : self.bounds[self.moment + ahead + 1]].tolist()

    @compiled
    def fire(self) -> None:
        """Move on to the next layer. The engine calls it."""
        self.moment += 1
        for access in range(self.bounds[self.moment], self.bounds[self.moment + 1]):
            key = self.accessed[access]
            self.next_use[key], self.remoteness[key] = self.following[access], self.then[access]


@dataclass(frozen=True)
class World:
    """One GPU's part of a run. Sizes are bytes and times are seconds."""

    layers: int  # that have experts
    experts: int  # in each layer
    top_k: int  # experts that a token uses in a layer
    sizes: list[int]  # [layers] of an expert on this GPU
    room: int  # for all of this GPU's experts
    batch: int  # decode tokens that a step is expected to have, over all GPUs
    placed: np.ndarray  # [keys] whether the placement has this GPU run each expert
    held: np.ndarray  # [keys] ABSENT (0), CACHED (1) or PINNED (2), as of now
    copy_seconds: list[float]  # [layers] to load an expert over idle links
    copy_latency: float  # the part of a copy's time that each chunk pays again
    expert_seconds: list[float]  # [layers] to run an expert on one token
    launch_seconds: float  # paid once by a layer that runs any expert
    shared_seconds: float  # between one layer's experts and the next router, roughly
    offload_seconds: float  # the part of `shared_seconds` that only a layer that can miss pays
    forecast_seconds: float  # what `predicts` costs each layer
    forecast_bytes: int  # what reading two forecasts takes from `room`
    operation_seconds: float  # of one of a Usage's operations
    cpu_costs: np.ndarray  # [layers, coefficients] for `cpu_seconds`
    profile: History  # the routing that a policy may learn from beforehand
    signals: dict[str, dict[str, Any]]  # the signals that cover the replayed tokens, with their notes
    policies: dict[str, Any]  # this GPU's cache, prefetch and miss policies, by kind
    step: Step  # for compiled policies
    future: Future | None = None  # for a `bound`

    @property
    def keys(self) -> int:
        """`layers * experts`. An expert's key is `layer * experts + expert`."""
        return self.layers * self.experts

    @property
    def slots(self) -> int:
        """How many experts fit."""
        return self.room // max(self.sizes)

    def cpu_seconds(self, tokens: int, layer: int) -> float:
        """To run an expert on the CPU."""
        return formulas.cpu_seconds(self.cpu_costs[layer].tolist(), tokens)


class Fired(Struct):
    """A layer's router has chosen experts for a step's tokens. The engine reuses this object, so do not keep it."""

    layer: int  # whose router it is
    idle: float  # in `predict`: the seconds that the link is free before the next router
    on_cpu: int  # in `predict`: how many of this layer's experts the CPU runs

    # The rest of the fields are for the engine and compiled policies. In Python, use the properties and methods.
    step: Step
    count: int  # of `needed`
    needed: Ints  # the keys that this GPU must run
    loads: Ints  # [experts] the tokens of each that is needed
    absent: int  # how many of `needed` are not resident
    choices: int  # how many of those are not on their way either, and so are in `missing`
    missing: Ints  # keys
    answer: Ints  # where a kernel writes its keys or experts, before it returns their number

    def __init__(self, step: Step) -> None:
        layers, experts, self.step = step.trace.layers, step.trace.experts, step
        self.needed, self.loads, self.missing = np.zeros((3, experts + 1), np.int64)
        self.answer = np.zeros((layers + 1) * experts + 1)

    def give(self, values: Iterable[int]) -> int:
        """Put a Python policy's answer in `answer`. Return its length."""
        values = values if isinstance(values, list) else list(values)
        if len(values) > len(self.answer):
            self.answer = np.zeros(len(values))
        self.answer[: len(values)] = values
        return len(values)

    @property
    def keys(self) -> list[int]:
        """The keys of the distinct experts that this GPU must run now."""
        return self.needed[: self.count].tolist()

    @property
    def tokens(self) -> list[int]:
        """How many tokens each of `keys` has."""
        return self.loads[self.needed[: self.count] - self.layer * self.step.trace.experts].tolist()

    @property
    def requests(self) -> np.ndarray:
        """`[tokens]`: the request of each of the step's tokens, over all GPUs."""
        return self.step.requests[: self.step.tokens].copy()

    @property
    def decoding(self) -> int:
        """How many of the step's tokens are decode tokens. They come before the prompts' tokens."""
        return self.step.decoding

    @property
    def token_ids(self) -> np.ndarray | None:
        """`[tokens]` in the model's vocabulary, if the trace has them."""
        known = self.step.trace.token_ids
        return None if known is None else known[self.step.rows[: self.step.tokens]]

    @property
    def ids(self) -> np.ndarray:
        """`[tokens, k]`: each token's experts in this layer."""
        return self.step.ids[: self.step.tokens, self.layer].copy()

    @property
    def ids_so_far(self) -> np.ndarray:
        """`[tokens, layer + 1, k]`: each token's experts in the layers up to this one."""
        return self.step.ids[: self.step.tokens, : self.layer + 1].copy()

    def signal(self, name: str) -> np.ndarray:
        """`[tokens, experts]`: what a signal of the trace says at this layer; zeros where it says nothing."""
        return self.step.reader(name, "numbers").values()[:, self.layer].copy()

    def chance(self, name: str) -> np.ndarray:
        """`[experts]`: by a signal of probabilities, the chance that any of the step's tokens uses each expert."""
        return self.step.reader(name).chance(self.layer).copy()


class GpuPolicy(Policy):
    """A cache, prefetch or miss policy. Each offloading GPU has its own instance of each.

    In each layer the engine calls `observe` on all three. It then asks the miss policy about the missing experts, the
    cache for a victim whenever it needs a slot, and the prefetcher what to copy once the demand loads are done.
    """

    world: World
    # A built-in policy makes this in `start`: a Struct whose compiled methods stand for its own. The engine calls those
    # directly, unless a subclass overrides the method in Python. `super()` then reaches the same kernel.
    _kernel: Any = None

    def observe(self, fired: Fired) -> None:
        """Learn from a layer, before any of its experts is loaded."""
        if hasattr(self._kernel, "observe"):
            self._kernel.observe(fired)

    def observe_hook(self, fired: Fired) -> Hook:
        """How the engine calls `observe`."""

        def call() -> None:
            self.observe(fired)

        if self._overrides(GpuPolicy, "observe"):
            return Hook(call)
        return Hook(getattr(self._kernel, "observe", None), Fired)
