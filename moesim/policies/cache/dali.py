import numpy as np

from moesim.compiled import Bytes, Floats2, Ints, Struct, compiled
from moesim.policies.cache._per_layer import PerLayerCache
from moesim.policies.cache._ranking import Ranking
from moesim.policies.view import Fired
from moesim.system.spec import Count


class Dali(PerLayerCache):
    """Keeps a set of experts in each layer, and after each `window` steps swaps up to `swaps` for busier ones.

    After Zhu et al., "DALI" (2026), section 4.3. Neither the paper nor any code of it was at hand, so this follows
    others' accounts of that section. An expert's workload is its tokens in the window. Here a swap happens only if it
    gains workload, the first set is the profile's busiest, and one of a layer's slots is left for copies to pass
    through. An expert that joins the set is copied at its next miss, or sooner by prefetch `dali`. DALI's greedy split
    between CPU and GPU has the same aim as `miss: hybrid` with a `credit` of 0.
    """

    name = "dali"

    per_layer: bool | None = True
    window: Count = 4
    swaps: Count = 4

    def start(self) -> None:
        world, size = self.world, max(self.world.slots // self.world.layers - 1, 0)
        busiest = np.where(world.placed.reshape(world.layers, -1), -world.profile.rates, 0).argsort(kind="stable")
        self.members = (busiest.argsort() < size).astype(np.uint8).ravel()  # [keys]
        self._ranking.values[:] = self.members.reshape(world.layers, -1)
        self._kernel = Kernel(ranking=self._ranking, members=self.members, window=self.window, swaps=self.swaps)
        self._kernel.assign(loads=np.zeros((world.layers, world.experts)), runs=np.zeros(world.layers))


class Kernel(Struct):
    ranking: Ranking
    members: Bytes
    window: int
    swaps: int
    loads: Floats2  # [layers, experts] tokens in the present window
    runs: Ints  # [layers]

    @compiled
    def observe(self, fired: Fired) -> None:
        loads = self.loads[fired.layer]
        members, values = self.members[fired.layer * len(loads) :], self.ranking.values[fired.layer]
        for key in fired.needed[: fired.count]:
            loads[key % len(loads)] += fired.loads[key % len(loads)]
        self.runs[fired.layer] += 1
        if self.runs[fired.layer] % self.window:
            return
        for _ in range(self.swaps):
            joins = leaves = -1
            for e, load in enumerate(loads):
                if members[e] and (leaves < 0 or load < loads[leaves]):
                    leaves = e
                elif not members[e] and (joins < 0 or load > loads[joins]):
                    joins = e
            if min(joins, leaves) < 0 or loads[joins] <= loads[leaves]:
                break
            members[joins], members[leaves] = True, False
        self.ranking.changed(fired.layer)
        for e, load in enumerate(loads):
            values[e], loads[e] = members[e] + load / (load + 1), 0
