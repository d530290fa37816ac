from typing import Annotated

import numpy as np
from pydantic import Field

from moesim.compiled import Floats, Struct, compiled
from moesim.policies.cache._per_layer import PerLayerCache
from moesim.policies.cache._ranking import Ranking
from moesim.policies.predictors.activation_matrices import Matrices, MatrixMatching
from moesim.policies.view import Fired

EPSILON = 1e-4  # lets the layer decide among experts that no request has used


class ActivationMatrix(MatrixMatching, PerLayerCache):
    """Evicts the expert that the running requests, and the past requests most like them, have used least.

    From Xue et al., "MoE-Infinity" (2024), algorithm 1. An expert's priority is its predicted share of its layer's
    tokens, times 1 − `layer_decay` × layer / layers. The paper has one pool and a `layer_decay` of 1, to favour the
    first layers, which its prefetcher predicts worst. Here the default is tuned, and `per_layer` gives each layer equal
    slots of its own. `MatrixMatching` has the prediction, and its other departures.
    """

    name = "activation-matrix"

    layer_decay: Annotated[float, Field(ge=0, le=1)] = 0

    def start(self) -> None:
        by_depth = 1 - self.layer_decay * np.arange(self.world.layers) / self.world.layers
        self._kernel = Kernel(matrices=self.matrices(), by_depth=by_depth, ranking=self._ranking)
        self._kernel.weigh()


class Kernel(Struct):
    matrices: Matrices
    by_depth: Floats
    ranking: Ranking

    @compiled
    def observe(self, fired: Fired) -> None:
        if self.matrices.observe(fired):
            self.weigh()

    @compiled
    def weigh(self) -> None:
        for layer, shares in enumerate(self.matrices.shares):
            self.ranking.changed(layer)
            for expert, share in enumerate(shares):
                self.ranking.values[layer, expert] = (share + EPSILON) * self.by_depth[layer]
