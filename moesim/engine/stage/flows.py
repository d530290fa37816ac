"""What a stage puts on the fabric: its collectives, and the tokens that come from the stage before."""

from collections import Counter

import numpy as np

from moesim.compiled import Floats, Hook, Struct, compiled
from moesim.engine.fabric import Fabric, Flow
from moesim.engine.stage.traffic import Exchange, Traffic
from moesim.system.servers import StageSite


class Collective(Struct):
    """An exchange as one flow, which loads every link in proportion."""

    flow: Flow
    _traffic: Traffic
    _link_bytes: Floats  # [links]

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._link_bytes = traffic, np.zeros(len(traffic.crossings))
        self.flow = traffic.fabric.open(dict.fromkeys(traffic.links.tolist(), 1.0), Hook())

    @compiled
    def add(self, exchange: Exchange, layer: int, share: float) -> None:
        for link in self._traffic.links:
            self._link_bytes[link] += share * exchange.link_bytes[link, layer]

    @compiled
    def start(self, at: float, seconds: float) -> None:
        """Send what has been added. On idle links it takes `seconds`; or, if that is zero, as long as the busiest."""
        flow, fabric, wire, size = self.flow, self._traffic.fabric, 0.0, 0.0
        for link in self._traffic.links:
            if self._link_bytes[link] > wire * fabric.capacity[link]:
                wire, size = self._link_bytes[link] / fabric.capacity[link], self._link_bytes[link]
        flow.width = 0
        for link in self._traffic.links:
            if self._link_bytes[link]:
                flow.links[flow.width], flow.shares[flow.width] = link, self._link_bytes[link] / size
                flow.width, self._link_bytes[link] = flow.width + 1, 0.0
        if flow.width:
            fabric.start(flow, at + max(seconds - wire, 0.0), at + (seconds if seconds else wire))


class Inlet(Struct):
    """The way into a stage from the one before. Each GPU sends its part of the tokens to its counterpart."""

    flow: Flow
    fabric: Fabric
    latency: float
    token_bytes: float

    def __init__(self, fabric: Fabric, site: StageSite) -> None:
        pairs = zip(site.before, site.gpus, strict=False)  # the first stage has none
        usage = Counter(link for pair in pairs for link in site.whole.topology.route(*pair))
        self.flow = fabric.open({link: count / len(site.gpus) for link, count in usage.items()}, Hook())
        self.fabric, self.latency = fabric, fabric.on_idle_links(list(usage))[0]
        self.token_bytes = site.system.model.activation_bytes

    @compiled
    def send(self, tokens: int, now: float, link_bytes: np.ndarray) -> None:
        flow, size = self.flow, tokens * self.token_bytes
        self.fabric.carry(flow, size, now + self.latency)
        for index in range(flow.width):
            link_bytes[flow.links[index]] += size * flow.shares[index]
