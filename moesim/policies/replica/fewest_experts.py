import numpy as np

from moesim.policies.base import Usage
from moesim.policies.cluster import Placement
from moesim.policies.replica._greedy import to_least_counted
from moesim.policies.replica.base import Replica


class FewestExperts(Replica):
    """Sends all of an expert's tokens to one copy: that on the GPU with the fewest experts to run so far.

    This is METRO's greedy rule (Yu et al., 2025, arXiv:2512.09277). METRO takes the experts in whatever order its
    threads run; this counts those with one copy first. METRO learns the whole step's routing by an all-gather in
    place of dispatch; here tokens are dispatched as usual, and gathering the routing is not charged.
    """

    name = "fewest-experts"

    def usage(self) -> Usage:
        """One kernel counts the ids, and one picks the copies."""
        return Usage(kernels=2)

    def choose(self, ids: np.ndarray, homes: np.ndarray, placement: Placement, layers: np.ndarray) -> np.ndarray:
        return to_least_counted(ids, placement, layers, whole_experts=True)
