"""Starts each expert cache as the profile left it, so that a short run does not favour a cache that pins."""

from dataclasses import replace

import numpy as np
import simpy

from moesim.compiled import compiled
from moesim.engine.fabric import Fabric
from moesim.engine.gpu import Gpu, Turns
from moesim.engine.host import Host
from moesim.engine.metrics.counters import Counters
from moesim.engine.metrics.timeline import Timeline
from moesim.engine.server.clairvoyance import rehearse
from moesim.engine.server.scheduler import Scheduler
from moesim.policies import Miss
from moesim.policies.history import History
from moesim.policies.prefetch.none import NoPrefetch
from moesim.policies.step import PROFILE, Step
from moesim.system.system import System
from moesim.trace import NO_EXPERT

_INSTANTLY = 1e300  # bytes a second


def warm(gpus: list[Gpu], profile: History, scheduler: Scheduler, step: Step, system: System) -> None:
    """Fill the caches that would keep what they were given, and that something copies to."""
    gpus = [
        gpu
        for gpu in gpus
        if gpu.cache.retains and not gpu.cache.all_fit and (gpu.miss.fetches or gpu.prefetch.fetches)
    ]
    if gpus and (future := gpus[0].world.future):  # a bound starts with what it will need first
        ahead = scheduler.rehearsal()
        ahead.arrive(len(ahead.length))
        rehearse(future, ahead, step)
        order = np.lexsort((-profile.loads.ravel(), future.remoteness))
        for gpu in gpus:
            gpu.cache.fill(order[gpu.world.placed[order]])
    elif gpus := [gpu for gpu in gpus if gpu.cache.has_a_slot().all()]:
        _replay(gpus, profile, step, system)  # the others pin every slot, and leave all misses to the CPU


def _replay(gpus: list[Gpu], profile: History, step: Step, system: System) -> None:
    """Serve the profile as one request, in no time, fetching each miss. Only the cache's policy sees it."""
    links = len(system.topology.kinds) + system.topology.hosts
    fabric = Fabric(simpy.Environment(), np.full(links, _INSTANTLY), np.zeros(links))
    host, unseen = Host(system, 0, fabric, Counters(system), pages=False), (NoPrefetch(), Miss())
    stand_ins = [Gpu(0, gpu.cache, unseen, gpu.fired, host, [0], Turns(), Timeline(0)) for gpu in gpus]
    (trace, earlier, last), replayed = profile.replay, step.trace
    if trace.token_ids is None and replayed.token_ids is not None:
        trace = replace(trace, token_ids=np.full(trace.tokens, -1, np.int32))
    step.play(trace)
    for rows, decoding in [(earlier.copy(), 0)] * bool(len(earlier)) + [(rows, 1) for rows in last[:, None]]:
        for gpu in stand_ins:
            _serve(gpu, step, rows, decoding)
    step.play(replayed)


@compiled
def _serve(gpu: Gpu, step: Step, rows: np.ndarray, decoding: int) -> None:
    fired, experts, fabric = gpu.fired, gpu.cache.experts, gpu.host.fabric
    step.clear()
    step.decoding, step.decoders, step.yields[0], own = decoding, decoding, len(rows), step.add(PROFILE, len(rows))
    for token, row in enumerate(rows):
        own[token] = row
    step.fetch(0, step.tokens)
    for layer in range(step.ids.shape[1]):
        fired.layer, fired.count, fired.loads[:], gpu.launch = layer, 0, 0, 0.0
        for token in range(step.tokens):
            for expert in step.ids[token, layer]:
                fired.loads[expert] += expert != NO_EXPERT
        for expert in range(experts):
            if fired.loads[expert] and gpu.cache.placed[layer * experts + expert]:
                fired.needed[fired.count], fired.count = layer * experts + expert, fired.count + 1
        gpu.take_turn.run()
        while fabric.busy:
            fabric.tick()
