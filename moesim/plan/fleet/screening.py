"""What one server can do: with prompts alone, with decode alone, or with both."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, inf
from typing import Any

import numpy as np

from moesim.plan.fleet.bench import Bench, Figures, prompt_work
from moesim.plan.fleet.layouts import Layout, Role, one_server, refinements
from moesim.scenario.inputs import Inputs

MOST_DRAFTS = 3
_LEAST_GAIN = 1.01  # a refinement that gains less is not worth its trouble
_PREFILL_PLACES = 256
_BUSIEST = 0.95  # the share of a prefill server's time that may be used
_PAST_THE_LIMIT = 2.0  # times the limit on TPOT: a curve goes no further
_USUAL_STEP = 0.04  # seconds
_REPLICAS_WORK = 2e7  # a prefill server with replicas is not tried if filling it once would take more
_QUEUE_WORK, _QUEUE_TOKENS = 1e7, 2e6
_MIXED_WORK, _MIXED_ARRIVALS = 4e6, 48


@dataclass(frozen=True)
class Prefill:
    """A server's prompts a second: at most, and from Poisson arrivals within the limit on TTFT."""

    layout: Layout
    places: int
    capacity: float
    rate: float
    ttft: float  # the mean, at that rate
    ttft_p99: float


@dataclass(frozen=True)
class Curve:
    """A server that decodes, by the requests that it has in flight."""

    layout: Layout
    role: Role
    room: int  # for requests, in each attention group
    points: dict[int, Figures]


