from moesim.policies.prefetch._from_signal import FromSignal
from moesim.system.spec import Count


class TopB(FromSignal):
    """Fetches, for each token, the `b` experts that the forecast gives the highest chance of being chosen.

    By default `b` is k. A batch fetches the union of its tokens' sets, the expert likeliest to be needed first.
    """

    name = "top-b"

    b: Count | None = None

    def signals(self) -> list[str]:
        return [f"forecast.{self.distance}"]

    def limits(self, signal: str) -> tuple[float, int]:
        return 0.0, self.b or self.world.top_k
