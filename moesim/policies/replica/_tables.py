"""Fixed choices of copies, which cost nothing at run time. A table is `[gpus, layers, experts + 1]` slots."""

import numpy as np

from moesim.policies.cluster import EMPTY, Placement
from moesim.policies.replica._expert_times import Curves
from moesim.system.system import System
from moesim.trace.statistics import loads


def look_up(table: np.ndarray, ids: np.ndarray, homes: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """The slots that `Replica.choose` would return."""
    _, depth, columns = table.shape
    # NO_EXPERT lands on the last column of the row before, which holds `nowhere` too.
    return table.take(ids + ((homes[:, None] * depth + layers) * columns)[..., None])


def nearest_copies(system: System, placement: Placement) -> np.ndarray:
    """Each GPU's own copy, else one in its node, else any. GPUs share equally near copies in turn."""
    several, unit_node = placement.copies > 1, system.topology.node[:: system.parallel.experts]
    replicas = placement.replicas[several]  # [replicated experts, most copies]
    table = np.tile(placement.replicas[..., 0], (system.gpus, 1, 1))
    for gpu, node in enumerate(system.topology.node):
        hops = (np.arange(system.units) != gpu // system.parallel.experts).astype(np.int8) + (unit_node != node)
        distance = np.append(hops, 3)[replicas // placement.places]
        tied = distance == distance.min(axis=1, keepdims=True)
        pick = (tied.cumsum(axis=1) > (gpu % tied.sum(axis=1))[:, None]).argmax(axis=1)
        table[gpu][several] = replicas[np.arange(len(replicas)), pick]
    return table


def single_copies(system: System, placement: Placement, ids: np.ndarray, curves: Curves) -> np.ndarray:
    """One copy of each expert for all GPUs, to even out the units' time in steps `[steps, tokens, layers, k]`.

    In each layer it solves an assignment of experts to slots. A unit's n-th slot costs n times the expert's mean time
    there, so a unit is dearer the more experts it runs.
    """
    from scipy.optimize import linear_sum_assignment  # it is slow to load

    table, places = placement.replicas[..., 0].copy(), placement.places
    for layer, slots in enumerate(placement.slots):
        experts = np.unique(slots[slots != EMPTY])
        tokens = loads(ids[:, :, layer].swapaxes(0, 1), placement.experts)[:, experts]  # steps stand for layers
        # An expert that these steps never used counts as used once.
        seconds = (curves.seconds[:, tokens].sum(axis=1) + curves.seconds[:, 1:2])[curves.kind[layer]].T
        holds = slots == experts[:, None, None]  # [experts, units, places]
        cost = np.where(holds.any(axis=2), seconds, np.inf)[..., None] * np.arange(1, places + 1)
        unit = linear_sum_assignment(cost.reshape(len(experts), -1))[1] // places
        table[layer, experts] = unit * places + holds[np.arange(len(experts)), unit].argmax(axis=1)
    return np.tile(table, (system.gpus, 1, 1))
