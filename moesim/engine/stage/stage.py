"""The forward pass. All GPUs go through each layer together: shared work, route, dispatch, experts, combine."""

from math import inf

import numpy as np

from moesim.compiled import Hook, Struct, compiled
from moesim.engine.fabric import INSTANT, Fabric
from moesim.engine.gpu import Gpu, Turns
from moesim.engine.metrics import timeline as spans
from moesim.engine.metrics.counters import Counters
from moesim.engine.metrics.timeline import Timeline
from moesim.engine.stage.flows import Collective, Inlet
from moesim.engine.stage.replica_choice import ReplicaChoice
from moesim.engine.stage.rerouting import NOT_YET, Rerouter
from moesim.engine.stage.step_plan import StepPlan
from moesim.engine.stage.traffic import Exchange
from moesim.policies import Placer
from moesim.policies.placement.base import Placement
from moesim.policies.step import Step
from moesim.policies.view import Future
from moesim.system.cost_table import DISPATCH, ONCE, ROUTER
from moesim.system.ledger import Ledger

# What a stage does next, once all that it waits for is over.
_SHARED_WORK, _ROUTE, _RUN_EXPERTS, _EXPERTS_DONE, _COMBINE = range(5)


class Stage(Struct):
    """Some layers on some GPUs. It goes on for as long as nothing else is due, and can be resumed from any point."""

    is_real = False  # True in the real executor's subclass, which makes its own copies on the real clock
    now: float
    until: float  # another stage is due then
    busy: bool  # it has a step
    has_run: bool  # and is done with it, but the next stage is not free
    go: Hook  # `advance`
    prefetch: Hook  # `_start_prefetches`
    turns: Turns
    layer: int
    routed: float  # when the layer's router fires
    plan: StepPlan
    gpus: list[Gpu]  # none, if every expert is resident
    fabric: Fabric
    future: Future
    counters: Counters
    timeline: Timeline
    _make_plan: Hook
    _reroute: Hook
    _choose_replicas: Hook
    _count: Hook
    _fire: Hook
    _receive: Hook
    _inlet: Inlet
    _came: float  # when the stage before handed over the step
    _record: Hook
    _phase: int
    _planned: bool  # the step has its plan
    _due: float  # when the next phase begins, unless it waits for a flow
    _started: float  # when the layer did
    _dispatched: float  # when its tokens reached their experts
    _ran: float  # when those had all run
    _has_links: bool
    _hides: bool  # the layer puts on the links what overlap hides, too
    _exposed: Collective
    _hidden: Collective

    def __init__(
        self,
        placer: Placer,
        ledger: Ledger,
        plan: StepPlan,
        gpus: list[Gpu],
        rerouter: Rerouter | None,
        future: Future,
        timeline: Timeline,
    ) -> None:
        self.placer, self.ledger, self.plan, self.gpus, self.rerouter = placer, ledger, plan, gpus, rerouter
        self.system, self.site, traffic = plan.system, placer.cluster.site, plan.counter.traffic
        self.fabric, self.counters, self.future, self.timeline = traffic.fabric, plan.counters, future, timeline
        self.turns, self._has_links = gpus[0].turns if gpus else Turns(), self.system.gpus > 1
        self._inlet = Inlet(self.fabric, self.site)
        self._exposed, self._hidden = Collective(traffic), Collective(traffic)
        self.first_placement, self.alive = plan.placement, np.ones(self.system.gpus, bool)
        self.go, self._make_plan, self._count = Hook(self.advance), Hook(plan.make), Hook(plan.add_to_counters)
        self._receive = Hook(self._copy_step if self.site.before else None, Step)
        self._reroute = Hook(rerouter.settle if rerouter else None)
        self._choose_replicas = Hook(ReplicaChoice(plan, gpus).settle if plan.follows_caches else None)
        self._fire = Hook(self._take_turns if gpus else None)
        self.prefetch = Hook(self._start_prefetches if gpus else None)
        self._record = Hook(self._record_layer if timeline.room else None)

    @compiled
    def advance(self) -> int:
        """Go on with a step from `now`. Return 1 if it has run all its layers."""
        fabric = self.fabric
        while True:
            if self._phase == _SHARED_WORK:
                if not self._next_layer():
                    return 1
                self._do_shared_work()
            elif self._phase == _ROUTE:
                if not self._route():
                    return 0
                self._exchange(self.plan.whole.dispatch, _RUN_EXPERTS)
            elif self._phase == _RUN_EXPERTS:
                self._run_experts()
            elif self._phase == _EXPERTS_DONE:  # on the slowest GPU
                self._ran, self._phase = self.now, _COMBINE
            else:
                self._exchange(self.plan.whole.combine, _SHARED_WORK)
            due = self.due()
            if due >= min(self.until, fabric.horizon, fabric.next - INSTANT, self.turns.idle_since):
                return 0
            self.now, fabric.now = due, max(fabric.now, due)

    @compiled
    def due(self) -> float:
        """When its next phase is; or infinity, while that waits for a flow or a step."""
        turns, exposed, hidden, inlet = self.turns, self._exposed.flow, self._hidden.flow, self._inlet.flow
        if not self.busy or self.has_run or turns.left or exposed.under_way or inlet.under_way:
            return inf
        due = max(self._due, turns.done, exposed.ends, inlet.ends)
        if self._hides and self._phase in (_ROUTE, _COMBINE):
            return inf if hidden.under_way else max(due, hidden.ends)
        return due

    @compiled
    def _do_shared_work(self) -> None:
        """Attention, shared experts and the router's own product. They take the time that was planned."""
        lead = self.plan.lead[self.layer]
        self._started, self._due, self.routed = self.now, self.now + lead, self.now + lead
        self._phase = _ROUTE if self._has_links or self._reroute.given else _RUN_EXPERTS
        self._hides = self.plan.halved and (len(self.gpus) > 0 or self.fabric.busy > 0)
        if self._hides:
            self._send_hidden(lead)

    @compiled
    def _route(self) -> bool:
        """The router has fired, and policies may change the plan. Return False if a live router has yet to answer."""
        self.plan.layer, self.plan.routed = self.layer, self.routed
        if self._reroute.given and self._reroute.run() == NOT_YET:
            self.fabric.horizon = self.now
            return False
        if self._choose_replicas.given:
            self._choose_replicas.run()
        return True

    @compiled
    def _exchange(self, exchange: Exchange, next_phase: int) -> None:
        """A collective is one flow that loads every link in proportion. Alone on the links, it need not be one."""
        seconds, fabric = exchange.exposed[self.layer], self.fabric
        self._due, self._phase = self.now + seconds, next_phase
        if seconds and (fabric.busy or self._due >= min(self.until, fabric.horizon) or self.turns.idle_since < inf):
            self._exposed.add(exchange, self.layer, seconds / exchange.idle[self.layer])
            self._exposed.start(self.now, seconds)

    @compiled
    def _run_experts(self) -> None:
        self._dispatched, self._phase = self.now, _EXPERTS_DONE if self._has_links else _SHARED_WORK
        if self._hides:
            self._send_hidden(self.plan.experts[self.layer])
        if self._fire.given:
            self._fire.run()
        else:
            self._due = self.now + self.plan.experts[self.layer]

    @compiled
    def _take_turns(self) -> None:
        self.turns.began, self.turns.left, self.turns.seconds = self.now, len(self.gpus), 0.0
        if len(self.future.next_use):
            self.future.fire()
        for gpu in self.gpus:
            self.plan.hand_out(self.layer, gpu.number, gpu.fired, gpu.seconds)
            gpu.take_turn.run()

    @compiled
    def _next_layer(self) -> bool:
        """Plan a new step, or end the layer that has run. Return whether the step has a layer left."""
        if not self._planned:
            self._plan_step()
            return True
        self._end_layer()
        if self.layer == len(self.plan.lead):
            self._count.run()
            self._planned, self.has_run = False, True
        return self._planned

    @compiled
    def _plan_step(self) -> None:
        self._make_plan.run()
        self.counters.comm += self.now - self._came if self._receive.given else 0.0
        self._planned, self.layer, self.plan.began = True, 0, self.now
        if not (self._fire.given or self._reroute.given or self.timeline.room or self.fabric.busy):
            self._pass_planned_layers(min(self.until, self.fabric.horizon))

    @compiled
    def _pass_planned_layers(self, until: float) -> None:
        """Nothing can hold up those that end before anything else is due, so they take what was planned."""
        plan, whole = self.plan, self.plan.whole
        while self.layer + 1 < len(plan.lead):
            routed = self.now + plan.lead[self.layer]  # in the phases' order, so that no bit depends on where it stops
            dispatched = routed + whole.dispatch.exposed[self.layer]
            ran = dispatched + plan.experts[self.layer]
            end = ran + whole.combine.exposed[self.layer]
            if end >= until:
                break
            self.now, self.layer = end, self.layer + 1
            self.counters.comm += dispatched - routed + end - ran

    @compiled
    def _end_layer(self) -> None:
        counters = self.counters
        if self._has_links:
            counters.comm += self._dispatched - self.routed + self.now - self._ran
            if len(self.gpus):
                counters.sync += self._ran - self._dispatched - self.turns.seconds * counters.each_gpu
        if self.timeline.room:
            self._record.run()
        self.layer += 1

    @compiled
    def _send_hidden(self, window: float) -> None:
        """What overlap hides still takes its links' bandwidth. Send the part of it behind `window` of the compute."""
        plan, layer = self.plan, self.layer
        for exchange in (plan.whole.dispatch, plan.whole.combine):
            if window and exchange.exposed[layer] < exchange.idle[layer]:
                hidden = 1 - exchange.exposed[layer] / exchange.idle[layer]
                self._hidden.add(exchange, layer, hidden * window / (plan.lead[layer] + plan.experts[layer]))
        self._hidden.start(self.now, 0.0)

    @compiled
    def _start_prefetches(self) -> None:
        self.turns.idle_since = inf
        for gpu in self.gpus:
            if gpu.copier.can_prefetch():
                gpu.copier.prefetch_next()

    @compiled
    def _record_layer(self) -> None:
        whole, timing, timeline, layer = self.plan.whole, self.plan.timing, self.timeline, self.layer
        for gpu in range(len(timing.slowdown)):
            shared = self._started + whole.parts[timing.part_of[layer], gpu] + whole.parts[ONCE, gpu] * (layer == 0)
            routed = shared + whole.parts[ROUTER, gpu] + whole.parts[DISPATCH, gpu]
            timeline.add(gpu, spans.SHARED, layer, self._started, shared)
            timeline.add(gpu, spans.ROUTER, 0, shared, routed)
            if timing.offload[layer, gpu]:
                timeline.add(gpu, spans.OFFLOAD, 0, routed, self._started + whole.lead[layer, gpu])
            timeline.add(gpu, spans.DISPATCH, 0, self.routed, self._dispatched)
            if not len(self.gpus):
                timeline.add(gpu, spans.EXPERTS, 0, self._dispatched, self._dispatched + whole.experts[layer, gpu])
            if self._has_links:
                timeline.add(gpu, spans.COMBINE, 0, self._ran, self.now)

    @compiled
    def idle_until(self, now: float) -> None:
        """It has had nothing to run until then."""
        self.counters.idle += max(now - self.now, 0.0)
        self.now = self._due = max(now, self.now)

    @compiled
    def take_over(self, step: Step, now: float) -> None:
        self.idle_until(now)
        self._receive.call(step)

    @compiled
    def _copy_step(self, step: Step) -> None:
        self.plan.step.copy_of(step)
        self._inlet.send(step.tokens, self.now, self.counters.exchanged)
        self.busy, self._came = True, self.now

    def move_to(self, placement: Placement) -> None:
        self.plan.move_to(placement)
        for gpu in self.gpus:
            owners = self.plan.counter.replica.owners(placement)
            gpu.world.placed[:] = owners.placed(gpu.number // self.system.parallel.experts)

    def slow(self, gpu: int, speed: float) -> None:
        """Leave a GPU that share of its healthy speed."""
        slowdown = self.placer.cluster.slowdown
        slowdown[gpu] = 1 / speed
        self.plan.timing.slowdown[:] = slowdown * self.alive

    def lose(self, failed: np.ndarray) -> None:
        """Take the GPUs that have `failed` `[gpus]` out of the run."""
        self.alive &= ~failed
        self.plan.timing.slowdown[failed] = 0
        self.plan.counter.traffic.avoid(~self.alive)
        self.counters.each_gpu = 1 / self.alive.sum()

    def resident_copies(self) -> np.ndarray:
        """`[layers, experts]`: those that are in its GPUs' memory."""
        if not self.gpus:
            return self.plan.placement.copies[:, :-1]
        held = sum((gpu.world.held > 0).astype(int) for gpu in self.gpus[:: self.system.parallel.experts])
        return np.reshape(held, (self.system.model.layers, -1))
