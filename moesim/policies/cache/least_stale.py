from typing import Annotated

import numpy as np
from pydantic import Field

from moesim.compiled import Floats, Ints, Struct, compiled
from moesim.policies.cache._ranking import Ranking
from moesim.policies.cache.base import RankedCache
from moesim.policies.view import Fired
from moesim.system.spec import Count

OLDEST = 1024  # passes; experts unused for longer are alike


class LeastStale(RankedCache):
    """Evicts stale experts before current ones, and of either kind those whose layer comes round last.

    An expert is stale once its layer has run `passes` times without it. Within a layer, the longest unused goes first.

    After Least-Stale in Hoang et al., "SpecMD: A Comprehensive Study On Speculative Expert Prefetching" (2026). This is
    not checked against the paper's method section or its authors' code. It follows the abstract and others' accounts,
    in which experts that the present forward pass has not used are stale and go first, by layer position; they differ
    on the order of layers. That makes stale every expert of the layers still to run. Here a pass counts against an
    expert only once its layer has run. A `passes` of 1 is nearest to those accounts, and the default is tuned.
    """

    name = "least-stale"

    passes: Annotated[Count, Field(le=OLDEST)] = 4

    def start(self) -> None:
        world, ages = self.world, np.arange(OLDEST + 1)
        self._kernel = Kernel(runs=np.zeros(world.layers), last_used=np.full(world.keys, -self.passes))
        self._kernel.ranking, self._ranking.offset = self._ranking, -np.arange(world.layers)
        # Being current outweighs any place in the cycle of layers, and that outweighs any age.
        self._kernel.by_age = (ages < self.passes) * world.layers - ages / len(ages)


class Kernel(Struct):
    runs: Ints  # [layers]
    last_used: Ints  # [keys] in runs of the expert's layer
    by_age: Floats
    ranking: Ranking

    @compiled
    def observe(self, fired: Fired) -> None:
        layer = self.ranking.layer = fired.layer
        self.ranking.changed(layer)
        self.runs[layer] += 1
        for key in fired.needed[: fired.count]:
            self.last_used[key] = self.runs[layer]
        standing = self.ranking.values[layer]
        for expert in range(len(standing)):
            age = self.runs[layer] - self.last_used[layer * len(standing) + expert]
            standing[expert] = self.by_age[min(age, OLDEST)]
