from functools import cached_property
from typing import Annotated

import numpy as np

from moesim.compiled import Bytes, Singles, Struct, reordered
from moesim.policies.base import Usage
from moesim.policies.predictors.posterior import VALUE, Effort, Predictor
from moesim.policies.prefetch.base import Prefetch
from moesim.policies.view import ABSENT, Fired, World
from moesim.system.spec import Count

_REACH = 8  # layers
_URGENCY = 0.9  # of an expert that is needed one layer later
_BUSY = 0.7  # the share of a delay on the link that some layer has to wait for
_MOST_CHUNKS, _LEAST_LATENCY = 64, 2e-6  # no real link starts a copy sooner
_INDEX_BITS, _VALUE_BITS = 17, 13


class Posterior(Prefetch):
    """Copies an expert early if that should save more time than it costs, on the link, in the cache and on the CPU.

    The candidates are the absent experts of the next eight layers, by their value to the posterior cache. Where misses
    are fetched, a copy that is right saves the time that the link would have idled, and one that is wrong delays other
    copies and displaces an expert. Where the CPU runs misses, a copy saves the CPU that use and later ones, and costs
    the memory bandwidth that it takes from the CPU. Unless `chunks` is given, a chunk ends about when the next router
    fires.
    """

    name = "posterior"

    chunks: Count | None = None  # type: ignore[assignment]

    @cached_property
    def effort(self) -> Effort | None:
        """For a predictor of its own, unless the cache has one."""
        shared = isinstance(getattr(self.world.policies["cache"], "effort", None), Effort)
        return None if shared else Effort.on(self.world, ("forecast.1",))

    def forecasts(self) -> list[str]:
        return self.effort.forecasts if self.effort else []

    def usage(self) -> Usage:
        usage = self.effort.usage if self.effort else Usage()
        return usage._replace(operations=usage.operations + 3 * min(_REACH, self.world.layers) * self.world.experts)

    def start(self) -> None:
        world, cache = self.world, self.world.policies["cache"]
        self.predicts = bool(self.forecasts())
        self.predictor = Predictor(world, self.effort, warmed=False) if self.effort else cache.predictor
        self.chunks = self.chunks or _chunks(world, self.predicts or cache.predicts)
        self._kernel = Kernel(world, self.predictor, self.chunks)
        if self.effort:
            self._kernel.observe = self.predictor.observe


def _chunks(world: World, forecasts: bool) -> int:
    """Each pays the link's latency. A wrong copy holds the link until its chunk ends, about one time in two."""
    idle = world.shared_seconds + forecasts * world.forecast_seconds + np.mean(world.expert_seconds)
    counts, copy = np.arange(1, _MOST_CHUNKS + 1), np.mean(world.copy_seconds)
    chunk = (copy - world.copy_latency) / counts + world.copy_latency
    overrun = np.maximum(np.minimum(np.ceil(idle / chunk), counts) * chunk - idle, 0)
    jitter = 0.2 * chunk * (copy > idle)
    return int(counts[((overrun + jitter) / 2 + counts * max(world.copy_latency, _LEAST_LATENCY)).argmin()])


