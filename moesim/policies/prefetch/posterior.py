from functools import cached_property
from typing import Annotated

import numpy as np

from moesim.compiled import Bytes, Singles, Struct, reordered
from moesim.policies.base import Usage
from moesim.policies.predictors.effort import Effort
from moesim.policies.predictors.posterior import VALUE, Predictor
from moesim.policies.prefetch.base import Prefetch
from moesim.policies.view import ABSENT, Fired, World
from moesim.system.spec import Count

_REACH = 8  # layers
_URGENCY = 0.9  # what an expert's value is multiplied by for each layer until it is needed
_BUSY = 0.7  # the share of a delay on the link that some layer has to wait for
_MOST_CHUNKS = 64
_LEAST_LATENCY = 2e-6  # seconds; no real link starts a copy sooner
_INDEX_BITS, _URGENCY_BITS = 17, 13  # of a candidate


class Posterior(Prefetch):
    """Copies an expert early if that should save more time than it costs, on the link, in the cache and on the CPU.

    The candidates are the absent experts of the next eight layers. It takes them by their predicted value
    (`predictors/posterior.py`), nearer layers counting for more, for as long as the link has time to start them.

    Where misses are fetched, a copy that is right saves the time that the link would have idled, and one that is wrong
    delays other copies and displaces an expert. Where the CPU runs misses, a copy saves the CPU that use and later
    ones, and costs the memory bandwidth that it takes from the CPU. Unless `chunks` is given, a chunk ends about when
    the next router fires.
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
        self.chunks = self.chunks or _best_chunks(world, self.predicts or cache.predicts)
        self._kernel = Kernel(world, self.predictor, self.chunks)
        if self.effort:
            self._kernel.observe = self.predictor.observe


class Kernel(Struct):
    """Times are seconds."""

    _predictor: Predictor
    _held: Bytes  # [keys]
    _placed: Bytes  # [keys]
    _experts: int
    _slots: int
    _copy: float  # of a whole expert
    _chunk: float
    _chunks: int
    _shared: float  # from a layer's experts to the next router
    _cpu: float  # of an expert, if the CPU is the quicker or only way to serve a miss. Else 0
    _beside_cpu: bool  # it is, and it has been seen to serve one
    _contends: bool  # copies and the CPU's experts share the host's memory bandwidth
    _margin: float  # the value of the last expert to deserve a slot, which is what a copy displaces
    _urgency: Singles  # [reach × experts] the weight of each key from the next layer on
    _candidates: Annotated[np.ndarray, np.int32, 1]  # the same: weight × value in the high bits, index in the low

    def __init__(self, world: World, predictor: Predictor, chunks: int) -> None:
        self._predictor, self._held, self._placed = predictor, world.held, world.placed.view(np.uint8)
        self._experts, self._slots, self._shared = world.experts, world.slots, world.shared_seconds
        self._copy, self._chunks = float(np.mean(world.copy_seconds)), chunks
        self._chunk = (self._copy - world.copy_latency) / chunks + world.copy_latency
        if world.cpu_seconds(1, 0) < self._copy or not world.policies["miss"].fetches:
            self._cpu, self._contends = max(world.cpu_seconds(1, 0), 1e-12), bool(world.cpu_costs[:, 1].all())
        self._urgency = 2**_URGENCY_BITS * _URGENCY ** np.arange(min(_REACH, world.layers)).repeat(world.experts)
        self._candidates = np.zeros(len(self._urgency))

    @reordered
    def predict(self, fired: Fired) -> int:
        """Answer with the experts to copy, and then those that the copies must not evict."""
        if fired.on_cpu and self._cpu:
            self._beside_cpu = True
        if fired.layer == 0:
            self._find_margin()
        first = (fired.layer + 1) * self._experts % len(self._held)  # the next layer's first key
        count = self._choose_copies(fired, first) if fired.idle > 0 else 0
        return self._protect(fired.answer, count, first) if count else 0

    @reordered
    def _choose_copies(self, fired: Fired, first: int) -> int:
        """Put in `fired.answer` the copies that gain, most urgent first. Return their number."""
        chance, count = self._predictor.chance, 0
        self._list_candidates(first, 0)
        self._list_candidates(0, len(chance) - first)  # the next token's first layers
        misses = self._expected_misses(first) if self._beside_cpu else np.float32(0)
        # No more than `most` could start before the next router. A prompt makes that later than `idle` says.
        prompt = min(fired.step.tokens - fired.step.decoding, self._experts)
        most = int(min(1 + prompt + fired.idle / self._copy, len(self._candidates)))
        for _ in range(most + 2 * self._beside_cpu):  # beside the CPU, the most urgent is often not the best
            index = self._take_most_urgent() if count < most else -1
            if index < 0:
                break
            key, layers_between = (first + index) % len(chance), index // self._experts
            misses -= chance[key] * (layers_between == 0)
            idle = max(fired.idle - count * self._copy, (prompt > 0) * self._copy / 2)
            if self._beside_cpu:
                gain = self._gain_beside_cpu(key, idle, layers_between, max(misses, 0.0) * self._cpu)
            else:
                gain = self._gain_on_link(key, idle)
            if gain > 0:
                fired.answer[count], count = key, count + 1
        return count

    @reordered
    def _gain_on_link(self, key: int, idle: float) -> float:
        """The seconds that a copy should save where misses are fetched, if it starts `idle` before the next router."""
        chance, value = max(self._predictor.chance[key], 0.0), self._predictor.value[key]
        sent = min(np.ceil(idle / self._chunk), self._chunks)  # chunks that start in time
        # A copy that is finished stays, and displaces an expert. One that is not is cancelled if it proves wrong.
        copies_saved = value - (1 - chance) * self._margin if sent == self._chunks else chance
        wait_if_right = max(self._chunks * self._chunk - idle, 0.0)
        overrun_if_wrong = max(sent * self._chunk - idle, 0.0)
        return copies_saved * self._copy - chance * wait_if_right - _BUSY * (1 - chance) * overrun_if_wrong

    @reordered
    def _gain_beside_cpu(self, key: int, idle: float, layers_between: int, cpu_work: float) -> float:
        """The same where the CPU runs misses, and is expected to work for `cpu_work` in each layer."""
        chance = max(self._predictor.chance[key], 0.0)
        left = max(self._chunks * self._chunk - idle, 0.0)  # of the copy, when the next router fires
        overlap = min(max(idle - self._shared, 0.0), self._copy) + left * cpu_work / (cpu_work + self._shared + 1e-12)
        runs_delayed = (overlap if self._contends else left) / self._copy
        runs_saved = chance + self._predictor.next_token[VALUE, key] - self._margin
        wait_if_right = max(left - cpu_work - layers_between * (cpu_work + self._shared), 0.0)
        return self._cpu * (runs_saved - runs_delayed) - chance * wait_if_right

    @reordered
    def _protect(self, keys: np.ndarray, count: int, first: int) -> int:
        """Add to the `count` `keys` the next layer's residents that are worth more than the last, or than a half."""
        value = self._predictor.value
        least = min(value[keys[count - 1]], 0.5)
        for key in range(first, first + self._experts):
            keys[count] = key
            count += (self._held[key] != ABSENT) & (value[key] > least)
        return count

    @reordered
    def _expected_misses(self, first: int) -> np.float32:
        """Of the layer whose keys start at `first`."""
        misses, chance = np.float32(0), self._predictor.chance[first:]
        held, placed = self._held[first:], self._placed[first:]
        for e in range(self._experts):
            misses += chance[e] * ((held[e] == ABSENT) & (placed[e] != 0))
        return misses

    @reordered
    def _list_candidates(self, first: int, index: int) -> None:
        """Fill `_candidates` from `index` on, for the keys from `first` on. One that needs no copy is zero."""
        candidates, urgency, value = self._candidates[index:], self._urgency[index:], self._predictor.value[first:]
        held, placed = self._held[first:], self._placed[first:]
        for key in range(min(len(candidates), len(value))):
            packed = np.int32(np.int32(np.int32(urgency[key] * value[key]) << _INDEX_BITS) | np.int32(index + key))
            candidates[key] = packed if (held[key] == ABSENT) & (placed[key] != 0) else np.int32(0)

    @reordered
    def _take_most_urgent(self) -> int:
        """Remove it from `_candidates`, and return its index; or -1 if none is left."""
        candidates, top = self._candidates, np.int32(0)
        for index in range(len(candidates)):
            top = max(top, candidates[index])
        candidates[top % 2**_INDEX_BITS] = 0
        return top % 2**_INDEX_BITS if top >> _INDEX_BITS else -1

    @reordered
    def _find_margin(self) -> None:
        """Bisect for the value that as many experts pass as there are slots."""
        value, placed, margin = self._predictor.value, self._placed, np.float32(0.5)
        for halvings in range(2, 8):
            above = np.int32(0)
            for key in range(len(value)):
                above = np.int32(above + ((value[key] > margin) & (placed[key] != 0)))
            margin += np.float32((1 if above > self._slots else -1) / (1 << halvings))
        self._margin = float(margin)


def _best_chunks(world: World, predicts: bool) -> int:
    """The number of chunks that wastes least of the link.

    Each chunk pays the link's latency. A wrong copy, about one in two, holds the link until its chunk ends.
    """
    idle = world.shared_seconds + predicts * world.forecast_seconds + np.mean(world.expert_seconds)
    counts, copy = np.arange(1, _MOST_CHUNKS + 1), np.mean(world.copy_seconds)
    chunk = (copy - world.copy_latency) / counts + world.copy_latency
    overrun = np.maximum(np.minimum(np.ceil(idle / chunk), counts) * chunk - idle, 0)
    jitter = 0.2 * chunk * (copy > idle)  # the idle time varies from layer to layer
    return int(counts[((overrun + jitter) / 2 + counts * max(world.copy_latency, _LEAST_LATENCY)).argmin()])
