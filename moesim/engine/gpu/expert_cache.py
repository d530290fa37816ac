"""One GPU's room for experts: what it holds, and how a slot is won."""

import numpy as np

from moesim.compiled import Bytes, Hook, Ints, Struct, compiled
from moesim.engine.metrics.counters import Counters
from moesim.errors import InputError
from moesim.policies import Cache
from moesim.policies.keys import NO_KEY, PINNED, KeySet, Resident


class ExpertCache(Struct):
    """A slot counts from the moment that a copy into it starts. The cache's policy only picks what to evict."""

    experts: int
    sizes: Ints  # [keys]
    held: Bytes  # [keys]
    placed: Bytes  # [keys] the experts that this GPU answers for
    pools: list[Resident]  # one for each layer, or one for all
    pool_of: Ints  # [layers]
    free: Ints  # [pools] bytes
    protected: KeySet
    speculative: KeySet  # prefetched for a layer that has not run since
    retains: bool
    recycles: bool
    ideal: bool
    used_bytes: int
    peak_bytes: int
    counters: Counters
    _victims: list[Hook]  # [pools]

    def __init__(self, policy: Cache, held: np.ndarray, counters: Counters) -> None:
        self.policy, self.world, self.held, self.counters = policy, policy.world, held, counters
        world = self.world
        self.experts, self.sizes = world.experts, np.repeat(world.sizes, world.experts)
        self.placed = world.placed.view(np.uint8)
        self.all_fit = self.sizes[world.placed].sum() <= world.room
        self.retains, self.recycles, self.ideal = policy.retains or self.all_fit, policy.recycles, policy.ideal
        self.protected, self.speculative = KeySet(world.keys), KeySet(world.keys)
        pinned = np.unique(np.array([] if self.all_fit else policy.pinned(), np.int64))
        self._share_out(None if self.all_fit else policy.shares(), pinned)
        self._victims = policy.victim_hooks(self.pools)
        if self.all_fit:
            self.fill(world.placed.nonzero()[0])

    def _share_out(self, shares: list[int] | None, pinned: np.ndarray) -> None:
        world = self.world
        room = np.array([world.room]) if shares is None else np.multiply(shares, world.sizes)
        self.pool_of = np.arange(world.layers) * (shares is not None)
        width, ring = world.keys // len(room), np.zeros((3, world.keys + len(room)), np.int64)
        spans = [range(first, first + width) for first in range(0, world.keys, width)]
        self.pools = [Resident(span, world.keys + at, ring, self.held, self.protected) for at, span in enumerate(spans)]
        self.free = room - np.bincount(pinned // width, self.sizes[pinned], len(room))
        if room.sum() > world.room or self.free.min() < 0:
            raise InputError(f"cache `{self.policy.name}` pins or shares out more than its {world.slots} slots.")
        self.held[pinned] = PINNED
        self.used_bytes = self.peak_bytes = self.sizes[pinned].sum()
        self.unpinned_room = self.free.copy()  # [pools] bytes

    def has_a_slot(self) -> np.ndarray:
        """`[layers]`: whether the pinned experts leave room for another."""
        return self.unpinned_room[self.pool_of] >= self.world.sizes

    def can_miss(self) -> np.ndarray:
        """`[layers]`: the share of `engine.offload` that each pays."""
        world = self.world
        unpinned = (world.placed & (self.held != PINNED)).reshape(world.layers, -1).sum(axis=1)
        slots = self.unpinned_room // world.sizes if len(self.pools) > 1 else self.unpinned_room[0] // max(world.sizes)
        return can_miss(unpinned * (not self.all_fit), slots * self.retains)

    @compiled
    def fill(self, keys: np.ndarray) -> None:
        """Take in those of `keys` that need no eviction."""
        for key in keys:
            layer = key // self.experts
            if not self.held[key] and self.free[self.pool_of[layer]] >= self.sizes[key]:
                self.claim(key, layer)

    @compiled
    def claim(self, key: int, layer: int) -> bool:
        """Take a slot for `key`, evicting as the policy says. False if all that could go is protected."""
        index, size = self.pool_of[layer], self.sizes[key]
        pool = self.pools[index]
        while self.free[index] < size:
            victim = self._victims[index].call(pool)
            if victim == NO_KEY:
                return False
            self.release(victim, index)
            self.counters.prefetch_evicted += self.speculative.has[victim]
            self.speculative.discard(victim)
        pool.append(key)
        self.free[index] -= size
        self.used_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        return True

    @compiled
    def release(self, key: int, pool: int) -> None:
        self.pools[pool].remove(key)
        self.free[pool] += self.sizes[key]
        self.used_bytes -= self.sizes[key]

    @compiled
    def drop_used(self, prefetching: int) -> None:
        """Empty the slots of all but pinned experts, the copy in flight and prefetches that await their layer."""
        for index, pool in enumerate(self.pools):
            key = pool.after[pool.head]
            while key != pool.head:
                if key != prefetching and not self.speculative.has[key]:
                    self.release(key, index)
                key = pool.after[key]


def can_miss(unpinned: np.ndarray, slots: np.ndarray | int) -> np.ndarray:
    """`[layers]`: the share of the time that each layer lacks one of a GPU's experts, so that the host must check it.

    `unpinned` `[layers]` counts the experts that the GPU answers for and has not pinned. `slots` is the room in which
    its cache keeps them: `[layers]`, or one pool for all layers, where any expert is as likely to be absent as another.
    """
    if np.ndim(slots):
        return (unpinned > slots).astype(float)
    taken = np.arange(unpinned.max())
    all_held = np.append(1.0, np.clip((slots - taken) / (unpinned.sum() - taken), 0, 1).cumprod())
    return 1 - all_held[unpinned]
