"""The engine's own server, layer turn and policies, with a real forward pass and the real clock."""

import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from moesim.accuracy.execution.copier import CopyThread, released
from moesim.accuracy.execution.device import Device, Matrices
from moesim.engine import Fleet, Job, Outcome
from moesim.engine.stage import Stage
from moesim.policies import Fired
from moesim.system.model import Model


@dataclass(frozen=True)
class SharedWeights:
    """Stand-ins for the weights outside the routed experts, as many as the roofline counts."""

    layers: list[list[Matrices]]
    head: list[Matrices]
    forecast: list[Matrices]

    @classmethod
    def on(cls, device: Device, model: Model) -> "SharedWeights":
        body = sum(layer.bytes for layer in model.stack) * 8 / model.bits
        layers = [device.dense(body / model.layers) for _ in range(model.layers)]
        return cls(layers, device.dense(model.head_params), device.dense(4 * model.hidden * model.experts))


def execute(job: Job, device: Device, shared: SharedWeights) -> Outcome:
    """As `simulate`, for one GPU and lossless policies that fetch what they miss.

    Its latencies, total time and `t_transfer_s` are measured. Its other `t_` figures are the simulator's.
    """
    fleet = Fleet(job, stage=partial(RealStage, device, shared))
    stage = cast(RealStage, fleet.servers[0].stage)
    with stage.copies.running() if stage.copies else nullcontext(), stage.lock:
        return fleet.run()


class RealStage(Stage):
    """It holds `lock` but while it computes or waits. The engine decides every copy and eviction."""

    is_real = True

    def __init__(self, device: Device, shared: SharedWeights, *parts: Any) -> None:
        super().__init__(*parts)
        self.device, self.shared, self.lock = device, shared, threading.Condition()
        self.copies = CopyThread(self.gpus[0], device, self.lock, self.clock) if self.gpus else None
        for key in range(0 if self.gpus else device.keys):
            device.copy(key, key)
        predicts = any(policy.predicts for gpu in self.gpus for policy in gpu.policies)
        self._forecast = shared.forecast if predicts else []
        self._fired = Fired(self.plan.step), np.zeros(self.system.model.experts)  # if every expert is resident
        self._origin: float | None = None  # of the clock, which starts with the first step
        self._has_stepped = False

    def clock(self) -> float:
        """Seconds since time zero. It never stops, so the host's own work counts."""
        assert self._origin is not None
        return time.perf_counter() - self._origin

    def advance(self) -> int:
        """Run the whole step at once. It ends only when SimPy has caught up, so the next one sees what has arrived."""
        self._has_stepped = not self._has_stepped
        if self._has_stepped:
            self._forward()
            self._due, self.turns.done = self.now, 0.0
        self.has_run = not self._has_stepped
        return self.has_run

    def _forward(self) -> None:
        step = self.plan.step
        if self._origin is None:
            self._origin = time.perf_counter() - self.now
        self.lock.wait_for(lambda: False, self.now - self.clock())  # for a request to arrive
        self.plan.make()
        self._run(self.shared.head, step.members)
        for layer, matrices in enumerate(self.shared.layers):
            self._run(matrices + self._forecast, step.tokens)
            if self.copies:
                self._take_turn(layer, self.copies)
            else:
                self._run_resident(layer, *self._fired)
        self.plan.add_to_counters()
        self.now = self.clock()

    def _take_turn(self, layer: int, copies: CopyThread) -> None:
        transfer, self.now, self.layer = self.counters.transfer, self.clock(), layer
        self._fire.run()
        for slot, tokens, waited in copies.experts():
            transfer += waited
            self._run([self.device.experts[slot]], tokens)
        self.counters.transfer = transfer  # in place of the turn's own, which rests on predicted compute

    def _run_resident(self, layer: int, fired: Fired, seconds: np.ndarray) -> None:
        self.plan.hand_out(layer, 0, fired, seconds)
        for key, tokens in zip(fired.keys, fired.tokens, strict=True):
            self._run([self.device.experts[key]], tokens)

    def _run(self, products: list[Matrices], tokens: int) -> None:
        with released(self.lock):
            for matrices in products:
                self.device.run(matrices, tokens)
