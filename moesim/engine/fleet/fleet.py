"""One run: the servers, the links between their GPUs, and the processes around them."""

from collections.abc import Callable, Iterator
from math import inf
from typing import Self

import numpy as np
import simpy

from moesim.engine.assembly.servers import ServerBuilder
from moesim.engine.assembly.stages import FleetWide
from moesim.engine.fabric import Fabric
from moesim.engine.fleet.event_loop import EventLoop
from moesim.engine.fleet.faults import apply_faults, check_faults
from moesim.engine.fleet.front_end import FrontEnd
from moesim.engine.fleet.rebalancing import rebalance
from moesim.engine.job import Job
from moesim.engine.metrics.progress import Progress
from moesim.engine.outcome import Outcome, conclude
from moesim.engine.requests import make_requests
from moesim.engine.server import Process
from moesim.engine.stage import Stage
from moesim.engine.stage.rerouting import Rerouter
from moesim.errors import Infeasible
from moesim.system.servers import sites_of

_SETTLED = 0.8  # a run begins again if its prefill servers keep up with under this share of the decoding requests


class _Environment(simpy.Environment):
    """SimPy ends a run with a copy of a process's exception, made from its `args`. Not every exception allows that."""

    def process(self, generator: Process) -> simpy.Process:
        def raise_if_unawaited(ended: simpy.Event) -> None:
            if not ended.ok and len(callbacks) == 1:
                raise ended.value  # type: ignore[misc]

        process = simpy.Process(self, generator)
        callbacks = process.callbacks
        callbacks.append(raise_if_unawaited)
        return process


class Fleet:
    """Start processes of your own on `env` before `run`. They reach the links through `fabric` and `topology`.

    A settled closed loop begins with every place to decode taken. On a split fleet that is too many if prefill cannot
    keep up, so the run watches its opening, and may begin again with fewer, on a new `env`. `settle` does that
    beforehand, so that no process of your own is left on the old one.
    """

    def __init__(self, job: Job, live: bool = False, stage: Callable[..., Stage] = Stage) -> None:
        """A `live` run takes its routing from a real model: see `routers`."""
        self.job, self._live, self._stage_class = job.rerouted(), live, stage
        self.topology, self._sites = self.job.system.topology, sites_of(self.job.system)
        self._assemble(sum(site.places(job.workload) for site in self._sites if site.pool.role != "prefill"))
        self._is_settled = not (self.front and self.front.opening)

    def _assemble(self, decoding: int) -> None:
        """At time zero. If it is a settled loop, at most that many of its requests are `decoding`."""
        job, system, self.env = self.job, self.job.system, _Environment()
        cores = np.ones(system.hardware.nodes)  # each node's CPU is shared as a link is
        capacity, latency = np.append(self.topology.capacity, cores), np.append(self.topology.latency, 0 * cores)
        self.fabric, self._decoding = Fabric(self.env, capacity, latency), decoding
        arrivals_rng, policies_rng = np.random.default_rng(job.seed).spawn(2)
        self.requests = make_requests(job.trace, job.workload, job.schedule, arrivals_rng, decoding)
        self.progress = Progress(self.requests, job.workload.prefilled)
        common = FleetWide(self.fabric, policies_rng, self._live, self._stage_class)
        self.servers = ServerBuilder(common, job, self._sites, self.progress).build_all()
        self.stages = [stage for server in self.servers for stage in server.stages]
        self.rerouter = self.stages[0].rerouter
        self.front = FrontEnd(job, self.progress, self.servers) if len(self.servers) > 1 else None
        self.faults = sorted(system.faults, key=lambda fault: fault.at)  # those still to come
        check_faults(self.servers, system)
        for server in self.servers:
            self.env.process(apply_faults(server, self.servers, system, self.faults))
            if system.rebalance and server.stage.system.units > 1:
                self.env.process(rebalance(server, job.trace, job.profile, system.rebalance))
        self._leader = next(server for server in self.servers if not server.scheduler.hands_over)
        if job.workload.warmup:
            self.env.process(self._warm_up())
        self._loop = EventLoop(self.fabric, self.servers)

    def settle(self) -> Self:
        """Find how the run must begin, and stand at time zero again."""
        if not self._is_settled:
            self._assemble(self._watch_opening() or self._decoding)
        return self

    def run(self) -> Outcome:
        """Serve every request. Raises Infeasible if that cannot be done."""
        for _ in self.routers():
            pass
        return self.outcome()

    def routers(self) -> Iterator[Rerouter]:
        """Run to the end. A live run stops as each router fires, for the caller to `supply` its answer."""
        if not self._is_settled and (fewer := self._watch_opening()):
            self._assemble(fewer)
        env, rerouter, steps = self.env, self.rerouter, self.job.workload.warmup
        while not self._loop.process.processed:
            if env.peek() == inf:
                raise Infeasible(self._why_stuck())
            env.step()
            if rerouter and rerouter.waiting:
                yield rerouter
        if self.front:
            self.front.backdate()
        for server in self.servers:
            server.overload.check_places(self.progress)
        if steps and self._leader.steps <= steps:
            raise Infeasible(
                f"The run has only {self._leader.steps} steps, all of them warm-up. Lower `workload.warmup`."
            )

    def outcome(self) -> Outcome:
        hints = [hint for each in self.front.balancers.values() for hint in each.hints()] if self.front else []
        hints += ["The run ended before a fault was due."] if self.faults else []
        return conclude(self.job, self.servers, hints)

    def _watch_opening(self) -> int:
        """Run until the requests that began in decode have ended.

        If a queue for prefill has formed by then, too many began there. Return how many should, or else zero.
        """
        front, began, self._is_settled = self.front, self.requests.under_way, True
        assert front
        while front.opening and self.env.peek() < inf and not self._loop.process.processed:
            self.env.step()
        decoding = max(min(self.job.workload.concurrency or 1, len(self.requests) - began) - front.prefilling, 1)
        healthy = len(self.faults) == len(self.job.system.faults)
        return decoding if healthy and decoding < _SETTLED * began else 0

    def _warm_up(self) -> Process:
        yield self._leader.between_steps(self.job.workload.warmup)
        self.progress.restart()
        now = self._leader.stage.now
        for server in self.servers:
            server.scheduler.preempted = 0
            for stage in server.stages:
                if not stage.busy:
                    stage.idle_until(now)
                stage.counters.restart(now)

    def _why_stuck(self) -> str:
        for server in self.servers:
            if server.scheduler.waiting and not server.scheduler.running.any():
                return f"Request {server.scheduler.next_waiting} can never start: no GPU has room for its KV cache."
        return f"Step {self._leader.steps} can never end: the server waits for something that no process does."
