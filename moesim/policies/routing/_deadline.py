"""How many missing experts a decode step can wait for, and which, if it is to end by a deadline."""

from collections import deque

import numpy as np

from moesim.policies.routing._quantile import RunningQuantile
from moesim.policies.routing.base import Routed
from moesim.policies.view import ABSENT, World

# These five were chosen on Granite's profile requests, for the least expected harm at a given p99.
_PRIOR_MISSES = 2.0  # the shape of the Gamma prior on a step's factor
_FADE = 0.8  # of a layer's evidence, with each later layer
_FORECAST_WEIGHT = 4.0  # a forecast miss counts as this many past ones
_CAUTION = 1.3  # running out of time costs more than dropping a light expert early
_NEVER_DROPPED = 0.9  # a miss that does more harm than this share of all misses is waited for, however late

_LEADS = (1, 2, 4)
_PRIOR_DROP_WEIGHT = 0.6  # a dropped expert is first taken to weigh this much of the mean expert
_PRIOR_DROPS = 50  # that guess counts as this many drops
# A deadline only aims at the budget. Drops stop at this many times the budget, plus that many steps' worth of it.
_SLACK, _HEAD_START = 1.25, 50
_STEPS_KEPT = 4096


class LayerTime:
    """A layer takes `base` seconds and `per_miss` more for each miss, by least squares over the layers so far."""

    def __init__(self, world: World) -> None:
        forecasts = any(policy.predicts for policy in world.policies.values())
        self.base = world.shared_seconds + forecasts * world.forecast_seconds
        self.base += world.top_k * float(np.mean(world.expert_seconds))
        self.per_miss = float(np.mean(world.copy_seconds))
        self._sums = [0.0] * 5
        for misses in (0, 2):  # the prior
            self.add(misses, self.base + misses * self.per_miss)

    def add(self, misses: int, seconds: float) -> None:
        for index, value in enumerate((1, misses, misses**2, seconds, misses * seconds)):
            self._sums[index] += value

    def fit(self) -> None:
        count, x, xx, y, xy = self._sums
        self.per_miss = max((count * xy - x * y) / (count * xx - x * x), 1e-9)
        self.base = max((y - self.per_miss * x) / count, 0.0)

    def misses_within(self, seconds: float, layers: int) -> float:
        return (seconds - layers * self.base) / self.per_miss


class MissForecast:
    """A step's misses are Poisson, at each layer's usual rate times a factor of the step's own.

    The posterior of that factor says how many are still to come. Its evidence is the step's latest layers, and the
    forecasts of the next ones if another policy is paying for them.
    """

    def __init__(self, world: World) -> None:
        read = {name for policy in world.policies.values() for name in policy.forecasts()}
        self._layers, self._leads = world.layers, [lead for lead in _LEADS if f"forecast.{lead}" in read]
        self.misses, self._evidence = self._this_step = np.zeros((2, world.layers))  # dropped misses count too
        self._usual_misses, self._usual_evidence = self._usual = np.zeros((2, world.layers))
        self._faded = 0.0

    def observe(self, routed: Routed, misses: int) -> None:
        self._faded = (_FADE * self._faded if routed.layer else 0) + misses
        self.misses[routed.layer] = misses
        self._evidence[routed.layer] = self._faded + _FORECAST_WEIGHT * self._forecast_misses(routed)

    def after(self, layer: int) -> float:
        """The misses expected in the step's later layers."""
        factor = (_PRIOR_MISSES + self._evidence[layer]) / (_PRIOR_MISSES + self._usual_evidence[layer])
        return factor * self._usual_misses[layer + 1 :].sum()

    def end_step(self, steps: int) -> None:
        self._usual += (self._this_step - self._usual) / min(steps, _STEPS_KEPT)

    def _forecast_misses(self, routed: Routed) -> float:
        misses = 0.0
        for lead in (lead for lead in self._leads if routed.layer + lead < self._layers):
            chance = routed.chance(f"forecast.{lead}")
            keys = slice((routed.layer + lead) * len(chance), (routed.layer + lead + 1) * len(chance))
            misses += sum(chance @ (world.placed[keys] & (world.held[keys] == ABSENT)) for world in routed.worlds)
        return misses


class Deadline:
    """Holds steps to `tpot`, or else to the soonest deadline that drops about `budget` of the gate weight."""

    def __init__(self, world: World, tpot: float | None, budget: float) -> None:
        self.layers, self.tpot, self.budget = world.layers, tpot, budget
        self.seconds = tpot or np.inf
        self.time, self.forecast, self.harms = LayerTime(world), MissForecast(world), RunningQuantile()
        self.step_misses: deque[float] = deque(maxlen=_STEPS_KEPT)
        self.steps = 0
        self.dropped_weight = 0.0
        self.excess_misses = 0.0  # that the deadlines so far had no room for
        self._elapsed, self._waited_for = 0.0, 0  # at the last router

    def drop(self, routed: Routed, harms: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Which of a layer's missing experts to do without, from the harm and the mean gate weight of each."""
        if routed.layer:
            self.time.add(self._waited_for, routed.elapsed - self._elapsed)
        self.forecast.observe(routed, len(harms))
        dropped = self._too_late(routed, harms) if len(harms) else np.zeros(0, bool)
        allowed = self.budget * self.layers * (_SLACK * self.steps + _HEAD_START)
        if self.tpot is None and self.dropped_weight + weights[dropped].sum() > allowed:
            dropped[:] = False
        self.dropped_weight += weights[dropped].sum()
        self._elapsed, self._waited_for = routed.elapsed, len(harms) - int(dropped.sum())
        if routed.layer == self.layers - 1:
            self._end_step(_PRIOR_DROP_WEIGHT / routed.ids.size)
        return dropped

    def _too_late(self, routed: Routed, harms: np.ndarray) -> np.ndarray:
        """An expert is waited for if there is time for it and for all that matter more, here and in later layers."""
        percentile, place = self.harms.rank(harms), (-harms).argsort().argsort() + 1
        room = self.time.misses_within(self.seconds - routed.elapsed, self.layers - routed.layer)
        later = _CAUTION * self.forecast.after(routed.layer) * (1 - percentile)
        return (place + later > room) & (percentile < _NEVER_DROPPED)

    def _end_step(self, prior_weight: float) -> None:
        """Fit again, and set the deadline that would have spent the budget on the recent steps."""
        misses = self.forecast.misses.sum()
        self.excess_misses += max(misses - self.time.misses_within(self.seconds, self.layers), 0)
        self.steps += 1
        self.time.fit()
        self.forecast.end_step(self.steps)
        self.step_misses.append(misses)
        if self.tpot is None and self.budget and (self.steps < 256 or self.steps % 16 == 0):
            weight = (self.dropped_weight + _PRIOR_DROPS * prior_weight) / (self.excess_misses + _PRIOR_DROPS)
            most_misses = _level(self.step_misses, self.budget * self.layers / weight)
            self.seconds = self.layers * self.time.base + self.time.per_miss * most_misses


def _level(counts: deque[float], excess: float) -> float:
    """The level that the counts exceed by `excess` on average."""
    falling = np.sort(counts)[::-1]
    return max(float(((falling.cumsum() - excess * len(counts)) / np.arange(1, len(counts) + 1)).max()), 0.0)
