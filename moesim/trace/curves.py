"""Hit rates at every cache size in one pass, from stack distances (Mattson and others, 1970).

A layer asks for its experts as a set. A hit is resident when the router fires, and no expert of the set is evicted
for another. Within a set, LRU counts the experts as used in the order listed. Caches start empty.
"""

import numpy as np

from moesim.compiled import allocating
from moesim.trace.trace import NO_EXPERT

_BLOCK = 64


def lru(ids: np.ndarray, experts: int) -> np.ndarray:
    """`[layers × experts + 1]`: the hit rate of one LRU cache with each number of slots, for `[tokens, layers, k]`."""
    return _rates(_lru_depths(_sets(ids, experts), ids.shape[1] * experts), ids)


def layer_lru(ids: np.ndarray, experts: int) -> np.ndarray:
    """`[experts + 1]`: the hit rate when each layer has its own LRU cache of that many slots."""
    depths = [_lru_depths(_sets(ids[:, [layer]], experts), experts) for layer in range(ids.shape[1])]
    return _rates(np.sum(depths, axis=0), ids)


def belady(ids: np.ndarray, experts: int) -> np.ndarray:
    """`[layers × experts + 1]`: the hit rate of evicting the expert whose next use is furthest."""
    return _rates(_belady_depths(_sets(ids, experts), ids.shape[1] * experts), ids)


def _sets(ids: np.ndarray, experts: int) -> np.ndarray:
    """`[tokens × layers, k]`, with experts numbered across the layers."""
    firsts = np.arange(ids.shape[1], dtype=np.int32)[:, None] * experts
    return np.where(ids == NO_EXPERT, NO_EXPERT, ids + firsts).reshape(-1, ids.shape[2])


def _rates(depths: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return np.cumsum(depths) / max(1, np.count_nonzero(ids != NO_EXPERT))


@allocating
def _lru_depths(sets: np.ndarray, items: int) -> np.ndarray:
    """`[items + 1]`: the accesses that need exactly that many slots to hit.

    Each use takes the next stamp. An expert's depth is the number of experts whose latest stamp is at least its own,
    which a Fenwick tree counts. When the stamps run out, the live ones are renumbered.
    """
    stamps = 4 * items + sets.shape[1]
    depths, stamp_of = np.zeros(items + 1, np.int64), np.zeros(items, np.int32)  # stamp 0: never used
    tree = np.zeros(stamps + 1, np.int32)
    now = live = 0
    for row in sets:
        if now + len(row) > stamps:
            tree[:] = 0
            now = 0
            for item in np.argsort(stamp_of)[items - live :]:
                now += 1
                stamp_of[item] = now
                _add(tree, now, 1)
        for item in row:
            if item != NO_EXPERT and stamp_of[item]:
                depths[live - _count_to(tree, stamp_of[item] - 1)] += 1
        for item in row:
            if item == NO_EXPERT:
                continue
            if stamp_of[item]:
                _add(tree, stamp_of[item], -1)
            else:
                live += 1
            now += 1
            stamp_of[item] = now
            _add(tree, now, 1)
    return depths


@allocating
def _add(tree: np.ndarray, stamp: int, change: int) -> None:
    while stamp < len(tree):
        tree[stamp] += change
        stamp += stamp & -stamp


@allocating
def _count_to(tree: np.ndarray, stamp: int) -> int:
    count = 0
    while stamp:
        count += tree[stamp]
        stamp -= stamp & -stamp
    return count


@allocating
def _belady_depths(sets: np.ndarray, items: int) -> np.ndarray:
    """`[items + 1]`, as above. The first C places of the stack are what a cache of C slots holds.

    An expert goes on top, and the one it displaces sinks towards the gap. At each place on the way, whichever is
    needed sooner stays, and the other sinks on: it is the victim of the cache of that size.
    """
    uses, top_k = sets.ravel(), sets.shape[1]
    next_use, first_use = np.empty(len(uses), np.int32), np.full(items, len(uses), np.int32)
    for use in range(len(uses) - 1, -1, -1):
        if uses[use] != NO_EXPERT:
            next_use[use], first_use[uses[use]] = first_use[uses[use]], use
    depths, size = np.zeros(items + 1, np.int64), 0
    stack = np.zeros(items, np.int32)  # an expert is known by its next use, so those of this set are the least
    for first in range(0, len(uses), top_k):
        end, count = first + top_k, 0
        for top in range(min(top_k, size)):  # only here can one of the set move another
            depths[top + 1] += stack[top] < end
        for use in range(first, end):
            if uses[use] == NO_EXPERT:
                continue
            new = first_use[uses[use]] == use
            if new:
                stack[size] = use
                size += 1
            depth = _raise(stack, use)
            if depth > top_k and not new:
                depths[depth] += 1
            count += 1
        for top in range(count):
            stack[top] = next_use[stack[top]]
    return depths


@allocating
def _raise(stack: np.ndarray, use: int) -> int:
    """Put `use` on top, and return how deep it was."""
    sinking, stack[0] = stack[0], use
    if sinking == use:
        return 1
    for first in range(1, len(stack), _BLOCK):
        count, soonest, latest = min(_BLOCK, len(stack) - first), sinking, sinking
        for offset in range(count):  # with unsigned indices, this compiles to vector instructions
            here = stack[np.uint64(first + offset)]
            soonest, latest = min(soonest, here), max(latest, here)
        if soonest > use and latest == sinking:  # nothing moves in this block
            continue
        for offset in range(count):
            place = np.uint64(first + offset)
            here = stack[place]
            if here == use:
                stack[place] = sinking
                return first + offset + 1
            stack[place], sinking = min(here, sinking), max(here, sinking)
    raise AssertionError("the expert is not on the stack")
