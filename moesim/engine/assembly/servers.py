"""Puts each server together: its stages' memory, then its KV cache and scheduler, and then the stages."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from moesim.engine.assembly.stages import FleetWide, StageBuilder
from moesim.engine.job import Job
from moesim.engine.metrics.progress import Progress
from moesim.engine.server import Server
from moesim.engine.server.kv_cache import KvCache
from moesim.engine.server.prefix_cache import PrefixCache, blocks_of
from moesim.engine.server.scheduler import Scheduler
from moesim.engine.stage import Stage
from moesim.errors import Infeasible, located
from moesim.system.ledger import host_room
from moesim.system.servers import Site, StageSite
from moesim.trace import Trace
from moesim.units import format_size


class ServerBuilder:
    def __init__(self, fleet: FleetWide, job: Job, sites: list[Site], progress: Progress) -> None:
        self.fleet, self.job, self.sites, self.progress, self.requests = fleet, job, sites, progress, progress.requests
        self._blocks = blocks_of(job, self.requests)
        if fleet.live and (len(sites) > 1 or len(sites[0].stages) > 1 or job.system.speculation or self._blocks):
            raise Infeasible("The real model runs on one server of one stage, with no speculation or prefix cache.")

    def build_all(self) -> list[Server]:
        servers = [self._build(site) for site in self.sites]
        for node in range(self.job.system.hardware.nodes):
            _check_host(node, [stage for server in servers for stage in server.stages if stage.gpus])
        return servers

    def _build(self, site: Site) -> Server:
        workload, alone = site.workload(self.job.workload), len(self.sites) == 1
        choices = self.job.choices | (self.job.pool_choices[site.pool_number] if self.job.pool_choices else {})
        job, batch = replace(self.job, workload=workload, choices=choices), self._batch(site)
        lengths = self.requests.prompt if site.pool.role == "prefill" else self.progress.length
        with located(f"servers.{site.pool_number}") if job.system.pools else nullcontext():
            builders = [StageBuilder(self.fleet, _of_stage(job, each), each, lengths, batch) for each in site.stages]
            if len(builders) > 1:
                _check_pipeline(job, builders)
        scheduler = Scheduler(site, workload, self.progress, self._kv_cache(site, builders), alone)
        stages = [each.build(scheduler, len(self.sites) * len(builders)) for each in builders]
        blocks = self._blocks if site.pool.role != "decode" else None
        prefixes = PrefixCache(blocks, scheduler, stages, job.system.kv.host) if blocks else None
        return Server(site, scheduler, stages, self.progress, builders[0].policies["batching"], prefixes, alone)

    def _batch(self, site: Site) -> int:
        """The requests that a server may expect to run together."""
        requests, workload = self.requests, self.job.workload
        peers = sum(other.pool.role == site.pool.role for other in self.sites)
        in_flight = workload.concurrency or (1 if requests.arrival is None else len(requests) * peers)
        return min(-(-in_flight // peers), site.places(workload), len(requests))

    def _kv_cache(self, site: Site, builders: list[StageBuilder]) -> KvCache:
        """That of the stage which runs out first."""
        tightest = max(builders, key=lambda each: each.needs.mean() / max(each.ledger.kv.min(), 1.0))
        system, needs, paged = tightest.job.system, tightest.needs, self.job.system.kv.paged
        if paged is None:  # an offloading server's KV cache is sized to its batch
            binds = needs.max() * -(-tightest.cluster.batch // system.groups) > tightest.ledger.kv.min()
            resident = not any(each.ledger.offloads for each in builders)
            paged = bool(system.hardware.gpu and system.engine.paged and resident and binds)
        if paged and any(each.foresees for each in builders):
            raise Infeasible("A policy that reads the future cannot foresee preemption. Set `kv.paged: false`.")
        growth = np.zeros(len(needs))
        if paged and site.pool.role != "prefill" and not self.job.workload.prefilled:
            growth = (needs - system.kv_bytes(self.requests.prompt)) / np.maximum(self.requests.decode, 1)
        return KvCache(needs, growth, tightest.ledger.kv_of_groups(system), 1 + system.drafts)


def _of_stage(job: Job, site: StageSite) -> Job:
    """The job as a stage sees it. A stage of a pipeline has its own layers of the trace, and no signals."""
    if len(site.layers) == job.trace.layers:
        return replace(job, system=site.system)
    layers = slice(site.layers.start, site.layers.stop)

    def cut(trace: Trace) -> Trace:
        weights = None if trace.weights is None else trace.weights[:, layers]
        return replace(trace, ids=np.ascontiguousarray(trace.ids[:, layers]), weights=weights, signals={})

    return replace(job, system=site.system, trace=cut(job.trace), profile=job.profile.rewritten(cut, layers))


def _check_pipeline(job: Job, builders: list[StageBuilder]) -> None:
    if job.system.rebalance:
        raise Infeasible("A pipeline cannot be rebalanced. Remove `rebalance`, or `parallel.pipeline`.")
    for each in builders:
        for kind, policy in each.policies.items():
            if policy.signals() or (policy.bound and each.foresees) or getattr(policy, "holds_back", False):
                raise Infeasible(f"{kind} `{policy.name}` needs a step's layers together. Remove `parallel.pipeline`.")


def _check_host(node: int, offloading: list[Stage]) -> None:
    """Each stage has seen to its own experts. Those that share a node need RAM for one copy of all of theirs."""
    stages = [stage for stage in offloading if node in stage.system.topology.host]
    if len(stages) < 2:
        return
    model = stages[0].site.whole.model
    needed = np.zeros((model.layers, model.experts), bool)
    for stage in stages:
        for gpu in (gpu for gpu in stage.gpus if gpu.host.node == node):
            needed[stage.site.layers] |= gpu.world.placed.reshape(-1, model.experts)
    size, room = needed.sum(axis=1) @ model.expert_bytes, max(host_room(stage.system) for stage in stages)
    if size > room or sum(stage.gpus[0].host.pages for stage in stages) > 1:
        raise Infeasible(
            f"Node {node} has {format_size(room)} of RAM for the experts of several servers or stages, which is too "
            "little, and they cannot share a disk. Give the host more RAM."
        )
