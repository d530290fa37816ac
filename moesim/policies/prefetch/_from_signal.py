"""Prefetching from a signal of the trace: each token names a set, and the step fetches their union."""

from moesim.policies.likeliest import Likeliest
from moesim.policies.prefetch.base import Lookahead


class FromSignal(Lookahead):
    """Reads the one signal that `signals` names. A token's set is its experts of highest value."""

    def start(self) -> None:
        [signal] = self.signals()
        self._kernel = Likeliest(self.world.step, signal, *self.limits(signal))

    def limits(self, signal: str) -> tuple[float, int]:
        """How much of the signal's sum a token's set may leave out, and the most experts that it may hold."""
        raise NotImplementedError
