"""Replicas that are chosen as each router fires, by a policy that knows what the caches then hold."""

import numpy as np

from moesim.compiled import Hook, Struct, compiled
from moesim.engine.gpu import Gpu
from moesim.engine.stage.step_plan import StepPlan
from moesim.policies.replica.base import Caches


class ReplicaChoice(Struct):
    plan: StepPlan
    gpus: list[Gpu]
    caches: Caches
    _steer: Hook

    def __init__(self, plan: StepPlan, gpus: list[Gpu]) -> None:
        self.plan, self.gpus, takes = plan, gpus, np.array([_takes(gpu) for gpu in gpus])
        self.caches = Caches(plan.step, gpus[0].copier.fabric.capacity, plan.timing.slowdown, takes)
        steer = plan.counter.replica.steering()
        self._steer, plan.counter.too_soon = Hook(steer or self._ask, Caches), steer is None

    def _ask(self) -> None:
        plan = self.plan
        plan.counter.too_soon = False
        plan.route(plan.layer, plan.layer + 1)
        plan.counter.too_soon = True

    @compiled
    def settle(self) -> None:
        plan, caches = self.plan, self.caches
        caches.layer = plan.layer
        for index, gpu in enumerate(self.gpus):
            copier = gpu.copier
            caches.arriving[index] = copier.key if copier.flow.under_way else copier.prefetching
            caches.busy_for[index] = max(copier.flow.ends - plan.routed, 0.0) if copier.flow.under_way else 0.0
        if self._steer.call(caches):
            plan.route(plan.layer, plan.layer + 1)


def _takes(gpu: Gpu) -> np.ndarray:
    """`[layers]`. A CPU serves the whole node, so beside one a miss gains nothing by changing GPU."""
    return gpu.cache.has_a_slot() & (not gpu.cache.all_fit and not gpu.miss.uses_cpu)
