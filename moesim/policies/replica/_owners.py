"""Dealing experts to caches, so that each has its share of the hot ones and of the misses."""

import numpy as np

from moesim.policies.cluster import EMPTY
from moesim.system.ledger import draw_up
from moesim.system.system import System


def expert_room(system: System, batch: int) -> np.ndarray:
    """`[units]`: the most bytes that each could give to experts, were there no KV cache."""
    whole = np.full(system.gpus, system.model.routed_bytes / system.parallel.experts)
    return draw_up(system, whole, 0, 0.0, batch).experts.reshape(system.units, -1).min(axis=1) * system.parallel.experts


def deal(rates: np.ndarray, allowed: np.ndarray, room: np.ndarray) -> np.ndarray:
    """`[layers, experts + 1]`: one of the units that are `allowed` `[layers, experts, units]` for each; or EMPTY.

    Experts with no choice go first, and then the hottest. Each goes to the unit that has the fewest of the layer for
    its `room`; of those, to the one with the least use in it, and then the fewest in all.
    """
    owner, weight = np.full((len(rates), rates.shape[1] + 1), EMPTY), 1 / np.maximum(room, 1.0)
    totals = np.zeros(len(room))
    for layer, choices in enumerate(allowed.sum(axis=2)):
        counts, uses = np.zeros((2, len(room)))
        for expert in np.lexsort((-rates[layer], choices > 1)):
            if len(units := np.flatnonzero(allowed[layer, expert])):
                unit = owner[layer, expert] = units[
                    np.lexsort((totals[units], uses[units], counts[units] + weight[units] / 2))[0]
                ]
                counts[unit] += weight[unit]
                totals[unit] += weight[unit]
                uses[unit] += rates[layer, expert] * weight[unit]
    return owner