class Kernel(Struct):
    """Times are seconds."""

    _predictor: Predictor
    _held: Bytes
    _placed: Bytes
    _experts: int
    _slots: int
    _copy: float
    _chunk: float
    _chunks: int
    _shared: float
    _cpu: float  # of an expert, once the CPU is seen to be what serves most misses. Else 0
    _cpu_if_used: float
    _contends: bool  # copies and the CPU's experts share the host's memory bandwidth
    _margin: float  # the value of the last expert to deserve a slot
    _urgency: Singles  # [reach × experts] the weight of each key from the next layer on
    _ranked: Annotated[np.ndarray, np.int32, 1]  # [reach × experts] a weighted value, above its index

    def __init__(self, world: World, predictor: Predictor, chunks: int) -> None:
        self._predictor, self._held, self._placed = predictor, world.held, world.placed.view(np.uint8)
        self._experts, self._slots, self._shared = world.experts, world.slots, world.shared_seconds
        self._copy, self._chunks, miss = float(np.mean(world.copy_seconds)), chunks, world.policies["miss"]
        self._chunk = (self._copy - world.copy_latency) / chunks + world.copy_latency
        if world.cpu_seconds(1, 0) < self._copy or not miss.fetches:
            self._cpu_if_used, self._contends = max(world.cpu_seconds(1, 0), 1e-12), bool(world.cpu_costs[:, 1].all())
        self._urgency = 2**_VALUE_BITS * _URGENCY ** np.arange(min(_REACH, world.layers)).repeat(world.experts)
        self._ranked = np.zeros(len(self._urgency))

    @reordered
    def predict(self, fired: Fired) -> int:
        """The next layer's better resident experts follow those to copy, so that no prefetch evicts them."""
        keys, value = fired.answer, self._predictor.value
        if fired.on_cpu:
            self._cpu = self._cpu_if_used
        if fired.layer == 0:
            self._find_margin()
        first = (fired.layer + 1) * self._experts % len(value)
        count = self._choose(fired, first) if fired.idle > 0 else 0
        least = min(value[keys[count - 1]], 0.5) if count else 0.0
        for key in range(first, first + self._experts * (count > 0)):
            keys[count] = key
            count += (self._held[key] != ABSENT) & (value[key] > least)
        return count

    @reordered
    def _choose(self, fired: Fired, first: int) -> int:
        """Put in `fired.answer` the copies that gain, most urgent first. The next layer's keys start at `first`."""
        keys, chance, count = fired.answer, self._predictor.chance, 0
        self._rank(first, 0)
        self._rank(0, len(chance) - first)  # the next token's first layers
        misses, held, placed = np.float32(0), self._held[first:], self._placed[first:]
        for e in range(self._experts if self._cpu else 0):
            misses += chance[first + e] * ((held[e] == ABSENT) & (placed[e] != 0))
        # More could not start before the next router. A prompt makes that later than `idle` says.
        prompt = min(fired.step.tokens - fired.step.decoding, self._experts)
        most = int(min(1 + prompt + fired.idle / self._copy, len(self._ranked)))
        for _ in range(most + 2 * (self._cpu > 0)):  # beside the CPU, the most urgent is often not the best
            index = self._take_most_urgent() if count < most else -1
            if index < 0:
                break
            keys[count] = key = (first + index) % len(chance)
            misses -= chance[key] * (index < self._experts)
            idle = max(fired.idle - count * self._copy, (prompt > 0) * self._copy / 2)
            count += self._gain(key, index // self._experts, idle, max(misses, 0.0)) > 0
        return count

    @reordered
    def _take_most_urgent(self) -> int:
        """Its index in `_ranked`, or -1 if nothing is left."""
        ranked, top = self._ranked, np.int32(0)
        for index in range(len(ranked)):
            top = max(top, ranked[index])
        ranked[top % 2**_INDEX_BITS] = 0
        return top % 2**_INDEX_BITS if top >> _INDEX_BITS else -1

    @reordered
    def _find_margin(self) -> None:
        """By bisection."""
        value, placed, margin = self._predictor.value, self._placed, np.float32(0.5)
        for halvings in range(2, 8):
            above = np.int32(0)
            for key in range(len(value)):
                above = np.int32(above + ((value[key] > margin) & (placed[key] != 0)))
            margin += np.float32((1 if above > self._slots else -1) / (1 << halvings))
        self._margin = float(margin)

    @reordered
    def _rank(self, first: int, index: int) -> None:
        """Fill `_ranked` from `index` on, for the keys from `first` on."""
        ranked, urgency, value = self._ranked[index:], self._urgency[index:], self._predictor.value[first:]
        held, placed = self._held[first:], self._placed[first:]
        for key in range(min(len(ranked), len(value))):
            packed = np.int32(np.int32(np.int32(urgency[key] * value[key]) << _INDEX_BITS) | np.int32(index + key))
            ranked[key] = packed if (held[key] == ABSENT) & (placed[key] != 0) else np.int32(0)

    @reordered
    def _gain(self, key: int, lead: int, idle: float, misses: float) -> float:
        """Of a copy that starts with `idle` to go until the next router, whose layer has that many other `misses`."""
        predictor, chance = self._predictor, max(self._predictor.chance[key], 0.0)
        sent, left = min(np.ceil(idle / self._chunk), self._chunks), max(self._chunks * self._chunk - idle, 0.0)
        if self._cpu:
            work = misses * self._cpu
            beside_cpu = min(max(idle - self._shared, 0.0), self._copy) + left * work / (work + self._shared + 1e-12)
            cost = beside_cpu / self._copy if self._contends else left / self._copy
            late = max(left - work - lead * (work + self._shared), 0.0)  # a layer waits for a copy under way
            return self._cpu * (chance + predictor.next_token[VALUE, key] - self._margin - cost) - chance * late
        kept = predictor.value[key] - (1 - chance) * self._margin if sent == self._chunks else chance
        overrun = max(sent * self._chunk - idle, 0.0)
        return kept * self._copy - chance * left - _BUSY * (1 - chance) * overrun
