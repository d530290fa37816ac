"""Routing that is settled only as each router fires: by a lossy policy, and perhaps by a live model."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from moesim.engine.gpu import WHOLE, Gpu
from moesim.engine.job import Job
from moesim.engine.stage.step_plan import StepPlan
from moesim.errors import InputError
from moesim.policies import Routing
from moesim.policies.routing.base import Routed
from moesim.policies.view import ABSENT
from moesim.trace import NO_EXPERT

NOT_YET = 1  # what `settle` answers while a live router has yet to fire


class Rerouter:
    """Steps are planned from the trace. A layer that runs other experts is routed again as its router fires.

    If it is `live`, the stage stops at each router with `waiting` set, until `supply` has given that router's answer.
    """

    rows: np.ndarray  # [tokens] of the step under way, in the trace
    requests: np.ndarray  # [tokens]
    ran: np.ndarray  # [tokens, k] of the last layer that was settled
    bits: np.ndarray  # [tokens, k] of the quantised copy that stands in for each of those; 0 if none does

    def __init__(self, job: Job, routing: Routing, plan: StepPlan, gpus: list[Gpu], live: bool) -> None:
        self.routing, self.plan, self.step, self.gpus, self.trace = routing, plan, plan.step, gpus, job.trace
        self.worlds = [gpu.world for gpu in gpus]
        self.live, self.waiting, self._supplied = live, False, False
        # A rebalance looks back at what ran.
        self.ran_trace = replace(job.trace, ids=job.trace.ids.copy()) if job.system.rebalance else job.trace

    def supply(self, layer: int, ids: np.ndarray, weights: np.ndarray, signals: Mapping[str, np.ndarray]) -> None:
        """Put what a real router says, as `Routed` has it, in place of the trace's."""
        self._chosen[layer], self._weights[layer], self.waiting, self._supplied = ids, weights, False, True
        for name in signals.keys() & self.trace.signals.keys():
            self.step.reader(name).values()[:, layer] = signals[name]

    def settle(self) -> int | None:
        """A router has fired. Put the experts that are to run in the step, for other policies to see too."""
        plan, layer = self.plan, self.plan.layer
        if layer == 0 and not self._supplied:
            self._begin_step()
        if self.live and not self._supplied:
            self.waiting = True
            return NOT_YET
        state = (self._homes, plan.routed - plan.began, plan.placement, self.worlds, self.trace.signals.keys())
        routed = Routed(
            layer, self._chosen[layer], self._weights[layer], self.step.decoding, *state, self.step, self._resident
        )
        self.bits, self._supplied, planned = self._bits[layer], False, self.step.ids[: len(self.rows), layer]
        self.ran = self._ask(routed)
        changed = (self.ran is not routed.ids or self.live) and not _same(self.ran, planned)
        if changed:
            self._check()
        planned[:] = self.ran
        if changed:
            plan.route(layer, layer + 1)
        if layer == len(self._chosen) - 1:
            self._end_step()
        return None

    def hints(self) -> list[str]:
        hints = self.routing.hints()
        if self.trace.weights is None and not self.live:
            hints.append("The trace has no gate weights, so a token's experts were taken to weigh the same.")
        return hints

    def _begin_step(self) -> None:
        step, known = self.step, self.trace.weights
        self.rows, self.requests = step.rows[: step.tokens].copy(), step.requests[: step.tokens].copy()
        self._homes = self.plan.counter.homes[: step.tokens].copy()
        self._chosen = step.ids[: step.tokens].swapaxes(0, 1).copy()  # [layers, tokens, k], as the next two are
        weights = (self._chosen != NO_EXPERT) * (1 if known is None else known[self.rows].swapaxes(0, 1))
        self._weights = weights / np.maximum(weights.sum(axis=2, keepdims=True), 1)
        self._bits = np.zeros_like(self._chosen)

    def _end_step(self) -> None:
        ran, counters = self.step.ids[: len(self.rows)], self.plan.counters
        intact = np.where(self._bits, NO_EXPERT, ran.swapaxes(0, 1))
        kept = (self._chosen[..., None] == intact[..., None, :]).any(axis=3)
        counters.gate_weight += ran.shape[0] * ran.shape[1]
        counters.changed_weight += self._weights[~kept].sum()
        if self.ran_trace is not self.trace:
            self.ran_trace.ids[self.rows] = ran

    def _ask(self, routed: Routed) -> np.ndarray:
        ids = self.routing.reroute(routed)
        if np.shape(ids) != routed.ids.shape:
            raise InputError(
                f"routing `{self.routing.name}` gave ids of shape {np.shape(ids)}, not {routed.ids.shape}."
            )
        for gpu in self.gpus if self.gpus and self.gpus[0].miss.lossy else ():
            gpu.drop_unretained()
            keys = slice(routed.layer * self.trace.experts, (routed.layer + 1) * self.trace.experts)
            missing = np.append(gpu.world.placed[keys] & (gpu.world.held[keys] == ABSENT), False)
            missing &= routed.placement.copies[routed.layer] == 1  # which replica a token meets is not yet known
            ids, coarse = gpu.miss.degrade(routed, ids, missing)
            gpu.coarse[:] = WHOLE
            for key, size in coarse.items():
                gpu.coarse[key - keys.start], self.bits[ids == key - keys.start] = size, gpu.miss.bits
        return ids

    def _resident(self, layer: int) -> np.ndarray:
        experts = self.trace.experts
        resident = np.empty((len(self.gpus), experts), bool)
        for row, gpu in zip(resident, self.gpus, strict=True):
            gpu.drop_unretained()
            prefetching = gpu.copier.prefetching
            row[:] = gpu.world.held[layer * experts : (layer + 1) * experts]
            if prefetching // experts == layer:
                row[prefetching % experts] = False
        return resident

    def _check(self) -> None:
        ids = np.sort(self.ran)
        repeated = (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] != NO_EXPERT)
        if ids.dtype.kind != "i" or ids.min() < NO_EXPERT or ids.max() >= self.trace.experts or repeated.any():
            raise InputError(f"routing `{self.routing.name}` gave a token an expert twice, or one that does not exist.")


def _same(ids: np.ndarray, others: np.ndarray) -> bool:
    return bool((np.sort(ids) == np.sort(others)).all())
