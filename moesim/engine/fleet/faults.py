"""A GPU or a link slows or fails, and the run carries on as it can."""

from math import lcm

import numpy as np

from moesim.engine.server import Process, Server
from moesim.engine.stage import Stage
from moesim.errors import Infeasible
from moesim.policies.placement.base import EMPTY, Placement
from moesim.system.deployment import Fault
from moesim.system.system import System
from moesim.units import format_seconds


def apply_faults(server: Server, fleet: list[Server], system: System, faults: list[Fault]) -> Process:
    """A process that applies those of `faults` that hit a server, each between two steps, and removes them."""
    env, hits = server.env, [(fault, _hit(system, fault)) for fault in faults]
    for fault, hit in hits:
        for stage in (stage for stage in server.stages if hit[stage.site.gpus].any()):
            if fault.at > env.now:
                yield env.timeout(fault.at - env.now)
            for each in fleet:
                each.overload.rate = 0  # a queue is now a result to report, not a rate to refuse
            yield server.between_steps()
            faults[:] = [other for other in faults if other is not fault]
            if fault.speed or server.works:
                yield from _apply(fault, system, server, stage, hit[stage.site.gpus])
            if not any(each.works and each.site.pool.role == server.site.pool.role for each in fleet):
                raise Infeasible(_no_server(fault, server))


def check_faults(fleet: list[Server], system: System) -> None:
    used = fleet[-1].stages[-1].site.gpus.stop
    for fault in system.faults:
        if not _hit(system, fault)[:used].any():
            raise Infeasible(f"A fault names GPU {fault.gpu}, but the servers use only GPUs 0 to {used - 1}.")


def _hit(system: System, fault: Fault) -> np.ndarray:
    """`[gpus]`."""
    switch = system.topology.switch
    return switch == switch[fault.gpu] if fault.link == "pcie_switch" else np.arange(system.gpus) == fault.gpu


def _no_server(fault: Fault, server: Server) -> str:
    role = server.site.pool.role
    harm = "breaks the last pipeline" if len(server.stages) > 1 else "leaves no working GPU"
    purpose = "" if role == "both" else f" for {role}"
    return f"The fault at {format_seconds(fault.at)} {harm}{purpose}. Add a server, or give the fault a `speed`."


def _apply(fault: Fault, system: System, server: Server, stage: Stage, hit: np.ndarray) -> Process:
    parallel = stage.system.parallel
    together = lcm(parallel.attention, parallel.experts)  # these cannot work without each other
    failed = hit.reshape(-1, together).any(axis=1).repeat(together)
    if fault.speed and fault.link:
        server.fabric.slow(system.fault_link(fault), fault.speed)
    elif fault.speed:
        stage.slow(int(hit.argmax()), fault.speed)
    elif len(server.stages) > 1 or not (stage.alive & ~failed).any():
        server.close()
    else:
        yield from _fail(server, fault, failed)
    for gpu in stage.gpus if server.works else ():
        gpu.copier.lay_routes(stage.alive)


def _fail(server: Server, fault: Fault, failed: np.ndarray) -> Process:
    stage, system = server.stage, server.stage.system
    stage.lose(failed)
    for group in np.flatnonzero(~stage.alive[:: system.parallel.attention]).tolist():
        server.scheduler.lose(group)
    server.rehearse_again()
    living_units = stage.alive[:: system.parallel.experts]
    placement = Placement(np.where(living_units[:, None], stage.plan.placement.slots, EMPTY), system.model.experts)
    if fault.recovery != "reload" and (placement.slots == EMPTY).all():
        raise Infeasible(f"The fault at {format_seconds(fault.at)} leaves no expert. Use `recovery: reload`.")
    placement, added = _reassign(system, placement, living_units) if fault.recovery == "reload" else (placement, [])
    stage.move_to(placement)
    if added and not stage.gpus:
        yield from _reload(server, added)


def _reassign(system: System, placement: Placement, alive: np.ndarray) -> tuple[Placement, list[tuple[int, int]]]:
    """Give each expert that has no copy to the living unit with the fewest. Also return each layer and unit used."""
    lost = np.argwhere(placement.copies[:, :-1] == 0).tolist()
    held = [[[expert for expert in unit if expert != EMPTY] for unit in layer] for layer in placement.slots.tolist()]
    totals = np.where(alive, (placement.slots != EMPTY).sum(axis=(0, 2)), np.inf)
    added = []
    for layer, expert in lost:
        unit = min(np.flatnonzero(alive).tolist(), key=lambda each: (len(held[layer][each]), totals[each]))
        held[layer][unit].append(expert)
        totals[unit] += 1
        added.append((layer, unit))
    places = max(len(unit) for layer in held for unit in layer)
    slots = np.array([[unit + [EMPTY] * (places - len(unit)) for unit in layer] for layer in held])
    return Placement(slots, system.model.experts), added


def _reload(server: Server, added: list[tuple[int, int]]) -> Process:
    """Copy experts from the host, which holds up the next step. `added` has each one's layer and unit."""
    system, slices = server.stage.system, server.stage.system.parallel.experts
    sizes, landings = np.zeros(system.gpus, np.int64), []
    for layer, unit in added:
        sizes[unit * slices : (unit + 1) * slices] += system.model.expert_bytes[layer] // slices
    _make_room(server, sizes)
    for gpu in np.flatnonzero(sizes).tolist():
        if not (route := system.topology.load_route(gpu)):
            raise Infeasible("There is no link to reload the lost experts over. Add `hardware.pcie`.")
        latency = system.topology.latency[route].max() * sum(unit == gpu // slices for _, unit in added)
        landings.append(server.fabric.send(route, float(sizes[gpu]), server.env.now + latency))
        server.counters.moved[route] += sizes[gpu]
    server.counters.reloaded_bytes += int(sizes.sum())
    server.hold(loaded := server.env.all_of(landings))
    yield loaded


def _make_room(server: Server, sizes: np.ndarray) -> None:
    """Requests whose KV cache no longer fits start again later."""
    stage, scheduler, kv = server.stage, server.scheduler, server.scheduler.kv
    stage.ledger = stage.ledger.taking(sizes, stage.system, kv.needs.max())
    kv.room = stage.ledger.kv_of_groups(stage.system)
    for group in range(len(kv.room)):
        scheduler.restart(kv.overflow(scheduler.running_in(group), group))
