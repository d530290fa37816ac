"""The seconds that each GPU spends on a batch, by the cost model."""

import numpy as np

from moesim.compiled import Bytes, Floats, Floats2, Floats3, Ints, Ints2, Struct, compiled, reordered
from moesim.engine.stage.traffic import Counts, Exchange
from moesim.system import formulas
from moesim.system.cost_table import DISPATCH, FORECAST, ONCE, ROUTER
from moesim.system.system import System

part_seconds = compiled(formulas.part_seconds)
expert_seconds = compiled(formulas.expert_seconds)
reached = compiled(formulas.reached)
_TABLED = 64  # the times of experts with fewer tokens than this are worked out once


class Batch(Struct):
    """A step's tokens, or half of them: what they ask of each attention group, GPU and link."""

    start: int  # its tokens are those from here to `end` in the TokenCounter's `order`
    end: int
    tokens: Floats  # [groups]
    requests: Floats  # [groups]
    entries: Floats2  # [groups, reaches] read from the KV cache, in a layer of that reach
    pairs: Floats2  # [groups, reaches] of a token and an entry that it attends to
    counts: Counts  # [layers, slots + 1] tokens
    loads: Ints2  # [layers, units] tokens
    needed: Ints2  # [layers, units] experts
    most: Ints2  # [layers, units] tokens of one expert

    parts: Floats2  # [parts, gpus] seconds, as the cost table numbers them
    offload: float  # how many times a layer pays `engine.offload`
    deciding: Floats  # [gpus] seconds of each layer that policies take
    lead: Floats2  # [layers, gpus] from a layer's start until its tokens are ready to leave
    experts: Floats2  # [layers, gpus] seconds, if all are resident
    dispatch: Exchange  # with the all-reduces that come before the experts
    combine: Exchange  # with the one that comes after

    def __init__(self, system: System) -> None:
        layers, costs, links = system.model.layers, system.costs, len(system.topology.kinds)
        self.tokens, self.requests = np.zeros((2, system.groups))
        self.entries, self.pairs = np.zeros((2, system.groups, len(costs.reaches)))
        self.loads, self.needed, self.most = np.zeros((3, layers, system.units))
        self.parts, self.offload, self.deciding = np.zeros(costs.parts.shape[:2]), 1, np.zeros(system.gpus)
        self.lead, self.experts = np.zeros((2, layers, system.gpus))
        self.dispatch, self.combine = Exchange(links, layers), Exchange(links, layers)


