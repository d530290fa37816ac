"""The copies that end a layer soonest by the cost model, for the `time-aware` replica and placement policies."""

from collections.abc import Callable
from functools import partial

import numpy as np

from moesim.policies.cluster import EMPTY, Cluster, Placement
from moesim.policies.replica._expert_times import Curves
from moesim.policies.replica._tables import look_up
from moesim.policies.replica._token_split import Layer, Links, route
from moesim.policies.replica.base import halves
from moesim.trace.statistics import loads

_SLACKS = (0.0, 0.1, 1e9)  # how much later a GPU may end to save link time, as shares of that time
_NUDGE = 0.1  # the weight of the first half of a batch, so that the second prefers the GPUs that it left idle


class Solver:
    """A layer's time is that of its slowest unit's experts, plus dispatch and combine."""

    def __init__(self, cluster: Cluster) -> None:
        system, self.cluster = cluster.system, cluster
        topology, mode = system.topology, system.parallel.dispatch
        self.can_save_traffic = system.groups > 1 and mode != "all-gather"  # which sends every token everywhere
        unit_gpus = np.arange(system.gpus).reshape(system.units, -1)
        group = np.arange(system.gpus) // system.parallel.attention
        away = np.append(1 / topology.capacity, 0.0)[topology.routes].sum(axis=-1) * (group[:, None] != group)
        away *= self.can_save_traffic
        nodes = topology.node, topology.node[unit_gpus[:, 0]]
        self._links = Links(away[:, unit_gpus].sum(axis=2), *nodes, mode != "per-expert", mode == "hierarchical")
        self._placement: Placement | None = None
        self._made_for: tuple[int, bytes] | None = None

    def rehearse(self, ids: np.ndarray, placement: Placement, table: np.ndarray | None = None) -> np.ndarray:
        """`[layers]`: the mean seconds of steps `[steps, tokens, layers, k]` whose tokens start evenly on the GPUs."""
        system, tokens = self.cluster.system, np.arange(ids.shape[1])
        homes = tokens % system.groups * system.parallel.attention + tokens % system.parallel.attention
        return self.solve(ids, homes, placement, np.arange(ids.shape[2]), table)[1].mean(axis=0)

    def solve(
        self,
        ids: np.ndarray,
        homes: np.ndarray,
        placement: Placement,
        layers: np.ndarray,
        table: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `Replica.choose`, with the seconds `[steps, layers]` from dispatch to the end of combine.

        Given a `table` as `Replica.table` returns, it takes the copies from that and only times them.
        """
        pick = self._best if table is None else partial(self._timed, table)
        parallel, launch = self.cluster.system.parallel, self.curves(len(homes)).launch
        if placement is not self._placement:
            self._placement, (self._everywhere, self._divided) = placement, self._by_node(placement)
        idle = np.tile(launch, (len(ids), len(layers), 1))
        if not parallel.overlap or len(homes) == 1:
            return pick(ids, homes, placement, layers, idle)[:2]
        # Each half reads its own weights, and hides the other's traffic only as far as it is balanced itself.
        first, second = halves(homes, parallel.attention)
        slots = np.empty(ids.shape, np.int32)
        slots[:, first], seconds, busy = pick(ids[:, first], homes[first], placement, layers, idle)
        # A half too small to occupy every GPU can run beside the other, and then only their sum matters.
        weight = 1.0 if len(first) * ids.shape[3] < len(launch) else _NUDGE
        slots[:, second], more, _ = pick(ids[:, second], homes[second], placement, layers, idle + weight * busy)
        return slots, seconds + more - weight * busy.max(axis=2)

    def _timed(
        self,
        table: np.ndarray,
        ids: np.ndarray,
        homes: np.ndarray,
        placement: Placement,
        layers: np.ndarray,
        start: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `_best`, for the copies of a table."""
        slots, curves = look_up(table, ids, homes, layers), self.curves(len(homes))
        tokens = np.array([loads(step, placement.nowhere + 1)[:, :-1] for step in slots])
        busy = start + curves.seconds[curves.kind[layers, :, None], tokens.reshape(*start.shape, -1)].sum(axis=3)
        on_links = self.cluster.link_seconds(slots, placement.places, homes)
        return slots, self._seconds(busy, on_links, len(homes)), busy

    def _best(
        self, ids: np.ndarray, homes: np.ndarray, placement: Placement, layers: np.ndarray, start: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slots, their seconds, and when each unit ends, given its `start` `[steps, layers, units]`."""
        attempt = self._attempts(ids, homes, placement, layers, start)
        best, busy, on_links = attempt(np.full(start.shape[:2], -np.inf))
        seconds = self._seconds(busy, on_links, len(homes))
        if not (self.can_save_traffic and on_links.any()) or placement.replicas.shape[2] == 1:
            return best, seconds, busy
        others = [attempt(slack * on_links) for slack in _SLACKS]
        if self._everywhere.any():
            offsets = placement.experts * self._links.gpu_node[homes, None, None]
            own = ids + self._everywhere[layers[:, None], ids] * offsets
            others.append(self._attempts(own, homes, self._divided, layers, start)(0 * on_links))
        for slots, ends, on_links in others:
            other = self._seconds(ends, on_links, len(homes))
            np.copyto(best, slots, where=(other < seconds)[:, None, :, None])
            np.copyto(busy, ends, where=(other < seconds)[..., None])
            seconds = np.minimum(seconds, other)
        return best, seconds, busy

    def _attempts(
        self, ids: np.ndarray, homes: np.ndarray, placement: Placement, layers: np.ndarray, start: np.ndarray
    ) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """From a slack `[steps, layers]` to the slots, when each unit ends, and the seconds on the links."""
        curves, unit = self.curves(len(homes)), np.arange(placement.nowhere) // placement.places
        held, kind = placement.slots[layers].reshape(len(layers), -1), curves.kind[layers].take(unit, axis=1)
        replicas = placement.replicas[layers].astype(int)
        tables = Layer(held, unit, kind, replicas, placement.copies[layers], curves.seconds)
        by_layer = np.ascontiguousarray(ids.swapaxes(1, 2), np.int32)

        def attempt(slack: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            slots, busy = np.full(by_layer.shape, placement.nowhere, np.int32), start.copy()
            route(by_layer, homes, self._links, tables, slack, slots, busy)
            slots = np.ascontiguousarray(slots.swapaxes(1, 2))
            return slots, busy, self.cluster.link_seconds(slots, placement.places, homes)

        return attempt

    def _seconds(self, busy: np.ndarray, on_links: np.ndarray, tokens: int) -> np.ndarray:
        """With overlap, the other half's shared work and experts each hide up to half of this one's traffic."""
        system, experts = self.cluster.system, busy.max(axis=2)
        if not system.parallel.overlap or tokens < system.groups:  # halves on different GPUs hide nothing
            return experts + on_links
        shared = system.costs.decoding(tokens / system.groups)[system.costs.part_of].mean(axis=0).max()
        return np.maximum(experts, on_links / 2) + np.maximum(on_links / 2 - shared, 0)

    def _by_node(self, placement: Placement) -> tuple[np.ndarray, Placement]:
        """Which experts `[layers, experts + 1]` every node has, and a placement in which each node's is its own."""
        nodes, node = self.cluster.system.hardware.nodes, self._links.unit_node[:, None]
        slots, layer = placement.slots, np.arange(len(placement.slots))[:, None, None]
        there = np.zeros((len(slots), placement.experts + 1, nodes), bool)
        there[layer, slots, node] = (slots != EMPTY) & (nodes > 1)
        everywhere = there.sum(axis=2) == nodes
        own = slots + everywhere[layer, slots] * node * placement.experts
        return everywhere, Placement(own, nodes * placement.experts)

    def curves(self, tokens: int) -> Curves:
        """Experts' times for a step of that many tokens. They are kept until a step is larger or a GPU slower."""
        most, slowdown = 1 << tokens.bit_length(), self.cluster.slowdown.tobytes()
        if not self._made_for or most > self._made_for[0] or slowdown != self._made_for[1]:
            self._made_for, self._curves = (most, slowdown), Curves.of(self.cluster, most)
        return self._curves
