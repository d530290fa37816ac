from pydantic import NonNegativeFloat

from moesim.compiled import Struct, compiled
from moesim.policies.likeliest import top_indices
from moesim.policies.predictors.activation_matrices import Matrices, MatrixMatching
from moesim.policies.prefetch.base import Lookahead
from moesim.policies.view import Fired
from moesim.system.spec import Count


class ActivationMatrix(MatrixMatching, Lookahead):
    """Fetches the experts that the running requests, and the past requests most like them, have used most.

    From Xue et al., "MoE-Infinity" (2024), section 4.6. Their code queues every expert of every later layer, the nearer
    layers first. So that unlikely ones do not hold up demand loads, this queues only the layer `distance` on: the
    experts that a step is expected to use more than `floor` times, up to `count` for each token, by default k. The
    default `floor` suits a busy link; lower it for one with time to spare. `MatrixMatching` has the prediction, and
    its other departures.
    """

    name = "activation-matrix"
    predicts = False

    count: Count | None = None
    floor: NonNegativeFloat = 0.5

    def start(self) -> None:
        top_k = self.world.top_k
        self._kernel = Kernel(matrices=self.matrices(), distance=self.distance, count=self.count or top_k)
        self._kernel.assign(floor=self.floor / top_k, observe=self._kernel.matrices.observe)


class Kernel(Struct):
    matrices: Matrices
    distance: int
    count: int
    floor: float  # of the share of one request's layer

    @compiled
    def guess(self, fired: Fired) -> int:
        shares, floor = self.matrices.shares, self.floor / max(self.matrices.seats.count, 1)
        most = min(self.count, shares.shape[1]) * fired.step.tokens
        return top_indices(shares[(fired.layer + self.distance) % len(shares)], floor, most, fired.answer)
