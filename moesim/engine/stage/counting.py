"""From a step's routing to the tokens that each slot gets and each link carries."""

from functools import partial
from typing import Annotated

import numpy as np

from moesim.compiled import Hook, Ints, Struct, compiled
from moesim.engine.stage.traffic import Slots, Traffic
from moesim.errors import InputError
from moesim.policies import Replica
from moesim.policies.placement.base import Placement
from moesim.policies.step import Step

_BLOCK = 16  # rows between two running totals, unless the totals would then be too large
_MOST_TOTALS = 32_000_000
_MOST_MASKS = 64_000_000  # bytes
_LONGEST_RUN = 2**15  # totals wrap at 2 ** 16, so a difference of two is right up to there


class TokenCounter(Struct):
    """Sends each of a token's experts to a slot, as the replica policy says, and counts.

    Where the trace's rows are used many times, `keep_totals` counts each once. A token is then a mask with a bit for
    each slot, and a chunk of a prompt, whose rows are consecutive, is the difference of two running totals.
    """

    step: Step
    traffic: Traffic
    dispatches: bool
    fetches_all: bool  # something besides the count needs each token's ids
    first: int  # the layers under way
    last: int
    homes: Ints  # [tokens] the GPU that each starts from
    _slot_of: Slots  # [1 or gpus, layers, experts + 1], if each home always takes the same copy
    _unit_of: Annotated[np.ndarray, np.uint32, 1]  # [slots + 1]
    _choose: Hook
    _chosen: Slots  # [tokens, layers, k] by `_choose`; without it, of the one token under way
    _block: int
    _totals: Annotated[np.ndarray, np.uint16, 2]  # [blocks + 1, counts and visits]
    _masks: Annotated[np.ndarray, np.uint8, 2]  # [rows, width] bit j of byte i is cell `j * width + i` of the counts
    _visits: Annotated[np.ndarray, np.uint8, 2]  # [rows, visits]
    _unpacked: Annotated[np.ndarray, np.uint8, 2]  # [8, width] the sum of the last few masks
    _summed: int

    def __init__(self, step: Step, traffic: Traffic, replica: Replica, dispatches: bool, watched: bool) -> None:
        self.step, self.traffic, self.replica, self.watched = step, traffic, replica, watched
        self.too_soon = False  # to ask the policy: any copy will do until the layer's router fires
        self.dispatches, self.homes = dispatches and traffic.dispatches, np.zeros(len(step.rows), np.int64)

    def move_to(self, placement: Placement) -> None:
        replicated, ids = placement.replicas.shape[2] > 1, self.step.ids
        table = self.replica.table(placement) if replicated else placement.replicas[None, ..., 0]
        if table is not None:
            self._slot_of = table
        self._choose = Hook(partial(self._ask, placement) if table is None else None)
        self._chosen = np.empty(ids.shape if table is None else ids[:1].shape, np.uint32)
        self._unit_of = np.arange(placement.nowhere + 1) // placement.places
        self.fetches_all, self._block = self.watched or table is None or not placement.copies[:, :-1].all(), 0

    @property
    def asks(self) -> bool:
        """Whether the replica policy chooses in each step."""
        return self._choose.given

    def _ask(self, placement: Placement) -> None:
        tokens, layers = self.step.tokens, slice(self.first, self.last)
        ids, homes = self.step.ids[None, :tokens, layers].copy(), self.homes[:tokens].copy()
        numbers = np.arange(self.first, self.last)
        if self.too_soon:
            slots = placement.replicas[numbers[:, None], ids, 0]
        else:
            slots = np.asarray(self.replica.choose(ids, homes, placement, numbers))
        if slots.shape != ids.shape or slots.min() < 0 or slots.max() > placement.nowhere:
            raise InputError(f"replica `{self.replica.name}` must give one of the placement's slots for each id.")
        self._chosen[:tokens, layers] = slots[0]

    def keep_totals(self) -> None:
        """Sum the trace's rows, if a token's slots depend on nothing but its ids."""
        if self._choose.given or len(self._slot_of) > 1 or self.traffic.straddles:
            return
        trace, visits = self.step.trace, self.traffic.visits
        counts = np.zeros((trace.layers, len(self._unit_of)), np.int32)
        width = -(-counts.size // 512) * 64  # whole vectors
        if trace.tokens * (width + visits.size) <= _MOST_MASKS and trace.top_k < 256:
            self._masks, self._unpacked = np.zeros((trace.tokens, width), np.uint8), np.zeros((8, width), np.uint8)
            self._visits = np.zeros((trace.tokens, visits.size * self.dispatches), np.uint8)
        block = max(_BLOCK, trace.tokens * (counts.size + visits.size) // _MOST_TOTALS)
        self._totals = np.zeros((trace.tokens // block + 1, counts.size + visits.size), np.uint16)
        self.homes[0] = -1  # no GPU's, so that it enters every node that has one of its experts
        self._sum_rows(block, counts)
        self._block, visits[:] = block, 0

    @compiled
    def _sum_rows(self, block: int, counts: np.ndarray) -> None:
        self.first, self.last = 0, len(counts)
        self.traffic.clear(0, len(counts))
        counted, visited, width = counts.flat, self.traffic.visits.flat, self._masks.shape[1]
        for row in range(max(len(self._masks), (len(self._totals) - 1) * block)):
            visits = self._visits[row]
            for cell in range(len(visits)):
                visits[cell] = -visited[cell]
            self.step.rows[0] = row
            self.step.fetch(0, 1)
            self._count_token(0, counts)
            for cell in range(len(visits)):
                visits[cell] += visited[cell]
            for layer in range(len(counts) if width else 0):
                for slot in self._chosen[0, layer]:
                    bit, byte = divmod(np.uint32(layer * counts.shape[1] + slot), np.uint32(width))
                    self._masks[row, byte] |= 1 << bit
            totals = self._totals[(row + 1) // block]
            for cell in range(0 if (row + 1) % block else len(totals)):
                totals[cell] = counted[cell] if cell < counts.size else visited[cell - counts.size]

    @compiled
    def choose(self, first: int, last: int) -> None:
        """Make ready to count some layers."""
        self.first, self.last = first, last
        if self._choose.given:
            self._choose.run()

    @compiled
    def count(self, tokens: np.ndarray, counts: np.ndarray) -> None:
        """Fill `counts` `[layers, slots + 1]` and the traffic's crossings, from `tokens` in order of their homes."""
        counts[self.first : self.last] = 0
        self.traffic.clear(self.first, self.last)
        start = 0
        while start < len(tokens):
            home, end = self.homes[tokens[start]], start + 1
            while end < len(tokens) and (self.homes[tokens[end]] == home or not self.dispatches):
                end += 1
            while start < end:
                run = self._count_run(tokens[start:end], counts) if self._block else 0
                if not run and self._block and len(self._masks):
                    self._add_mask(self.step.rows[tokens[start]], counts)
                elif not run:
                    self.step.fetch(tokens[start], tokens[start] + (not self.fetches_all))
                    self._count_token(tokens[start], counts)
                start += max(run, 1)
            if self.dispatches:
                self.traffic.send(home)
        if self._summed:
            self._add_unpacked(counts)

    @compiled
    def _add_mask(self, row: int, counts: np.ndarray) -> None:
        _unpack(self._masks[row], self._unpacked)
        visits, visited = self._visits[row], self.traffic.visits.flat
        for cell in range(len(visits)):
            visited[cell] += visits[cell]
        self._summed += 1
        if self._summed == 255:
            self._add_unpacked(counts)

    @compiled
    def _add_unpacked(self, counts: np.ndarray) -> None:
        counted, unpacked = counts.flat, self._unpacked.flat
        for cell in range(counts.size):
            counted[cell] += unpacked[cell]
        self._unpacked[:], self._summed = 0, 0

    @compiled
    def _count_token(self, token: int, counts: np.ndarray) -> None:
        home = self.homes[token]
        slots = self._chosen[token if self._choose.given else 0]
        if not self._choose.given:
            ids, table = self.step.ids[token], self._slot_of[home if len(self._slot_of) > 1 else 0]
            no_expert = np.uint16(table.shape[1] - 1)
            for layer in range(np.uint64(self.first), np.uint64(self.last)):
                for choice in range(np.uint64(ids.shape[1])):
                    slots[layer, choice] = table[layer, min(np.uint16(ids[layer, choice]), no_expert)]
        for layer in range(np.uint64(self.first), np.uint64(self.last)):
            for slot in slots[layer]:
                counts[layer, slot] += 1
        if self.dispatches:
            self.traffic.visit(slots, self._unit_of, home)

    @compiled
    def _count_run(self, tokens: np.ndarray, counts: np.ndarray) -> int:
        """Count the first of `tokens` that are whole blocks of rows, forwards or backwards. Return how many."""
        rows, block = self.step.rows, self._block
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
            _add_difference(before[counts.size :], after[counts.size :], self.traffic.visits)
        return length - length % block


@compiled
def _unpack(mask: np.ndarray, sums: np.ndarray) -> None:
    """Eight bytes at a time."""
    words, ones = mask.view(np.uint64), np.uint64(0x0101010101010101)
    for bit in range(np.uint64(8)):
        added = sums[bit].view(np.uint64)
        for word in range(len(words)):
            added[word] += (words[word] >> bit) & ones


@compiled
def _add_difference(before: np.ndarray, after: np.ndarray, counts: np.ndarray) -> None:
    flat = counts.flat
    for cell in range(counts.size):
        flat[cell] += np.uint16(after[cell] - before[cell])
