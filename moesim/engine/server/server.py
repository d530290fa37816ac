"""A server: admit, batch, step, emit."""

from collections.abc import Callable, Generator
from functools import partial
from math import inf
from typing import Any

import numpy as np
import simpy

from moesim.compiled import Floats, Hook, Ints, Struct, compiled
from moesim.engine.fabric import INSTANT
from moesim.engine.metrics.progress import Progress
from moesim.engine.server.batcher import Batcher
from moesim.engine.server.clairvoyance import rehearse
from moesim.engine.server.overload import Overload
from moesim.engine.server.prefix_cache import PrefixCache
from moesim.engine.server.scheduler import Scheduler
from moesim.engine.stage import Stage
from moesim.policies import Batching
from moesim.policies.step import Step
from moesim.system.servers import Site

Process = Generator[simpy.Event, Any, None]
_RECENT_TOKENS = 65_536  # a rebalance looks back no further
_NEVER = 2**62
_BEGIN = -1  # in place of a stage's number: the scheduler has its turn


class Server(Struct):
    """The event loop runs its steps. Other processes use `receive`, `departures`, `between_steps` and `hold`."""

    scheduler: Scheduler
    stages: list[Stage]
    progress: Progress
    overload: Overload
    steps: int  # that have ended
    idle_since: float  # one of its copy engines has had a prefetch to start since then; or infinity
    _begins: float  # when it next tries to begin a step
    _due_stage: int  # or _BEGIN
    _until: float  # when another of its stages is due
    _under_way: int  # steps
    _pause_at: int  # a process waits for a pause after that many steps
    _paused: bool
    _arrivals: Floats  # [requests], if all are its own and come by the clock
    _seen: int  # requests that had arrived when the last step began
    _foreseen: bool  # the last rehearsal still holds
    _hold_back: Hook
    _rehearse: Hook
    _on_pause: Hook
    _on_leaving: Hook
    _recent: Ints  # a ring of the trace's rows
    _recent_tokens: int

    def __init__(
        self,
        site: Site,
        scheduler: Scheduler,
        stages: list[Stage],
        progress: Progress,
        batching: Batching,
        prefixes: PrefixCache | None,
        alone: bool,
    ) -> None:
        """A server that is `alone` takes all requests as they come. Others `receive` theirs."""
        self.site, self.scheduler, self.stages = site, scheduler, stages
        self.progress, self.prefixes = progress, prefixes
        self.stage = stage = stages[0]  # most servers have no other
        self.env, self.fabric, self.counters = stage.fabric.env, stage.fabric, stage.counters
        self.overload, self._pause_at = Overload(scheduler), _NEVER
        self.departures = None if alone else simpy.Store(self.env)  # requests with their groups, and when they left
        self.stranded = simpy.Store(self.env)  # requests that it can no longer serve
        if alone and progress.requests.arrival is not None:
            self._arrivals = progress.requests.arrival
        self._hold_back = Hook(Batcher(batching, scheduler, stage).decide if batching.holds_back else None)
        foresees = len(stage.future.next_use)
        self._rehearse = Hook(partial(rehearse, stage.future, scheduler, stage.plan.step) if foresees else None)
        self._on_pause, self._on_leaving = (
            Hook(self._pause),
            Hook(self._report_departures if prefixes or not alone else None),
        )
        scheduler.fetch = Hook(self._fetch if prefixes or site.pool.role == "decode" else None)
        scheduler.forget = prefixes.leave if prefixes else None
        self._recent = np.zeros(_RECENT_TOKENS if stage.system.rebalance else 0)
        self._waiters: dict[simpy.Event, int] = {}
        self._holds: list[simpy.Event] = []
        self._incoming: dict[int, Callable[[], Process]] = {}

    @compiled
    def due(self) -> float:
        """When it next has something to do."""
        due, self._until, self.idle_since = inf if self._paused or self.stages[0].busy else self._begins, inf, inf
        self._due_stage = _BEGIN
        for index, stage in enumerate(self.stages):
            own, self.idle_since = stage.due(), min(self.idle_since, stage.turns.idle_since)
            if own <= due and own < inf:
                self._due_stage, self._until, due = index, due, own
            else:
                self._until = min(self._until, own)
        return due

    @compiled
    def run_due(self, now: float, until: float) -> None:
        """Do what `due` found, and what follows from it before another server or stage is due."""
        if self._due_stage == _BEGIN:
            self._begin_step(now)
            return
        stage = self.stages[self._due_stage]
        stage.now, stage.until = now, min(until, self._until)
        if stage.go.run():
            self._pass_on(stage.now)

    @compiled
    def _begin_step(self, now: float) -> None:
        scheduler, stage, self._begins = self.scheduler, self.stages[0], inf
        stage.idle_until(now)
        if self.steps >= self._pause_at:
            self._paused = self._under_way == 0
            if self._paused:
                self._on_pause.run()
            return
        self._admit(now)
        if self._hold_back.given:
            self._hold_back.run()
        scheduler.batch(stage.plan.step)
        if stage.plan.step.tokens:
            self.progress.begin(stage.plan.step, now)
            stage.busy, self._under_way = True, self._under_way + 1
        elif scheduler.arrived < len(self._arrivals):
            self._begins = self._arrivals[scheduler.arrived]

    @compiled
    def _admit(self, now: float) -> None:
        scheduler, arrived_at = self.scheduler, self.progress.arrived_at
        while scheduler.arrived < len(self._arrivals) and self._arrivals[scheduler.arrived] <= now + INSTANT:
            arrived_at[scheduler.arrived] = self._arrivals[scheduler.arrived]
            scheduler.queue(scheduler.arrived)
        if self.overload.rate:
            self.overload.check_queue(now, self._seen)
        scheduler.admit()
        if scheduler.closed:
            arrived_at[self._seen : scheduler.arrived] = now
        if self._rehearse.given and not (self._foreseen and (scheduler.closed or self._seen == scheduler.arrived)):
            self._rehearse.run()
        self._seen, self._foreseen = scheduler.arrived, True

    @compiled
    def _pass_on(self, now: float) -> None:
        """A stage has run its layers. Each step that is waiting goes on to the next stage, if that is free."""
        last = len(self.stages) - 1
        for index in range(last, -1, -1):
            stage = self.stages[index]
            if stage.has_run and (index == last or not self.stages[index + 1].busy):
                stage.idle_until(now)
                stage.busy = stage.has_run = False
                if index == last:
                    self._end_step(stage.plan.step, now)
                else:
                    self.stages[index + 1].take_over(stage.plan.step, now)
        self._begins = now

    @compiled
    def _end_step(self, step: Step, now: float) -> None:
        self.scheduler.advance(step)
        accesses = misses = 0
        for stage in self.stages:
            counters = stage.counters
            accesses += counters.accesses - counters.attributed_accesses
            misses += counters.misses - counters.attributed_misses
            counters.attributed_accesses, counters.attributed_misses = counters.accesses, counters.misses
        self.progress.emit(step, now, accesses, misses)
        self._count_leavers(now)
        for row in step.rows[: step.tokens if len(self._recent) else 0]:
            self._recent[self._recent_tokens % len(self._recent)] = row
            self._recent_tokens += 1
        self.steps, self._under_way = self.steps + 1, self._under_way - 1

    @compiled
    def _count_leavers(self, now: float) -> None:
        if self.scheduler.left and not self.scheduler.hands_over:
            self.progress.unfinished, self.progress.ended_at = self.progress.unfinished - self.scheduler.left, now
        if self.scheduler.left and self._on_leaving.given:
            self._on_leaving.run()

    @compiled
    def start_prefetches(self, since: float) -> None:
        for stage in self.stages:
            if stage.turns.idle_since <= since:
                stage.prefetch.run()

    def receive(self, request: int, bring_kv: Callable[[], Process] | None = None) -> None:
        """Queue a request. Once it has a place, `bring_kv` runs before it can."""
        if bring_kv:
            self._incoming[request] = bring_kv
        self.scheduler.queue(request)
        self._wake()

    def release(self, request: int, group: int) -> None:
        """Another server has taken over a request's KV cache."""
        self.scheduler.kv.release(request, group)
        if self.prefixes:
            self.prefixes.leave(request)
        self._wake()

    def between_steps(self, steps: int = 0) -> simpy.Event:
        """An event for when no step is under way, and at least `steps` have ended. The next waits for its callbacks."""
        self._waiters[event := self.env.event()] = steps
        self._pause_at = min(self._pause_at, steps)
        self._wake(changed=False)
        return event

    def hold(self, loaded: simpy.Event) -> None:
        """Start no step until some weights have `loaded`. Call it between steps."""
        self._holds.append(loaded)

    @property
    def works(self) -> bool:
        return bool(self.stage.alive.any())

    def close(self) -> None:
        """It has failed whole. Call it between steps."""
        for stage in self.stages:
            stage.alive[:] = False
        for group in range(len(self.scheduler.places)):
            self.scheduler.lose(group)
        self._strand()

    def _strand(self) -> None:
        for request in self.scheduler.empty_queue():
            self.stranded.put(request)

    def rehearse_again(self) -> None:
        """Requests have been restarted, so the steps that the bounds foresaw will not come."""
        self._foreseen = False

    def recent_rows(self) -> np.ndarray:
        """The trace's rows of the steps since this was last called, or of the latest of them."""
        count, self._recent_tokens = self._recent_tokens, 0
        return self._recent.take(np.arange(max(count - len(self._recent), 0), count), mode="wrap")

    def _wake(self, changed: bool = True) -> None:
        self._begins = min(self._begins, max(self.env.now, self.stage.now))
        self._foreseen &= not changed
        self.fabric.wake()

    def _fetch(self) -> bool:
        request = self.scheduler.request
        bring_kv = self._incoming.pop(request, None) or (self.prefixes and self.prefixes.admit(request))
        self._foreseen = False
        if bring_kv:
            self.env.process(self._start_with_kv(request, self.fabric.interrupt(self.stage.now), bring_kv))
        return bool(bring_kv)

    def _start_with_kv(self, request: int, admitted: simpy.Event, bring_kv: Callable[[], Process]) -> Process:
        yield admitted
        yield from bring_kv()
        scheduler = self.scheduler
        scheduler.left = 0
        scheduler.start(request)
        if not (scheduler.left or scheduler.places[scheduler.group[request]]):  # its GPU has failed meanwhile
            scheduler.restart(np.array([request]))
        if not self.works:
            self._strand()
        self._count_leavers(self.env.now)
        self._wake()

    def _report_departures(self) -> None:
        scheduler = self.scheduler
        requests = scheduler.leavers[: scheduler.left].tolist()
        for request in requests if self.prefixes and not scheduler.hands_over else ():
            self.prefixes.leave(request)  # type: ignore[union-attr]
        if self.departures is not None:
            left = dict(zip(requests, scheduler.group[requests].tolist(), strict=True))
            self.departures.put((left, self.fabric.interrupt(max(self.stages[-1].now, self.env.now))))

    def _pause(self) -> None:
        self.env.process(self._serve_waiters(self.fabric.interrupt(self.stage.now)))

    def _serve_waiters(self, paused: simpy.Event) -> Process:
        yield paused
        while due := [event for event, steps in self._waiters.items() if steps <= self.steps]:
            for event in due:
                del self._waiters[event]
                event.succeed()
            yield self.env.timeout(0)
            while self._holds:
                yield self._holds.pop()
                self.counters.transfer += max(self.env.now - self.stage.now, 0.0)
                self.stage.now = max(self.stage.now, self.env.now)
                yield self.env.timeout(0)
        self._pause_at, self._paused, self._begins = min(self._waiters.values(), default=_NEVER), False, inf
        self._wake(changed=False)
