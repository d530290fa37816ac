"""The links of a machine, numbered, and the routes across them."""

from functools import cached_property

import numpy as np

from moesim.system.hardware import Hardware, Host, Link

NO_LINK = -1


class Topology:
    """Each full-duplex link is two numbered ones: the even one leads towards the GPU, and `link ^ 1` leads back."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.host = self.node = np.arange(hardware.count) // hardware.gpus  # [gpus]
        self.domain, self.hosts = np.arange(hardware.count) // hardware.domain, hardware.nodes
        self.kinds: list[str] = []
        self.owners: list[int] = []  # the GPU, switch or node that each link belongs to
        self._capacity: list[float] = []
        self._latency: list[float] = []
        gpus = np.arange(hardware.count)
        behind = hardware.pcie_switch.gpus if hardware.pcie_switch else hardware.gpus
        switch = self.node * -(-hardware.gpus // behind) + gpus % hardware.gpus // behind
        # Each is [gpus]: the link of that kind which serves each GPU, or NO_LINK.
        self.pcie = self._add("pcie", None if hardware.unified else hardware.pcie, gpus)
        self.switch = self._add("pcie switch", hardware.pcie_switch, switch)
        self.nvlink = self._add("nvlink", hardware.nvlink if hardware.domain > 1 else None, gpus)
        self.network = self._add("network", hardware.network if self.domain[-1] else None, gpus)
        self.dram = self._add("host memory", None if hardware.unified else hardware.host, self.node)
        self.disk = self._add("disk", hardware.disk, self.node)
        self.capacity = np.array(self._capacity)  # [links] bytes a second
        self.latency = np.array(self._latency)  # [links]

    def part(self, gpus: range) -> "Topology":
        """As some GPUs see it. They and their nodes are numbered from zero; links and hosts keep their numbers."""
        part = Topology.__new__(Topology)
        for name in ("kinds", "owners", "capacity", "latency", "hosts"):
            setattr(part, name, getattr(self, name))
        for name in ("host", "domain", "pcie", "switch", "nvlink", "network", "dram", "disk"):
            setattr(part, name, getattr(self, name)[gpus.start : gpus.stop])
        part.hardware = self.hardware.part(gpus)
        part.node = np.arange(len(gpus)) // part.hardware.gpus
        return part

    def _add(self, kind: str, link: Link | Host | None, owners: np.ndarray) -> np.ndarray:
        if link is None:
            return np.full(len(owners), NO_LINK)
        first = len(self.kinds)
        for owner in np.repeat(np.arange(owners[-1] + 1), 2).tolist():
            self.kinds.append(kind)
            self.owners.append(owner)
            self._capacity.append(link.bandwidth)
            self._latency.append(link.latency if isinstance(link, Link) else 0.0)
        return first + 2 * owners

    def load_route(self, gpu: int) -> list[int]:
        """The links that an expert crosses on its way to a GPU; empty if there is no way."""
        if self.hardware.unified:
            return [int(self.disk[gpu])]
        if self.pcie[gpu] == NO_LINK:
            return []
        return [int(link) for link in (self.dram[gpu], self.switch[gpu], self.pcie[gpu]) if link != NO_LINK]

    @cached_property
    def routes(self) -> np.ndarray:
        """`[from, to, 4]`: the links between two GPUs, padded with NO_LINK."""
        count = self.hardware.count
        source, target = np.indices((count, count))
        near = self.nvlink if self.hardware.nvlink else self.pcie
        apart = self.domain[source] != self.domain[target]
        via_root = ~apart & (self.switch[source] != self.switch[target]) & (self.hardware.nvlink is None)
        routes = np.stack(
            [
                np.where(apart, self.network[source], near[source]) ^ 1,
                np.where(apart, self.network[target], near[target]),
                np.where(via_root, self.switch[source] ^ 1, NO_LINK),
                np.where(via_root, self.switch[target], NO_LINK),
            ],
            axis=-1,
        )
        routes[source == target] = NO_LINK
        return routes.astype(np.int32)

    def route(self, source: int, target: int) -> list[int]:
        return [link for link in self.routes[source, target].tolist() if link != NO_LINK]

    @cached_property
    def seconds_per_byte(self) -> np.ndarray:
        """`[from, to]` on idle links; zero from a GPU to itself."""
        return np.append(1 / self.capacity, 0.0)[self.routes].max(axis=-1)
