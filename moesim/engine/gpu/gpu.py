"""One offloading GPU's turn in a layer: resident experts run first, and each missing one runs as it lands."""

from math import inf

import numpy as np

from moesim.compiled import Bytes, Floats, Floats2, Hook, Ints, Struct, compiled
from moesim.engine.fabric import INSTANT, Flow
from moesim.engine.gpu.copy_engine import CopyEngine
from moesim.engine.gpu.expert_cache import ExpertCache
from moesim.engine.host import Host
from moesim.engine.metrics.counters import Counters
from moesim.engine.metrics.timeline import CPU, DEMAND, EXPERT, LATE, RESIDENT, Timeline
from moesim.errors import Infeasible
from moesim.policies import Fired, Miss, Prefetch
from moesim.policies.keys import CACHED, NO_KEY
from moesim.policies.view import cpu_seconds

WHOLE = -1  # in `coarse`: the expert itself runs


class Turns(Struct):
    """What a stage needs to know of its GPUs' turns in a layer."""

    began: float
    left: int
    done: float  # when the last so far ended
    seconds: float  # of all together
    idle_since: float  # a copy engine has had a prefetch to start since then; or infinity

    def __init__(self) -> None:
        self.idle_since = inf


class Gpu(Struct):
    """A turn starts with `fire`, and goes on as the fabric lands its copies and its work on the CPU."""

    number: int
    cache: ExpertCache
    copier: CopyEngine
    host: Host
    fired: Fired
    seconds: Floats  # [experts] what each of those fired takes
    coarse: Ints  # [experts] the bytes to fetch of this layer's quantised copies, which take no slot; or WHOLE
    launch: float
    turns: Turns
    take_turn: Hook  # `fire`
    on_demand: Hook  # called when `fetching` changes
    counters: Counters
    timeline: Timeline
    _observers: list[Hook]
    _predict: Hook
    _on_cpu: Hook
    _cpu: Flow
    _cpu_costs: Floats2  # [layers, coefficients]
    _shared_seconds: float
    _remoteness: Floats  # [keys] an ideal cache copies the most remote first, since the last to land must stay

    fetching: bool  # the turn waits for the copy engine
    fetched: int  # of `fired.missing`
    late: int  # the needed prefetch that was still in flight when the router fired, or NO_KEY
    _done: float  # when all that has been given to the GPU so far will have run
    _stalled: float
    _recycles: bool
    paused: int  # the prefetch that made way for demand loads, and its chunks to go
    paused_chunks: int
    _ran: Ints  # cached experts in the order that they run, of which `_released` are no longer protected
    _ran_at: Floats
    _runs: int
    _released: int
    _sent_to_cpu: Bytes  # [experts]
    _cpu_experts: int
    _cpu_done: float
    _disk_wait: float  # of the CPU

    def __init__(
        self,
        number: int,
        cache: ExpertCache,
        policies: tuple[Prefetch, Miss],
        fired: Fired,
        host: Host,
        route: list[int],
        turns: Turns,
        timeline: Timeline,
    ) -> None:
        (self.prefetch, self.miss), world = policies, cache.world
        self.number, self.cache, self.fired, self.host, self.world = number, cache, fired, host, world
        self.policies, self.turns = (cache.policy, *policies), turns
        self.counters, self.timeline = host.counters, timeline
        self.copier = CopyEngine(number, cache, host, route, self.prefetch.chunks, Hook(self.copied))
        self._observers = [hook for policy in self.policies if (hook := policy.observe_hook(fired)).given]
        self._predict, self._on_cpu = self.prefetch.predict_hook(fired), self.miss.on_cpu_hook(fired)
        self._cpu, self._cpu_costs = host.open_cpu(Hook(self.computed, Flow)), world.cpu_costs
        self.launch, self._shared_seconds = world.launch_seconds, world.shared_seconds
        self.seconds, self._ran_at = np.zeros((2, world.experts))
        self._ran, self._sent_to_cpu = np.zeros((2, world.experts))
        self.coarse = np.full(world.experts, WHOLE)
        self.take_turn, self.on_demand = Hook(self.fire), Hook()
        if cache.ideal and world.future:
            self._remoteness = world.future.remoteness

    @compiled
    def fire(self) -> None:
        """Start on the experts of `fired`, which take `seconds`."""
        fired, copier, now = self.fired, self.copier, self.turns.began
        self._stalled, self._cpu_experts = 0.0, 0
        self._tell_policies()
        self._run_resident(now)
        self.counters.misses += fired.absent
        if fired.absent and self._on_cpu.given:
            self._start_cpu(now)
        if not copier.flow.under_way:
            copier.free_at = max(copier.free_at, now)
        self.fetching, self.fetched, self.paused_chunks = fired.absent > 0, 0, 0
        if not self.fetching:
            self._all_experts_started()
            return
        if self.on_demand.given:
            self.on_demand.run()
        self._order_copies()
        if not copier.flow.under_way:
            self._fetch()

    @compiled
    def copied(self) -> None:
        copier = self.copier
        copier.landed()
        self.timeline.add(self.number, copier.why, copier.key, copier.started, copier.free_at)
        if not self.fetching:
            self._ask_to_prefetch()
            return
        if copier.why == DEMAND:
            self._run(self.fired.missing[self.fetched], copier.free_at)
            self.fetched += 1
        self._fetch()

    @compiled
    def computed(self, flow: Flow) -> None:
        self._cpu_done = flow.ends
        if not self.fetching:
            self._end()

    @compiled
    def drop_unretained(self) -> None:
        """A cache that retains nothing loses the last layer's experts before anything looks at it again."""
        if not self.cache.retains:
            self.cache.drop_used(self.copier.prefetching)

    @compiled
    def _tell_policies(self) -> None:
        cache, copier, fired = self.cache, self.copier, self.fired
        copier.held_back, self.late = True, NO_KEY
        self.drop_unretained()
        cache.protected.keep_first(0)
        for key in fired.needed[: fired.count]:
            cache.protected.add(key)
        if self._predict.given:
            self.late = copier.count_prefetches(fired.layer)
        for observer in self._observers:
            observer.call(fired)

    @compiled
    def _run_resident(self, now: float) -> None:
        """List the others in `fired.missing`."""
        fired, held, pool = self.fired, self.cache.held, self.cache.pools[self.cache.pool_of[self.fired.layer]]
        first, done = fired.layer * self.cache.experts, now + self.launch if fired.count else now
        runs = absent = 0
        for key in fired.needed[: fired.count]:
            if key == self.late:
                continue
            if held[key] or self.coarse[key - first] == 0:
                done += self.seconds[key - first]
                if held[key] == CACHED:
                    pool.touch(key)
                    self._ran[runs], self._ran_at[runs], runs = key, done, runs + 1
            else:
                fired.missing[absent], absent = key, absent + 1
        self._done, self._runs, self._released = done, runs, 0
        fired.choices, fired.absent = absent, absent + (self.late != NO_KEY)
        self.timeline.add(self.number, RESIDENT, fired.count - fired.absent, now, done)

    @compiled
    def _start_cpu(self, now: float) -> None:
        """Hand the CPU what the miss policy says, and take that out of `fired.missing`."""
        fired, host, first = self.fired, self.host, self.fired.layer * self.cache.experts
        chosen = self._cpu_experts = self._on_cpu.call(fired)
        if not chosen:
            return
        start = end = now + host.launch
        computing, kept = 0.0, 0
        for key in fired.answer[:chosen]:
            seconds = cpu_seconds(self._cpu_costs[fired.layer], fired.loads[key - first])
            end, computing = host.stage(key, now, end, seconds) + seconds, computing + seconds
            self._sent_to_cpu[key - first] = True
        for key in fired.missing[: fired.choices]:
            fired.missing[kept], kept = key, kept + (not self._sent_to_cpu[key - first])
            self._sent_to_cpu[key - first] = False
        fired.choices, fired.absent, size = kept, fired.absent - chosen, chosen * self.cache.sizes[first]
        self._disk_wait, self._cpu_done = max(end - start - computing, 0.0) if host.pages else 0.0, end
        self.counters.cpu_experts += chosen
        self.counters.cpu_bytes[host.node] += size
        if end > start:
            host.compute(self._cpu, end - start, size, start)

    @compiled
    def _order_copies(self) -> None:
        """Demand loads are waiting. A prefetch that is not one of them stops after its present chunk."""
        copier, missing = self.copier, self.fired.missing
        if self.late == NO_KEY and copier.chunks_left:
            self.paused, self.paused_chunks = copier.prefetching, copier.chunks_left
            copier.prefetching, copier.chunks_left = NO_KEY, 0
        # Two copies overlap with their runs, so they need two slots.
        self._recycles = self.cache.recycles and self.fired.absent > 2
        for index in range(1, self.fired.choices if len(self._remoteness) else 0):
            key = missing[index]
            while index and self._remoteness[missing[index - 1]] < self._remoteness[key]:
                missing[index], index = missing[index - 1], index - 1
            missing[index] = key

    @compiled
    def _fetch(self) -> None:
        """The copy engine is free: start the next copy that the turn waits for, if there is one."""
        cache, copier, fired = self.cache, self.copier, self.fired
        if copier.chunks_left:
            copier.send_chunk(LATE)
            return
        if self.late != NO_KEY:
            cache.pools[cache.pool_of[fired.layer]].touch(self.late)
            self._run(self.late, copier.free_at)
            self.late = NO_KEY
        if self.fetched == fired.choices:
            if self.paused_chunks and cache.held[self.paused]:
                copier.prefetching, copier.chunks_left = self.paused, self.paused_chunks
            self.fetching = False
            if self.on_demand.given:
                self.on_demand.run()
            self._all_experts_started()
            return
        key, at = fired.missing[self.fetched], copier.free_at
        size = self.coarse[key - fired.layer * cache.experts]
        if cache.ideal:
            cache.protected.keep_first(0)
        elif self._recycles and self._released < self._runs and self._ran_at[self._released] <= at + INSTANT:
            at = self._wait_for_slot(at)
        while size == WHOLE and not cache.claim(key, fired.layer):
            at = self._wait_for_slot(at)
        copier.send(key, cache.sizes[key] if size == WHOLE else size, self.turns.began, at, DEMAND)

    @compiled
    def _wait_for_slot(self, at: float) -> float:
        """Release the experts that have run by `at`, waiting for the first if none has."""
        if self._released == self._runs:
            raise Infeasible("No slot is free for a missing expert. Raise `budget.experts`, or use `miss: cpu`.")
        at = max(at, self._ran_at[self._released])
        while self._released < self._runs and self._ran_at[self._released] <= at + INSTANT:
            self.cache.protected.discard(self._ran[self._released])
            self._released += 1
        return at

    @compiled
    def _run(self, key: int, landed: float) -> None:
        start = max(self._done, landed)
        self._stalled += start - self._done
        self._done = start + self.seconds[key - self.fired.layer * self.cache.experts]
        self._ran[self._runs], self._ran_at[self._runs] = key, self._done
        self._runs += 1
        self.timeline.add(self.number, EXPERT, key, start, self._done)

    @compiled
    def _all_experts_started(self) -> None:
        """The GPU has been given all its experts, so the copy engine is the prefetcher's."""
        fired, copier = self.fired, self.copier
        if self._predict.given:
            done = max(self._done, self._cpu_done) if self._cpu_experts else self._done
            fired.on_cpu = self._cpu_experts
            fired.idle = done + self._shared_seconds - max(copier.free_at, self.turns.began)
            count = self._predict.call(fired)
            copier.queue(fired.answer[:count], fired.needed[: fired.count], self._done)
            self._ask_to_prefetch()
        if not self._cpu.under_way:
            self._end()

    @compiled
    def _ask_to_prefetch(self) -> None:
        if self.copier.can_prefetch():
            self.turns.idle_since = min(self.turns.idle_since, self.copier.free_at)

    @compiled
    def _end(self) -> None:
        counters, turns, done, stalled = self.counters, self.turns, self._done, self._stalled
        if self._cpu_experts:
            exposed = max(self._cpu_done - done, 0.0)
            stalled, done = stalled + min(exposed, self._disk_wait), max(done, self._cpu_done)
            counters.cpu_wait += max(exposed - self._disk_wait, 0.0) * counters.each_gpu
            self.timeline.add(self.number, CPU, self._cpu_experts, self.turns.began, self._cpu_done)
        counters.expert += (done - self.turns.began - stalled) * counters.each_gpu
        counters.transfer += stalled * counters.each_gpu
        counters.stalled += stalled * counters.each_gpu
        turns.left, turns.done = turns.left - 1, max(turns.done, done)
        turns.seconds += done - self.turns.began
