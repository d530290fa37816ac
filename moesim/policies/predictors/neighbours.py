"""Nearest neighbours: the past tokens that were routed most like the present one say what comes next.

A past token's *likeness* to the present one is the share of experts that they have in common in the layers so far,
plus `carried` times the likeness of the two tokens before them. That stands in for a token's identity and its context,
from expert ids alone.

A remembered token has a *signature* to be found by, with a bit for each key. It also has an *outcome* to vote with, a
byte for each key: the bit USED if it used that expert, and in the bits LATER, the value that came true, which is
`discount ** n` if n of its request's later tokens went by before one used the expert.
"""

from typing import Annotated, Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from moesim.compiled import Ints, Singles, Singles2, Struct, compiled, reordered

NEIGHBOURS = 32
MOST_TOKENS = 4096
USED, LATER = 128, 127
_SHARPNESS = 12.0  # a neighbour weighs 1 / (1 + this × how much less alike it is than the best)²
_FAINTEST = 0.04  # a later use that is discounted below this is not recorded
_TOTAL_WEIGHT = 448  # small enough for a vote to fit in 16 bits
_LIKENESS_STEPS = 2**16  # in a likeness of 1, as an integer


class Neighbours(Struct):
    """A ring of past tokens. Each running request that is followed has a *seat*, a row of the search's arrays."""

    carried: float
    count: int  # tokens remembered so far, with those since overwritten
    _experts: int
    _signatures: Annotated[np.ndarray, np.uint64, 2]  # [words, tokens]
    _outcomes: Annotated[np.ndarray, np.uint8, 2]  # [tokens, keys]
    _previous: Annotated[np.ndarray, np.uint32, 1]  # [tokens] the one before in its request; a first token is its own
    _latest: Ints  # [seats] each one's last remembered token, or -1
    _later: Ints  # LATER, by the tokens that go by before the use

    # The search.
    _query: Annotated[np.ndarray, np.uint64, 1]  # [words] the signature of the token in hand
    _shared: Annotated[np.ndarray, np.int32, 2]  # [seats, tokens] experts in common so far
    _context: Singles2  # [seats, tokens] the part of the likeness that the tokens before give
    _scratch: Singles  # [tokens]
    _best: Annotated[np.ndarray, np.int32, 1]  # [NEIGHBOURS] likeness × MOST_TOKENS + index, so that one max finds both
    _weights: Singles  # [NEIGHBOURS]
    _sums: Annotated[np.ndarray, np.uint16, 1]  # [keys] of a vote

    def __init__(self, layers: int, experts: int, tokens: int, seats: int, discount: float) -> None:
        keys, words = layers * experts, -(-layers * experts // 64)
        self.carried, self._experts = 0.3, experts
        self._signatures, self._outcomes = np.zeros((words, tokens), np.uint64), np.zeros((tokens, keys), np.uint8)
        self._previous, self._latest = np.zeros(tokens), np.full(seats, -1)
        self._later = np.round(LATER * discount ** np.arange(np.ceil(np.log(_FAINTEST) / np.log(discount))))
        self._query, self._scratch, self._sums = np.zeros(words), np.zeros(tokens), np.zeros(keys)
        self._shared, self._context = np.zeros((2, seats, tokens))
        self._best, self._weights = np.zeros((2, NEIGHBOURS))

    @compiled
    def known(self) -> int:
        """The tokens in the ring."""
        return min(self.count, len(self._previous))

    @compiled
    def new_request(self, seat: int) -> None:
        self._latest[seat] = -1

    @compiled
    def remember(self, seat: int, ids: np.ndarray) -> None:
        """Add a request's next tokens, `[tokens, layers, k]`, over the oldest."""
        for token in ids:
            index, before = self.count % len(self._previous), self._latest[seat]
            self._previous[index], self._latest[seat] = index if before < 0 else before, index
            self._sign(token, 0, len(token))
            for word, bits in enumerate(self._query):
                self._signatures[word, index] = bits
            outcome = self._outcomes[index]
            outcome[:] = 0
            for layer, experts in enumerate(token):
                for expert in experts:
                    if expert >= 0:
                        outcome[layer * self._experts + expert] = USED
            self._record_in_earlier_tokens(index)
            self.count += 1

    @reordered
    def search(self, seat: int, token: np.ndarray, first: int, last: int) -> None:
        """Find the neighbours of a token `[layers, k]`, now that its layers from `first` to `last` have fired too."""
        known = self.known()
        if first == 0:
            self._carry_over(seat, np.float32(1 / token.size))
        shared = self._shared[seat, :known]
        self._sign(token, first, last)
        for word, bits in enumerate(self._query):
            if bits:
                signatures = self._signatures[word]
                for index in range(known):
                    shared[index] += np.int32(_count_bits(signatures[index] & bits))
        self._keep_best(shared, self._context[seat, :known], np.float32(1 / (last * token.shape[1])))
        self._weigh_best(known)

    @reordered
    def vote(self, votes: np.ndarray, first: int, bits: int) -> None:
        """The weighted mean of the neighbours' outcomes, in USED or LATER, for the keys from `first` on.

        It joins `votes`, which then hold the chance for any of several tokens.
        """
        mask, sums, total = np.uint8(bits), self._sums[: len(votes)], 0
        sums[:] = 0
        for neighbour in range(NEIGHBOURS):
            outcome = self._outcomes[self._best[neighbour] % MOST_TOKENS, first:]
            weight = np.uint16(self._weights[neighbour] + 0.5)
            total += int(weight)
            for key in range(len(sums)):
                sums[key] += np.uint16(weight * np.uint16(outcome[key] & mask))
        scale = np.float32(1 / (bits * max(total, 1)))
        for key in range(len(sums)):
            votes[key] += (np.float32(1) - votes[key]) * scale * np.float32(sums[key])

    @compiled
    def _sign(self, token: np.ndarray, first: int, last: int) -> None:
        """Put in `_query` the signature of some of a token's layers."""
        self._query[:] = 0
        for layer in range(first, last):
            for expert in token[layer]:
                key = layer * self._experts + expert
                self._query[max(key, 0) >> 6] |= np.uint64(expert >= 0) << np.uint64(key & 63)

    @compiled
    def _record_in_earlier_tokens(self, index: int) -> None:
        """Mark a new token's experts as LATER in the tokens before it. A sooner use has left a higher mark."""
        used = self._outcomes[index]
        for mark in self._later:
            if self._previous[index] == index:
                break
            index = int(self._previous[index])
            outcome, later = self._outcomes[index], np.uint8(mark)
            for key in range(len(outcome)):
                outcome[key] = max(outcome[key], np.uint8(outcome[key] & USED | (later if used[key] else np.uint8(0))))

    @reordered
    def _carry_over(self, seat: int, each: np.float32) -> None:
        """Start a seat's next token. A past token's context is how like the last token the one before it was."""
        known, carried = self.known(), np.float32(self.carried * (self._latest[seat] >= 0))
        shared, context, likeness, previous = self._shared[seat], self._context[seat], self._scratch, self._previous
        for index in range(known):
            likeness[index], shared[index] = carried * (each * np.float32(shared[index]) + context[index]), 0
        for index in range(known):
            context[index] = likeness[previous[index]]

    @reordered
    def _keep_best(self, shared: np.ndarray, context: np.ndarray, each: np.float32) -> None:
        """Deal the tokens in turn to NEIGHBOURS groups, and keep the best of each: nearly the best of all, unsorted.

        `each` is the likeness that one shared expert gives.
        """
        best, steps, packed = self._best, np.float32(_LIKENESS_STEPS), self._scratch.view(np.int32)
        for index in range(len(shared)):
            likeness = np.int32(steps * (each * np.float32(shared[index]) + context[index]))
            packed[index] = np.int32(np.int32(likeness * MOST_TOKENS) | np.int32(index))
        packed[len(shared) : len(shared) + NEIGHBOURS], best[:] = 0, 0
        for first in range(0, len(shared), NEIGHBOURS):
            block = packed[first:]
            for group in range(NEIGHBOURS):
                best[group] = max(best[group], block[group])

    @reordered
    def _weigh_best(self, known: int) -> None:
        best, weights, top, total = self._best, self._weights, 0, 0.0
        for neighbour in range(NEIGHBOURS):
            top = max(top, best[neighbour])
        for neighbour in range(NEIGHBOURS):
            distance = (top - best[neighbour]) / (_LIKENESS_STEPS * MOST_TOKENS)
            weights[neighbour] = (neighbour < known) / (1 + _SHARPNESS * distance) ** 2
            total += weights[neighbour]
        for neighbour in range(NEIGHBOURS):
            weights[neighbour] *= _TOTAL_WEIGHT / max(total, 1e-9)


@intrinsic
def _count_bits(typing: Any, word: Any) -> Any:
    return types.uint64(word), lambda context, builder, signature, args: builder.ctpop(args[0])