class Timing(Struct):
    slowdown: Floats  # [gpus] faults raise it; it is zero for one that has failed
    offload: Floats2  # [layers, gpus] seconds
    part_of: Ints
    free_replicas: bool  # this step does not pay for the replica policy
    _predicts: bool
    # [with and without the replica policy's, gpus, 2] seconds of a layer, and of each of the step's tokens
    _decisions: Floats3
    _parts: Floats3
    _reaches: Floats2
    _experts: Floats3
    _row_of: Ints
    _launch: Floats
    _table: Floats3  # [rows, gpus, tokens]
    _as_before: Bytes  # [gpus] it has a slice of the same experts as the GPU before, and is as fast
    _linear: int  # up to this many tokens an expert is memory-bound: each adds the same to its time
    _unslowed: Floats  # [layers] the seconds of the experts of the GPU that was timed last
    _drafts: int
    _draft_seconds: float
    _draft_layers: float
    _draft_heads: float
    _issue: float
    _group_size: int
    _unit_size: int

    def __init__(self, system: System, can_miss: np.ndarray, predicts: bool, decisions: np.ndarray) -> None:
        costs, self._predicts, self._decisions = system.costs, predicts, decisions
        self.slowdown, self.offload, self.part_of = np.ones(system.gpus), costs.offload * can_miss, costs.part_of
        self._parts, self._reaches, self._experts = costs.parts, costs.reaches, costs.experts
        self._row_of, self._launch = costs.row_of, costs.launch
        self._table = formulas.expert_seconds(costs.experts.transpose(2, 0, 1)[..., None], np.arange(float(_TABLED)))
        self._drafts, self._unslowed = system.drafts, np.zeros(system.model.layers)
        self._draft_seconds, self._draft_layers, self._draft_heads = costs.draft, costs.draft_layers, costs.draft_heads
        self._issue = costs.issue
        alike = (costs.experts == np.roll(costs.experts, 1, axis=1)).all(axis=(0, 2))
        self._as_before = alike & (np.arange(system.gpus) % system.parallel.experts > 0)
        bends = np.abs(np.diff(self._table[..., 1:], 2)) > 1e-12 * self._table[..., 3:]
        self._linear = 2 + int(np.append(bends.any(axis=(0, 1)), True).argmax())
        self._group_size, self._unit_size = system.parallel.attention, system.parallel.experts

    @compiled
    def add_load(self, batch: Batch, group: int, done: int, size: int, decodes: bool) -> None:
        """A request of that group has `size` tokens in the batch, after `done` earlier ones.

        Each drafted token needs its logits, and runs in a decode step's graph, as a request of its own would.
        """
        batch.tokens[group] += size
        batch.requests[group] += size if decodes else 1
        for index, reach in enumerate(self._reaches):
            entries, pairs = reached(reach, float(done), float(size))
            batch.entries[group, index] += entries
            batch.pairs[group, index] += pairs

    @compiled
    def time_parts(self, batch: Batch) -> None:
        """All but the routed experts. A forecast is the router's."""
        for gpu, slowdown in enumerate(self.slowdown):
            group = gpu // self._group_size
            load = (batch.tokens[group], batch.requests[group], batch.entries[group], batch.pairs[group])
            for part in range(len(self._parts)):
                paid = part != FORECAST or self._predicts
                batch.parts[part, gpu] = part_seconds(self._parts[part, gpu], *load) * slowdown if paid else 0.0
            batch.parts[ROUTER, gpu] += batch.parts[FORECAST, gpu]

    @compiled
    def time_leads(self, batch: Batch) -> None:
        parts, lead, tokens = batch.parts, batch.lead, 0.0
        for count in batch.tokens:
            tokens += count
        for gpu, slowdown in enumerate(self.slowdown):
            decisions = self._decisions[int(self.free_replicas), gpu]
            batch.deciding[gpu] = (decisions[0] + decisions[1] * tokens) * (slowdown > 0)
            routing = parts[ROUTER, gpu] + parts[DISPATCH, gpu] + batch.deciding[gpu]
            offload = batch.offload * (slowdown > 0)
            for layer, part in enumerate(self.part_of):
                lead[layer, gpu] = parts[part, gpu] + routing + offload * self.offload[layer, gpu]
            lead[0, gpu] += parts[ONCE, gpu]

    @compiled
    def add_drafts(self, batch: Batch, layer_seconds: float) -> None:
        """Before the step, each draft passes through a layer that takes that long, and through the head."""
        for gpu, slowdown in enumerate(self.slowdown):
            once, requests = self._parts[ONCE, gpu], batch.requests[gpu // self._group_size] / (1 + self._drafts)
            head = np.hypot(once[formulas.HEAD_READ], once[formulas.HEAD_MATH] * requests)
            each = (self._draft_seconds + self._draft_heads * head) * slowdown
            each += self._draft_layers * layer_seconds * (slowdown > 0)
            batch.parts[ONCE, gpu] += self._drafts * each
            batch.lead[0, gpu] += self._drafts * each

    @compiled
    def wait_for_host(self, batch: Batch, seconds: float) -> None:
        """A step with prompts, whose GPUs need that long, is no faster than the host can issue its kernels."""
        for gpu, slowdown in enumerate(self.slowdown):
            wait = max(self._issue - seconds, 0.0) * (slowdown > 0)
            batch.parts[ONCE, gpu] += wait
            batch.lead[0, gpu] += wait

    @compiled
    def expert(self, layer: int, gpu: int, tokens: int) -> float:
        row = self._row_of[layer]
        if tokens < _TABLED:
            return self._table[row, gpu, tokens] * self.slowdown[gpu]
        return expert_seconds(self._experts[row, gpu], float(tokens)) * self.slowdown[gpu]

    @compiled
    def time_experts(self, batch: Batch, first: int, last: int) -> None:
        """Also fill its `loads`, `needed` and `most`."""
        places, seconds = (batch.counts.shape[1] - 1) // batch.loads.shape[1], self._unslowed
        _measure(batch, first, last, places)
        for gpu in range(np.uint64(len(self.slowdown))):  # an unsigned index needs no check for being negative
            unit, slowdown, launch = gpu // np.uint64(self._unit_size), self.slowdown[gpu], self._launch[gpu]
            for layer in range(np.uint64(first), np.uint64(last)):
                row, needed, most = np.uint64(self._row_of[layer]), batch.needed[layer, unit], batch.most[layer, unit]
                table = self._table[row, gpu]
                if most <= self._linear:
                    seconds[layer] = needed * table[1] + (batch.loads[layer, unit] - needed) * (table[2] - table[1])
                elif not self._as_before[gpu]:
                    counts, costs = batch.counts[layer, np.int64(unit) * places :][:places], self._experts[row, gpu]
                    seconds[layer] = _sum(table, counts) if most < _TABLED else _sum_long(costs, counts)
                batch.experts[layer, gpu] = seconds[layer] * slowdown + (launch if seconds[layer] else 0.0)


@compiled
def _measure(batch: Batch, first: int, last: int, places: int) -> None:
    counts, loads, needs, mosts = batch.counts, batch.loads, batch.needed, batch.most
    for layer in range(np.uint64(first), np.uint64(last)):
        for unit in range(np.uint64(loads.shape[1])):
            load = needed = most = np.int32(0)
            for place in range(np.uint64(places)):
                count = counts[layer, unit * np.uint64(places) + place]
                load, needed, most = np.int32(load + count), np.int32(needed + (count > 0)), max(most, count)
            loads[layer, unit], needs[layer, unit], mosts[layer, unit] = load, needed, most


@reordered
def _sum(table: np.ndarray, counts: np.ndarray) -> float:
    seconds = 0.0
    for index in range(len(counts)):
        seconds += table[np.uint32(counts[index])]
    return seconds


@reordered
def _sum_long(coefficients: np.ndarray, counts: np.ndarray) -> float:
    seconds = 0.0
    for index in range(len(counts)):
        seconds += expert_seconds(coefficients, float(counts[index]))
    return seconds
