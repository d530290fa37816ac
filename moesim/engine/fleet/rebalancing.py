"""Running the placement policy again on recent routing, as a process beside a server."""

import numpy as np

from moesim.engine.server import Process, Server
from moesim.engine.stage.placement import place, placed_bytes, without_duplicates
from moesim.errors import InputError
from moesim.policies.drift import FEWEST_REQUESTS, by_request, has_changed
from moesim.policies.history import History
from moesim.policies.placement.base import EMPTY, Placement
from moesim.system.deployment import Rebalance
from moesim.system.system import System
from moesim.trace import Trace


def rebalance(server: Server, trace: Trace, profile: History, when: Rebalance) -> Process:
    """Offloading GPUs copy nothing: they load their new experts when those are asked for.

    Placement policies assume that every GPU works, so a failure ends it.
    """
    stage, placer, due = server.stage, server.stage.placer, when.every
    trigger = _Trigger(when, stage.rerouter.ran_trace if stage.rerouter else trace, profile)
    while True:
        yield server.between_steps(due)
        if not stage.alive.all():
            return
        recent, due = trigger.history(server.recent_rows()), server.steps + when.every
        if recent is None:
            continue
        target = place(placer, recent)
        if stage.gpus:
            stage.move_to(without_duplicates(target))
            continue
        more = placed_bytes(stage.system, target) > placed_bytes(stage.system, stage.plan.placement)
        if more.any() or target.places != stage.plan.placement.places:
            raise InputError(f"placement `{placer.name}` must keep each GPU's number of slots at a rebalance.")
        yield from _migrate(server, target)
        due = max(due, server.steps + 1)


class _Trigger:
    """Holds the traffic that the placement was made for, and the tokens since that are still too few to judge by."""

    def __init__(self, when: Rebalance, ran: Trace, profile: History) -> None:
        self.evidence, self.ran, self.known, self.rows = when.trigger, ran, profile, np.zeros(0, np.int64)

    def history(self, rows: np.ndarray) -> History | None:
        """What to place the experts for, after the tokens at `rows`; or None, to leave them."""
        if self.evidence == "timer":
            return History(self.ran, [rows])
        self.rows = np.union1d(self.rows, rows)
        recent = by_request(self.ran, self.rows)
        if recent.count < FEWEST_REQUESTS:
            return None
        self.rows = self.rows[:0]
        if not has_changed(self.known, recent, self.evidence):
            return None
        self.known = recent
        return recent


def _migrate(server: Server, target: Placement) -> Process:
    """One layer at a time, through a staging buffer. Each takes effect with the first step after its copies land."""
    stage, counters, slots = server.stage, server.counters, server.stage.plan.placement.slots.copy()
    for layer, wanted in enumerate(target.slots):
        if copies := _copies(stage.system, layer, slots[layer], wanted):
            if not np.array_equal(slots, stage.plan.placement.slots):
                stage.move_to(Placement(slots.copy(), target.experts))
            yield server.env.all_of([server.fabric.send(route, size) for route, size in copies])
            yield server.between_steps()
            if not stage.alive.all():
                return
        for route, size in copies:
            counters.migrated_bytes += size
            counters.moved[route] += size
        slots[layer] = wanted
    if not np.array_equal(slots, stage.plan.placement.slots):
        stage.move_to(target)


def _copies(system: System, layer: int, old: np.ndarray, new: np.ndarray) -> list[tuple[list[int], int]]:
    """Each unit gets its new experts from the nearest unit that has them: a route and bytes for each pair of GPUs."""
    topology, slices = system.topology, system.parallel.experts
    size = int(system.model.expert_bytes[layer]) // slices
    pairs: dict[tuple[int, int], int] = {}
    for unit, experts in enumerate(new):
        for expert in np.setdiff1d(experts, np.append(old[unit], EMPTY)):
            holders = np.flatnonzero((old == expert).any(axis=1))
            source = holders[topology.seconds_per_byte[holders * slices, unit * slices].argmin()]
            for part in range(slices):
                pair = (source * slices + part, unit * slices + part)
                pairs[pair] = pairs.get(pair, 0) + size
    return [(topology.route(*pair), total) for pair, total in pairs.items()]
