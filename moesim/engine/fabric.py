"""Links as a fluid: every flow that crosses a link gets a max-min fair share of it."""

from collections.abc import Mapping
from functools import partial
from math import inf

import numpy as np
import simpy

from moesim.compiled import Floats, Hook, Ints, Struct, compiled
from moesim.errors import InputError

INSTANT = 1e-12  # times this close are one moment that rounding has split
_ROUNDING = 1e-9  # rates this close are the same


class Flow(Struct):
    """Bytes on their way over some links. Its owner uses it again for its next transfer.

    `lands`, if given, is called with it as its last byte lands.
    """

    width: int
    links: Ints  # [width]
    shares: Floats  # [width] what each link carries for a byte of the flow; 1 along a route
    lands: Hook
    under_way: bool
    begins: float  # before this it waits out its latency
    ends: float  # at its present rate
    rate: float
    alone: float  # its rate on idle links
    place: int  # in the fabric's list
    rising: bool

    def __init__(self, usage: Mapping[int, float], lands: Hook) -> None:
        self.width, self.lands = len(usage), lands
        self.links, self.shares = np.array(list(usage)), np.array(list(usage.values()))


class Fabric(Struct):
    """The event loop moves it on. A flow that nothing slows ends exactly when its sender said."""

    capacity: Floats  # [links] bytes a second
    latency: Floats  # [links]
    horizon: float  # another process is due then, so nothing may go that far
    now: float  # of the last change
    next: float  # when a flow next begins or lands
    busy: int  # flows under way
    flows: list[Flow]
    _wanted: Floats  # [links] by the flows under way, were each alone
    _users: Ints  # [links]
    _crowded: int  # links of which more is wanted than they have
    _slowed: bool  # some flow may be under its rate `alone`
    _refill: Hook  # `_fill`, which is then compiled once, and not into each function that starts a flow
    _spare: Floats
    _demand: Floats

    def __init__(self, env: simpy.Environment, capacity: np.ndarray, latency: np.ndarray) -> None:
        self.env, self.capacity, self.latency, self._healthy = env, capacity.astype(float), latency, capacity
        self._wanted, self._spare, self._demand = np.zeros((3, len(capacity)))
        self._users, self.horizon, self.next, self.flows = np.zeros(len(capacity)), inf, inf, []
        self.changed = env.event()  # fires when another process has given the event loop something to do
        self._refill = Hook(self._fill)
        self._owned: list[Flow] = []
        self._awaited: set[Flow] = set()

    def open(self, usage: Mapping[int, float], lands: Hook) -> Flow:
        """A flow for compiled code to `start` again and again."""
        self._owned.append(flow := Flow(usage, lands))
        self._make_room()
        return flow

    def on_idle_links(self, route: list[int]) -> tuple[float, float]:
        """A route's latency and bandwidth."""
        return float(self.latency[route].max(initial=0.0)), float(self.capacity[route].min(initial=inf))

    def send(self, links: Mapping[int, float] | list[int], size: float, at: float | None = None) -> simpy.Event:
        """Put `size` bytes on a route at time `at`, by default after its latency. The event fires as the last lands.

        In place of a route, `links` may give what each link carries for a byte.
        """
        usage = links if isinstance(links, Mapping) else dict.fromkeys(links, 1.0)
        if not (usage and 0 <= min(usage) <= max(usage) < len(self.capacity) and min(usage.values()) > 0):
            raise InputError(f"A transfer needs links from 0 to {len(self.capacity) - 1}, and {links} is not that.")
        if not 0 <= size < inf:
            raise InputError(f"A transfer cannot have {size} bytes.")
        landed, now = self.env.event(), self.env.now
        flow = Flow(usage, Hook())
        flow.lands = Hook(partial(self._announce, flow, landed))
        self._awaited.add(flow)
        self._make_room()
        self.settle(now)
        self.carry(flow, float(size), now + self.latency[flow.links].max() if at is None else float(max(at, now)))
        self.wake()
        return landed

    def slow(self, link: int, speed: float) -> None:
        """Leave both directions of a link that share of their healthy capacity."""
        self.settle(self.env.now)
        self.capacity[[link, link ^ 1]] = self._healthy[[link, link ^ 1]] * speed
        self._recount()
        self.wake()

    def interrupt(self, at: float) -> simpy.Event:
        """An event at a time that the event loop has reached ahead of SimPy. It stops there until that has fired."""
        self.horizon = min(self.horizon, at)
        return self.env.timeout(max(at - self.env.now, 0.0), at)

    def wake(self) -> None:
        """Have the event loop look again at what is due."""
        if self.changed.callbacks:
            changed, self.changed = self.changed, self.env.event()
            changed.succeed()

    def _announce(self, flow: Flow, landed: simpy.Event) -> None:
        self._awaited.remove(flow)
        self.interrupt(flow.ends).callbacks.append(landed.trigger)

    def _make_room(self) -> None:
        if len(self._owned) + len(self._awaited) > len(self.flows):
            known = [*self._owned, *self._awaited]
            under_way = sorted((flow for flow in known if flow.under_way), key=lambda flow: flow.place)
            self.flows = under_way + known * 2  # only the first `busy` count

    @compiled
    def rate_alone(self, flow: Flow) -> float:
        rate = inf
        for index in range(flow.width):
            rate = min(rate, self.capacity[flow.links[index]] / flow.shares[index])
        return rate

    @compiled
    def carry(self, flow: Flow, size: float, begins: float) -> None:
        """Start a flow of `size` bytes."""
        self.start(flow, begins, begins + size / self.rate_alone(flow))

    @compiled
    def start(self, flow: Flow, begins: float, ends: float) -> None:
        """Put a flow on its links from `begins`. On idle links it would land at `ends`."""
        flow.begins, flow.ends, flow.under_way, flow.place = begins, ends, True, self.busy
        flow.rate = flow.alone = self.rate_alone(flow)
        self.flows[self.busy] = flow
        self.busy += 1
        self._want(flow, 1)
        self._share()

    @compiled
    def stop(self, flow: Flow) -> None:
        """Take a flow off its links, and tell its owner."""
        self.busy -= 1
        last = self.flows[flow.place] = self.flows[self.busy]
        last.place, flow.under_way = flow.place, False
        self._want(flow, -1)
        self._share()
        if flow.lands.given:
            flow.lands.call(flow)

    @compiled
    def tick(self) -> None:
        """Go on to `next`."""
        self.now = max(self.now, self.next)
        for flow in self.flows[: self.busy]:
            if flow.ends <= self.next:
                self.stop(flow)
                return
        self._share()

    @compiled
    def settle(self, now: float) -> None:
        while self.next <= now:
            self.tick()
        self.now = max(self.now, now)

    @compiled
    def _want(self, flow: Flow, sign: int) -> None:
        for index in range(flow.width):
            link = flow.links[index]
            full, before = self.capacity[link] * (1 + _ROUNDING), self._wanted[link]
            self._users[link] += sign
            self._wanted[link] = before + sign * flow.alone * flow.shares[index] if self._users[link] else 0.0
            self._crowded += (self._wanted[link] > full) - (before > full)

    @compiled
    def _recount(self) -> None:
        self._wanted[:], self._users[:], self._crowded, self._slowed = 0, 0, 0, True
        for flow in self.flows[: self.busy]:
            flow.alone = self.rate_alone(flow)
            self._want(flow, 1)
        self._share()

    @compiled
    def _share(self) -> None:
        """Bring the rates up to date, and find `next`. While no link is crowded, a flow's start changes nothing."""
        if self._crowded or self._slowed:
            self._refill.run()
            self._slowed = self._crowded > 0
        self.next = inf
        for flow in self.flows[: self.busy]:
            self.next = min(self.next, flow.begins if self._crowded and flow.begins > self.now else flow.ends)

    @compiled
    def _fill(self) -> None:
        """Progressive filling: all rates rise together, and each stops as one of its links fills."""
        flows, spare, demand, rising = self.flows[: self.busy], self._spare, self._demand, 0
        for flow in flows:
            for link in flow.links[: flow.width]:
                spare[link], demand[link] = self.capacity[link], 0.0
        for flow in flows:
            flow.rising = flow.begins <= self.now
            rising += flow.rising
            for index in range(flow.width if flow.rising else 0):
                demand[flow.links[index]] += flow.shares[index]
            if not flow.rising:
                self._set_rate(flow, flow.alone)
        while rising:
            level = inf
            for flow in flows:
                level = min(level, self._ceiling(flow)) if flow.rising else level
            for flow in flows:
                if flow.rising and self._ceiling(flow) <= level * (1 + _ROUNDING):
                    flow.rising, rising = False, rising - 1
                    self._set_rate(flow, level)
                    for index in range(flow.width):
                        spare[flow.links[index]] -= level * flow.shares[index]
                        demand[flow.links[index]] -= flow.shares[index]

    @compiled
    def _ceiling(self, flow: Flow) -> float:
        rate = inf
        for link in flow.links[: flow.width]:
            rate = min(rate, self._spare[link] / self._demand[link])
        return rate

    @compiled
    def _set_rate(self, flow: Flow, rate: float) -> None:
        if abs(rate - flow.rate) > _ROUNDING * rate:
            since = max(self.now, flow.begins)
            flow.ends, flow.rate = since + max(flow.ends - since, 0.0) * flow.rate / rate, rate
