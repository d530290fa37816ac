"""Telling a Poisson rate that the system cannot sustain from a queue that chance has made long."""

from math import sqrt
from typing import NoReturn

import numpy as np

from moesim.compiled import Hook, Struct, compiled
from moesim.engine.metrics.progress import Progress
from moesim.engine.server.scheduler import Scheduler
from moesim.errors import Infeasible
from moesim.units import format_seconds

_DEVIATIONS = 4.5  # chance goes further about once in 10⁴ runs, even at exactly full load


class Overload(Struct):
    rate: float  # zero if there is none to judge
    was_long: bool  # the queue, though no longer than chance could have made it
    scheduler: Scheduler
    _noise: float  # times √n: how far n requests stray from their mean work
    _now: float
    _arrived: int
    _left: int
    _refuse_queue: Hook

    def __init__(self, scheduler: Scheduler) -> None:
        arrivals, self.scheduler = scheduler.workload.arrivals, scheduler
        self.rate, self._refuse_queue = (arrivals and arrivals.rate) or 0, Hook(self._describe_queue)
        lengths = (scheduler.requests.prompt, scheduler.requests.decode)
        variation = max((each.var() / each.mean() ** 2 for each in lengths if each.any()), default=0.0)
        self._noise = _DEVIATIONS * sqrt(1 + variation)

    @compiled
    def check_queue(self, now: float, arrived: int) -> None:
        """Call it after a step, with the number that had `arrived` before it: those left are what it could not take on.

        At a rate that the system sustains, that is at worst a random walk.
        """
        scheduler = self.scheduler
        left = scheduler.waiting + scheduler.prefilling - (scheduler.arrived - arrived)
        excess = (left - len(scheduler.places)) / (self._noise * sqrt(max(arrived, 1)))
        self.was_long |= excess > 0.4
        if excess > 1:
            self._now, self._arrived, self._left = now, arrived, left
            self._refuse_queue.run()

    def check_places(self, progress: Progress) -> None:
        """A short run can end before its queue forms. By Little's law, it needs its rate × decode time of places."""
        scheduler, kv, seconds = self.scheduler, self.scheduler.kv, progress.last_token_at - progress.first_token_at
        if not (self.rate and scheduler.arrived) or scheduler.hands_over:
            return
        held = np.mean(kv.needs - kv.growth * progress.requests.decode / 2)
        fit = kv.room / held if held else np.inf
        places = min(np.minimum(scheduler.places, fit).sum(), scheduler.workload.concurrency or np.inf)
        needed = self.rate * scheduler.arrived / len(seconds) * seconds.mean()
        if needed > places * (1 + self._noise / sqrt(scheduler.arrived)):
            self._refuse(f"that takes {needed:,.0f} requests running together, and there is room for {places:,.0f}")

    def _describe_queue(self) -> NoReturn:
        self._refuse(
            f"after {format_seconds(self._now)}, {self._arrived} have arrived, {self.scheduler.finished} have finished "
            f"and {self._left} are waiting"
        )

    def _refuse(self, evidence: str) -> NoReturn:
        raise Infeasible(
            f"The system cannot sustain {self.rate:g} requests a second: {evidence}. "
            "Lower `workload.arrivals`, or add GPUs or memory."
        )
