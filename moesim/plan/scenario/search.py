"""The search itself. It knows a deployment only by the Trial that it is told."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from moesim.errors import InputError
from moesim.plan.pareto import pareto_front
from moesim.plan.scenario.space import MEMORY, Deployment, Space
from moesim.units import format_seconds, format_size

EXHAUSTIVE = 64  # a space of no more deployments than this is tried whole


class Quality(NamedTuple):
    """The change from the exact model's, as a share, and its 95% interval, which is NaN for one request."""

    measure: str  # perplexity or accuracy
    change: float
    low: float
    high: float

    def loss(self, change: float) -> float:
        return max(0.0, change if self.measure == "perplexity" else -change)


@dataclass(frozen=True)
class Trial:
    """How a deployment did, averaged over the seeds. Times are seconds."""

    deployment: Deployment
    status: str = "ok"
    tpot_p99: float = inf
    ttft_p99: float = inf
    memory: float = inf  # bytes, at the peak of the fullest GPU, with the runtime's
    tokens_per_s: float = 0.0
    offloads: bool = True
    runtime: int = 0  # bytes of `memory` that the engine keeps for itself
    quality: Quality | None = None  # where the real model measured it

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def quality_loss(self) -> float:
        return self.quality.loss(self.quality.change) if self.quality else 0.0


@dataclass(frozen=True)
class Goal:
    """The lowest p99 TPOT within the limits; or, with `tpot_p99`, the least memory."""

    memory: float = inf
    tpot_p99: float = inf
    ttft_p99: float = inf
    quality_loss: float = 0.0

    def breaches(self, trial: Trial) -> dict[str, float]:
        """The limits that a trial passes, each with how many times over."""
        pairs = {name: (getattr(trial, name), limit) for name, limit in vars(self).items()}
        return {name: value / limit if limit else inf for name, (value, limit) in pairs.items() if value > limit}

    def meets(self, trial: Trial) -> bool:
        return trial.ok and not self.breaches(trial)

    def may_trade(self, trial: Trial) -> bool:
        """Whether it keeps the limits on all but memory and TPOT, and so may be on the front between those."""
        return trial.ok and self.breaches(trial).keys() <= {"memory", "tpot_p99"}

    def speed_rank(self, trial: Trial) -> tuple[bool, float, float, float]:
        return not trial.ok, max(self.breaches(trial).values(), default=0), trial.tpot_p99, trial.memory

    def rank(self, trial: Trial) -> tuple[bool, float, float, float]:
        """Lower is better. Among those that miss, the nearest comes first."""
        failed, miss, tpot, memory = self.speed_rank(trial)
        return (failed, miss, memory, tpot) if self.tpot_p99 < inf else (failed, miss, tpot, memory)

    def explain(self, trial: Trial) -> str:
        """The limits that a trial passes, the one that binds most first."""
        words: dict[str, tuple[str, Callable[[float], str]]] = {
            "memory": ("GPU memory", format_size),
            "tpot_p99": ("p99 TPOT", format_seconds),
            "ttft_p99": ("p99 TTFT", format_seconds),
            "quality_loss": ("loss of quality", "{:.2%}".format),
        }
        breaches = self.breaches(trial)
        runtime = f" with the runtime's {format_size(trial.runtime)}" if trial.runtime else ""
        return "; ".join(
            f"its {words[name][0]} is {words[name][1](getattr(trial, name))}{runtime * (name == 'memory')}, "
            f"and the limit is {words[name][1](getattr(self, name))}"
            for name in sorted(breaches, key=lambda name: -breaches[name])
        )


class Search:
    def __init__(self, space: Space, goal: Goal, measure: Callable[[list[Deployment]], list[Trial]]) -> None:
        self.space, self.goal, self.measure = space, goal, measure
        self.trials: dict[Deployment, Trial] = {}

    def run(self) -> Trial:
        """The best trial, or the nearest miss."""
        if self.space.size <= EXHAUSTIVE:
            self.tried(self.space)
        else:
            self._explore()
        return self.best

    @property
    def best(self) -> Trial:
        best = min(self.trials.values(), key=self.goal.rank)
        if not best.ok:
            raise InputError(f"No deployment can run. The first one: {best.status}")
        return best

    def tried(self, deployments: Iterable[Deployment]) -> list[Trial]:
        wanted = list(dict.fromkeys(deployments))
        if new := [each for each in wanted if each not in self.trials]:
            self.trials |= zip(new, self.measure(new), strict=True)
        return [self.trials[each] for each in wanted]

    def along(self, deployment: Deployment, axis: str) -> list[Trial]:
        return self.tried(deployment.changed({axis: value}) for value in self.space.axes[axis])

    def _explore(self) -> None:
        axes, goal = self.space.axes, self.goal
        swept = {axis: axes[axis][0] for axis in self.space.swept}
        starts = [Deployment.of(swept | start.settings) for start in self.space.starts]
        # With too little memory all policies tie, so each starts at every listed level, or else at all there is.
        levels = [None] if None in axes.get(MEMORY, ()) else axes.get(MEMORY, [])
        first = self.tried([each.changed({MEMORY: level}) for each in starts for level in levels] or starts)
        current = self._descend(min(first, key=goal.speed_rank), list(axes))
        while MEMORY in axes:  # policies that lose with ample memory may win with little
            curve = sorted(self.along(current.deployment, MEMORY), key=lambda each: each.memory)
            lower = [each for each in curve if each.memory < self.best.memory and not goal.meets(each)]
            if goal.tpot_p99 == inf or not lower or not goal.meets(self.best):
                break
            least, level = self.best.memory, {MEMORY: lower[-1].deployment.settings[MEMORY]}
            start = min([lower[-1], *self.tried(each.changed(level) for each in starts)], key=goal.speed_rank)
            current = self._descend(start, [axis for axis in axes if axis != MEMORY])
            if self.best.memory >= least:
                break

    def _descend(self, current: Trial, axes: list[str]) -> Trial:
        """Change one axis at a time, to its fastest value, until none helps."""
        while True:
            before = current
            for axis in axes:
                if current.offloads or axis not in ("cache", "prefetch", "miss"):
                    current = min([current, *self.along(current.deployment, axis)], key=self.goal.speed_rank)
            settings = current.deployment.settings
            swept = {axis: settings[axis] for axis in self.space.swept if axis in settings}
            others = self.tried(start.changed(swept) for start in self.space.starts)
            current = min([current, *others], key=self.goal.speed_rank)
            if current is before:
                return current


def front(trials: Iterable[Trial]) -> list[Trial]:
    """Those that no other beats in both memory and p99 TPOT, by rising memory."""
    return pareto_front(trials, lambda each: (each.memory, each.tpot_p99))
