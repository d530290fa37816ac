import numpy as np

from moesim.policies.history import History
from moesim.policies.placement.base import Placer
from moesim.policies.replica._owners import deal, expert_room


class CacheAware(Placer):
    """Lets every GPU load any expert; or, if all experts fit, deals one copy of each in proportion to GPUs' memory.

    On an offloading GPU a replica takes no memory: it only allows that GPU to load the expert. This is meant for
    `replica: cache-aware`, which gives each cache its share of every layer's hot experts and of its cold ones. Other
    replica policies fill the caches with duplicates.
    """

    name = "cache-aware"

    def place(self, history: History) -> np.ndarray:
        system, rates = self.cluster.system, history.rates
        room = expert_room(system, self.cluster.batch)
        owner = deal(rates, np.ones((*rates.shape, system.units), bool), room)[:, :-1]
        owned = (owner[..., None] == np.arange(system.units)).sum(axis=1)  # [layers, units]
        if (system.model.expert_bytes @ owned <= room).all():
            return self.by_unit(owner)
        return np.tile(np.arange(system.model.experts), (system.model.layers, system.units, 1))
