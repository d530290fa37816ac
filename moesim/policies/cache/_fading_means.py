"""A fading mean for every expert, which can be compared between layers at any point of a step."""

import numpy as np

from moesim.compiled import Floats, Floats2, Struct, compiled
from moesim.policies.cache._ranking import Ranking


class FadingMeans(Struct):
    """Each of a layer's runs weighs `fade` times the next. An expert ranks by its mean, plus a `bonus`.

    A fading sum would not do. While sums grow, the layers that have just run outrank those about to, and a batch
    larger than the cache evicts every expert just before its use.
    """

    ranking: Ranking
    values: Floats  # [experts] for the next `add`
    _fade: float
    _weights: Floats  # [layers]
    _means: Floats2
    _bonus: Floats2

    def __init__(self, ranking: Ranking, fade: float, bonus: np.ndarray | float = 0.0) -> None:
        self.ranking, self._fade, self._means = ranking, fade, np.zeros_like(ranking.values)
        self._weights, self.values = map(np.zeros, self._means.shape)
        self._bonus = ranking.values[:] = self._means + bonus

    @compiled
    def add(self, layer: int) -> None:
        """Count `values` as a run of a layer, and set them to zero."""
        weight = self._weights[layer] = self._fade * self._weights[layer] + 1
        values, means, bonus = self.values, self._means[layer], self._bonus[layer]
        worth = self.ranking.values[layer]
        self.ranking.changed(layer)
        for expert in range(len(values)):
            means[expert] += (values[expert] - means[expert]) / weight
            worth[expert], values[expert] = means[expert] + bonus[expert], 0.0
