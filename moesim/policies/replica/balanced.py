import numpy as np

from moesim.policies.base import Usage
from moesim.policies.cluster import Placement
from moesim.policies.replica._greedy import to_least_counted
from moesim.policies.replica.base import Replica


class Balanced(Replica):
    """Evens out tokens: each goes to the copy whose GPU has the fewest so far, wherever that is.

    Tokens that have no choice are counted first. It sees the whole step's routing, and gathering that is not charged.
    """

    name = "balanced"

    def usage(self) -> Usage:
        """One kernel counts the ids, and one deals them out."""
        return Usage(kernels=2)

    def choose(self, ids: np.ndarray, homes: np.ndarray, placement: Placement, layers: np.ndarray) -> np.ndarray:
        return to_least_counted(ids, placement, layers, whole_experts=False)
