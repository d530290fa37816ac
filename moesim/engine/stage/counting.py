"""From a step's routing to the tokens that each slot gets and each link carries."""

from functools import partial
from typing import Annotated

import numpy as np

from moesim.compiled import Hook, Ints, Struct, compiled
from moesim.engine.stage.timing import Batch
from moesim.engine.stage.traffic import Slots, Traffic
from moesim.errors import InputError
from moesim.policies import Replica
from moesim.policies.placement.base import Placement
from moesim.policies.step import Step


class TokenCounter(Struct):
    """Sends each of a token's experts to a slot, as the replica policy says, and counts."""

    step: Step
    traffic: Traffic
    dispatches: bool
    fetches_all: bool  # something besides the count needs each token's ids
    first: int  # the layers under way
    last: int
    homes: Ints  # [tokens] the GPU that each starts from
    order: Ints  # [tokens] by half, and then by home
    slots: Slots  # [tokens, layers, k] by `_choose`; without it, of the one token under way
    _slot_of: Slots  # [1 or gpus, layers, experts + 1], if each home always takes the same copy
    _unit_of: Annotated[np.ndarray, np.uint32, 1]  # [slots + 1]
    _choose: Hook

    def __init__(self, step: Step, traffic: Traffic, replica: Replica, dispatches: bool, watched: bool) -> None:
        self.step, self.traffic, self.replica, self.watched = step, traffic, replica, watched
        self.too_soon = False  # to ask the policy: any copy will do until the layer's router fires
        self.dispatches = dispatches and traffic.dispatches
        self.homes, self.order = np.zeros((2, len(step.rows)), np.int64)

    def move_to(self, placement: Placement) -> None:
        replicated, ids = placement.replicas.shape[2] > 1, self.step.ids
        table = self.replica.table(placement) if replicated else placement.replicas[None, ..., 0]
        if table is not None:
            self._slot_of = table
        self._choose = Hook(partial(self._ask, placement) if table is None else None)
        self.slots = np.empty(ids.shape if table is None else ids[:1].shape, np.uint32)
        self._unit_of = np.arange(placement.nowhere + 1) // placement.places
        self.fetches_all = self.watched or table is None or not placement.copies[:, :-1].all()

    @property
    def fixed(self) -> bool:
        """Whether a token's slots, and the nodes that it enters, depend on nothing but its ids."""
        return not (self._choose.given or len(self._slot_of) > 1 or self.traffic.straddles)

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
        self.slots[:tokens, layers] = slots[0]

    @compiled
    def choose(self, first: int, last: int) -> None:
        """Make ready to count some layers."""
        self.first, self.last = first, last
        if self._choose.given:
            self._choose.run()

    @compiled
    def count(self, batch: Batch) -> None:
        """Fill the batch's `counts`."""
        self.clear(batch.counts)
        for token in self.order[batch.start : batch.end]:
            self.count_token(token, batch.counts)

    @compiled
    def count_and_send(self, batch: Batch) -> None:
        """Fill the batch's `counts`, and the traffic's crossings."""
        self.clear(batch.counts)
        start = batch.start
        while start < batch.end:
            end = self.end_of_home(start, batch.end)
            for token in self.order[start:end]:
                self.count_token(token, batch.counts)
                self.visit(token)
            self.traffic.send(self.homes[self.order[start]])
            start = end

    @compiled
    def clear(self, counts: np.ndarray) -> None:
        counts[self.first : self.last] = 0
        self.traffic.clear(self.first, self.last)

    @compiled
    def end_of_home(self, start: int, limit: int) -> int:
        """Where in `order` the tokens that leave from the same GPU as that at `start` end."""
        home, end = self.homes[self.order[start]], start + 1 if self.dispatches else limit
        while end < limit and self.homes[self.order[end]] == home:
            end += 1
        return end

    @compiled
    def count_token(self, token: int, counts: np.ndarray) -> None:
        if not self.fetches_all:
            self.step.fetch(token, token + 1)
        slots = self.slots[token if self._choose.given else 0]
        if not self._choose.given:
            ids, table = self.step.ids[token], self._slot_of[self.homes[token] if len(self._slot_of) > 1 else 0]
            no_expert = np.uint16(table.shape[1] - 1)
            for layer in range(np.uint64(self.first), np.uint64(self.last)):
                for choice in range(np.uint64(ids.shape[1])):
                    slots[layer, choice] = table[layer, min(np.uint16(ids[layer, choice]), no_expert)]
        for layer in range(np.uint64(self.first), np.uint64(self.last)):
            for slot in slots[layer]:
                counts[layer, slot] += 1

    @compiled
    def visit(self, token: int) -> None:
        """Tell the traffic where the token that was counted last goes."""
        self.traffic.visit(self.slots[token if self._choose.given else 0], self._unit_of, self.homes[token])
