import numpy as np

from moesim.policies.cluster import Placement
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
            self._placement = placement
            self._table = np.array([self._nearest(gpu, placement) for gpu in range(self.cluster.system.gpus)])
        return None if self._overrides(Nearest, "choose") else self._table

    def choose(self, ids: np.ndarray, homes: np.ndarray, placement: Placement, layers: np.ndarray) -> np.ndarray:
        self.table(placement)
        _, depth, columns = self._table.shape  # [gpus, layers, experts + 1]
        # NO_EXPERT lands on the last column of the row before, which holds `nowhere` too.
        return self._table.take(ids + ((homes[:, None] * depth + layers) * columns)[..., None])

    def _nearest(self, gpu: int, placement: Placement) -> np.ndarray:
        system = self.cluster.system
        first_gpus = np.arange(system.units) * system.parallel.experts
        hops = (np.arange(system.units) != gpu // system.parallel.experts).astype(np.int8)
        hops += system.topology.node[first_gpus] != system.topology.node[gpu]
        nearest = placement.replicas[..., 0].copy()
        several = placement.copies > 1
        replicas = placement.replicas[several]  # [replicated experts, most copies]
        distance = np.append(hops, 3)[replicas // placement.places]
        tied = distance == distance.min(axis=1, keepdims=True)
        pick = (tied.cumsum(axis=1) > (gpu % tied.sum(axis=1))[:, None]).argmax(axis=1)
        nearest[several] = replicas[np.arange(len(replicas)), pick]
        return nearest
