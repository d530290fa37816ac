"""Latency over time, through the faults."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from moesim.report.plots.canvas import Looks, Plot, legend, small_multiples, some_points
from moesim.report.ranking import Entry, Ranking
from moesim.report.style import BOUND, MUTED, SMALL
from moesim.report.text import listed
from moesim.system.deployment import Fault

_SLICES = 150


def draw(ranking: Ranking) -> Iterator[Plot]:
    faulty = [entry.point for entry in ranking.ran if entry.scenario["faults"]]
    if not faulty or ranking.latency != "tpot":
        return
    points, left_out = some_points(list(dict.fromkeys(faulty)), 3)
    looks = Looks(ranking)

    def fill(axes: Axes, entries: list[Entry]) -> None:
        runs = {entry.label: entry.records[0].arrays for entry in entries}
        edges = np.linspace(0, max(arrays["token_ends"].max() for arrays in runs.values()), _SLICES + 1)
        for label, arrays in runs.items():
            slices = edges[1:-1].searchsorted(arrays["token_ends"])
            counts = np.bincount(slices)
            times, latencies = (
                np.bincount(slices, arrays[name])[counts > 0] / counts[counts > 0]
                for name in ("token_ends", "token_seconds")
            )
            axes.plot(times, 1e3 * latencies, drawstyle="steps-pre", **looks.curve(label))  # a stall is not a ramp
        faults = dict.fromkeys(Fault.model_validate(one) for entry in entries for one in entry.scenario["faults"])
        _mark(axes, [fault for fault in faults if fault.at <= edges[-1]])

    figure = small_multiples({each.title: each.ran for each in points}, fill, "Simulated time (s)", "Mean TPOT (ms)", 1)
    shown = [entry for point in points for entry in point.ran]
    legend(figure, looks.keys(shown))
    caption = f"The mean TPOT of the tokens that ended in each of {_SLICES} slices of time. Grey lines are faults."
    yield Plot(figure, caption + " It shows the first seed." * (len(shown[0].records) > 1) + left_out, shown)


def _mark(axes: Axes, faults: list[Fault]) -> None:
    """A line at each, named in room left above the curves."""
    low, high = axes.dataLim.intervaly
    if 0 < 8 * low < high:
        axes.set(yscale="log", ylim=(0.8 * low, high * (high / low) ** 0.3))
    else:
        axes.set_ylim(0, 1.3 * high or 1)
    for index, at in enumerate(sorted({fault.at for fault in faults})):
        name = listed(list(dict.fromkeys(_name(fault) for fault in faults if fault.at == at)))
        axes.axvline(at, color=MUTED, linewidth=0.9, zorder=1)
        place = ("data", "axes fraction")
        axes.annotate(name, (at, 1), (3, -9 - 10 * (index % 2)), place, "offset points", size=SMALL, color=BOUND)


def _name(fault: Fault) -> str:
    what = f"GPU {fault.gpu}" + (f"'s {fault.link.replace('_', ' ')}" if fault.link else "")
    return f"{what} at {fault.speed:.0%}" if fault.speed else f"{what} fails"
