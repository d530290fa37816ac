"""A placement policy lays experts and their replicas over the GPUs."""

import numpy as np

from moesim.policies.base import Policy
from moesim.policies.cluster import EMPTY, Cluster, Placement
from moesim.policies.history import History

__all__ = ["EMPTY", "Cluster", "Placement", "Placer"]


class Placer(Policy):
    """Write `place`. A *unit* is a GPU, or a group of GPUs that slice each expert. A *place* is a slot on one."""

    kind = "placement"
    evens_out = False  # True has the engine spread each layer's work perfectly, which no real placement can

    cluster: Cluster

    def place(self, history: History) -> np.ndarray:
        """`[layers, units, places]` of expert ids, with EMPTY where a unit has fewer. Every expert needs a slot.

        `history` is the profile at the start, and the recent steps at a rebalance.
        """
        raise NotImplementedError

    def by_unit(self, unit_of_expert: np.ndarray) -> np.ndarray:
        """The result of `place` for one copy of each expert, from its unit: `[experts]` or `[layers, experts]`."""
        system = self.cluster.system
        units = np.broadcast_to(unit_of_expert, (system.model.layers, system.model.experts))
        order = units.argsort(axis=1, kind="stable")
        sorted_units = np.take_along_axis(units, order, axis=1)
        place = np.array([np.arange(len(row)) - np.searchsorted(row, row) for row in sorted_units])
        slots = np.full((len(units), system.units, place.max() + 1), EMPTY)
        slots[np.arange(len(units))[:, None], sorted_units, place] = order
        return slots
