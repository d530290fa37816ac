"""A server's KV cache, as bytes on each GPU of an attention group."""

import numpy as np

from moesim.compiled import Floats, Ints, Struct, compiled

_HALF_A_BYTE = 0.5  # sums of sizes are floats


class KvCache(Struct):
    """A request takes all that it will need when it is admitted; or, if the cache is paged, more with each token."""

    needs: Floats  # [requests] at its full length
    growth: Floats  # [requests] for each output token; zero unless paged
    held: Floats  # [requests]
    room: Floats  # [groups], as all the rest are
    used: Floats
    peak: Floats
    taken: Ints  # requests so far
    _growing: Floats  # the sum of its requests' `growth`
    _holders: Ints
    _ahead: int  # the most tokens that a step adds to a request

    def __init__(self, needs: np.ndarray, growth: np.ndarray, room: np.ndarray, ahead: int) -> None:
        self.needs, self.growth, self.room, self._ahead, self.held = needs, growth, room, ahead, np.zeros(len(needs))
        self.used, self.peak, self.taken, self._growing, self._holders = np.zeros((5, len(room)))

    def twin(self) -> "KvCache":
        return self.copy("held", "used", "peak", "taken", "_growing", "_holders")

    @compiled
    def has_room(self, group: int, size: float) -> bool:
        """For that much more, and for what its requests add in a step."""
        return self.used[group] + self._growing[group] * self._ahead + size <= self.room[group] + _HALF_A_BYTE

    @compiled
    def fits(self, request: int, group: int, tokens_left: int) -> bool:
        """Beside others it must leave the group not full, or it would be preempted and admitted for ever."""
        ahead = self._ahead if self._holders[group] else min(self._ahead, tokens_left)
        return self.has_room(group, self.needs[request] - self.growth[request] * (tokens_left - ahead))

    @compiled
    def is_full(self, group: int) -> bool:
        """A request that is alone always fits: the ledger sees to that."""
        return self._growing[group] > 0 and self._holders[group] > 1 and not self.has_room(group, 0.0)

    @compiled
    def reserve(self, request: int, group: int, tokens_left: int) -> None:
        self._holders[group] += 1
        self.taken[group] += 1
        self._growing[group] += self.growth[request]
        self.take(request, group, self.needs[request] - self.growth[request] * tokens_left)

    @compiled
    def take(self, request: int, group: int, size: float) -> None:
        self.held[request] += size
        self.used[group] += size
        self.peak[group] = max(self.peak[group], self.used[group])

    @compiled
    def release(self, request: int, group: int) -> None:
        self._holders[group] -= 1
        any_left = self._holders[group] > 0  # else rounding would leave a remainder
        self._growing[group] = (self._growing[group] - self.growth[request]) * any_left
        self.used[group], self.held[request] = (self.used[group] - self.held[request]) * any_left, 0.0

    def overflow(self, requests: np.ndarray, group: int) -> np.ndarray:
        """Those of a group's `requests` that do not fit beside the ones before them."""
        return requests[self.held[requests].cumsum() > self.room[group] + _HALF_A_BYTE]
