"""Expert activation matrices, which the `activation-matrix` cache and prefetch policies both predict from."""

from typing import Annotated

import numpy as np
from pydantic import Field

from moesim.compiled import Floats2, Ints, Singles, Singles2, Struct, compiled, reordered
from moesim.policies.base import VECTOR, Usage
from moesim.policies.likeliest import top_indices
from moesim.policies.predictors.seats import RequestSeats
from moesim.policies.step import PROFILE
from moesim.policies.view import Fired, GpuPolicy, World
from moesim.system.spec import Count
from moesim.trace.trace import NO_EXPERT


class MatrixMatching(GpuPolicy):
    """Counts each running request's tokens by layer and expert, and finds the past requests most like it.

    From Xue et al., "MoE-Infinity" (2024), section 4.5. A collection holds the matrices of up to `capacity` requests:
    the profile's, then those that finish. The `matches` nearest by cosine distance are summed, and each layer's row is
    scaled to sum to one. It departs from the paper in three ways. It matches once a step, not at every layer, and on
    the request so far, as their code does, not on the present step. The request's own matrix makes up the share `own`
    of the prediction, where the paper has none. A full collection drops its oldest matrix.
    """

    capacity: Count = 120
    matches: Count = 8
    own: Annotated[float, Field(ge=0, le=1)] = 0.65

    def usage(self) -> Usage:
        world = self.world
        past = min(self.capacity, len(world.profile.requests) + world.step.all_requests / 2)
        matching = world.batch * (past + self.matches + 8) * world.experts / VECTOR
        return Usage(super().usage().operations + matching, world.top_k)

    def matrices(self) -> "Matrices":
        return Matrices(self.world, self.capacity, self.matches, self.own)


class Matrices(Struct):
    shares: Floats2  # [layers, experts] the prediction: each expert's share of its layer's tokens
    seats: RequestSeats
    _own: float
    _running: Singles2  # [seats, keys] tokens
    _collection: Singles2  # a ring of rows of length one
    _collected: int
    _likeness: Singles  # to each of the collection
    _nearest: Ints  # [matches]
    _matched: Singles  # [keys]

    def __init__(self, world: World, capacity: int, matches: int, own: float) -> None:
        past, self._own = world.profile.requests[-capacity:], own
        capacity = min(capacity, len(past) + world.step.all_requests)
        self.shares, self.seats = world.profile.rates / world.top_k, RequestSeats(world.batch, world.step)
        self._running, self._collection = (np.zeros((rows, world.keys), np.float32) for rows in (world.batch, capacity))
        self._likeness, self._nearest = np.zeros(capacity), np.zeros(min(matches, capacity))
        self._matched = np.zeros(world.keys)
        for ids in past:
            self._count(ids.astype(np.int16), self._running[0])
            self._collect(self._running[0])

    @compiled
    def observe(self, fired: Fired) -> int:
        """Return 1 if there is a new prediction."""
        step, seats, running = fired.step, self.seats, self._running
        if fired.layer < len(self.shares) - 1:
            return 0
        seats.follow(step, step.members)
        for index in range(seats.left):
            if seats.left_requests[index] != PROFILE:  # the collection has those
                self._collect(running[seats.left_seats[index]])
            running[seats.left_seats[index]] = 0
        own = self._own if self._collected else 1.0
        self.shares[:], self._matched[:] = 0, 0
        for index in range(seats.count):
            matrix, member = running[seats.seats[index]], seats.members[index]
            self._count(step.ids[step.firsts[member] : step.firsts[member + 1]], matrix)
            self._add_shares(matrix, own / seats.count)
            self._match(matrix)
        self._add_shares(self._matched, 1 - own)
        return 1

    @compiled
    def _count(self, ids: np.ndarray, matrix: np.ndarray) -> None:
        for token in ids:
            for layer, experts in enumerate(token):
                for expert in experts:
                    matrix[layer * self.shares.shape[1] + expert] += expert != NO_EXPERT

    @compiled
    def _collect(self, matrix: np.ndarray) -> None:
        """Move a matrix to the collection."""
        row, length = self._collection[self._collected % len(self._collection)], np.sqrt(_dot(matrix, matrix))
        for key in range(len(row)):
            row[key], matrix[key] = matrix[key] / max(length, 1), 0
        self._collected += 1

    @compiled
    def _match(self, matrix: np.ndarray) -> None:
        likeness, matched = self._likeness[: self._collected], self._matched
        for index in range(len(likeness)):
            likeness[index] = _dot(matrix, self._collection[index])
        for index in self._nearest[: top_indices(likeness, -1.0, len(self._nearest), self._nearest)]:
            row = self._collection[index]
            for key in range(len(row)):
                matched[key] += row[key]

    @reordered
    def _add_shares(self, matrix: np.ndarray, weight: float) -> None:
        """Each layer's row is scaled to sum to `weight`."""
        for layer, shares in enumerate(self.shares):
            row, total = matrix[layer * len(shares) :], 1e-9
            for expert in range(len(shares)):
                total += row[expert]
            for expert in range(len(shares)):
                shares[expert] += row[expert] * (weight / total)


@reordered
def _dot(first: np.ndarray, second: np.ndarray) -> np.float32:
    total = np.float32(0)
    for index in range(len(first)):
        total += first[index] * second[index]
    return total
