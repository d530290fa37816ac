"""Makes each offloading GPU: what its policies are told, its cache, and its way to the host."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from moesim.engine.fabric import Fabric
from moesim.engine.gpu import Gpu, Turns
from moesim.engine.gpu.expert_cache import ExpertCache
from moesim.engine.gpu.multipath import connect
from moesim.engine.host import Host
from moesim.engine.job import covers
from moesim.engine.metrics.counters import Counters
from moesim.engine.metrics.timeline import Timeline
from moesim.errors import Infeasible
from moesim.policies import Fired, Miss, Prefetch, World
from moesim.policies.placement.base import Cluster, Placement
from moesim.policies.registry import Choice
from moesim.policies.step import Step
from moesim.policies.view import Future, GpuPolicy
from moesim.system import formulas
from moesim.system.cost_table import DISPATCH, FORECAST, ROUTER
from moesim.system.ledger import Ledger
from moesim.system.model import Model
from moesim.system.system import System
from moesim.units import format_size

GPU_KINDS = ("cache", "prefetch", "miss")
_CONTEXT = 256  # tokens that the forecasts of `capture` look back over
_VALUE_BYTES = 2


class StageWide(NamedTuple):
    """What the GPUs of a stage have in common."""

    cluster: Cluster
    step: Step
    future: Future
    fabric: Fabric
    counters: Counters
    timeline: Timeline


def offloading_gpus(stage: StageWide, choices: Mapping[str, Choice], placement: Placement, ledger: Ledger) -> list[Gpu]:
    cluster, step, future, fabric, counters, timeline = stage
    system, gpus, turns = cluster.system, [], Turns()
    _check(system, choices["prefetch"].make(), choices["miss"].make())
    firsts = zip(*np.unique(system.topology.host, return_index=True), strict=True)
    hosts = {node: Host(system, gpu, fabric, counters) for node, gpu in firsts}
    common = _common_facts(cluster, step)
    for number, node in enumerate(system.topology.host.tolist()):
        policies = {kind: choices[kind].make() for kind in GPU_KINDS}
        route, room = system.topology.load_route(number), int(ledger.experts[number])
        room -= policies["miss"].reserve(room, max(common["sizes"]), system.model.bits_of_experts)
        held = np.zeros(system.model.layers * system.model.experts, np.uint8)
        own = _own_facts(system, number, held, common["sizes"], *fabric.on_idle_links(route))
        own |= {"room": room, "placed": placement.placed(number // system.parallel.experts), "policies": policies}
        for policy in policies.values():
            policy.world = World(**common, **own, future=future if policy.bound else None)
        _make_room_for_predictors(policies.values(), system)
        for policy in policies.values():
            policy.start()
        cache, others = ExpertCache(policies["cache"], held, counters), (policies["prefetch"], policies["miss"])
        gpus.append(Gpu(number, cache, others, Fired(step), hosts[node], route, turns, timeline))
    if gpus[0].miss.multipath:
        connect(gpus, system.topology)
    return gpus


def _make_room_for_predictors(policies: Collection[GpuPolicy], system: System) -> None:
    """Their memory comes out of the experts', unless all of this GPU's fit. Those that read one forecast share it."""
    forecasts = {name for policy in policies for name in policy.forecasts()}
    kept = sum(policy.usage().gpu_bytes for policy in policies) + forecast_bytes(system.model, len(forecasts))
    for policy in policies if kept else ():
        world = policy.world
        if np.repeat(world.sizes, world.experts)[world.placed].sum() <= world.room:
            return
        if world.room - kept < max(world.sizes):
            raise Infeasible(
                f"The policies' predictors take {format_size(kept)}, which leaves no room for an expert. "
                "Raise `budget.experts`, or choose policies that read no forecast."
            )
        policy.world = replace(world, room=world.room - kept)


def forecast_bytes(model: Model, forecasts: int) -> int:
    """The weights and state of that many of the forecasts that `capture` fits.

    In each layer they share the context's router inputs and kernel matrix. Each has two outputs for every expert, which
    it regresses on the input, the logits, the gate weights and the context.
    """
    if not (forecasts and model.hidden):
        return 0
    shared = _CONTEXT * (model.hidden + _CONTEXT)
    each = 2 * model.experts * (model.hidden + 2 * model.experts + _CONTEXT)
    return model.layers * (shared + forecasts * each) * _VALUE_BYTES


def _check(system: System, prefetch: Prefetch, miss: Miss) -> None:
    if (miss.fetches or prefetch.fetches) and not system.topology.load_route(0):
        raise Infeasible(
            "The experts do not fit, and there is no link to load them over. Add `hardware.pcie`, or raise the budget."
        )
    if miss.uses_cpu and system.hardware.unified:
        raise Infeasible(
            f"On a `unified` machine a missing expert is on the disk, so `{miss.name}` cannot run it. Use `fetch`."
        )
    if miss.uses_cpu:
        system.costs.check_cpu()


def _common_facts(cluster: Cluster, step: Step) -> dict[str, Any]:
    """The fields of a World that are the same on every GPU."""
    system, trace = cluster.system, step.trace
    model, costs = system.model, system.costs
    parts = costs.decoding(max(cluster.tokens / system.groups, 1.0))
    between = (np.median(parts[costs.part_of], axis=0) + parts[ROUTER] + parts[DISPATCH]).max() + costs.offload
    return {
        "layers": model.layers,
        "experts": model.experts,
        "top_k": model.top_k,
        "sizes": (model.expert_bytes // system.parallel.experts).tolist(),
        "batch": cluster.tokens,
        "shared_seconds": float(between),
        "forecast_seconds": float(parts[FORECAST].max()),
        "forecast_bytes": forecast_bytes(model, 2),
        "offload_seconds": costs.offload,
        "operation_seconds": costs.operation,
        "cpu_costs": costs.cpu[costs.row_of],
        "profile": cluster.profile,
        "signals": {name: signal.notes for name, signal in trace.signals.items() if covers(trace, name)},
        "step": step,
    }


def _own_facts(
    system: System, gpu: int, held: np.ndarray, sizes: list[int], latency: float, bandwidth: float
) -> dict[str, Any]:
    costs, shown = system.costs, held.view()
    shown.flags.writeable = False
    return {
        "held": shown,
        "copy_seconds": [latency + size / bandwidth for size in sizes],
        "copy_latency": latency,
        "expert_seconds": formulas.expert_seconds(costs.experts[costs.row_of, gpu].T, 1.0).tolist(),
        "launch_seconds": float(costs.launch[gpu]),
    }
