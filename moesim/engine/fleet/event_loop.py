"""The one process that moves servers and links on, in order of time."""

from math import inf

import simpy

from moesim.compiled import Struct, compiled
from moesim.engine.fabric import INSTANT, Fabric
from moesim.engine.server import Process, Server

_AT_ONCE = 100_000  # then Python gets a turn, so that Ctrl-C is heard


class _Alarm(simpy.Event):
    """A timeout that comes after all else that is due at the same moment."""

    def __init__(self, env: simpy.Environment, at: float) -> None:
        super().__init__(env)
        self._ok, self._value = True, None
        env.schedule(self, simpy.events.EventPriority(2), max(at - env.now, 0.0))


class EventLoop(Struct):
    """It works ahead in compiled code, as far as `env.peek()`, and then waits for the time that it has used.

    There is no event for a layer or a copy. A server or a flow that needs another process `interrupt`s the fabric.
    """

    servers: list[Server]
    fabric: Fabric
    wakes: float  # when there is next something to do
    _moves_links: bool

    def __init__(self, fabric: Fabric, servers: list[Server]) -> None:
        self.fabric, self.servers, self.env = fabric, servers, fabric.env
        self._moves_links = not any(server.stage.is_real for server in servers)
        self.process = self.env.process(self._run())

    def _run(self) -> Process:
        env, fabric = self.env, self.fabric
        while True:
            while env.peek() <= env.now:
                yield _Alarm(env, env.now)
            fabric.horizon = env.peek()
            if self._work_ahead():
                yield _Alarm(env, self.wakes)
                return
            yield _Alarm(env, self.wakes) | fabric.changed if self.wakes < inf else fabric.changed

    @compiled
    def _work_ahead(self) -> bool:
        """Return whether every request has finished."""
        fabric = self.fabric
        for _ in range(_AT_ONCE):
            first, due, until, idle_since = 0, inf, inf, inf
            for index, server in enumerate(self.servers):
                if not server.progress.unfinished:
                    self.wakes = server.progress.ended_at
                    return True
                own = server.due()
                idle_since = min(idle_since, server.idle_since if self._moves_links else inf)
                first, due, until = (index, own, due) if own < due else (first, due, min(until, own))
            landing = fabric.next if self._moves_links else inf
            self.wakes = min(due, landing)
            if self.wakes > idle_since + INSTANT:  # else a router fires at that very moment, and may want the link
                for server in self.servers:
                    server.start_prefetches(idle_since)
            elif self.wakes >= fabric.horizon:
                break
            elif landing <= due + INSTANT:
                fabric.tick()
            else:
                fabric.now = max(fabric.now, due)
                self.servers[first].run_due(due, min(until, idle_since))
        return False
