import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from moesim.compiled import Floats2, Struct, reordered
from moesim.policies.cache._per_layer import PerLayerCache
from moesim.policies.cache._ranking import Ranking
from moesim.policies.predictors.expert_maps import MapMatching, Maps
from moesim.policies.view import Fired


class FineMoe(MapMatching, PerLayerCache):
    """Evicts the expert with the lowest product of its uses and its score in the most similar stored token.

    That is FineMoE's rule, with the uses since the expert was loaded. Here uses outlive eviction and fade by half in
    `half_life` steps, and each score has `floor` times the even share added, so that uses decide among those that score
    nothing. `MapMatching` has the search, its source and its other departures.
    """

    name = "finemoe"

    half_life: PositiveFloat = 16
    floor: NonNegativeFloat = 4

    def start(self) -> None:
        super().start()
        world, fade = self.world, 0.5 ** (1 / self.half_life)
        self._kernel = Kernel(maps=self.maps, ranking=self._ranking, fade=fade, floor=self.floor / world.experts)
        self._kernel.uses = world.profile.rates.copy()


class Kernel(Struct):
    maps: Maps
    ranking: Ranking
    fade: float
    floor: float
    uses: Floats2  # [layers, experts] a step

    @reordered
    def observe(self, fired: Fired) -> None:
        self.maps.observe(fired)
        uses = self.uses[fired.layer]
        for e in range(len(uses)):
            uses[e] = self.fade * uses[e] + 1e-12
        for key in fired.needed[: fired.count]:
            expert = key - fired.layer * len(uses)
            uses[expert] += (1 - self.fade) * fired.loads[expert] / fired.step.tokens
        for layer in range(fired.layer, len(self.uses)):
            self.ranking.changed(layer)
        values, scores, used = self.ranking.values.flat, self.maps.scores.flat, self.uses.flat
        each = 1 / fired.step.tokens  # one match says less of a larger step
        for key in range(np.uint64(fired.layer * len(uses)), np.uint64(self.uses.size)):
            values[key] = (scores[key] * each + self.floor) * used[key]
