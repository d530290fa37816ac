"""Where the experts are: what a placement policy answers, and the memory that it takes."""

import numpy as np

from moesim.errors import InputError
from moesim.policies import Placer
from moesim.policies.history import History
from moesim.policies.placement.base import EMPTY, Placement
from moesim.system.system import System


def place(placer: Placer, history: History) -> Placement:
    """Ask a placement policy, and check its answer."""
    system = placer.cluster.system
    slots, model = np.array(placer.place(history), np.int64), system.model
    if slots.ndim != 3 or slots.shape[:2] != (model.layers, system.units):
        raise InputError(
            f"placement `{placer.name}` gave shape {slots.shape}, not ({model.layers}, {system.units}, n)."
        )
    if slots.min() < EMPTY or slots.max() >= model.experts:
        raise InputError(f"placement `{placer.name}` names an expert outside 0 to {model.experts - 1}.")
    placement = Placement(slots, model.experts)
    if len(absent := np.argwhere(placement.copies[:, :-1] == 0)):
        raise InputError(f"placement `{placer.name}` has no slot for expert {absent[0, 1]} of layer {absent[0, 0]}.")
    return placement


def placed_bytes(system: System, placement: Placement) -> np.ndarray:
    """`[gpus]`."""
    slices = system.parallel.experts
    return ((system.model.expert_bytes // slices) @ (placement.slots != EMPTY).sum(axis=2)).repeat(slices)


def without_duplicates(placement: Placement) -> Placement:
    """The same, with at most one copy of an expert on each unit: a cache has no use for a second."""
    slots = np.sort(placement.slots, axis=2)
    repeated = slots[..., 1:] == slots[..., :-1]
    if not (repeated & (slots[..., 1:] != EMPTY)).any():
        return placement
    slots[..., 1:][repeated] = EMPTY
    return Placement(slots, placement.experts)
