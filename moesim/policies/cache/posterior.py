from functools import cached_property

import numpy as np

from moesim.compiled import Struct, reordered
from moesim.policies.base import Usage
from moesim.policies.cache._ranking import Ranking
from moesim.policies.cache.base import RankedCache
from moesim.policies.predictors.effort import Effort
from moesim.policies.predictors.posterior import Predictor
from moesim.policies.predictors.rates import LONG
from moesim.policies.view import Fired, World

_HEDGE = 0.5  # the weight of an expert's long-run rate in its worth
_CONVEXITY = 2.5  # with a share s of its experts resident, a layer misses about (1 − s) ** this of its uses


class Posterior(RankedCache):
    """Evicts the expert whose next use is expected furthest off, from similar past tokens and from forecasts.

    An expert is worth its predicted value, which `predictors/posterior.py` defines, plus half of its long-run rate of
    use. The rate shortens the tail, since the tokens that set p99 are those that surprise the predictor. The sum is
    discounted by how long its layer has to wait.

    It reads the trace's forecasts, and searches past tokens, only as far as that should save more than it costs.
    Where checking a layer for misses takes longer than a few copies do, it pins some layers whole, which need no check.
    """

    name = "posterior"

    @cached_property
    def effort(self) -> Effort:
        return Effort.on(self.world, ("forecast.token", "forecast.1"))

    def forecasts(self) -> list[str]:
        return self.effort.forecasts

    def usage(self) -> Usage:
        return self.effort.usage._replace(operations=self.effort.usage.operations + super().usage().operations)

    def start(self) -> None:
        self.predicts, self.predictor = bool(self.forecasts()), Predictor(self.world, self.effort, warmed=True)
        self._kernel = Kernel(predictor=self.predictor, ranking=self._ranking, hedge=_HEDGE)
        self._ranking.scale = self.predictor.discount ** np.linspace(0, 1, self.world.layers, endpoint=False)

    def pinned(self) -> list[int]:
        """Whole layers. Those whose experts are used most evenly go first, since a cache helps them least."""
        world = self.world
        keys, placed = np.arange(world.keys).reshape(world.layers, -1), world.placed.reshape(world.layers, -1)
        most_even_first = (world.profile.rates**2).sum(axis=1).argsort(kind="stable")
        whole = most_even_first[: _layers_to_pin(world, placed.sum(axis=1)[most_even_first])]
        return keys[whole][placed[whole]].tolist()


class Kernel(Struct):
    predictor: Predictor
    ranking: Ranking
    hedge: float

    @reordered
    def observe(self, fired: Fired) -> None:
        """Update the predictor, and then the worth of the experts whose values it has revised."""
        predictor, ranking, hedge = self.predictor, self.ranking, np.float32(self.hedge)
        predictor.observe(fired)
        ranking.layer = fired.layer
        for layer, worth in enumerate(ranking.values):
            if predictor.revised[layer]:
                ranking.changed(layer)
                first = layer * len(worth)
                value, rate = predictor.value[first:], predictor.rates.per_token[LONG, first:]
                for e in range(len(worth)):
                    worth[e] = value[e] + hedge * rate[e]


def _layers_to_pin(world: World, experts: np.ndarray) -> int:
    """The number of layers whose pinning gives the shortest step. `experts` `[layers]` has their sizes, in order."""
    if not world.offload_seconds:
        return 0
    uses = experts.mean() * (1 - (1 - world.top_k / world.experts) ** world.batch)  # experts, in a layer
    miss_seconds = float(np.mean(world.copy_seconds)) if world.policies["miss"].fetches else world.cpu_seconds(1, 0)
    # Entry n of each array below is for pinning n layers.
    pinned_slots = np.append(0, experts.cumsum()[:-1])
    free_slots, other_layers = world.slots - pinned_slots, np.arange(world.layers, 0, -1)
    resident_share = free_slots / np.maximum(experts.sum() - pinned_slots, 1)
    misses = uses * np.clip(1 - resident_share, 0, 1) ** _CONVEXITY
    step_seconds = other_layers * (world.offload_seconds + misses * miss_seconds)
    step_seconds[1:][free_slots[1:] < 2 * uses] = np.inf  # the other layers need room for their copies
    return int(step_seconds.argmin())
