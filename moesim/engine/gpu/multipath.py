"""More ways to a GPU than its own link: from a peer's cache, or over neighbours' links to the host."""

from collections.abc import Sequence

import numpy as np

from moesim.compiled import Floats, Hook, Ints, Ints2, Struct, compiled
from moesim.engine.gpu.gpu import Gpu
from moesim.policies.keys import PINNED
from moesim.system.topology import Topology

_BUFFERS, _BUFFER_BYTES = 2, 2**20  # on a relay, for each GPU that it serves: one fills while the other is sent on
_NO_LENDER = -1


def relays(topology: Topology, gpu: int) -> list[int]:
    """The others of a GPU's node, from the next one on."""
    size = topology.hardware.gpus
    return [gpu - gpu % size + (gpu + step) % size for step in range(1, size)]


def stripes(topology: Topology, gpu: int, capacity: np.ndarray, alive: np.ndarray) -> dict[int, float]:
    """The bytes a second that can enter by a GPU's own link, and by each neighbour's that adds to that."""
    spare, rates = capacity.astype(float), {}
    for entry in (gpu, *relays(topology, gpu)):
        route = topology.load_route(entry) + topology.route(entry, gpu)
        if route and alive[entry] and (rate := spare[route].min()) > 1e-6 * capacity[route].min():
            spare[route] -= rate
            rates[entry] = rate
    return rates


def relay_bytes(topology: Topology) -> float:
    """The staging memory of the GPU that relays for the most others."""
    everyone = np.ones(len(topology.node), bool)
    used = [
        entry for gpu in range(len(everyone)) for entry in list(stripes(topology, gpu, topology.capacity, everyone))[1:]
    ]
    return float(_BUFFERS * _BUFFER_BYTES * np.bincount(np.array(used, int), minlength=1).max())


class Route(Struct):
    """One way for a copy: what each link carries for a byte of it."""

    links: Ints
    shares: Floats
    latency: float
    bandwidth: float  # on idle links; zero if the way is closed

    def __init__(self, topology: Topology, capacity: np.ndarray, legs: list[tuple[list[list[int]], float]]) -> None:
        """Each of `legs` has its hops, which each pay their latency, and its share of the bytes."""
        usage = np.zeros(len(capacity))
        for hops, share in legs:
            self.latency = max(self.latency, sum(topology.latency[hop].max(initial=0.0) for hop in hops))
            for hop in hops:
                usage[hop] += share
        self.links = links = np.flatnonzero(usage)
        self.shares, self.bandwidth = usage[links], (capacity[links] / usage[links]).min() if len(links) else 0.0

    @compiled
    def seconds(self, size: int) -> float:
        return self.latency + size / self.bandwidth


class Paths(Struct):
    """Gives each of one GPU's copies the way that is quickest on idle links.

    A striped copy is one flow, whose parts end together. So the node's links are one pool, and to keep demand loads
    first, no GPU of the node starts a prefetch while another waits for one.
    """

    gpu: Gpu
    neighbours: list[Gpu]
    _direct: Route
    _striped: Route
    _from_peers: list[Route]  # [neighbours]
    _borrowed: Ints2  # [gpus, 2] shared by all: each one's lender, and the key

    def __init__(
        self, gpu: Gpu, neighbours: list[Gpu], topology: Topology, borrowed: np.ndarray, relayed: bool
    ) -> None:
        self.gpu, self.neighbours, self.topology, self._borrowed = gpu, neighbours, topology, borrowed
        self._relayed, copier, flow = relayed, gpu.copier, gpu.copier.flow
        self.lay_routes(np.ones(len(topology.node), bool))
        flow.links, flow.shares = (np.resize(each, len(topology.kinds)) for each in (flow.links, flow.shares))
        copier.choose_route, copier.lay_routes = Hook(self.choose), self.lay_routes
        gpu.on_demand = Hook(self.give_way if relayed else None)

    def lay_routes(self, alive: np.ndarray) -> None:
        """Lay the routes over the links as fast as they are now."""
        topology, number, capacity = self.topology, self.gpu.number, self.gpu.copier.fabric.capacity
        rates = stripes(topology, number, capacity, alive | (np.arange(len(alive)) == number))
        if not self._relayed:  # there are no buffers, even if a fault has made a detour worth while
            rates = {number: 1.0}
        legs = [
            ([topology.load_route(entry), topology.route(entry, number)], rate / sum(rates.values()))
            for entry, rate in rates.items()
        ]
        self._direct = Route(topology, capacity, [([topology.load_route(number)], 1.0)])
        self._striped = Route(topology, capacity, legs)
        self._from_peers = [
            Route(topology, capacity, [([topology.route(peer.number, number)], 1.0)] * int(alive[peer.number]))
            for peer in self.neighbours
        ]

    @compiled
    def choose(self) -> int:
        """Shape the flow of the copy that is about to start. Return 1 if it does not come from the host."""
        copier, lender = self.gpu.copier, _NO_LENDER
        key, size, best = copier.key, copier.size, self._direct
        if self._striped.seconds(size) < best.seconds(size):
            best = self._striped
        for index, peer in enumerate(self.neighbours):
            route = self._from_peers[index]
            if peer.cache.held[key] and _can_lend(peer, key) and route.seconds(size) < best.seconds(size):
                best, lender = route, peer.number
            lent = self._borrowed[peer.number]
            if lent[0] == copier.gpu and peer.copier.flow.under_way and not copier.cache.held[lent[1]]:
                copier.started = max(copier.started, peer.copier.flow.ends)  # its slot is still being read
        self._borrowed[copier.gpu, 0], self._borrowed[copier.gpu, 1] = lender, key
        copier.latency, copier.bandwidth, copier.flow.width = best.latency, best.bandwidth, len(best.links)
        for index, link in enumerate(best.links):
            copier.flow.links[index], copier.flow.shares[index] = link, best.shares[index]
            copier.counters.moved[link] += size * best.shares[index]
        return lender != _NO_LENDER

    @compiled
    def give_way(self) -> None:
        """This GPU has begun or ceased to wait for demand loads."""
        gpu, change = self.gpu, 1 if self.gpu.fetching else -1
        for peer in self.neighbours:
            copier = peer.copier
            copier.gives_way += change
            if not copier.gives_way and copier.can_prefetch():
                copier.free_at = max(copier.free_at, gpu.copier.free_at)
                gpu.turns.idle_since = min(gpu.turns.idle_since, copier.free_at)


@compiled
def _can_lend(peer: Gpu, key: int) -> bool:
    """Whether a key that has a slot there is whole, and is meant to stay."""
    copier = peer.copier
    arriving = key == copier.prefetching or (copier.flow.under_way and key == copier.key)
    arriving |= peer.fetching and peer.paused_chunks > 0 and key == peer.paused
    return not arriving and (peer.cache.retains or peer.cache.held[key] == PINNED)


def connect(gpus: Sequence[Gpu], topology: Topology) -> None:
    """Open the other ways to each of `gpus` that has a neighbour."""
    borrowed, relayed = np.full((len(topology.node), 2), _NO_LENDER), relay_bytes(topology) > 0
    for gpu in gpus if topology.hardware.gpus > 1 and not topology.hardware.unified else ():
        near = set(relays(topology, gpu.number))
        Paths(gpu, [peer for peer in gpus if peer.number in near], topology, borrowed, relayed)
