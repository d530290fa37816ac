"""FineMoE's expert maps, which its cache and prefetch policies both predict from."""

import numpy as np

from moesim.compiled import Floats, Floats2, Singles, Singles2, Singles3, Struct, compiled, reordered
from moesim.policies.base import VECTOR, Usage
from moesim.policies.step import SignalReader
from moesim.policies.view import Fired, GpuPolicy, World
from moesim.system.spec import Count
from moesim.trace.coverage import chosen

_FOLLOWED = 8  # requests of a larger batch


class MapMatching(GpuPolicy):
    """Stores each token's router scores in every layer, and finds the stored token most like the present one so far.

    From Yu et al., "FineMoE" (2025), as their code has it (IntelliSys-Lab/FineMoE-EuroSys26, 5c58468); the paper was
    not at hand. Likeness is the cosine over the layers so far. The store starts with `capacity` of the profile's
    tokens, and once it is full a token replaces the one most like it. With `scores` off, where there are none, and
    in the profile, a token's chosen experts score alike. The search by embeddings for the first layers is left out, as
    a trace has none. They search beside the GPU, and here it waits. A GPU's two policies share the cache's store, and
    so its `capacity` and `scores`.
    """

    capacity: Count = 1000
    scores: bool = False

    @property
    def owns_maps(self) -> bool:
        cache = self.world.policies["cache"]
        return cache is self or not isinstance(cache, MapMatching)

    def usage(self) -> Usage:
        world, tokens = self.world, min(self.capacity, self.world.step.trace.tokens)
        each = tokens * (6 + (world.experts if self._reads_scores else world.top_k)) / VECTOR + world.keys / VECTOR
        return Usage(super().usage().operations + self.owns_maps * min(world.batch, _FOLLOWED) * each)

    def start(self) -> None:
        world = self.world
        self.maps: Maps = (
            Maps(world, self.capacity, self._reads_scores) if self.owns_maps else world.policies["cache"].maps
        )

    @property
    def _reads_scores(self) -> bool:
        return self.scores and "scores" in self.world.signals


class Maps(Struct):
    scores: Floats2  # [layers, experts] of the matches, as the mean over the followed tokens
    likeness: float  # of the matches
    _store: Singles3  # [layers, experts, capacity]
    _rows: Singles3  # [capacity, layers, experts] the same
    _reciprocals: Singles2  # [layers, capacity] of each map's length up to that layer
    _count: int
    _scores: list[SignalReader]  # one, or none
    _maps: Singles3  # [followed, layers, experts]
    _dots: Singles2  # [followed, capacity]
    _squares: Floats  # [followed]
    _cosines: Singles  # [capacity]

    def __init__(self, world: World, capacity: int, reads_scores: bool) -> None:
        past, followed = world.profile.sample(capacity), min(world.batch, _FOLLOWED)
        capacity, shape = min(capacity, len(past) + world.step.trace.tokens), (world.layers, world.experts)
        self._store, self._count, self.scores = np.zeros((*shape, capacity), np.float32), len(past), np.zeros(shape)
        self._store[..., : len(past)] = chosen(past, world.experts).transpose(1, 2, 0) / np.float32(world.top_k)
        self._rows = self._store.transpose(2, 0, 1).copy()
        self._reciprocals = (np.einsum("lec,lec->lc", self._store, self._store).cumsum(axis=0) + 1e-9) ** -0.5
        self._scores = [world.step.reader("scores")] if reads_scores else []
        self._maps, self._dots = np.zeros((followed, *shape)), np.zeros((followed, capacity))
        self._squares, self._cosines = np.zeros(followed), np.zeros(capacity)

    @reordered
    def observe(self, fired: Fired) -> None:
        """Follow each request's last token. The `scores` of the layers that have run stand as they were."""
        layer, followed = fired.layer, min(fired.step.members, len(self._maps))
        self.scores[layer + 1 :], self.likeness = 0, 0.0
        for member in range(followed):
            self._read(fired, member)
            match = self._match(member, layer)
            scores, matched = self.scores[layer + 1 :].flat, self._rows[match, layer + 1 :].flat
            for key in range(self.scores[layer + 1 :].size):
                scores[key] += matched[key] / followed
            self.likeness += self._cosines[match] / np.sqrt(self._squares[member] + 1e-9) / followed
            if layer == len(self.scores) - 1:
                self._keep(member, match)

    @compiled
    def _read(self, fired: Fired, member: int) -> None:
        step, row, total = fired.step, self._maps[member, fired.layer], 0.0
        token, row[:] = step.firsts[member + 1] - 1, 0
        for reader in self._scores:
            for e, score in enumerate(reader.row(token, fired.layer)):
                row[e], total = score, total + score
        for expert in step.ids[token, fired.layer]:
            if expert >= 0 and not total:
                row[expert] = 1 / step.ids.shape[2]

    @reordered
    def _match(self, member: int, layer: int) -> int:
        dots, cosines, reciprocals = self._dots[member, : self._count], self._cosines, self._reciprocals[layer]
        if layer == 0:
            self._dots[member], self._squares[member] = 0, 0
        for e, score in enumerate(self._maps[member, layer]):
            stored = self._store[layer, e]
            self._squares[member] += score * score
            for index in range(len(dots) if score else 0):
                dots[index] += score * stored[index]
        bits, top, match = cosines.view(np.int32), np.int32(0), 0  # positive floats sort as their bits
        for index in range(len(dots)):
            cosines[index] = dots[index] * reciprocals[index]
        for index in range(len(dots)):
            top = max(top, bits[index])
        for index in range(len(dots)):
            match = max(match, index * (bits[index] == top))
        return match

    @compiled
    def _keep(self, member: int, match: int) -> None:
        index, squares = self._count if self._count < len(self._cosines) else match, 1e-9
        self._count = max(self._count, index + 1)
        for layer, row in enumerate(self._maps[member]):
            for e, score in enumerate(row):
                self._store[layer, e, index] = self._rows[index, layer, e] = score
                squares += score * score
            self._reciprocals[layer, index] = squares**-0.5
