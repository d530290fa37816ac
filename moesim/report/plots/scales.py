"""Swept values, which are text with units, as places on an axis."""

import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from moesim import units
from moesim.errors import InputError
from moesim.report.plots.canvas import grow_row, wrapped
from moesim.report.ranking import Point, Ranking
from moesim.report.text import compact_counts

_UNITS = (units.SHARES, units.SIZES, units.RATES, units.TIMES, units.FLOPS, units.FREQUENCIES)
_DIGITS_A_CHARACTER = 0.75  # digits and signs are wider than most letters
_LABELS = {
    "budget.experts": "Expert budget",
    "budget.gpu": "GPU memory budget",
    "budget.host": "Host memory budget",
    "hardware.nodes": "Nodes",
    "hardware.gpus": "GPUs in a node",
    "model.expert_params": "Parameters in an expert",
    "workload.concurrency": "Concurrent requests",
    "workload.arrivals": "Arrivals",
}
_OPTION_LABELS = {"delta": "δ", "redundant": "Redundant experts"}


class Scale:
    """Numeric if all its values are quantities of one kind, and otherwise in the order written."""

    def __init__(self, key: str, points: Iterable[Point]) -> None:
        self.key = key
        self.label = _LABELS.get(key) or _OPTION_LABELS.get(key.rpartition(".")[2], key)
        values = list(dict.fromkeys(point.values[key] for point in points))
        numbers = _numbers(values)
        self.numeric = numbers is not None
        self.places: dict[str, float] = dict(zip(values, numbers or range(len(values)), strict=True))
        self.logarithmic = self.numeric and _is_geometric(self.places.values())

    def mark(self, axes: Axes, room: int) -> None:
        """Put the values, as written, on an x axis of `room` characters, leaving out any that would collide."""
        texts = {place: value for value, place in sorted(self.places.items(), key=lambda item: item[1])}
        if not self.numeric:
            axes.set_xlim(-0.5, len(texts) - 0.5)
            axes.grid(False, axis="x")
            tilted = max(map(len, texts.values())) + 1 > room / len(texts)
            tilt: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if tilted else {}
            axes.set_xticks(list(texts), [wrapped(text, 22, 2) for text in texts.values()], **tilt)
            grow_row(axes, min(max(map(len, texts.values())), 22) // 5 * tilted)
            return
        if self.logarithmic:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        along = np.log(list(texts)) if self.logarithmic else np.array(list(texts))
        along = (along - along[0]) / (np.ptp(along) or 1) * room * _DIGITS_A_CHARACTER
        kept, free_from = {}, -math.inf
        for at, (place, text) in zip(along, texts.items(), strict=True):
            text = compact_counts(text)
            if at - len(text) / 2 >= free_from:
                kept[place], free_from = text, at + len(text) / 2 + 0.7
        axes.set_xticks(list(kept), list(kept.values()))


def main_scale(ranking: Ranking) -> Scale | None:
    """The swept key for the x axis: a numeric one if there is any, and the one with the most values."""
    scales = [Scale(key, ranking.points) for key in ranking.points[0].values]
    varied = [scale for scale in scales if len(scale.places) > 1]
    return max(varied, key=lambda scale: (scale.numeric, len(scale.places)), default=None)


def _is_geometric(values: Iterable[float]) -> bool:
    """Whether they are spread more evenly on a logarithmic axis, and over enough range to need one."""
    ordered = sorted(set(values))
    if len(ordered) < 3 or ordered[0] <= 0 or ordered[-1] < 8 * ordered[0]:
        return False
    steps = np.array([(high - low, math.log(high / low)) for low, high in pairwise(ordered)])
    linear, logarithmic = steps.max(axis=0) / steps.sum(axis=0)
    return bool(logarithmic < linear)


def _numbers(values: list[str]) -> list[float] | None:
    with suppress(ValueError):
        numbers = [float(value.replace(",", "")) for value in values]
        return numbers if all(map(math.isfinite, numbers)) else None
    for known in _UNITS:
        with suppress(InputError):
            return [units.parse(value, known, "") for value in values]
    return None
