from moesim.compiled import Struct, compiled
from moesim.policies.base import Usage
from moesim.policies.cache._ranking import Ranking
from moesim.policies.cache.base import RankedCache
from moesim.policies.view import Fired, Future


class Belady(RankedCache):
    """Evicts the expert whose next use is furthest away (Belady, 1966). It sees the future: a bound on hits, not time.

    If that expert is one of this layer's, the copy does not wait for it to run, as a real one would have to. No cache
    that only fetches on demand has fewer misses over a whole run. One can still be faster, if more of its copies hide
    behind other experts' work, or have a lower p99.
    """

    name = "belady"
    bound = True
    ideal = True

    def usage(self) -> Usage:
        return Usage()

    def start(self) -> None:
        assert self.world.future
        self._kernel = Kernel(future=self.world.future, ranking=self._ranking)

    def hints(self) -> list[str]:
        world = self.world
        if len(set(world.sizes)) > 1:
            return [f"Experts differ in size, so cache `{self.name}` is only near the best hit rate: it is no bound."]
        if world.policies["miss"].uses_cpu:
            return [f"Cache `{self.name}` does not choose what is fetched beside the CPU, so here it is no bound."]
        return []


class Kernel(Struct):
    """A layer's last miss must stay. So of those that one layer wants next, it drops one that will be worth keeping."""

    future: Future
    ranking: Ranking

    @compiled
    def observe(self, fired: Fired) -> None:
        values, rehearsed = self.ranking.values, self.future.moment == 0
        for layer in range(len(values)) if rehearsed else range(fired.layer, fired.layer + 1):
            self.ranking.changed(layer)
            remoteness = self.future.remoteness[layer * values.shape[1] :]
            for expert in range(values.shape[1]):
                values[layer, expert] = -remoteness[expert]
