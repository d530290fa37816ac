"""Counting a step's tokens from sums made beforehand, for a run that uses the trace's rows many times."""

from typing import Annotated

import numpy as np

from moesim.compiled import Bytes, Ints, Struct, compiled
from moesim.engine.stage.counting import TokenCounter
from moesim.engine.stage.timing import Batch

Words = Annotated[np.ndarray, np.uint64, 2]
_BLOCK = 16  # rows between two running totals, unless the totals would then be too large
_MOST_TOTALS = 32_000_000
_MOST_MASKS = 64_000_000  # bytes
_LONGEST_RUN = 2**15  # totals wrap at 2 ** 16, so a difference of two is right up to there


class RowTotals(Struct):
    """Gives the counts that its TokenCounter would, if that is `fixed`.

    A chunk of a prompt has consecutive rows, so its counts are the difference of two running totals. Any other token
    is a mask with a bit for each slot: bit j of byte i is cell `j * width + i` of the flattened counts.
    """

    counter: TokenCounter
    _block: int
    _totals: Annotated[np.ndarray, np.uint16, 2]  # [blocks + 1, counts and visits]
    _masks: Words  # [rows + 1, width / 8], or empty if they would be too large. The last has no bit set
    _visits: Annotated[np.ndarray, np.uint8, 2]  # [rows, visits]
    _taken: int  # masks since `_sums` was last emptied
    _three: Ints  # the rows of the latest, which are summed three at a time
    _pairs: Annotated[np.ndarray, np.uint64, 1]  # [width / 8] those three's sums, in two bits each
    _sums: Bytes  # [8 × width] for each cell of the counts
    _sum_words: Words  # [8, width / 8] the same memory

    def __init__(self, counter: TokenCounter, slots: int) -> None:
        self.counter, trace, visits = counter, counter.step.trace, counter.traffic.visits
        counts = np.zeros((trace.layers, slots + 1), np.int32)
        width = -(-counts.size // 256) * 32  # whole vectors
        has_masks = trace.tokens * (width + visits.size) <= _MOST_MASKS and trace.top_k < 256
        masks = np.zeros(((trace.tokens + 1) * has_masks, width), np.uint8)
        self._visits = np.zeros((trace.tokens * has_masks, visits.size * counter.dispatches), np.uint8)
        self._masks, self._three, self._pairs = masks.view(np.uint64), np.zeros(3), np.zeros(width // 8)
        self._sums = np.zeros(8 * width)
        self._sum_words = self._sums.view(np.uint64).reshape(8, -1)
        self._block = max(_BLOCK, trace.tokens * (counts.size + visits.size) // _MOST_TOTALS)
        self._totals = np.zeros((trace.tokens // self._block + 1, counts.size + visits.size), np.uint16)
        counter.homes[0] = -1  # no GPU's, so that a token enters every node that has one of its experts
        self._sum_rows(counts, masks)
        visits[:] = 0

    @compiled
    def _sum_rows(self, counts: np.ndarray, masks: np.ndarray) -> None:
        counter, block, rows = self.counter, self._block, len(self._visits)
        counter.first, counter.last = 0, len(counts)
        counter.clear(counts)
        counted, visited = counts.flat, counter.traffic.visits.flat
        for row in range(max(rows, (len(self._totals) - 1) * block)):
            counter.step.rows[0] = row
            if counter.fetches_all:
                counter.step.fetch(0, 1)
            counter.count_token(0, counts)
            visits = self._visits[row]
            for cell in range(len(visits) if rows else 0):
                visits[cell] = -visited[cell]
            if counter.dispatches:
                counter.visit(0)
            for cell in range(len(visits) if rows else 0):
                visits[cell] += visited[cell]
            for layer in range(len(counts) if rows else 0):
                for slot in counter.slots[0, layer]:
                    bit, byte = divmod(np.uint32(layer * counts.shape[1] + slot), np.uint32(masks.shape[1]))
                    masks[row, byte] |= 1 << bit
            totals = self._totals[(row + 1) // block]
            for cell in range(0 if (row + 1) % block else len(totals)):
                totals[cell] = counted[cell] if cell < counts.size else visited[cell - counts.size]

    @compiled
    def count(self, batch: Batch) -> None:
        """As `TokenCounter.count_and_send`."""
        counter, start = self.counter, batch.start
        counter.clear(batch.counts)
        while start < batch.end:
            home, end = counter.homes[counter.order[start]], counter.end_of_home(start, batch.end)
            while start < end:
                run = self._add_run(counter.order[start:end], batch.counts)
                if not run:
                    self._add_token(counter.order[start], batch.counts)
                start += max(run, 1)
            if counter.dispatches:
                counter.traffic.send(home)
        if self._taken:
            self._empty_sums(batch.counts)

    @compiled
    def _add_run(self, tokens: np.ndarray, counts: np.ndarray) -> int:
        """Count the first of `tokens` that are whole blocks of rows, forwards or backwards. Return how many."""
        rows, block = self.counter.step.rows, self._block
        if len(tokens) < block:
            return 0
        row = rows[tokens[0]]
        direction, length = rows[tokens[1]] - row, 1
        edge = row + (direction < 0)
        if abs(direction) != 1 or edge % block:
            return 0
        while length < min(len(tokens), _LONGEST_RUN) and rows[tokens[length]] == row + direction * length:
            length += 1
        ends = (edge // block, edge // block + direction * (length // block))
        if length >= block:
            before, after = self._totals[min(ends)], self._totals[max(ends)]
            _add_difference(before, after, counts)
            _add_difference(before[counts.size :], after[counts.size :], self.counter.traffic.visits)
        return length - length % block

    @compiled
    def _add_token(self, token: int, counts: np.ndarray) -> None:
        counter = self.counter
        if not len(self._masks):
            counter.count_token(token, counts)
            if counter.dispatches:
                counter.visit(token)
            return
        row = counter.step.rows[token]
        visits, visited = self._visits[row], counter.traffic.visits.flat
        for cell in range(len(visits)):
            visited[cell] += visits[cell]
        self._take_mask(row)
        if self._taken == 255:
            self._empty_sums(counts)

    @compiled
    def _take_mask(self, row: int) -> None:
        self._three[self._taken % 3], self._taken = row, self._taken + 1
        if self._taken % 3:
            return
        a, b, c, pairs = self._masks[self._three[0]], self._masks[self._three[1]], self._masks[row], self._pairs
        even, lowest = np.uint64(0x5555555555555555), np.uint64(0x0303030303030303)
        for odd in range(np.uint64(2)):
            for word in range(len(pairs)):
                pairs[word] = (a[word] >> odd & even) + (b[word] >> odd & even) + (c[word] >> odd & even)
            for bit in range(odd, np.uint64(8), np.uint64(2)):
                sums = self._sum_words[bit]
                for word in range(len(pairs)):
                    sums[word] += pairs[word] >> (bit - odd) & lowest

    @compiled
    def _empty_sums(self, counts: np.ndarray) -> None:
        while self._taken % 3:
            self._take_mask(len(self._masks) - 1)
        counted, sums = counts.flat, self._sums
        for cell in range(counts.size):
            counted[cell], sums[cell] = counted[cell] + sums[cell], 0
        self._taken = 0


@compiled
def _add_difference(before: np.ndarray, after: np.ndarray, counts: np.ndarray) -> None:
    flat = counts.flat
    for cell in range(counts.size):
        flat[cell] += np.uint16(after[cell] - before[cell])
