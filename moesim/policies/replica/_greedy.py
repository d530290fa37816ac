"""The greedy choice of the copy whose unit has the least so far, counting tokens or experts."""

import numpy as np

from moesim.compiled import allocating
from moesim.policies.cluster import Placement


def to_least_counted(ids: np.ndarray, placement: Placement, layers: np.ndarray, whole_experts: bool) -> np.ndarray:
    """The slot for each of `ids`. With `whole_experts` an expert counts once, and all its tokens go to one copy."""
    tables = (placement.replicas[layers], placement.copies[layers], placement.slots.shape[1], placement.places)
    return _choose(np.ascontiguousarray(ids, np.int16), *tables, whole_experts)


@allocating
def _choose(
    ids: np.ndarray, replicas: np.ndarray, copies: np.ndarray, units: int, places: int, whole_experts: bool
) -> np.ndarray:
    steps, tokens, layers, top_k = ids.shape
    slots = np.empty(ids.shape, np.int32)
    counts = np.empty(units + 1, np.int64)  # the last is that of `nowhere`
    chosen = np.empty(copies.shape[1], np.int64)  # each expert's latest slot
    for step, layer in np.ndindex(steps, layers):
        counts[:], chosen[:] = 0, -1
        for replicated in (False, True):
            for token, choice in np.ndindex(tokens, top_k):
                expert = ids[step, token, layer, choice]
                if (copies[layer, expert] > 1) != replicated:
                    continue
                if chosen[expert] < 0 or not whole_experts:
                    best = replicas[layer, expert, 0]
                    for copy in range(1, copies[layer, expert]):
                        slot = replicas[layer, expert, copy]
                        if counts[slot // places] < counts[best // places]:
                            best = slot
                    counts[best // places] += 1
                    chosen[expert] = best
                slots[step, token, layer, choice] = chosen[expert]
    return slots
