"""Nearest neighbours: the past tokens that were routed most like the present one say what comes next.

Two tokens are alike by the experts that they share in the layers so far, and by how alike the tokens before them were.
That stands in for the token's identity and its context, from expert ids alone.
"""

from typing import Annotated, Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from moesim.compiled import Ints, Singles, Singles2, Struct, compiled, reordered

NEIGHBOURS = 32
MOST_TOKENS = 4096
USED, LATER = 128, 127  # the bits of a remembered byte: the token used the expert; and how soon its request did next
_SHARPNESS = 12.0  # a neighbour weighs 1 / (1 + this × how much less alike it is than the best)²
_FAINTEST = 0.04  # a later use that is discounted below this is not recorded
_WHOLE = 448  # the weights' sum, small enough for a vote to fit in 16 bits


class Neighbours(Struct):
    """A ring of past tokens. A *seat* follows one running request."""

    carried: float  # the share of the previous tokens' likeness that carries over
    latest: Ints  # [seats] each one's last remembered token, or -1
    count: int  # tokens remembered so far
    _experts: int
    _signatures: Annotated[np.ndarray, np.uint64, 2]  # [words, tokens] a bit for each key
    _outcomes: Annotated[np.ndarray, np.uint8, 2]  # [tokens, keys] USED and LATER
    _previous: Annotated[np.ndarray, np.uint32, 1]  # [tokens] in its request; a first token is its own
    _levels: Ints  # LATER, by the tokens that go by before the use
    _query: Annotated[np.ndarray, np.uint64, 1]  # [words]
    _shared: Annotated[np.ndarray, np.int32, 2]  # [seats, tokens] experts in common so far
    _context: Singles2  # [seats, tokens] the likeness of what came before
    _likeness: Singles
    _best: Annotated[np.ndarray, np.int32, 1]  # [NEIGHBOURS] a likeness, above a token's index
    _weights: Singles
    _sums: Annotated[np.ndarray, np.uint16, 1]  # [keys]

    def __init__(self, layers: int, experts: int, tokens: int, seats: int, discount: float) -> None:
        keys, words, self._experts = layers * experts, -(-layers * experts // 64), experts
        self._signatures, self._outcomes = np.zeros((words, tokens), np.uint64), np.zeros((tokens, keys), np.uint8)
        self._previous, self._query, self.latest = np.zeros(tokens), np.zeros(words), np.full(seats, -1)
        self._levels = np.round(LATER * discount ** np.arange(np.ceil(np.log(_FAINTEST) / np.log(discount))))
        self._shared, self._context = np.zeros((2, seats, tokens))
        self._likeness, (self._best, self._weights) = np.zeros(tokens), np.zeros((2, NEIGHBOURS))
        self._sums, self.carried = np.zeros(keys), 0.3

    @compiled
    def known(self) -> int:
        return min(self.count, len(self._previous))

    @compiled
    def remember(self, seat: int, ids: np.ndarray) -> None:
        """A request's next tokens, `[tokens, layers, k]`."""
        for token in ids:
            index, before = self.count % len(self._previous), self.latest[seat]
            self._previous[index], self.latest[seat] = index if before < 0 else before, index
            self._outcomes[index] = 0
            self._sign(token, 0, len(token))
            for word, bits in enumerate(self._query):
                self._signatures[word, index] = bits
            used = self._outcomes[index]
            for layer, experts in enumerate(token):
                for expert in experts:
                    if expert >= 0:
                        used[layer * self._experts + expert] = USED
            for level in self._levels:
                if self._previous[index] == index:
                    break
                index = int(self._previous[index])
                row, later = self._outcomes[index], np.uint8(level)
                for key in range(len(row)):  # an earlier use has left a higher level
                    row[key] = max(row[key], np.uint8(row[key] & USED | (later if used[key] else np.uint8(0))))
            self.count += 1

    @compiled
    def _sign(self, token: np.ndarray, first: int, last: int) -> None:
        self._query[:] = 0
        for layer in range(first, last):
            for expert in token[layer]:
                key = layer * self._experts + expert
                self._query[max(key, 0) >> 6] |= np.uint64(expert >= 0) << np.uint64(key & 63)

    @reordered
    def search(self, seat: int, token: np.ndarray, first: int, last: int) -> None:
        """Find a token's neighbours, now that its layers from `first` to `last` have fired too."""
        known = self.known()
        shared, context, likeness = self._shared[seat, :known], self._context[seat, :known], self._likeness
        if first == 0:
            each, carried = np.float32(1 / token.size), np.float32(self.carried * (self.latest[seat] >= 0))
            for index in range(known):
                likeness[index], shared[index] = carried * (each * np.float32(shared[index]) + context[index]), 0
            previous = self._previous
            for index in range(known):
                context[index] = likeness[previous[index]]
        self._sign(token, first, last)
        for word, bits in enumerate(self._query):
            signatures = self._signatures[word]
            for index in range(known if bits else 0):
                shared[index] += np.int32(_count_bits(signatures[index] & bits))
        self._choose(shared, context, np.float32(1 / (last * token.shape[1])))

    @reordered
    def _choose(self, shared: np.ndarray, context: np.ndarray, each: np.float32) -> None:
        """The best of every NEIGHBOURS-th token, from each start: nearly the best of all, with no sorting."""
        best, scale, ranked = self._best, np.float32(2**16), self._likeness.view(np.int32)
        for index in range(len(shared)):
            likeness = np.int32(scale * (each * np.float32(shared[index]) + context[index]))
            ranked[index] = np.int32(np.int32(likeness * MOST_TOKENS) | np.int32(index))
        ranked[len(shared) : len(shared) + NEIGHBOURS], best[:] = 0, 0
        for first in range(0, len(shared), NEIGHBOURS):
            block = ranked[first:]
            for lane in range(NEIGHBOURS):
                best[lane] = max(best[lane], block[lane])
        top, total = 0, 0.0
        for lane in range(NEIGHBOURS):
            top = max(top, best[lane])
        for lane in range(NEIGHBOURS):
            distance = (top - best[lane]) / (scale * MOST_TOKENS)
            self._weights[lane] = (lane < len(shared)) / (1 + _SHARPNESS * distance) ** 2
            total += self._weights[lane]
        for lane in range(NEIGHBOURS):
            self._weights[lane] *= _WHOLE / max(total, 1e-9)

    @reordered
    def vote(self, votes: np.ndarray, first: int, bits: int) -> None:
        """The mean of those `bits` over the neighbours last found, for the keys from `first` on.

        It joins `votes`, which then hold the chance for any of several tokens.
        """
        mask, sums, total = np.uint8(bits), self._sums[: len(votes)], 0
        sums[:] = 0
        for lane in range(NEIGHBOURS):
            row, share = self._outcomes[self._best[lane] % MOST_TOKENS, first:], np.uint16(self._weights[lane] + 0.5)
            total += int(share)
            for key in range(len(sums)):
                sums[key] += np.uint16(share * np.uint16(row[key] & mask))
        scale = np.float32(1 / (bits * max(total, 1)))
        for key in range(len(sums)):
            votes[key] += (np.float32(1) - votes[key]) * scale * np.float32(sums[key])


@intrinsic
def _count_bits(typing: Any, word: Any) -> Any:
    return types.uint64(word), lambda context, builder, signature, args: builder.ctpop(args[0])
