"""A node's host: the RAM that caches its disk, and the CPU that runs experts."""

import numpy as np

from moesim.compiled import Floats, Hook, Ints, Struct, compiled
from moesim.engine.fabric import Fabric, Flow
from moesim.engine.metrics.counters import Counters
from moesim.errors import Infeasible
from moesim.policies.keys import Resident
from moesim.system.ledger import host_room
from moesim.system.system import System
from moesim.system.topology import NO_LINK


class Host(Struct):
    """If its RAM cannot hold every expert, it is an LRU cache of the disk, which reads one at a time, as asked.

    The node's GPUs share its cores, which the fabric has as a link that carries one second of work a second.
    """

    node: int
    fabric: Fabric
    counters: Counters
    launch: float  # of a layer's experts on the CPU
    pages: bool  # whether it reads experts from the disk
    _ram: Resident
    _free: float  # bytes of it
    _sizes: Ints  # [keys]
    _there: Floats  # [keys] when each reached RAM
    _used_until: Floats  # [keys]
    disk: int
    _disk_free_at: float

    def __init__(self, system: System, gpu: int, fabric: Fabric, counters: Counters, pages: bool = True) -> None:
        """That of one of the system's GPUs."""
        model, hardware, topology, room = system.model, system.hardware, system.topology, host_room(system)
        node = int(topology.host[gpu])
        self.node, self.fabric, self.counters, self.launch = node, fabric, counters, system.costs.cpu_launch
        self.cores, self.dram = len(topology.kinds) + node, int(topology.dram[gpu])
        self.pages = pages and bool(hardware.disk) and not hardware.unified and room < model.routed_bytes
        if not self.pages:
            return
        if room < model.expert_bytes.max():
            raise Infeasible("The host has no room for one expert on its way from the disk. Raise `budget.host`.")
        self._sizes, self.disk = model.expert_bytes.repeat(model.experts), topology.disk[gpu]
        self._ram, self._free = Resident.alone(len(self._sizes)), room
        self._there, self._used_until = np.zeros((2, len(self._sizes)))

    def open_cpu(self, lands: Hook) -> Flow:
        """One GPU's way to the cores, and theirs to the DRAM that copies also read."""
        return self.fabric.open({link: 1.0 for link in (self.cores, self.dram) if link != NO_LINK}, lands)

    @compiled
    def compute(self, flow: Flow, seconds: float, size: int, at: float) -> None:
        """Start work that takes `seconds` alone, and reads `size` bytes."""
        flow.shares[0] = seconds / size
        if flow.width > 1:  # given costs may imply a rate above the DRAM's, and they win
            flow.shares[1] = min(1.0, seconds * self.fabric.capacity[flow.links[1]] / size)
        self.fabric.start(flow, at, at + seconds)

    @compiled
    def stage(self, key: int, asked: float, wanted: float, seconds: float) -> float:
        """When a use of `seconds` can start, if it is asked for at `asked` and could otherwise start at `wanted`."""
        if not self.pages:
            return wanted
        ram, fabric = self._ram, self.fabric
        if ram.held[key]:
            ram.remove(key)
        else:
            size, start = self._sizes[key], max(asked, self._disk_free_at)
            while self._free < size:
                victim = ram.after[ram.head]
                ram.remove(victim)
                self._free += self._sizes[victim]
                start = max(start, self._used_until[victim])
            self._free -= size
            self.counters.disk_bytes[self.node] += size
            self._disk_free_at = start + fabric.latency[self.disk] + size / fabric.capacity[self.disk]
            self._there[key] = self._used_until[key] = self._disk_free_at
        ram.append(key)
        start = max(self._there[key], wanted)
        self._used_until[key] = max(self._used_until[key], start + seconds)
        return start
