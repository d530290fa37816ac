"""All that a placement, replica or routing policy can see: the cluster, and where its experts are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moesim.policies.history import History
from moesim.system.servers import StageSite
from moesim.system.system import System
from moesim.trace.coverage import chosen

EMPTY = -1


@dataclass(frozen=True)
class Cluster:
    """All that a placement, replica or routing policy knows beforehand."""

    system: System
    site: StageSite  # its GPUs and layers among the whole fleet's and the whole model's
    batch: int  # requests that are expected to decode in a step, over all GPUs
    profile: History
    rng: np.random.Generator
    capacity: np.ndarray  # [links] bytes a second, after the faults so far
    # Of slots `[steps, tokens, layers, k]`, a unit's places and the tokens' homes: `[steps, layers]` of dispatch plus
    # combine, on idle links as fast as they are now.
    link_seconds: Callable[[np.ndarray, int, np.ndarray], np.ndarray]

    @property
    def tokens(self) -> int:
        """That those bring to a step, with their drafts."""
        return self.batch * (1 + self.system.drafts)

    @cached_property
    def slowdown(self) -> np.ndarray:
        """`[gpus]`: how many times longer each takes to compute, after the faults so far."""
        return np.ones(self.system.gpus)

    @property
    def is_slowed(self) -> bool:
        """Whether a fault has changed the speed of any GPU or link."""
        nominal = self.system.topology.capacity
        return bool((self.slowdown != 1).any() or (self.capacity[: len(nominal)] != nominal).any())


@dataclass(frozen=True, eq=False)
class Placement:
    """`slots[layer, unit, place]` is an expert id, or EMPTY. A *slot* is `unit * places + place`."""

    slots: np.ndarray
    experts: int

    @property
    def places(self) -> int:
        """Slots of a layer on each unit."""
        return self.slots.shape[2]

    @property
    def nowhere(self) -> int:
        """The slot, one past the last, of NO_EXPERT and of an expert that has no copy."""
        return self.slots[0].size

    @cached_property
    def copies(self) -> np.ndarray:
        """`[layers, experts + 1]`: each expert's number of copies. Index -1, for NO_EXPERT, has none."""
        return (self.replicas != self.nowhere).sum(axis=2)

    @cached_property
    def replicas(self) -> np.ndarray:
        """`[layers, experts + 1, most copies]`: each expert's slots in order, padded with `nowhere`."""
        flat = self.slots.reshape(len(self.slots), -1)
        layer, slot = np.nonzero(flat != EMPTY)
        key = layer * self.experts + flat[layer, slot]
        order = key.argsort(kind="stable")
        copy = np.arange(len(key)) - np.searchsorted(key[order], key[order])
        replicas = np.full((len(flat), self.experts + 1, copy.max() + 1), self.nowhere, np.int32)
        replicas[layer[order], flat[layer, slot][order], copy] = slot[order]
        return replicas

    def placed(self, unit: int) -> np.ndarray:
        """`[layers * experts]`: whether a unit has each expert."""
        return chosen(self.slots[:, unit], self.experts).ravel()
