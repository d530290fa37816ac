"""A fleet's front end: it hands out arrivals, and moves each KV cache from prefill to decode."""

from collections import Counter, deque
from functools import partial

import numpy as np
import simpy

from moesim.engine.job import Job
from moesim.engine.metrics.progress import Progress
from moesim.engine.server import Process, Server
from moesim.errors import InputError
from moesim.policies.balancer.base import Balancer, Candidate, Request
from moesim.system.topology import Topology

_LAST_TOKENS = 256  # of a prompt, whose routing a balancer is shown


class FrontEnd:
    def __init__(self, job: Job, progress: Progress, servers: list[Server]) -> None:
        self.job, self.progress, self.requests, self.env = job, progress, progress.requests, servers[0].env
        self._closed, self._queue, self._in_flight = self.requests.arrival is None, deque[int](), 0
        self._limit = job.workload.concurrency or (1 if self._closed else len(self.requests))
        self._candidates = {server: self._candidate(server) for server in servers}
        self._prefill, self._decode = (
            [server for server in servers if server.site.pool.role in (role, "both")] for role in ("prefill", "decode")
        )
        self.balancers = {role: self._balancer() for role in {server.site.pool.role for server in servers}}
        self._settled = self.requests.under_way * (self._prefill != self._decode)
        self.opening = self._settled  # requests that began in decode, on a split fleet, and have yet to end
        self._kept_at: dict[int, tuple[Server, int]] = {}  # the server and group that hold a request's KV cache
        self._answered: set[int] = set()  # they had their first tokens from a server that has failed
        self.env.process(self._arrive())
        for server in servers:
            self.env.process(self._follow(server))
            self.env.process(self._take_back(server))

    @property
    def prefilling(self) -> int:
        """The requests that prefill servers have yet to finish."""
        return sum(len(self._candidates[server].requests) for server in self._prefill)

    def backdate(self) -> None:
        """In a settled loop, the requests that wait as the run begins had come at the pace at which they are served."""
        queued = slice(self._settled, self._limit)
        if self._settled and len(served := self.progress.first_token_at[queued]):
            self.progress.arrived_at[queued] = (np.arange(1, len(served) + 1) / len(served) - 1) * served.max()

    def _balancer(self) -> Balancer:
        balancer = self.job.choices["balancer"].make()
        balancer.profile = self.job.profile
        balancer.start()
        return balancer

    def _candidate(self, server: Server) -> Candidate:
        def cached(request: Request) -> int:
            return server.prefixes.match(request.number) if server.prefixes else 0

        def copies() -> np.ndarray:
            return np.concatenate([stage.resident_copies() for stage in server.stages])

        gpus = sum(len(stage.gpus) for stage in server.site.stages)
        return Candidate(server.site.pool.role, gpus, int(server.scheduler.places.sum()), {}, cached, copies)

    def _arrive(self) -> Process:
        arrival = self.requests.arrival
        moments, firsts = np.unique(np.zeros(len(self.requests)) if arrival is None else arrival, return_index=True)
        bounds = [*firsts.tolist(), len(self.requests)]
        for index, moment in enumerate(moments.tolist()):
            yield self.env.timeout(max(moment - self.env.now, 0.0))
            self.progress.arrived_at[bounds[index] : bounds[index + 1]] = moment
            self._queue.extend(range(bounds[index], bounds[index + 1]))
            self._hand_out()

    def _hand_out(self) -> None:
        progress = self.progress
        while self._queue and self._in_flight < self._limit:
            request, self._in_flight = self._queue.popleft(), self._in_flight + 1
            if self._closed:
                progress.arrived_at[request] = self.env.now
            self._send(request)

    def _send(self, request: int) -> None:
        prefilled = self.progress.position[request] == self.progress.decodes_from[request]
        working = [server for server in (self._decode if prefilled else self._prefill) if server.works]
        target = self._choose(request, working, prefilled)
        target.receive(request, partial(self._move_kv, request, target) if request in self._kept_at else None)

    def _take_back(self, server: Server) -> Process:
        while True:
            request = yield server.stranded.get()
            del self._candidates[server].requests[request]
            if request not in self._kept_at and not np.isnan(self.progress.first_token_at[request]):
                self._answered.add(request)
            self._send(request)

    def _follow(self, server: Server) -> Process:
        assert server.departures is not None
        while True:
            left, leaving = yield server.departures.get()
            yield leaving
            for request, group in left.items():
                del self._candidates[server].requests[request]
                if server.scheduler.hands_over:
                    self._kept_at[request] = server, group
                    self._send(request)
                else:
                    self._in_flight, self.opening = self._in_flight - 1, self.opening - (request < self._settled)
            self._hand_out()

    def _choose(self, number: int, servers: list[Server], prefilled: bool) -> Server:
        prompt, trace, stream = int(self.requests.prompt[number]), self.job.trace, self.requests.prompts

        def rows() -> np.ndarray:
            return stream.at(number, np.arange(prompt)[-_LAST_TOKENS:])

        request = Request(
            number,
            prompt,
            lambda: trace.ids[rows()] if prefilled else None,
            lambda: None if trace.token_ids is None else trace.token_ids[rows()],
        )
        balancer, candidates = self.balancers[servers[0].site.pool.role], [self._candidates[each] for each in servers]
        choice = balancer.choose(request, candidates) if len(servers) > 1 else 0
        if choice not in range(len(servers)):
            raise InputError(f"balancer `{balancer.name}` chose {choice!r}, not a number from 0 to {len(servers) - 1}.")
        candidates[choice].requests[number] = request
        return servers[choice]

    def _move_kv(self, request: int, target: Server) -> Process:
        """Its first token counts once the decode server holds its KV cache. That computes one which has been lost."""
        progress, (source, group) = self.progress, self._kept_at.pop(request)
        if source.scheduler.places[group]:
            yield self._transfer(request, source, group, target)
        source.release(request, group)
        kept = source.scheduler.places[group] > 0
        progress.position[request] *= kept
        if request not in self._answered:
            landed = kept and target.scheduler.places[progress.group[request]]
            progress.first_token_at[request] = progress.last_token_at[request] = self.env.now if landed else np.nan

    def _transfer(self, request: int, source: Server, group: int, target: Server) -> simpy.Event:
        progress, tokens = self.progress, float(self.progress.decodes_from[request])
        senders, receivers = _gpus(source, group), _gpus(target, int(progress.group[request]))
        usage = _usage(self.job.system.topology, senders, receivers, request % len(senders))
        size = sum(float(each.system.kv_bytes(tokens)) * each.system.parallel.attention for each in target.stages)
        target.counters.moved[list(usage)] += size * np.array(list(usage.values()))
        target.counters.kv_moved_bytes += size
        return target.fabric.send(usage, size)


def _gpus(server: Server, group: int) -> tuple[int, ...]:
    """Those that hold a request's KV cache."""
    width = server.site.pool.parallel.attention
    return tuple(gpu for stage in server.site.stages for gpu in stage.gpus[group * width : (group + 1) * width])


def _usage(topology: Topology, senders: tuple[int, ...], receivers: tuple[int, ...], turn: int) -> dict[int, float]:
    """What each link carries for a byte. Each receiver takes an equal part, from its own sender while they last."""
    usage = Counter[int]()
    for index, receiver in enumerate(receivers):
        usage.update(topology.route(senders[(index * len(senders) // len(receivers) + turn) % len(senders)], receiver))
    return {link: count / len(receivers) for link, count in usage.items()}
