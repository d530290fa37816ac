"""One GPU's copy engine: one copy at a time, and prefetches only while no demand load waits."""

from collections.abc import Callable

import numpy as np

from moesim.compiled import Hook, Struct, compiled
from moesim.engine.fabric import INSTANT, Fabric, Flow
from moesim.engine.gpu.expert_cache import ExpertCache
from moesim.engine.host import Host
from moesim.engine.metrics.counters import Counters
from moesim.engine.metrics.timeline import PREFETCH
from moesim.policies.keys import NO_KEY


class CopyEngine(Struct):
    """Prefetches run in the background, from one router's `queue` until the next router fires."""

    gpu: int
    cache: ExpertCache
    host: Host
    fabric: Fabric
    counters: Counters
    flow: Flow
    latency: float
    bandwidth: float  # of its route, healthy and idle
    chunks: int  # of a prefetch
    choose_route: Hook  # if it has several, this picks each copy's, and answers 1 if that is not from the host

    key: int  # of the copy or chunk that is in flight, or was last
    why: int  # its kind of span
    size: int
    started: float
    free_at: float  # its end; until that is known, what it would be on idle links

    prefetching: int  # the prefetch that has started and has not landed, or NO_KEY
    chunks_left: int  # of it, still to start
    held_back: bool  # from a router's firing until its `queue`
    gives_way: int  # the GPUs that wait for demand loads over links that it shares. It prefetches only if none does
    _wanted: int  # the queue is that many of the first of `cache.protected`; the running layer's experts follow
    _tried: int  # of the queue
    _running_until: float

    def __init__(self, gpu: int, cache: ExpertCache, host: Host, route: list[int], chunks: int, lands: Hook) -> None:
        self.gpu, self.cache, self.host, self.fabric, self.counters = gpu, cache, host, host.fabric, host.counters
        self.flow, self.chunks, self.prefetching = self.fabric.open(dict.fromkeys(route, 1.0), lands), chunks, NO_KEY
        self.latency, self.bandwidth = self.fabric.on_idle_links(route)
        self.choose_route = Hook()
        self.lay_routes: Callable[[np.ndarray], None] = lambda alive: None  # after a fault

    def count_bytes(self, link_bytes: np.ndarray) -> None:
        """Add what it has put on each link to the counters' `moved`, less a prefetch that outlives the run."""
        flow, sent = self.flow, 0 if self.choose_route.given else self.counters.fetched_bytes[self.gpu]
        links, unlanded = flow.links[: flow.width].astype(int), self.size * flow.under_way
        change = (sent - min(unlanded, self.counters.fetched_bytes[self.gpu])) * flow.shares[: flow.width]
        link_bytes[links] += change

    @compiled
    def send(self, key: int, size: int, asked: float, at: float, why: int) -> None:
        """Start a copy, or a chunk of one, no sooner than `at`."""
        self.key, self.why, self.size, self.started = key, why, size, at
        if not (self.choose_route.given and self.choose_route.run()):
            self.started = self.host.stage(key, asked, self.started, size / self.bandwidth)
        self.counters.fetched_bytes[self.gpu] += size
        begins = self.started + self.latency
        self.free_at = begins + size / self.bandwidth
        self.fabric.carry(self.flow, float(size), begins)

    @compiled
    def send_chunk(self, why: int) -> None:
        """The next of the prefetch in flight. Its chunks sum to its size exactly."""
        size, left = self.cache.sizes[self.prefetching], self.chunks_left
        self.chunks_left = left - 1
        size = size * left // self.chunks - size * (left - 1) // self.chunks
        self.send(self.prefetching, size, self.free_at, self.free_at, why)

    @compiled
    def landed(self) -> None:
        self.free_at = self.flow.ends
        if not self.chunks_left:
            self.prefetching = NO_KEY

    @compiled
    def queue(self, keys: np.ndarray, running: np.ndarray, running_until: float) -> None:
        """Prefetch `keys`. They evict neither each other nor, until their layer is done, the `running` experts."""
        protected = self.cache.protected
        protected.keep_first(0)
        for key in keys:
            if 0 <= key < len(self.cache.placed) and self.cache.placed[key]:
                protected.add(key)
        self._wanted, self._tried, self._running_until, self.held_back = protected.count, 0, running_until, False
        self.counters.prefetch_lists += protected.count > 0
        self.counters.prefetch_named += protected.count
        for key in running:
            protected.add(key)

    @compiled
    def can_prefetch(self) -> bool:
        waits = self.held_back or self.gives_way > 0 or self.flow.under_way
        return not waits and (self.chunks_left > 0 or self._tried < self._wanted)

    @compiled
    def prefetch_next(self) -> None:
        """Start the next chunk, or the next prefetch that finds a slot."""
        cache = self.cache
        if not self.chunks_left and self.free_at >= self._running_until - INSTANT:
            self._running_until = np.inf
            cache.protected.keep_first(self._wanted)
        while not self.chunks_left and self._tried < self._wanted:
            key = cache.protected.keys[self._tried]
            self._tried += 1
            if not cache.held[key] and cache.claim(key, key // cache.experts):
                cache.speculative.add(key)
                self.prefetching, self.chunks_left = key, self.chunks
        if self.chunks_left:
            self.send_chunk(PREFETCH)

    @compiled
    def count_prefetches(self, layer: int) -> int:
        """Count the prefetches that were meant for a layer, whose experts are now those protected.

        Return the needed one that is still in flight, or NO_KEY.
        """
        cache, counters, speculative = self.cache, self.counters, self.cache.speculative
        late = self.prefetching if self.prefetching != NO_KEY and cache.protected.has[self.prefetching] else NO_KEY
        if late != NO_KEY and not speculative.has[late] and counters.prefetch_wasted:  # a whole step late, not wrong
            counters.prefetch_wasted -= 1
            speculative.add(late)
        for index in range(speculative.count - 1, -1, -1):
            key = speculative.keys[index]
            if not 0 <= key - layer * cache.experts < cache.experts:
                continue
            speculative.discard(key)
            if key == late:
                counters.prefetch_late += 1
            elif cache.protected.has[key]:
                counters.prefetch_useful += 1
            else:
                counters.prefetch_wasted += 1
                if key == self.prefetching and self.chunks_left:  # cancelled at the end of its present chunk
                    cache.release(key, cache.pool_of[layer])
                    self.prefetching, self.chunks_left = NO_KEY, 0
        return late
