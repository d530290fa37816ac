from moesim.policies.prefetch._from_signal import FromSignal
from moesim.system.spec import Count


class NextGate(FromSignal):
    """Applies a later layer's router to this layer's input, and fetches what it picks, highest weight first.

    From Eliseev and Mazur, "Fast Inference of Mixture-of-Experts Language Models with Offloading" (2023). `count`
    limits it to that many of the likeliest experts for each token; by default it takes all k. Their released code
    leaves this out, so it follows accounts of the paper, in which a guess waits in a buffer outside the cache until it
    is used. Here every slot counts, so a guess evicts an expert.
    """

    name = "next-gate"

    count: Count | None = None

    def signals(self) -> list[str]:
        return [f"next_gate.{self.distance}"]

    def limits(self, signal: str) -> tuple[float, int]:
        return 0.0, self.count or self.world.top_k
