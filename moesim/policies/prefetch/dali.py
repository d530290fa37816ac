import numpy as np

from moesim.compiled import Bytes, Struct, compiled
from moesim.policies.likeliest import Likeliest
from moesim.policies.prefetch.base import Lookahead
from moesim.policies.view import ABSENT, Fired
from moesim.system.spec import Whole


class Dali(Lookahead):
    """Fetches the `count` experts of a later layer that should be busiest, then those that cache `dali` has swapped in.

    After Zhu et al., "DALI" (2026); see that cache for the sources. They correct the router's input by a mean residual
    and apply the next gate. The trace's forecast does that and more, so it stands in. With a trace that has no
    forecast, or a `count` of 0, only the swaps are fetched.
    """

    name = "dali"

    count: Whole = 1

    def forecasts(self) -> list[str]:
        return [name for name in [f"forecast.{self.distance}"] if self.count and name in self.world.signals]

    def start(self) -> None:
        world, self.predicts = self.world, bool(self.forecasts())
        self._kernel = Kernel(count=self.count, distance=self.distance, experts=world.experts, held=world.held)
        self._kernel.forecast = [Likeliest(world.step, name, 0.0, self.count) for name in self.forecasts()]
        self._kernel.members = getattr(world.policies["cache"], "members", np.zeros(world.keys))


class Kernel(Struct):
    forecast: list[Likeliest]  # one, or none
    count: int
    distance: int
    experts: int
    members: Bytes  # [keys]
    held: Bytes

    @compiled
    def guess(self, fired: Fired) -> int:
        count, first = 0, (fired.layer + self.distance) * self.experts % len(self.held)
        for forecast in self.forecast:
            count = min(forecast.guess(fired), self.count)
        for e in range(self.experts):
            if self.members[first + e] and self.held[first + e] == ABSENT:
                fired.answer[count], count = e, count + 1
        return count
