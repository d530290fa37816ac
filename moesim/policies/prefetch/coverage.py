from typing import Annotated

from pydantic import Field

from moesim.policies.prefetch._from_signal import FromSignal
from moesim.trace.coverage import tail_for


class Coverage(FromSignal):
    """Fetches, for each token, the smallest set that holds all k of its experts with probability 1 − `delta`.

    The set grows where the forecast is unsure. Its size comes from the forecast's calibration on held-out requests,
    so the promise holds on average over tokens and layers, and is about the set: the link may not have time to move it
    all. A batch fetches the union of its tokens' sets, the expert likeliest to be needed first.
    """

    name = "coverage"

    delta: Annotated[float, Field(ge=0, le=1)] = 0.1

    def signals(self) -> list[str]:
        return [f"forecast.{self.distance}"]

    def limits(self, signal: str) -> tuple[float, int]:
        return tail_for(self.world.signals[signal], self.delta), self.world.experts
