"""A step's work on a stage: what each GPU and link must do in each layer."""

from typing import Annotated

import numpy as np

from moesim.compiled import Floats, Hook, Ints, Struct, compiled, reordered
from moesim.engine.metrics.counters import Counters
from moesim.engine.stage.counting import TokenCounter
from moesim.engine.stage.overlap import Halves
from moesim.engine.stage.row_totals import RowTotals
from moesim.engine.stage.timing import Batch, Timing
from moesim.policies import Fired
from moesim.policies.placement.base import Placement
from moesim.policies.placement.oracle import least_seconds
from moesim.policies.step import Step
from moesim.system.cost_table import DISPATCH, ONCE, ROUTER
from moesim.system.system import System
from moesim.trace import NO_EXPERT


class StepPlan(Struct):
    """All of a step's layers are planned at once, from the trace. A layer that runs other experts is routed again."""

    step: Step
    counter: TokenCounter
    timing: Timing
    counters: Counters
    whole: Batch
    began: float
    layer: int  # under way
    routed: float  # when its router fired
    halved: bool  # this step overlaps two halves
    lead: Floats  # [layers] seconds until the router fires, on the slowest GPU
    experts: Floats  # [layers] seconds of the slowest GPU's experts, if all are resident
    _groups: Ints  # [requests]
    _count_tokens: Hook
    _exchange: Hook
    _draft: Hook
    _issue: Hook
    _overlaps: bool
    _halves: Halves
    _time_halves: Hook
    _route_halves: Hook
    _even_out: Hook
    _price_replicas: Hook
    _offloads: bool
    _has_lost: bool  # some expert has no copy
    _group_size: int
    _unit_size: int
    _places: int
    _experts: int
    _ids: Annotated[np.ndarray, np.int64, 2]  # [layers, slots] the placement
    _firsts: Ints  # [2 × gpus + 1] in the counter's `order`
    _dealt: Ints  # [groups]
    _places_in_order: Ints  # [tokens] each one's index in `_firsts`

    def __init__(
        self,
        system: System,
        groups: np.ndarray,
        counter: TokenCounter,
        timing: Timing,
        counters: Counters,
        placement: Placement,
        offloads: bool,
        evens_out: bool,
    ) -> None:
        self.system, self.step, self._groups, self.counter = system, counter.step, groups, counter
        self.timing, self.counters, self.whole = timing, counters, Batch(system)
        self._group_size, self._unit_size = system.parallel.attention, system.parallel.experts
        self.lead, self.experts = np.zeros((2, system.model.layers))
        self._places_in_order = np.zeros(len(self.step.rows))
        self._firsts, self._dealt = np.zeros(2 * system.gpus + 1), np.zeros(system.groups)
        self._overlaps, self._batches = system.parallel.overlap and system.gpus > 1, [self.whole]
        self._offloads, self._even_out = offloads, Hook(self._share_perfectly if evens_out else None)
        if self._overlaps:
            self._halves = Halves(system, self.whole, timing)
            self._batches += [self._halves.first, self._halves.second]
            self._time_halves, self._route_halves = Hook(self._plan_halves), Hook(self._count_halves)
        self._exchange = Hook(self._time_exchanges if system.gpus > 1 else None, Batch)
        self._draft = Hook(self._add_drafts if system.speculation and system.is_last_stage else None)
        self._issue = Hook(self._wait_for_host if system.costs.issue else None)
        # Whether replicas are chosen only as each router fires, by what the caches then hold.
        self.follows_caches = offloads and counter.replica.follows_caches and placement.replicas.shape[2] > 1
        self.move_to(placement)

    def move_to(self, placement: Placement) -> None:
        self.placement, self._places, self._experts = placement, placement.places, placement.experts
        self._ids = placement.slots.reshape(len(placement.slots), -1)
        self._has_lost = not placement.copies[:, :-1].all()
        self.counter.move_to(placement)
        self._price_replicas = Hook(self._ask_if_free if self.counter.asks else None)
        self._count_tokens = Hook(self.counter.count_and_send if self.counter.dispatches else self.counter.count, Batch)
        self.counters.count_by(placement.slots)
        for batch in self._batches:
            batch.counts = np.zeros((len(placement.slots), placement.nowhere + 1))

    def _ask_if_free(self) -> None:
        self.timing.free_replicas = self.counter.replica.is_free(self.step.tokens, self.placement)

    def keep_totals(self) -> None:
        """Count each of the trace's rows once, beforehand, if that can be done. It lasts until the placement moves."""
        if self.counter.fixed:
            self._count_tokens = Hook(RowTotals(self.counter, self.placement.nowhere).count, Batch)

    def _share_perfectly(self) -> None:
        layers, halves = slice(self.counter.first, self.counter.last), self._batches[1:] * self.halved
        for batch, parts in ((self.whole, halves or [self.whole]), *((half, [half]) for half in halves)):
            tokens = np.hstack([part.counts[layers, :-1] for part in parts])
            batch.experts[layers] = least_seconds(self.system, tokens[None], layers, self.timing.slowdown).T

    @compiled
    def make(self) -> None:
        """Work out the step that the scheduler has just filled."""
        step, whole, timing = self.step, self.whole, self.timing
        self.halved = self._overlaps and step.tokens > 1
        whole.end = step.tokens
        whole.tokens[:], whole.requests[:], whole.entries[:], whole.pairs[:] = 0, 0, 0, 0
        for member in range(step.members):
            first, last = step.firsts[member], step.firsts[member + 1]
            group = self._groups[step.requests[first]]
            timing.add_load(whole, group, step.done[member], last - first, member < step.decoders)
            for token in range(first, last):
                rank = token % self._group_size if self._group_size > 1 else 0
                self.counter.homes[token] = group * self._group_size + rank
        self._sort_tokens()
        if self._price_replicas.given:
            self._price_replicas.run()
        timing.time_parts(whole)
        if self.halved:
            self._time_halves.run()
        whole.offload = 1 + self.halved
        timing.time_leads(whole)
        _slowest(whole.lead, self.lead)
        if self.counter.fetches_all:
            step.fetch(0, step.tokens)
        self.route(0, len(self.lead))
        if self._issue.given and step.members > step.decoders:
            self._issue.run()
        if self._draft.given and step.decoders:
            self._draft.run()

    @compiled
    def _seconds(self) -> float:
        """Of the planned step, on idle links and with no miss."""
        whole, seconds = self.whole, 0.0
        for layer, lead in enumerate(self.lead):
            seconds += lead + self.experts[layer] + whole.dispatch.exposed[layer] + whole.combine.exposed[layer]
        return seconds

    @compiled
    def _wait_for_host(self) -> None:
        self.timing.wait_for_host(self.whole, self._seconds())
        _slowest(self.whole.lead[:1], self.lead[:1])

    @compiled
    def _add_drafts(self) -> None:
        most = 0.0
        for once in self.whole.parts[ONCE]:
            most = max(most, once)
        self.timing.add_drafts(self.whole, (self._seconds() - most) / len(self.lead))
        _slowest(self.whole.lead[:1], self.lead[:1])

    @compiled
    def _sort_tokens(self) -> None:
        """By half, and then by home. Under overlap, the tokens are dealt to the halves in turn, group by group."""
        tokens, homes, firsts, places = self.step.tokens, self.counter.homes, self._firsts, self._places_in_order
        gpus, dealt = len(firsts) // 2, 0
        for group, count in enumerate(self.whole.tokens):
            self._dealt[group], dealt = dealt, dealt + int(count)
        firsts[:] = 0
        for token in range(tokens):
            places[token] = homes[token] * self.counter.dispatches
            if self.halved:
                group = homes[token] // self._group_size
                places[token] += gpus * (self._dealt[group] % 2)
                self._dealt[group] += 1
            firsts[places[token]] += 1
        for place in range(1, len(firsts)):
            firsts[place] += firsts[place - 1]
        for token in range(tokens - 1, -1, -1):
            firsts[places[token]] -= 1
            self.counter.order[firsts[places[token]]] = token

    @compiled
    def route(self, first: int, last: int) -> None:
        """Count and time the experts and exchanges of some layers, from the step's ids."""
        self.counter.choose(first, last)
        if self.halved:
            self._route_halves.run()
        else:
            self._count(self.whole)
            if self._even_out.given:
                self._even_out.run()
        _slowest(self.whole.experts[first:last], self.experts[first:last])

    @compiled
    def _count(self, batch: Batch) -> None:
        self._count_tokens.call(batch)
        self.timing.time_experts(batch, self.counter.first, self.counter.last)
        if self._exchange.given:
            self._exchange.call(batch)

    @compiled
    def _time_exchanges(self, batch: Batch) -> None:
        self.counter.traffic.exchange(0, batch.tokens, batch.dispatch)
        self.counter.traffic.exchange(1, batch.tokens, batch.combine)

    @compiled
    def _plan_halves(self) -> None:
        halves, counter = self._halves, self.counter
        halves.first.end = halves.second.start = self._firsts[len(self._firsts) // 2]
        halves.second.end = self.step.tokens
        for half in (halves.first, halves.second):
            half.tokens[:] = 0
            for token in counter.order[half.start : half.end]:
                half.tokens[counter.homes[token] // self._group_size] += 1
        halves.time_parts()

    @compiled
    def _count_halves(self) -> None:
        halves = self._halves
        self._count(halves.first)
        self._count(halves.second)
        halves.join(self.counter.first, self.counter.last)
        if self._even_out.given:
            self._even_out.run()
        halves.hide(self.counter.first, self.counter.last)

    @compiled
    def hand_out(self, layer: int, gpu: int, fired: Fired, seconds: np.ndarray) -> None:
        """Tell a GPU its distinct experts in a layer, and the `seconds` `[experts]` that each takes."""
        first, count, needed = gpu // self._unit_size * self._places, 0, fired.needed
        counts = self.whole.counts[layer]
        for slot in range(np.uint64(first), np.uint64(first + self._places)):
            needed[np.uint64(count)], count = slot, count + (counts[slot] > 0)
        for index in range(count):
            slot, expert = needed[index], self._ids[layer, needed[index]]
            needed[index], fired.loads[expert] = layer * self._experts + expert, counts[slot]
            if self.halved:
                part = self._halves.first.counts[layer, slot]
                rest = counts[slot] - part
                seconds[expert] = self.timing.expert(layer, gpu, part) + self.timing.expert(layer, gpu, rest)
            else:
                seconds[expert] = self.timing.expert(layer, gpu, counts[slot])
        fired.layer, fired.count = layer, count

    @compiled
    def add_to_counters(self) -> None:
        """Count the step that has run. Offloading GPUs count their own turns."""
        self._add_times(not self._offloads)
        self._add_counts()

    @compiled
    def _add_times(self, resident: bool) -> None:
        counters, whole, timing, layers = self.counters, self.whole, self.timing, len(self.lead)
        for gpu, slowdown in enumerate(timing.slowdown):
            shared, each = whole.parts[ONCE, gpu], counters.each_gpu * (slowdown > 0)
            offload = waited = experts = 0.0
            for layer, part in enumerate(timing.part_of):
                shared, offload = shared + whole.parts[part, gpu], offload + timing.offload[layer, gpu]
                waited += self.lead[layer] - whole.lead[layer, gpu]
                waited += self.experts[layer] - whole.experts[layer, gpu] if resident else 0.0
                experts += whole.experts[layer, gpu] if resident else 0.0
            counters.shared += each * shared
            counters.router += each * layers * whole.parts[ROUTER, gpu]
            counters.offload += each * offload * whole.offload
            counters.policy += each * layers * whole.deciding[gpu]
            counters.dispatch += each * layers * whole.parts[DISPATCH, gpu]
            counters.expert += each * experts
            counters.sync += each * waited

    @compiled
    def _add_counts(self) -> None:
        counters, whole, size = self.counters, self.whole, self._unit_size
        for layer, loads in enumerate(whole.loads):
            busiest = total = needed = 0
            for unit, load in enumerate(loads):
                counters.unit_tokens[unit] += load
                busiest, total, needed = max(busiest, load), total + load, needed + whole.needed[layer, unit]
            counters.accesses += needed * size
            counters.busiest_tokens += busiest
            counters.mean_tokens += total * size * counters.each_gpu
        counts, totals = whole.counts.flat, counters.slot_tokens.flat
        for cell in range(whole.counts.size):
            totals[cell] += counts[cell]
        for link in self.counter.traffic.links:
            counters.exchanged[link] += _sum(whole.dispatch.link_bytes[link]) + _sum(whole.combine.link_bytes[link])
        if self._has_lost:
            for counts_of_layer in whole.counts:
                counters.skipped += counts_of_layer[-1]
            for expert in self.step.ids[: self.step.tokens].flat:
                counters.skipped -= expert == NO_EXPERT


@compiled
def _slowest(seconds: np.ndarray, slowest: np.ndarray) -> None:
    """`[layers]`, from `[layers, gpus]`."""
    for layer in range(len(seconds)):
        most = 0.0
        for each in seconds[layer]:
            most = max(most, each)
        slowest[layer] = most


@reordered
def _sum(values: np.ndarray) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total
