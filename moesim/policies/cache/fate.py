import numpy as np

from moesim.compiled import Bytes, Ints, Struct, compiled
from moesim.policies.base import Usage
from moesim.policies.cache._per_layer import by_weight, require_slots
from moesim.policies.cache.base import Cache
from moesim.policies.keys import NO_KEY, Resident
from moesim.policies.view import Fired, World
from moesim.system.spec import Whole

_NONE, _RECENT, _FREQUENT, _WAS_RECENT, _WAS_FREQUENT = range(5)  # ARC's lists T1, T2, B1 and B2


class Fate(Cache):
    """Gives the first `shallow` layers all their experts, and shares the other slots among caches that evict by ARC.

    From Fang et al., "Fate" (2025), as their code has it (FFFzy/Fate_open, f7c0eeb); the paper was not at hand. ARC
    keeps experts that were used once apart from those used again, and moves the split when an evicted one comes back.
    As in that code, the split moves by a whole list's length, and a prefetched expert that was not used goes first.
    Here every layer keeps a slot for copies to land in, and the 2-bit and 4-bit copies are left out. Pair it with
    prefetch `fate`.
    """

    name = "fate"
    recycles = True

    shallow: Whole = 4

    def usage(self) -> Usage:
        return Usage(8 * self.world.experts)

    def shares(self) -> list[int]:
        world = self.world
        require_slots(world, f"cache `{self.name}`")
        first = (1 + world.experts * 2.0) ** np.clip(self.shallow - np.arange(world.layers), 0, 16)
        self._eviction.sizes = np.array(shares := by_weight(world, first.tolist()))
        return shares

    def start(self) -> None:
        self._kernel = self._eviction = Arc(self.world)


class Arc(Struct):
    sizes: Ints  # [layers]
    _targets: Ints  # [layers] for the length of the recent list
    _lists: Bytes  # [keys]
    _left: Ints  # [keys] when each was evicted
    _evictions: int
    _experts: int

    def __init__(self, world: World) -> None:
        self.sizes, self._targets = np.full(world.layers, world.experts), np.zeros(world.layers)
        self._lists, self._left, self._experts = np.zeros(world.keys), np.zeros(world.keys), world.experts

    @compiled
    def observe(self, fired: Fired) -> None:
        layer, size = fired.layer, self.sizes[fired.layer]
        for key in fired.needed[: fired.count]:
            was = self._lists[key]
            if was >= _WAS_RECENT:
                kept = self._count(layer, was - 2, -1)
                if self._count(layer, was, self._left[key]) >= (size - kept if was == _WAS_RECENT else size):
                    was = _NONE  # it has dropped off its ghost list
                else:
                    target = self._targets[layer] + (kept if was == _WAS_RECENT else -kept)
                    self._targets[layer] = min(max(target, 0), size)
            self._lists[key] = _RECENT if was == _NONE else _FREQUENT

    @compiled
    def _count(self, layer: int, kind: int, since: int) -> int:
        count, lists, left = 0, self._lists[layer * self._experts :], self._left[layer * self._experts :]
        for e in range(self._experts):
            count += (lists[e] == kind) & (left[e] > since)
        return count

    @compiled
    def victim(self, pool: Resident) -> int:
        """The least recently used of the list that is too long, or failing that of the other."""
        layer, victim, best = pool.first // self._experts, NO_KEY, 0
        shrinks = _RECENT if self._count(layer, _RECENT, -1) > self._targets[layer] else _FREQUENT
        key = pool.after[pool.head]
        while key != pool.head:
            listed = self._lists[key]
            claim = 2 if listed == shrinks else 1 if _RECENT <= listed <= _FREQUENT else 3
            if claim > best and not pool.protected.has[key]:
                victim, best = key, claim
            key = pool.after[key]
        if 0 < best < 3:
            self._evictions += 1
            self._lists[victim], self._left[victim] = self._lists[victim] + 2, self._evictions
        return victim
