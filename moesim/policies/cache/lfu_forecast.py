import numpy as np
from pydantic import NonNegativeFloat

from moesim.compiled import Struct, compiled
from moesim.policies.base import Usage
from moesim.policies.cache.lfu import Lfu, Rates
from moesim.policies.step import SignalReader
from moesim.policies.view import Fired
from moesim.system.spec import Fraction


class LfuForecast(Lfu):
    """Evicts the expert with the lowest sum of its faded rate of use and the forecast chance of its next use.

    It is `lfu` with the forecast that `posterior` reads of the next token, and is no one paper's method. That chance
    counts `weight` times. An expert whose layer is a whole step away is worth `discount` of one whose layer runs next.
    Forecasts of nearer layers are left to a prefetcher: here they save no more than the slots that they take.
    """

    name = "lfu-forecast"
    predicts = True

    per_layer: bool | None = False
    weight: NonNegativeFloat = 1
    discount: Fraction = 0.5

    def signals(self) -> list[str]:
        return ["forecast.token"]

    def usage(self) -> Usage:
        return super().usage()._replace(operations_per_token=self.world.experts)

    def start(self) -> None:
        super().start()
        self._ranking.scale = self.discount ** (np.arange(self.world.layers) / self.world.layers)
        self._kernel = Kernel(rates=self._kernel, forecast=self.world.step.reader("forecast.token"), weight=self.weight)


class Kernel(Struct):
    rates: Rates
    forecast: SignalReader
    weight: float

    @compiled
    def observe(self, fired: Fired) -> None:
        self.rates.observe(fired)  # which writes the layer's values afresh
        ranking, chances = self.rates.ranking, self.forecast.chance(fired.layer)
        ranking.layer, values = fired.layer, ranking.values[fired.layer]
        for expert in range(len(chances)):
            values[expert] += self.weight * chances[expert]
