"""The engine owns the slots. A cache policy only picks what to evict."""

from collections.abc import Collection, Set
from functools import cached_property, partial
from typing import Any

import numpy as np

from moesim.compiled import Hook, Struct, compiled
from moesim.errors import InputError
from moesim.policies.base import Usage
from moesim.policies.cache._ranking import Ranking
from moesim.policies.keys import NO_KEY, Resident
from moesim.policies.view import GpuPolicy


class Cache(GpuPolicy):
    """Write `victim`. To score the experts instead, subclass `RankedCache`."""

    kind = "cache"
    retains = True  # False drops each unpinned expert once its layer has run
    recycles = False  # True offers it this layer's experts as victims once they have run, not only as a last resort
    ideal = False  # for a bound: True offers them even before that, and no copy waits for a slot

    def victim(self, resident: Collection[int], protected: Set[int]) -> int | None:
        """A key from `resident` that is not `protected`, or None if there is none. By default, the first such.

        `resident` runs from the least to the most recently used, and leaves out pinned experts.
        """
        key = self._eviction.victim(Resident.of(resident, protected, self.world.keys))
        return None if key == NO_KEY else key

    def usage(self) -> Usage:
        return Usage(operations_per_token=4 * self.world.top_k)

    def pinned(self) -> list[int]:
        """The keys that are resident from the start and never evicted."""
        return []

    def shares(self) -> list[int] | None:
        """The slots of each layer, if layers do not share one pool. `resident` is then one layer's."""
        return None

    def victim_hooks(self, pools: list[Resident]) -> list[Hook]:
        """How the engine calls `victim`, for each pool of slots."""
        if self._overrides(Cache, "victim"):
            return [Hook(partial(self._checked_victim, pool)) for pool in pools]
        if hasattr(type(self), "worth") and not isinstance(self, RankedCache):
            raise InputError(f"cache `{self.name}` has a `worth`, but is not a subclass of `RankedCache`.")
        return [Hook(self._eviction.victim, Resident)] * len(pools)

    def _checked_victim(self, pool: Resident) -> int:
        key = self.victim(pool, protected := pool.shown_protected())
        if key is not None and (key in protected or key not in pool):
            raise InputError(f"cache `{self.name}` chose {key!r}, which is protected or not resident.")
        return NO_KEY if key is None else key

    @cached_property
    def _eviction(self) -> Any:
        return Oldest()


class RankedCache(Cache):
    """Evicts the expert that is worth least. Write `worth`."""

    recycles = True
    _ties_by_age = False  # else the lowest key goes

    def usage(self) -> Usage:
        world = self.world  # a victim or two, each from the layers' bounds and the experts of a few
        return Usage(world.keys if self._overrides(RankedCache, "worth") else 12 * (world.layers + world.experts))

    def worth(self) -> np.ndarray:
        """A number for each key, `[layers * experts]`. It is asked for only when a slot is needed."""
        if self._kernel is None:
            raise InputError(f"cache `{self.name}` needs a method `worth(self)`.")
        return self._ranking.worth()

    @cached_property
    def _ranking(self) -> Ranking:
        """A built-in cache's kernel keeps this up to date, in place of `worth`."""
        return Ranking(self.world.layers, self.world.experts)

    @cached_property
    def _eviction(self) -> Any:
        ranking, refresh = self._ranking, None
        if self._kernel is None or self._overrides(RankedCache, "worth"):
            ranking, refresh = Ranking(self.world.layers, self.world.experts), self._ask_worth
        ranking.assign(refresh=Hook(refresh), ties_by_age=self._ties_by_age)
        return ranking

    def _ask_worth(self) -> None:
        self._eviction.values.ravel()[:] = np.nan_to_num(np.ravel(self.worth()))  # compiled code needs an order


class Oldest(Struct):
    @compiled
    def victim(self, pool: Resident) -> int:
        key = pool.after[pool.head]
        while key != pool.head and pool.protected.has[key]:
            key = pool.after[key]
        return NO_KEY if key == pool.head else key
