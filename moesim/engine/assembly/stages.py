"""Puts one stage together. Its placement and ledger come first, since its server's scheduler needs those."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from moesim.engine.assembly.gpus import GPU_KINDS, StageWide, offloading_gpus
from moesim.engine.assembly.warm_start import warm
from moesim.engine.fabric import Fabric
from moesim.engine.gpu import Gpu
from moesim.engine.gpu.multipath import relay_bytes
from moesim.engine.job import Job
from moesim.engine.metrics.counters import Counters
from moesim.engine.metrics.timeline import Timeline
from moesim.engine.server.scheduler import Scheduler
from moesim.engine.stage import Stage
from moesim.engine.stage.counting import TokenCounter
from moesim.engine.stage.placement import place, placed_bytes, without_duplicates
from moesim.engine.stage.rerouting import Rerouter
from moesim.engine.stage.step_plan import StepPlan
from moesim.engine.stage.timing import Timing
from moesim.engine.stage.traffic import Traffic
from moesim.errors import Infeasible
from moesim.policies.base import Policy
from moesim.policies.history import WARM_CHUNK
from moesim.policies.placement.base import Cluster
from moesim.policies.step import Step
from moesim.policies.view import Future
from moesim.system.ledger import draw_up
from moesim.system.servers import StageSite
from moesim.system.system import System

_LAPS = 6  # a stage that goes round the trace more often than this gains by counting each row beforehand


class FleetWide(NamedTuple):
    """What the stages of a fleet have in common."""

    fabric: Fabric
    rng: np.random.Generator
    live: bool
    stage_class: Callable[..., Stage]


class StageBuilder:
    def __init__(self, fleet: FleetWide, job: Job, site: StageSite, lengths: np.ndarray, batch: int) -> None:
        """Its requests reach `lengths` `[requests]`, and `batch` of them run together."""
        self.fleet, self.job, system = fleet, job, job.system
        self.traffic, self.counters = Traffic(system, fleet.fabric), Counters(system)
        links = fleet.fabric.capacity, self.traffic.all_to_all_seconds
        self.cluster = Cluster(system, site, batch, job.profile, fleet.rng, *links)
        self.policies = {kind: choice.make() for kind, choice in job.choices.items() if kind != "balancer"}
        for kind in sorted(self.policies.keys() - {*GPU_KINDS, "batching"}):
            self.policies[kind].cluster = self.cluster
            self.policies[kind].start()
        self.placer, self.replica = self.policies["placement"], self.policies["replica"]
        self.placement, self.needs = place(self.placer, job.profile), system.kv_bytes(lengths)
        relay = relay_bytes(system.topology) if self.policies["miss"].multipath else 0.0
        placed = placed_bytes(system, self.placement)
        self.ledger = draw_up(system, placed, self.placement.places, self.needs.max(), batch, relay)
        self.foresees = self.ledger.offloads and any(self.policies[kind].bound for kind in GPU_KINDS)

    def build(self, scheduler: Scheduler, of: int) -> Stage:
        """It is one `of` that many in the fleet."""
        job, model, batching, live = self.job, self.job.system.model, self.policies["batching"], self.fleet.live
        step = Step(job.trace, len(scheduler.length), max(scheduler.most_tokens, WARM_CHUNK))
        future, timeline = Future(model.layers * model.experts * self.foresees), Timeline(job.timeline / of)
        common = StageWide(self.cluster, step, future, self.fleet.fabric, self.counters, timeline)
        gpus = self._offloading_gpus(common, scheduler) if self.ledger.offloads else []
        batching.cluster = self.cluster
        batching.worlds = self.replica.worlds = [gpu.world for gpu in gpus]
        batching.start()
        reroutes = live or any(policy.lossy for policy in self.policies.values())
        plan = self._plan(step, scheduler, gpus, reroutes)
        laps = (scheduler.length - scheduler.position).sum() / (job.trace.tokens * of)
        if laps > _LAPS and not (reroutes or job.system.rebalance or plan.follows_caches):
            plan.keep_totals()
        rerouter = Rerouter(job, self.policies["routing"], plan, gpus, live) if reroutes else None
        return self.fleet.stage_class(self.placer, self.ledger, plan, gpus, rerouter, future, timeline)

    def _offloading_gpus(self, common: StageWide, scheduler: Scheduler) -> list[Gpu]:
        if self.placer.evens_out:
            raise Infeasible(f"placement `{self.placer.name}` is a bound only if all experts fit. Raise the budget.")
        self.placement = without_duplicates(self.placement)
        gpus = offloading_gpus(common, self.job.choices, self.replica.owners(self.placement), self.ledger)
        if self.job.profile:
            warm(gpus, self.job.profile, scheduler, common.step, self.job.system)
        return gpus

    def _plan(self, step: Step, scheduler: Scheduler, gpus: list[Gpu], reroutes: bool) -> StepPlan:
        system, evens_out, timing = self.job.system, self.placer.evens_out, self._timing(gpus)
        watched = reroutes or bool(gpus) or self.policies["batching"].holds_back
        self.traffic.gathers &= not evens_out
        counter = TokenCounter(step, self.traffic, self.replica, not evens_out, watched)
        return StepPlan(system, scheduler.group, counter, timing, self.counters, self.placement, bool(gpus), evens_out)

    def _timing(self, gpus: list[Gpu]) -> Timing:
        """With what policies pay: the stage's own if they are ever asked, and a GPU's for the layers that can miss."""
        system = self.job.system
        asked = [policy for kind, policy in self.policies.items() if kind not in {*GPU_KINDS, "replica"}]
        replica = [self.replica] if self.placement.replicas.shape[2] > 1 else []
        can_miss = np.zeros((system.model.layers, system.gpus))
        decisions, choosing = (
            np.array([_decision_seconds(policies, system, gpu) for gpu in range(system.gpus)])
            for policies in (asked, replica)
        )
        for gpu in gpus:
            can_miss[:, gpu.number] = share = gpu.cache.can_miss()
            decisions[gpu.number] += share.mean() * _decision_seconds(gpu.policies, system, gpu.number)
        predicts = any(policy.predicts for gpu in gpus for policy in gpu.policies)
        return Timing(system, can_miss, predicts, np.array([decisions + choosing, decisions]))


def _decision_seconds(policies: Iterable[Policy], system: System, gpu: int) -> np.ndarray:
    """`[2]`: what they add to each layer of a GPU, and to that for each of the step's tokens, by their `usage`."""
    operation, launch = system.costs.operation, system.hardware.each_gpu[gpu].launch if system.hardware.gpu else 0.0
    seconds = np.zeros(2)
    for usage in (policy.usage() for policy in policies):
        seconds += usage.operations * operation + usage.kernels * launch, usage.operations_per_token * operation
        seconds[0] += usage.gpu_seconds * bool(system.hardware.gpu)
    return seconds
