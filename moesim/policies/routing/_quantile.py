"""Ranks in a stream of values, and keeping its highest share without seeing ahead."""

import numpy as np

_BINS = 2048
_LEAST = 1e-7  # values lie between this and about 1, and are told apart by their logarithms
_MEMORY = 50  # a surplus is worked off over this many of the largest calls


class RunningQuantile:
    """A histogram of all values so far."""

    def __init__(self) -> None:
        self.counts = np.zeros(_BINS, np.int64)
        self.surplus = 0.0  # kept, beyond what was allowed
        self.seen = self.allowed = 0.0
        self.largest = 1

    def rank(self, values: np.ndarray) -> np.ndarray:
        """Count some values, and return the share of all so far that each one exceeds."""
        bins = ((1 - np.log(values.clip(_LEAST, 1)) / np.log(_LEAST)) * (_BINS - 1)).astype(int)
        np.add.at(self.counts, bins, 1)
        self.seen += len(values)
        return (self.counts.cumsum()[bins] - self.counts[bins] / 2) / max(self.seen, 1)

    def keep(self, values: np.ndarray, allowed: float) -> np.ndarray:
        """Which values to keep. `allowed` is added to the number that may be kept over the whole stream.

        The threshold is a quantile of all values so far, moved a little to work off any surplus.
        """
        percentile = self.rank(values)
        self.allowed += allowed
        self.largest = max(self.largest, len(values))
        kept = 1 - percentile < self.allowed / max(self.seen, 1) - self.surplus / (_MEMORY * self.largest)
        self.surplus += kept.sum() - allowed
        return kept
