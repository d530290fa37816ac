"""A replica policy sends each token to one copy of each of its experts."""

from typing import Annotated, Any

import numpy as np

from moesim.compiled import Floats, Ints, Struct
from moesim.policies.base import Policy
from moesim.policies.cluster import Cluster, Placement
from moesim.policies.step import Step
from moesim.policies.view import World


class Caches(Struct):
    """The offloading GPUs as a router fires, for a kernel. What each holds is in its World."""

    layer: int
    step: Step
    capacity: Floats  # [links] after the faults so far
    slowdown: Floats  # [gpus] likewise
    arriving: Ints  # [gpus] the key that has a slot there but has not landed, or NO_KEY
    busy_for: Floats  # [gpus] seconds until the copy in flight lands
    takes: Annotated[np.ndarray, np.uint8, 2]  # [gpus, layers] whether it can load an expert that it does not own

    def __init__(self, step: Step, capacity: np.ndarray, slowdown: np.ndarray, takes: np.ndarray) -> None:
        self.step, self.capacity, self.slowdown, self.takes = step, capacity, slowdown, takes
        self.arriving, self.busy_for = np.zeros((2, len(takes)))


class Replica(Policy):
    """Write `choose`, or `table` if the choice is fixed. It is asked only if some expert has several copies."""

    kind = "replica"
    follows_caches = False  # True has `choose` asked for one layer at a time, as its router fires, if GPUs offload

    cluster: Cluster
    worlds: list[World]  # one for each GPU that offloads; set after `start`

    def choose(self, ids: np.ndarray, homes: np.ndarray, placement: Placement, layers: np.ndarray) -> np.ndarray:
        """The slot for each of `ids`, both `[steps, tokens, layers, k]`. Decide each step and layer on its own.

        `homes` `[tokens]` is the GPU that each token starts from, and `layers` says which layers these are.
        """
        raise NotImplementedError

    def table(self, placement: Placement) -> np.ndarray | None:
        """`[gpus, layers, experts + 1]` slots, if each home always takes the same copy. `choose` is then not asked."""
        return None

    def is_free(self, tokens: int, placement: Placement) -> bool:
        """Whether a step of that many tokens does none of the work of its `usage`, and so is not charged for it."""
        return False

    def owners(self, placement: Placement) -> Placement:
        """The copies that offloading GPUs are warmed with, and may pin or prefetch. The others load only on demand."""
        return placement

    def steering(self) -> Any:
        """If it `follows_caches`: a compiled method that takes Caches, mends its `table` and says whether it did."""
        return None


def halves(homes: np.ndarray, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of each half of a batch under `parallel.overlap`. Each attention group deals its own in turn."""
    order = (homes // group_size).argsort(kind="stable")
    return order[::2], order[1::2]
