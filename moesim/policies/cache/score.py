import numpy as np

from moesim.compiled import Ints, Struct, compiled
from moesim.policies.base import Usage
from moesim.policies.cache._fading_means import FadingMeans
from moesim.policies.cache._per_layer import PerLayerCache
from moesim.policies.likeliest import top_indices
from moesim.policies.step import SignalReader
from moesim.policies.view import Fired
from moesim.system.spec import Count, Fraction


class Score(PerLayerCache):
    """Evicts the expert with the lowest running mean of router scores, which also credits those nearly chosen.

    Minus Recent Score, from Zhong et al., "HybriMoE" (2025), equation 3: S = `alpha` × TopP(s) + (1 − `alpha`) × S,
    where TopP keeps a token's `top` highest scores, with any that tie. The paper keeps 2k. Their code has an `alpha` of
    0.5, gives each layer its own slots (`per_layer`) and scores only a step's first token. Here the defaults are tuned,
    `top` to k, a step counts the mean of all its tokens that have scores, and S has no bias toward a start of zero.
    """

    name = "score"

    alpha: Fraction = 0.1
    top: Count | None = None

    def signals(self) -> list[str]:
        return ["scores"]

    def usage(self) -> Usage:
        return super().usage()._replace(operations_per_token=8 * self.world.experts)

    def start(self) -> None:
        world, means = self.world, FadingMeans(self._ranking, 1 - self.alpha)
        self._kernel = Kernel(means=means, scores=world.step.reader("scores"))
        self._kernel.order = np.zeros(min(self.top or world.top_k, world.experts))


class Kernel(Struct):
    means: FadingMeans
    scores: SignalReader
    order: Ints  # [top]

    @compiled
    def observe(self, fired: Fired) -> None:
        kept, scored = self.means.values, 0
        for token in range(fired.step.tokens):
            scores = self.scores.row(token, fired.layer)
            count = top_indices(scores, 0.0, len(self.order), self.order)
            if count:
                scored, least = scored + 1, scores[self.order[count - 1]]
                for expert in range(len(kept)):
                    kept[expert] += scores[expert] * (scores[expert] >= least)
        if scored:
            for expert in range(len(kept)):
                kept[expert] /= scored
            self.means.add(fired.layer)
