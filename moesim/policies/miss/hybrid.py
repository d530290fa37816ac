from math import inf

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from moesim.compiled import Bytes, Floats, Floats2, Ints, Struct, compiled
from moesim.policies.base import Usage
from moesim.policies.miss.base import Miss
from moesim.policies.view import CACHED, PINNED, Fired, World, cpu_seconds


class Hybrid(Miss):
    """Splits a layer's missing experts between the CPU and the link, so that the layer ends soonest.

    Fiddler (Kamahori et al., 2024) runs an expert on the CPU if that is quicker than copying it. HybriMoE (Zhong et
    al., 2025, section IV-B) lets the CPU, link and GPU work at once: the link takes the experts with most tokens, the
    CPU those with fewest, and the split is the one whose slower side ends first. This does that, and tries every split
    where they fill greedily. Unlike HybriMoE's, the CPU never takes a resident expert. The plan assumes idle links and
    one token's time on the GPU; the engine then charges what really happens.

    Neither rule counts what a copy saves later, so beside a quick CPU the cache would never fill. Here, if the cache
    keeps what is fetched, a copy is credited with `credit` times the CPU time of the expert's recent uses, less those
    of the least used resident. Uses fade by half in `half_life` steps: by default 8, or four for each token that the
    CPU could run during a copy, if that is more. While a slot is free a copy displaces nothing, so every use on the CPU
    since the expert's last copy counts, unfaded. A `credit` of 0 is the published rule.
    """

    name = "hybrid"
    uses_cpu = True

    credit: NonNegativeFloat = 0.5
    half_life: PositiveFloat | None = None

    def usage(self) -> Usage:
        return Usage(8 * self.world.experts)

    def start(self) -> None:
        world, on_cpu = self.world, self.world.cpu_seconds(1, 0)
        half_life = self.half_life or max(8, 4 * world.copy_seconds[0] / on_cpu if on_cpu else 0)
        self._kernel = Kernel(world, self.credit * world.policies["cache"].retains, 0.5 ** (1 / half_life))


class Kernel(Struct):
    _credit: float
    _fade: float
    _room: int
    _pinned: int  # bytes
    _sizes: Ints  # [layers]
    _copy: Floats
    _run: Floats
    _cpu_costs: Floats2
    _held: Bytes
    _recent: Floats  # [keys] the steps that used each expert, faded
    _missed: Floats  # and those that missed it since its last copy
    _full: bool
    _displaced: float  # the recent uses of the expert that a copy would evict
    _experts: int

    def __init__(self, world: World, credit: float, fade: float) -> None:
        self._credit, self._fade, self._room, self._held = credit, fade, world.room, world.held
        self._sizes, self._copy, self._run = map(np.array, (world.sizes, world.copy_seconds, world.expert_seconds))
        self._cpu_costs = world.cpu_costs
        self._experts, (self._recent, self._missed) = world.experts, np.zeros((2, world.keys))

    @compiled
    def observe(self, fired: Fired) -> None:
        if self._credit:
            recent = self._recent[fired.layer * self._experts :]
            for expert in range(self._experts):
                recent[expert] *= self._fade
            for key in fired.needed[: fired.count]:
                self._recent[key] += 1
        if fired.layer == 0:
            self._take_stock()

    @compiled
    def _take_stock(self) -> None:
        used, largest, least, self._pinned = 0, 0, inf, 0
        for layer, size in enumerate(self._sizes):
            for key in range(layer * self._experts, (layer + 1) * self._experts):
                used += size * (self._held[key] > 0)
                self._pinned += size * (self._held[key] == PINNED)
                least = min(least, self._recent[key] if self._held[key] == CACHED else inf)
            largest = max(largest, size)
        self._full = self._credit > 0 and self._room - used < largest
        self._displaced = least if self._full else 0.0

    @compiled
    def on_cpu(self, fired: Fired) -> int:
        queue, fetched = fired.answer[: fired.choices], 0
        can_copy = self._sizes[fired.layer] <= self._room - self._pinned
        for index, key in enumerate(fired.missing[: fired.choices]):
            self._missed[key] += can_copy and self._credit > 0
            while can_copy and index and self._claim(fired, queue[index - 1]) < self._claim(fired, key):
                queue[index], index = queue[index - 1], index - 1
            queue[index] = key
        if can_copy:
            fetched = self._copies(fired, queue)
        for key in queue[:fetched]:
            self._missed[key] = 0
        for index in range(fetched, len(queue)):
            queue[index - fetched] = queue[index]
        return len(queue) - fetched

    @compiled
    def _claim(self, fired: Fired, key: int) -> tuple[int, float, int]:
        """To the link: the expert's tokens, and then its uses."""
        uses = self._recent[key] if self._full else max(self._recent[key], self._missed[key])
        return fired.loads[key - fired.layer * self._experts], uses, key

    @compiled
    def _copies(self, fired: Fired, queue: np.ndarray) -> int:
        """How many of the first of `queue` the link should take."""
        costs, copy, run = self._cpu_costs[fired.layer], self._copy[fired.layer], self._run[fired.layer]
        cpu, gpu, saved = 0.0, (fired.count - len(queue)) * run, 0.0
        for key in queue:
            cpu += cpu_seconds(costs, self._claim(fired, key)[0])
        least, fetched = max(cpu, gpu), 0
        for index, key in enumerate(queue):
            tokens, uses, _ = self._claim(fired, key)
            seconds = cpu_seconds(costs, tokens)
            cpu, gpu = cpu - seconds, max(gpu, (index + 1) * copy) + run
            saved += self._credit * max(uses - 1 - self._displaced, 0) * seconds  # the present use is not a saving
            if max(cpu, gpu) - saved < least:
                least, fetched = max(cpu, gpu) - saved, index + 1
        return fetched
