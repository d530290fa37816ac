from moesim.compiled import Struct, compiled
from moesim.policies.likeliest import top_indices
from moesim.policies.predictors.expert_maps import MapMatching, Maps
from moesim.policies.prefetch.base import Lookahead
from moesim.policies.view import Fired
from moesim.system.spec import Count


class FineMoe(MapMatching, Lookahead):
    """Fetches what the most similar stored token scored highest, and more of it the less similar that token is.

    It takes experts until their scores sum to 1 − likeness, and at least `count` for each token, by default k.
    FineMoE's code queues every layer from 6 on. So that far guesses do not hold up demand loads, this queues the layer
    `distance` on, and the default is tuned. `MapMatching` has the search, its source and its other departures.
    """

    name = "finemoe"
    predicts = False

    count: Count | None = None

    def start(self) -> None:
        super().start()
        self._kernel = Kernel(maps=self.maps, distance=self.distance, count=self.count or self.world.top_k)
        if self.owns_maps:
            self._kernel.observe = self.maps.observe


class Kernel(Struct):
    maps: Maps
    distance: int
    count: int

    @compiled
    def guess(self, fired: Fired) -> int:
        if fired.layer + self.distance >= len(self.maps.scores):
            return 0
        scores, total = self.maps.scores[fired.layer + self.distance], 0.0
        found = top_indices(scores, 0.0, len(scores), fired.answer)
        for index, expert in enumerate(fired.answer[:found]):
            total += scores[expert]
            if index >= self.count * fired.step.tokens and total > 1 - self.maps.likeness:
                return index
        return found
