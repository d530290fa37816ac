import numpy as np

from moesim.policies.cluster import Placement
from moesim.policies.replica._tables import look_up, nearest_copies
from moesim.policies.replica.base import Replica


class Nearest(Replica):
    """Takes the copy on the token's own GPU, else one in its node, else any. GPUs share equally near copies in turn.

    This is SGLang's `static` dispatch, but for ties. SGLang sends a whole node to the first of its own copies, and
    shuffles the GPUs before it deals them to the copies elsewhere.
    """

    name = "nearest"

    _placement: Placement | None = None

    def table(self, placement: Placement) -> np.ndarray | None:
        if placement is not self._placement:
            self._placement, self._table = placement, nearest_copies(self.cluster.system, placement)
        return None if self._overrides(Nearest, "choose") else self._table

    def choose(self, ids: np.ndarray, homes: np.ndarray, placement: Placement, layers: np.ndarray) -> np.ndarray:
        self.table(placement)
        return look_up(self._table, ids, homes, layers)
