from functools import cached_property

import numpy as np

from moesim.compiled import Struct, reordered
from moesim.policies.base import Usage
from moesim.policies.cache._ranking import Ranking
from moesim.policies.cache.base import RankedCache
from moesim.policies.predictors.posterior import Effort, Predictor
from moesim.policies.view import Fired, World

_HEDGE = 0.5  # on Granite's profile requests this takes 6% off p99 TPOT, and adds nothing to the mean
_CONVEXITY = 2.5  # with a share s of its experts resident, a layer misses about (1 − s) ** this of its uses


class Posterior(RankedCache):
    """Evicts the expert whose next use is expected furthest off, from like tokens of the past and from forecasts.

    An expert is worth its value, which `predictors/posterior.py` defines, discounted by the wait for its layer. The
    tokens that set p99 are those that surprise the predictor, so it also counts for part of its long-run rate of use.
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

    def pinned(self) -> list[int]:
        """The layers whose experts are used most evenly."""
        world = self.world
        keys, placed = np.arange(world.keys).reshape(world.layers, -1), world.placed.reshape(world.layers, -1)
        order = (world.profile.rates**2).sum(axis=1).argsort(kind="stable")
        whole = order[: _layers_to_pin(world, placed.sum(axis=1)[order])]
        return keys[whole][placed[whole]].tolist()

    def start(self) -> None:
        self.predicts, self.predictor = bool(self.forecasts()), Predictor(self.world, self.effort, warmed=True)
        self._kernel = Kernel(predictor=self.predictor, ranking=self._ranking, hedge=_HEDGE)
        self._ranking.scale = self.predictor.discount ** np.linspace(0, 1, self.world.layers, endpoint=False)


def _layers_to_pin(world: World, experts: np.ndarray) -> int:
    """How many of the layers, which have that many `experts` each, to pin for the shortest step."""
    if not world.offload_seconds:
        return 0
    pinned = np.append(0, experts.cumsum()[:-1])  # [layers] the slots that so many layers take
    free, others = world.slots - pinned, np.arange(world.layers, 0, -1)
    resident = free / np.maximum(experts.sum() - pinned, 1)  # the share of the other layers' experts
    uses = experts.mean() * (1 - (1 - world.top_k / world.experts) ** world.batch)  # in a layer
    miss = float(np.mean(world.copy_seconds)) if world.policies["miss"].fetches else world.cpu_seconds(1, 0)
    step = others * (world.offload_seconds + uses * np.clip(1 - resident, 0, 1) ** _CONVEXITY * miss)
    step[1:][free[1:] < 2 * uses] = np.inf
    return int(step.argmin())


class Kernel(Struct):
    predictor: Predictor
    ranking: Ranking
    hedge: float

    @reordered
    def observe(self, fired: Fired) -> None:
        predictor, ranking = self.predictor, self.ranking
        predictor.observe(fired)
        ranking.layer, hedge = fired.layer, np.float32(self.hedge)
        for layer, worth in enumerate(ranking.values):
            if predictor.revised[layer]:
                ranking.changed(layer)
                value, rate = predictor.value[layer * len(worth) :], predictor.rates[-1, layer * len(worth) :]
                for e in range(len(worth)):
                    worth[e] = value[e] + hedge * rate[e]