@dataclass(frozen=True)
class Screen:
    bench: Bench
    inputs: Inputs

    def prefill(self, layout: Layout) -> Prefill | None:
        """Its capacity, and a prompt's time on an idle server."""
        if not (capacity := self._capacity(layout)):
            return None
        places = min(self.bench.room(layout, "prefill"), _PREFILL_PLACES)
        lone = self._prompts(layout, 1, requests=2).ttft
        return Prefill(layout, places, capacity, 0.0, lone, lone)

    def refined_prefill(self, plain: Prefill) -> list[Prefill]:
        """Larger steps may cost more in TTFT than they gain, so it is also tried with its own."""
        best = self._refine(plain.layout, "prefill", self._capacity)
        found = map(self.prefill, dict.fromkeys([best, replace(best, chunk=min(best.chunk, plain.layout.chunk))]))
        return [self._within_ttft(each) for each in found if each]

    def decode(self, layout: Layout) -> Curve | None:
        return self._curve(layout, "decode")

    def refined(self, role: Role, layout: Layout) -> list[Curve]:
        """With each number of drafts, or for mixed work with the layout's own; then the best of those, refined."""
        drafts = self.drafts() if role == "decode" else [layout.drafts]
        curves = [curve for each in drafts if (curve := self._curve(replace(layout, drafts=each), role))]
        if not curves:
            return []
        best = min(curves, key=self.rank)
        count = self.best_point(best)

        def score(other: Layout) -> float:
            room = self.bench.room(other, role)
            figures = self._point(other, role, min(count, room * other.groups)) if room else Figures()
            return figures.tokens_per_s / max(self._limit_ratio(figures, role), 1) ** 2

        more = {"drafts": self.drafts()} if role == "both" else {}
        better = self._refine(best.layout, role, score, **more)
        return curves + [curve for curve in [better != best.layout and self._curve(better, role)] if curve]

    def drafts(self) -> list[int]:
        base = self.bench.base
        return list(range(MOST_DRAFTS + 1)) if base.model.draft_layers and base.engine.acceptance else [0]

    def best_point(self, curve: Curve) -> int:
        """The requests in flight that give the most tokens within the limits, or else come nearest."""
        return min(curve.points, key=lambda count: self._rank(curve.points[count], curve.role))

    def rank(self, curve: Curve) -> tuple[float, float]:
        """Lower is better."""
        miss, tokens = self._rank(curve.points[self.best_point(curve)], curve.role)
        return miss, tokens / curve.layout.gpus

    def _rank(self, figures: Figures, role: Role) -> tuple[float, float]:
        return max(self._limit_ratio(figures, role), 1), -figures.tokens_per_s

    def _limit_ratio(self, figures: Figures, role: Role) -> float:
        return self.bench.question.limit_ratio(figures.ttft_p99 if role == "both" else 0, figures.tpot)

    def _refine(self, layout: Layout, role: Role, score: Callable[[Layout], float], **more: list[Any]) -> Layout:
        """Change one field at a time to its best value."""
        most = score(layout)
        for name, values in (more | refinements(self.bench.base, layout, role)).items():
            for other in [replace(layout, **{name: value}) for value in values if value != getattr(layout, name)]:
                if (own := score(other)) > most * _LEAST_GAIN:
                    layout, most = other, own
        return layout

    def _prompts(self, layout: Layout, count: int, places: int = 0, **workload: Any) -> Figures:
        """Its TTFT has what a split fleet will add, if a decode step is a usual one."""
        figures = self.bench.run(one_server(layout, "prefill", count, places), self.inputs, output_tokens=1, **workload)
        engine = self.bench.base.system.serving
        more = engine.handoff + (engine.lag + 0.5) * min(self.bench.question.tpot, _USUAL_STEP)
        return replace(figures, ttft=figures.ttft + more, ttft_p99=figures.ttft_p99 + more)

    def _capacity(self, layout: Layout) -> float:
        """Of a few full steps, and enough more to fill a pipeline."""
        if not (room := min(self.bench.room(layout, "prefill"), _PREFILL_PLACES)):
            return 0.0
        steps = 2 if layout.pipeline == 1 else 12 * layout.pipeline
        count = layout.groups * max(steps * layout.chunk // self.bench.question.prompt, layout.pipeline)
        if layout.redundant and count * self.bench.question.prompt * self.bench.base.model.layers > _REPLICAS_WORK:
            return 0.0
        seconds = self._prompts(layout, count, room, requests=count, start="together").seconds
        return count / seconds if seconds else 0.0

    def _within_ttft(self, server: Prefill) -> Prefill:
        """Bisect for the highest rate of arrivals. If there is none, it keeps a trickle and its idle TTFT."""
        asked, low, high, share = self.bench.question, 0.0, _BUSIEST, _BUSIEST
        each = asked.prompt * prompt_work(server.layout) * self.bench.base.model.layers
        count = int(np.clip(min(_QUEUE_WORK / each, _QUEUE_TOKENS / asked.prompt), 12, 400))
        found = replace(server, rate=min(0.05 * server.capacity, 0.05 / server.ttft))
        for _ in range(5 * (server.ttft < asked.ttft)):
            rate = share * server.capacity
            figures = self._prompts(server.layout, count, server.places, requests=count, arrivals=f"{rate}/s")
            if figures.seconds and figures.ttft_p99 <= asked.ttft:
                low, found = share, replace(server, rate=rate, ttft=figures.ttft, ttft_p99=figures.ttft_p99)
            else:
                high = share
            if low == (share := (low + high) / 2):
                break
        return found

    def _point(self, layout: Layout, role: Role, count: int) -> Figures:
        design, asked = one_server(layout, role, count), self.bench.question
        if role == "both":
            return self.bench.serve(design, self.inputs, _MIXED_WORK, _MIXED_ARRIVALS)
        steps = int(np.clip(256 // count, 3, 16)) * layout.pipeline**2
        output = min((steps + 1) * (1 + layout.drafts), asked.output)
        lengths = {"prompt_tokens": asked.prompt + (asked.output - output) // 2, "output_tokens": output}
        return self.bench.run(design, self.inputs, steps, requests=count, prefilled=True, **lengths)

    def _curve(self, layout: Layout, role: Role) -> Curve | None:
        """At batches a factor of four apart, and then where it seems to reach the limits."""
        room, points = self.bench.room(layout, role), dict[int, Figures]()
        sizes = sorted({min(4**power, room) for power in range(6)}) if room else []
        for count in (size * layout.groups for size in sizes):
            if not (figures := self._point(layout, role, count)).tokens_per_s:
                break
            points[count] = figures
            if self._limit_ratio(figures, role) > (_PAST_THE_LIMIT if role == "decode" else 1):
                break
        for _ in range(2):
            ratios = {count: self._limit_ratio(figures, role) for count, figures in points.items()}
            high = min((count for count in points if ratios[count] > 1), default=0)
            low = max((count for count in points if count < high), default=0)
            if low and ratios[low] < 0.95:
                count = ceil(np.interp(0.98, [ratios[low], ratios[high]], [low, high]))
                points.setdefault(count, self._point(layout, role, count))
        points = {count: points[count] for count in sorted(points) if points[count].tpot < inf}
        return Curve(layout, role, room, points) if points else None
