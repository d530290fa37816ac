from math import inf
from typing import Annotated, Any

import numpy as np

from moesim.compiled import Bytes, Floats, Ints, Ints2, Struct, compiled
from moesim.policies.base import Usage
from moesim.policies.cluster import EMPTY, Cluster, Placement
from moesim.policies.replica._greedy import to_least_counted
from moesim.policies.replica._owners import deal, expert_room
from moesim.policies.replica.base import Caches, Replica
from moesim.policies.view import World
from moesim.system.topology import NO_LINK
from moesim.trace.coverage import chosen

_SOONER = 1 - 1e-6  # an expert changes GPU only for a real gain


class CacheAware(Replica):
    """Sends all of an expert's tokens to the copy that is resident, or else to the GPU that can have it soonest.

    It decides as each router fires, from what each cache holds and each copy engine has in flight, so a layer's misses
    are shared out over the links. One GPU at a time *owns* an expert: only that one is warmed with it, pins it or
    prefetches it, so the caches hold no duplicates and act as one. A miss stays with its owner unless another GPU would
    end it sooner, and that GPU then owns it. Where no expert is offloaded, it is `fewest-experts`.
    """

    name = "cache-aware"
    follows_caches = True

    _placement: Placement | None = None

    def usage(self) -> Usage:
        """The host, which has the ids to load by, weighs each GPU for each expert. A kernel maps ids to slots."""
        model, units = self.cluster.system.model, self.cluster.system.units
        return Usage(model.experts + 4 * units * min(self.cluster.batch * model.top_k, model.experts), model.top_k, 1)

    def choose(self, ids: np.ndarray, homes: np.ndarray, placement: Placement, layers: np.ndarray) -> np.ndarray:
        return to_least_counted(ids, placement, layers, whole_experts=True)

    def owners(self, placement: Placement) -> Placement:
        if placement is not self._placement:
            self._placement, self._owners = placement, self._dealt(placement)
            self._kernel.assign(replicas=placement.replicas, copies=placement.copies, places=placement.places)
            self._kernel.table = self._owners.replicas[None, ..., 0]
        return self._owners

    def table(self, placement: Placement) -> np.ndarray | None:
        if not self.worlds or self._overrides(CacheAware, "choose"):
            return None
        self.owners(placement)
        return self._kernel.table

    def start(self) -> None:
        self._kernel = Kernel()

    def steering(self) -> Any:
        self._kernel.attach(self.worlds, self.cluster)
        return None if self._overrides(CacheAware, "choose") else self._kernel.steer

    def _dealt(self, placement: Placement) -> Placement:
        system, slots = self.cluster.system, placement.slots
        allowed = chosen(slots, placement.experts).swapaxes(1, 2)  # [layers, experts, units]
        owner = deal(self.cluster.profile.rates, allowed, expert_room(system, self.cluster.batch))
        owns = owner[np.arange(len(slots))[:, None, None], slots] == np.arange(system.units)[:, None]
        return Placement(np.where(owns, slots, EMPTY), placement.experts)


class GpuState(Struct):
    held: Bytes
    placed: Bytes
    run: Floats  # [layers] seconds of an expert
    latency: float
    link: int  # its own
    uplink: int  # its switch's, or its own again


class Kernel(Struct):
    table: Annotated[np.ndarray, np.uint32, 3]  # [1, layers, experts + 1] each one's slot, which the engine reads
    replicas: Annotated[np.ndarray, np.int32, 3]
    copies: Ints2
    places: int
    _gpus: list[GpuState]
    _slices: int  # GPUs of a unit, for which the first stands
    _sizes: Ints
    _needed: Ints
    _seen: Bytes  # [experts + 1]
    _runs_until: Floats  # [gpus]
    _copies_until: Floats  # [gpus]
    _uplinks_until: Floats  # [links]

    def attach(self, worlds: list[World], cluster: Cluster) -> None:
        topology, experts, gpus = cluster.system.topology, worlds[0].experts, []
        for number, world in enumerate(worlds):
            link, switch = (topology.load_route(number) or [0])[-1], topology.switch[number]
            gpus.append(gpu := GpuState(link=link, uplink=link if switch == NO_LINK else switch))
            gpu.assign(held=world.held, placed=world.placed.view(np.uint8), run=world.expert_seconds)
            gpu.latency = world.copy_latency
        self._gpus, self._slices, self._sizes = gpus, cluster.system.parallel.experts, np.array(worlds[0].sizes)
        self._needed, self._seen = np.zeros(experts + 1), np.zeros(experts + 1)
        self._runs_until, self._copies_until = np.zeros((2, len(worlds)))
        self._uplinks_until = np.zeros(len(topology.kinds) + 1)

    @compiled
    def steer(self, caches: Caches) -> int:
        """Return whether any expert has a new slot. Resident ones go first, and then the misses that have no choice."""
        step, layer, count, changed = caches.step, caches.layer, 0, 0
        for token in range(step.tokens):
            for expert in step.ids[token, layer]:
                if self.copies[layer, expert] and not self._seen[expert]:
                    self._needed[count], self._seen[expert], count = expert, True, count + 1
        for number, gpu in enumerate(self._gpus):
            self._runs_until[number], self._copies_until[number] = 0.0, caches.busy_for[number]
            self._uplinks_until[gpu.uplink] = 0.0
        for turn in range(3):
            left = 0
            for expert in self._needed[:count]:
                self._seen[expert] = False
                moved = self._settle(caches, expert, turn == 2 or (turn == 1 and self.copies[layer, expert] == 1))
                self._needed[left], left, changed = expert, left + (moved < 0), changed | (moved > 0)
            count = left
        return changed

    @compiled
    def _settle(self, caches: Caches, expert: int, may_copy: bool) -> int:
        """Give an expert its slot. Return whether that is a new one; or -1 if it needs a copy, and may not have one."""
        layer, key = caches.layer, caches.layer * (len(self._seen) - 1) + expert
        own, best, least, lands, read = np.int64(self.table[0, layer, expert]), -1, inf, 0.0, 0.0
        for slot in self.replicas[layer, expert, : self.copies[layer, expert]]:
            number = slot // self.places * self._slices
            gpu, size, uplink = self._gpus[number], self._sizes[layer], 0.0
            if gpu.held[key]:
                ready = caches.busy_for[number] if caches.arriving[number] == key else 0.0
            elif may_copy and (slot == own or caches.takes[number, layer]):
                uplink = self._uplinks_until[gpu.uplink] + size / caches.capacity[gpu.uplink]
                ready = gpu.latency + max(self._copies_until[number] + size / caches.capacity[gpu.link], uplink)
            else:
                continue
            ends = max(self._runs_until[number], ready) + gpu.run[layer] * caches.slowdown[number]
            if ends * _SOONER < least if slot == own else ends < least * _SOONER:
                best, least, lands, read = slot, ends, ready, uplink
        if best < 0:
            return -1
        number = best // self.places * self._slices
        self._runs_until[number], self._copies_until[number] = least, max(self._copies_until[number], lands)
        self._uplinks_until[self._gpus[number].uplink] = max(self._uplinks_until[self._gpus[number].uplink], read)
        for part in range(self._slices):
            self._gpus[own // self.places * self._slices + part].placed[key] = False
            self._gpus[number + part].placed[key] = True
        self.table[0, layer, expert] = best
        return int(best != own)
