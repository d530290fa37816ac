"""The whole distribution of latency, with its tail spread out."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from moesim.report.plots.canvas import Looks, Plot, about_intervals, legend, small_multiples, some_points
from moesim.report.plots.curves import band
from moesim.report.ranking import Entry, Ranking

_MOST_STEPS = 120  # in a curve; a million would make a PDF that no viewer opens
_BAND_STEPS = 20
_FLAT = 0.01  # latencies within this share of one another have no distribution worth drawing


def draw(ranking: Ranking) -> Iterator[Plot]:
    points, left_out = some_points(ranking.points, 4)
    samples = {entry: entry.sample(ranking.latency) for point in points for entry in point.ran}
    seconds = {entry: np.sort(sample.seconds) for entry, sample in samples.items()}
    if all(np.ptp(each) <= _FLAT * each[-1] for each in seconds.values() if len(each)):
        return
    looks, what = Looks(ranking), "Tokens" if ranking.latency == "tpot" else "Requests"

    def fill(axes: Axes, entries: list[Entry]) -> None:
        for entry in (entry for entry in entries if len(seconds[entry])):
            values, shares = _thinned(seconds[entry], _MOST_STEPS)
            axes.plot(1e3 * values, shares, **looks.curve(entry.label))
            if len(levels := np.unique(_thinned(seconds[entry], _BAND_STEPS)[0])[:-1]) > 1:
                _, lows, highs = np.array(samples[entry].slower(levels)).T
                band(axes, 1e3 * levels, lows, highs.clip(max=1), looks.line(entry.label))
        quickest, slowest = axes.dataLim.intervalx
        if 0 < 30 * quickest < slowest:
            axes.set_xscale("log")
        else:
            axes.locator_params(axis="x", nbins=4, steps=[1, 2, 5, 10])
            axes.update_datalim([(quickest * (1 - _FLAT), 1), (slowest * (1 + _FLAT), 1)])
        axes.set(yscale="log", ylim=(max(0.5 / max(map(len, seconds.values())), 5e-4), 1.3))
        axes.yaxis.set(major_locator=LogLocator(numticks=9), minor_locator=NullLocator())
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")

    groups = {point.title: point.ran for point in points}
    figure = small_multiples(groups, fill, f"{ranking.measure} (ms)", f"{what} slower", sharey=True)
    legend(figure, looks.keys(seconds))
    caption = f"The share of {what.lower()} that took longer than each time. A curve crosses 1% at its p99."
    yield Plot(figure, caption + about_intervals(seconds, "Bands") + left_out, list(seconds))


def _thinned(ordered: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Some of the values, more of them in the tail, each with the share of all that are from it on."""
    ranks = np.union1d(np.geomspace(1, len(ordered), most).round(), np.linspace(1, len(ordered), most // 4).round())
    return ordered[-ranks[::-1].astype(int)], ranks[::-1] / len(ordered)
