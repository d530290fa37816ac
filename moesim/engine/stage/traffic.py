"""What a step's tokens put on the links between GPUs, and how long that takes."""

from typing import Annotated, Any

import numpy as np

from moesim.compiled import Floats, Floats2, Ints, Struct, compiled
from moesim.engine.fabric import Fabric
from moesim.system.system import System
from moesim.system.topology import NO_LINK

Counts = Annotated[np.ndarray, np.int32, 2]
Slots = Annotated[np.ndarray, np.uint32, 3]
_MOST_PEERS = 7  # an all-to-all writes to its peers side by side, so more than the measured ones add no wait


class Exchange(Struct):
    """The collectives on one side of each layer's experts."""

    link_bytes: Floats2  # [links, layers]
    idle: Floats  # [layers] seconds, with the links to itself
    exposed: Floats  # [layers] the part of that which no compute hides

    def __init__(self, links: int, layers: int) -> None:
        self.link_bytes, (self.idle, self.exposed) = np.zeros((links, layers)), np.zeros((2, layers))


class Traffic(Struct):
    """Counts the tokens that cross each link, in the layers from `first` to `last`.

    A token is on every GPU of its attention group, so it is dispatched only to GPUs outside the group. A group sums
    its GPUs' parts with a ring all-reduce after attention and again after the experts. Under hierarchical dispatch, a
    token for another node enters it at the GPU of its own rank. Under all-gather, every token goes round a ring of all
    the GPUs wherever its experts are, and a reduce-scatter brings the results back.

    Tokens from one GPU are first counted by where they go, so that each route is walked once for all of them.
    """

    first: int
    last: int
    dispatches: bool  # whether tokens leave their group for their experts' GPUs
    gathers: bool  # or for all GPUs
    visits: Counts  # [units + nodes, layers] of the tokens that have not been sent on their way
    crossings: Counts  # [links, layers]
    relays: Ints  # [gpus] who takes in the tokens that enter a node at each GPU
    links: Ints  # those between GPUs
    fabric: Fabric
    _chosen: Annotated[np.ndarray, np.uint16, 2]  # [units + 1, layers] by one token; the last takes `nowhere`
    _routes: Annotated[np.ndarray, np.int32, 3]
    _units: int
    _unit_size: int
    _group_size: int
    _node_size: int
    _most_visits: int  # of a token to a unit
    _sizes: Floats  # [2] of a token, as it is dispatched and as it is combined
    _ring: Floats2  # [groups, links] the bytes of an all-reduce, for each token
    _gather: Floats2  # [groups, links] what an all-gather carries, for each token
    _reduce_time: float  # relative to the link's own
    _reduces: Floats  # [2] all-reduces before and after the experts
    _ring_hops: float
    _peers: float
    _latency: Floats  # [links]
    _hop: Floats
    _handshake: Floats
    _peer_share: Floats
    _leg: Ints  # [links] 1 for those that hierarchical dispatch crosses before the others, else 0
    _reduced: Floats2  # [links, 1]
    _worst: Floats2  # [4, layers] the wait of each leg, the time of the busiest link, and their sum

    def __init__(self, system: System, fabric: Fabric) -> None:
        hardware, parallel, layers, kinds = system.hardware, system.parallel, system.model.layers, system.topology.kinds
        self.fabric, self._routes = fabric, system.topology.routes
        self.gathers = system.groups > 1 and parallel.dispatch == "all-gather"
        self.dispatches = system.groups > 1 and not self.gathers
        self._units, self._unit_size, self._group_size = system.units, parallel.experts, parallel.attention
        self._node_size = hardware.gpus if parallel.dispatch == "hierarchical" else system.gpus
        # Whether a group has a part of a node besides its own. A token's entry into that node depends on its home.
        self.straddles = bool(self._node_size % self._group_size and self._group_size % self._node_size)
        self._most_visits = system.model.top_k if parallel.dispatch == "per-expert" else 1
        self.links, self.relays = np.setdiff1d(self._routes, NO_LINK), np.arange(system.gpus)
        self.visits = np.zeros((system.units + system.gpus // self._node_size, layers))
        self._chosen, self.crossings = np.zeros((system.units + 1, layers)), np.zeros((len(kinds), layers))
        self._sizes = np.array([system.dispatch_bytes, system.model.expert_activation_bytes]) * system.repeats
        self._leg = (np.array(kinds) == "network") & (parallel.dispatch == "hierarchical")
        self._reduced, self._worst = np.zeros((len(kinds), 1)), np.zeros((4, layers))
        self._peers = min(hardware.gpus - 1, _MOST_PEERS)
        self._latency, self._hop, self._handshake, self._peer_share = _protocol(system)
        self._ring, self._reduces = ring_bytes(system) * system.repeats, np.array([system.reduces, 1])
        self._gather = _gathered(system) if self.gathers else self._ring
        self._reduce_time = 1 / hardware.gpu[0].stack.reduce_speed if system.serving.tuned else 1.0
        own_reduce = hardware.nvlink and parallel.attention <= hardware.gpus and hardware.gpu  # else engines use NCCL
        self._ring_hops = 2 * (parallel.attention - 1) * (system.engine.ring if own_reduce else 1.0)

    def avoid(self, failed: np.ndarray) -> None:
        """Have the next GPU of its node that works relay in place of each that has `failed` `[gpus]`."""
        size = self._node_size
        for gpu in np.flatnonzero(failed).tolist():
            others = (gpu - gpu % size + (gpu + step) % size for step in range(size))
            self.relays[gpu] = next((other for other in others if not failed[other]), gpu)

    def all_to_all_seconds(self, slots: np.ndarray, places: int, homes: np.ndarray) -> np.ndarray:
        """`Cluster.link_seconds`: policies price a choice by the same rules that will time it."""
        has_slots = slots.min() >= 0 and slots.max() <= self._units * places
        if not (has_slots and 0 <= homes.min() <= homes.max() < len(self.relays)):
            raise IndexError("There is no such slot or GPU.")
        seconds, unit_of = np.zeros(slots.shape[::2]), (np.arange(self._units * places + 1) // places).astype(np.uint32)
        dispatch, combine = (Exchange(*self.crossings.shape) for _ in range(2))
        slots, order = np.ascontiguousarray(slots, np.uint32), homes.argsort(kind="stable")
        _price(self, slots, unit_of, homes.astype(np.int64), order, dispatch, combine, seconds)
        return seconds

    @compiled
    def clear(self, first: int, last: int) -> None:
        self.first, self.last = first, last
        for link in self.links:
            self.crossings[link, first:last] = 0

    @compiled
    def visit(self, slots: np.ndarray, unit_of: np.ndarray, home: int) -> None:
        """Count one token, from its `slots` `[layers, k]`."""
        chosen, units, span = self._chosen, self._units, slice(self.first, self.last)
        for layer in range(self.first, self.last):
            for slot in slots[layer]:
                chosen[unit_of[slot], np.uint32(layer)] += 1
        for node in range(len(self.visits) - units if len(self.visits) > units + 1 else 0):
            self._enter(node, home)
        most = np.uint16(self._most_visits)
        if self.last - self.first == chosen.shape[1]:
            _drain(chosen.flat, self.visits.flat, units * chosen.shape[1], most)
        else:
            for unit in range(units):
                _drain(chosen[unit, span].flat, self.visits[unit, span].flat, self.last - self.first, most)

    @compiled
    def _enter(self, node: int, home: int) -> None:
        """Count the token's entry into a node. Its own group has it already."""
        size, inside = self._unit_size, home - home % self._group_size
        units = range(node * self._node_size // size, -(-(node + 1) * self._node_size // size))
        for layer in range(self.first, self.last):
            enters = False
            for unit in units:
                outside = not inside <= unit * size <= inside + self._group_size - size
                enters |= outside & (self._chosen[unit, layer] > 0)
            self.visits[self._units + node, layer] += enters

    @compiled
    def send(self, home: int) -> None:
        """Put the tokens counted so far, which are all from one GPU, on their routes."""
        size, inside = self._node_size, home - home % self._group_size
        past = inside + self._group_size
        for node in range(len(self.relays) // size):
            relay = self.relays[node * size + home % size]
            for gpu in range(node * size, (node + 1) * size):
                if not inside <= gpu < past:
                    self._add_along(relay, gpu, gpu // self._unit_size)
            if not (inside <= node * size and (node + 1) * size <= past):
                self._add_along(home, relay, self._units + node)
        self.visits[:] = 0

    @compiled
    def _add_along(self, source: int, target: int, destination: int) -> None:
        tokens = self.visits[destination, self.first : self.last]
        for link in self._routes[source, target]:
            if link != NO_LINK:
                crossings = self.crossings[link, self.first : self.last]
                for layer in range(len(tokens)):
                    crossings[layer] += tokens[layer]

    @compiled
    def exchange(self, side: int, group_tokens: np.ndarray, exchange: Exchange) -> None:
        """Work out dispatch (`side` 0) or combine (1), with the all-reduces of that side."""
        span, size = slice(self.first, self.last), self._sizes[side]
        for link in self.links:
            link_bytes, crossings = exchange.link_bytes[link, span], self.crossings[link ^ side, span]
            gathered = 0.0
            for group in range(len(group_tokens) * self.gathers):
                gathered += group_tokens[group] * self._gather[group, link ^ side]
            for layer in range(len(link_bytes)):
                link_bytes[layer] = (crossings[layer] + gathered) * size
        idle, exposed, reducing = exchange.idle[span], exchange.exposed[span], 0.0
        idle[:] = 0
        if self.dispatches or self.gathers:
            seconds = self.seconds(exchange.link_bytes, self.first, self.last, self._peers)
            for layer in range(len(idle)):
                idle[layer] = seconds[layer]
        if self._group_size > 1 and len(group_tokens):
            reducing = self._all_reduce(group_tokens, self._reduces[side], exchange)
        for layer in range(len(idle)):
            idle[layer] = exposed[layer] = idle[layer] + reducing

    @compiled
    def _all_reduce(self, group_tokens: np.ndarray, count: float, exchange: Exchange) -> float:
        for link in self.links:
            size = 0.0
            for group, tokens in enumerate(group_tokens):
                size += tokens * self._ring[group, link]
            self._reduced[link, 0] = size * self._reduce_time
            link_bytes = exchange.link_bytes[link, self.first : self.last]
            for layer in range(len(link_bytes)):
                link_bytes[layer] += count * size
        return count * self.seconds(self._reduced, 0, 1, self._ring_hops)[0]

    @compiled
    def seconds(self, link_bytes: np.ndarray, first: int, last: int, hops: float) -> np.ndarray:
        """A collective on idle links, for some columns of `link_bytes`. The next call overwrites the answer.

        It takes the wait of the slowest link that it uses, which has `hops` peers or steps of a ring, plus the time of
        the busiest. Hierarchical dispatch waits for two links in turn.
        """
        count, worst = last - first, self._worst
        for layer in range(count):
            worst[0, layer] = worst[1, layer] = worst[2, layer] = 0
        for link in self.links:
            wait, handshake = self._latency[link] + hops * self._hop[link], self._handshake[link]
            each_byte = 1 / (self.fabric.capacity[link] * self._peer_share[link])
            sizes, waits, busiest = link_bytes[link, first:last], worst[self._leg[link]], worst[2]
            for layer in range(count):
                # As in NCCL: a short message skips the handshake by sending a flag beside each word, which doubles it.
                wire = sizes[layer] * each_byte
                waits[layer] = max(waits[layer], wait if wire > 0 else 0.0)
                busiest[layer] = max(busiest[layer], wire + min(wire, handshake))
        for layer in range(count):
            worst[3, layer] = worst[0, layer] + worst[1, layer] + worst[2, layer]
        return worst[3, :count]


def ring_bytes(system: System) -> np.ndarray:
    """`[groups, links]`: the bytes of an all-reduce, for each token."""
    size = system.parallel.attention
    ring = np.zeros((system.groups, len(system.topology.kinds)))
    for group in range(system.groups if size > 1 else 0):
        ring[group] = _hops_into(system, range(group * size, (group + 1) * size)).sum(axis=0)
    return ring * (2 * (size - 1) / size) * system.model.activation_bytes


def _gathered(system: System) -> np.ndarray:
    """`[groups, links]`: the share of a group's token that each link carries, on its way to the other groups."""
    into = _hops_into(system, range(system.gpus)).reshape(system.groups, system.parallel.attention, -1).sum(axis=1)
    return into.sum(axis=0) - into


def _hops_into(system: System, gpus: range) -> np.ndarray:
    """`[gpus, links]`: the share of a ring's bytes that each link carries into each GPU.

    As in NCCL, a ring that crosses nodes is several, and each enters a node by another of its NICs.
    """
    topology, numbers = system.topology, np.array(gpus)
    nodes = np.split(numbers, np.flatnonzero(np.diff(topology.domain[numbers])) + 1)
    rings = min(map(len, nodes)) if len(nodes) > 1 else 1
    shares = np.zeros((len(gpus), len(topology.kinds) + 1))  # the last takes NO_LINK
    for turn in range(rings):
        order = np.concatenate([np.roll(node, turn) for node in nodes])
        np.add.at(shares, (order[:, None] - gpus.start, topology.routes[np.roll(order, 1), order]), 1 / rings)
    return shares[:, :-1]


def _protocol(system: System) -> np.ndarray:
    """`[4, links]`: the latency, the hop, the handshake and the share of its bandwidth that a collective gets."""
    hardware, kinds = system.hardware, np.array(system.topology.kinds)
    protocol = np.vstack([system.topology.latency, np.tile([[0.0], [0.0], [1.0]], len(kinds))])
    for kind in ("pcie", "nvlink", "network"):
        if link := getattr(hardware, kind):
            share = link.peer_share * min(2 / hardware.gpus, 1) ** link.crowding
            protocol[1:, kinds == kind] = [[link.hop], [link.handshake], [share]]
    protocol[:3] *= system.repeats
    return protocol


@compiled
def _drain(chosen: Any, visits: Any, count: int, most: np.uint16) -> None:
    for index in range(count):
        visits[index] += min(chosen[index], most)
        chosen[index] = 0


@compiled
def _price(
    traffic: Traffic,
    slots: np.ndarray,
    unit_of: np.ndarray,
    homes: np.ndarray,
    order: np.ndarray,
    dispatch: Exchange,
    combine: Exchange,
    seconds: np.ndarray,
) -> None:
    for step in range(len(slots)):
        traffic.clear(0, slots.shape[2])
        for index, token in enumerate(order if traffic.dispatches else order[:0]):
            traffic.visit(slots[step, token], unit_of, homes[token])
            if index + 1 == len(order) or homes[order[index + 1]] != homes[token]:
                traffic.send(homes[token])
        traffic.exchange(0, seconds[0, :0], dispatch)
        traffic.exchange(1, seconds[0, :0], combine)
        for layer in range(slots.shape[2]):
            seconds[step, layer] = dispatch.idle[layer] + combine.idle[layer]
