"""Measures with their intervals, drawn against a swept key, against one another, or policy by policy."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

from moesim.report.intervals import Estimate
from moesim.report.plots.canvas import ON_TOP, Looks, Plot, about_intervals, characters, legend, panels, title, wrapped
from moesim.report.plots.charts import on_hover
from moesim.report.plots.scales import Scale, main_scale
from moesim.report.ranking import Entry, Ranking, by_label, setting
from moesim.report.style import BOUND, MUTED
from moesim.report.text import number

ROWS_A_PAGE, MOST_PAGES = 4, 9
_LOGARITHMIC_FROM = 20  # the ratio of an axis's largest value to its smallest
_HALO = withStroke(linewidth=1.8, foreground="white")  # shows a black line on a dark bar


class Measure(NamedTuple):
    label: str
    of: Callable[[Entry], Estimate]
    reference: float | None = None  # drawn as a line


def latency(ranking: Ranking, which: str, name: str = "") -> Measure:
    label = f"{which.replace('mean', 'Mean')} {(name or ranking.latency).upper()} (ms)"
    return Measure(label, lambda entry: entry.milliseconds(which, name))


def column(label: str, name: str, factor: float = 1.0) -> Measure:
    return Measure(label, lambda entry: Estimate(entry.figure(name) * factor))


def compare(ranking: Ranking, measures: Sequence[Measure], caption: str) -> Iterator[Plot]:
    """Against the main swept key, or policy by policy if there is none."""
    if scale := main_scale(ranking):
        yield from against_key(ranking, scale, measures, caption)
    else:
        yield by_policy(ranking, measures, caption)


def against_key(ranking: Ranking, scale: Scale, measures: Sequence[Measure], caption: str) -> Iterator[Plot]:
    """A column for each measure, and a row for each combination of the other swept keys."""
    looks = Looks(ranking)
    dodge = np.linspace(-1, 1, len(looks.marks)) * min(0.06 * (len(looks.marks) - 1), 0.33) * (not scale.numeric)
    offsets = dict(zip(looks.marks, dodge, strict=True))

    def fill(axes: Axes, entries: list[Entry], measure: Measure) -> None:
        for label, own in by_label(entries).items():
            # A point that could not run stays a gap in the line.
            at: dict[float, Entry | None] = dict.fromkeys(sorted(scale.places.values()))
            at |= {scale.places[entry.point.values[scale.key]]: entry for entry in own}
            heights = [measure.of(entry) if entry else Estimate(np.nan) for entry in at.values()]
            look = looks.line(label) | ({} if scale.numeric else {"linestyle": ""})
            series(axes, [Estimate(place + offsets[label]) for place in at], heights, look, list(at.values()))
        scale.mark(axes, characters(axes))

    yield from _pages(looks, rows_by_other_keys(ranking, [scale.key]), scale.label, measures, fill, caption)


def against_measure(
    ranking: Ranking, joined: Sequence[str], x: Measure, measures: Sequence[Measure], caption: str, levels: bool = False
) -> Iterator[Plot]:
    """Each policy's line joins its entries along the `joined` keys; the other swept keys make rows.

    With `levels`, a policy that stays in one place has a line drawn across, for those that move to be read against.
    """
    looks = Looks(ranking)

    def fill(axes: Axes, entries: list[Entry], measure: Measure) -> None:
        policies, still = by_label(entries), {}
        for label, own in policies.items():
            own = sorted(own, key=lambda entry: x.of(entry).value)
            look = looks.line(label) | ({"markersize": 4.5} if len(own) == 1 else {})
            series(axes, [x.of(entry) for entry in own], [measure.of(entry) for entry in own], look, own)
            if len({(x.of(entry).value, measure.of(entry).value) for entry in own}) == 1:
                still[label] = measure.of(own[0]).value
        for label, level in still.items() if levels and len(still) < len(policies) else ():
            axes.axhline(level, **looks.line(label)).set(marker="", linewidth=0.8)
        axes.locator_params(axis="x", nbins=4)

    yield from _pages(looks, rows_by_other_keys(ranking, joined), x.label, measures, fill, caption)


def by_policy(ranking: Ranking, measures: Sequence[Measure], caption: str) -> Plot:
    """A bar for each policy, in the ranking's order."""
    looks, entries = Looks(ranking), [entry for entry in ranking.points[0].ranked if entry.ok]
    names = [wrapped(entry.name, 22) for entry in entries]
    row = 0.06 + 0.125 * max(name.count("\n") + 1 for name in names)
    figure, axes = panels(1, len(measures), row * len(entries) + 0.15, sharey=True)
    for each, measure in zip(axes[0], measures, strict=True):
        values, lows, highs = np.array([measure.of(entry) for entry in entries]).T
        fills = [looks.line(entry.label)["color"] for entry in entries]
        bars = each.barh(range(len(entries)), values, 0.7, color=fills, edgecolor="white", linewidth=0)
        for bar, entry in zip(bars, entries, strict=True):
            bar.set_label(entry.name)
            on_hover(bar, [_interval(measure.of(entry))])
            if not entry.competes:
                bar.set(hatch="////", facecolor="white", edgecolor=bar.get_facecolor(), linewidth=0.8)
        each.hlines(range(len(entries)), lows, highs, color="black", linewidth=1.0).set_path_effects([_HALO])
        if measure.reference is not None:
            each.axvline(measure.reference, color=BOUND, linewidth=0.8)
        each.set_xlabel(wrapped(measure.label, 16 if len(measures) == 2 else 24))
        each.locator_params(axis="x", nbins=3)
        each.grid(False, axis="y")
    axes[0, 0].set_yticks(range(len(entries)), names)
    axes[0, 0].set_ylim(len(entries) - 0.5, -0.5)
    return Plot(figure, caption + about_intervals(entries, "Black lines"), entries)


def series(
    axes: Axes, x: Sequence[Estimate], y: Sequence[Estimate], look: dict[str, Any], entries: Sequence[Entry | None]
) -> None:
    """One line in the band of its intervals. A point that joins no other has a bar."""
    (xs, lefts, rights), (ys, lows, highs) = np.array(x).T, np.array(y).T
    known = np.isfinite(xs + ys)
    if not known.any():
        return
    pieces = (~known).cumsum()
    for members in (np.flatnonzero(known & (pieces == piece)) for piece in np.unique(pieces[known])):
        [line] = axes.plot(xs[members], ys[members], **look)
        points = ((x[at], y[at], entry.point.title) for at in members.tolist() if (entry := entries[at]))
        on_hover(line, (f"{_interval(up)}\n{_interval(across, ' across')}\n{name}" for across, up, name in points))
    bars = {"color": look["color"], "linewidth": 0.7, "zorder": look["zorder"]}
    if look["zorder"] < ON_TOP:  # the grey ones' bars would hide the others
        return
    bounded = known & np.isfinite(lows)
    joined = bounded[1:] & bounded[:-1] & (np.diff(xs) != 0) & bool(look["linestyle"])
    banded = np.append(joined, False) | np.append(False, joined)
    if banded.any():
        band(axes, xs, np.where(banded, lows, np.nan), highs, look)
    if (alone := bounded & ~banded).any():
        axes.vlines(xs[alone], lows[alone], highs[alone], **bars)
    if np.isfinite(lefts).any():
        axes.hlines(ys, lefts, rights, **bars)


def _interval(estimate: Estimate, way: str = "") -> str:
    return f"95% interval{way}: {number(estimate.low, 4)} to {number(estimate.high, 4)}" * estimate.has_interval


def band(axes: Axes, x: np.ndarray, lows: np.ndarray, highs: np.ndarray, look: dict[str, Any], **options: Any) -> None:
    if look["zorder"] >= ON_TOP:
        axes.fill_between(x, lows, highs, color=look["color"], alpha=0.2, linewidth=0, zorder=ON_TOP - 1, **options)


def rows_by_other_keys(ranking: Ranking, keys: Sequence[str]) -> dict[str, list[Entry]]:
    """The entries that ran, grouped by the values of every other key that varies."""
    rest = [key for key in ranking.points[0].values if len({point.values[key] for point in ranking.points}) > 1]
    rows: dict[str, list[Entry]] = {}
    for entry in ranking.ran:
        rows.setdefault(setting({key: entry.point.values[key] for key in rest if key not in keys}), []).append(entry)
    return rows


def _pages(
    looks: Looks,
    rows: dict[str, list[Entry]],
    x_label: str,
    measures: Sequence[Measure],
    fill: Callable[[Axes, list[Entry], Measure], None],
    caption: str,
) -> Iterator[Plot]:
    shown = list(rows.items())[: ROWS_A_PAGE * MOST_PAGES]
    if len(shown) < len(rows):
        caption += f" These figures show the first {len(shown)} of {len(rows)} combinations of the other keys."
    if len(looks.coloured) < len(looks.marks):
        caption += " Policies that are not named are grey; the table has them all."
    for page in np.array_split(np.arange(len(shown)), -(-len(shown) // ROWS_A_PAGE)):
        # A label that is longer than its axis would run into the row's title.
        height, label_width = (1.35, 21) if len(shown) > 1 else (1.5, 22)
        figure, axes = panels(len(page), len(measures), height)
        for row, (name, entries) in zip(axes, (shown[index] for index in page), strict=True):
            for each, measure in zip(row, measures, strict=True):
                fill(each, entries, measure)
                _finish_y(each, measure, [measure.of(entry).value for entry in entries])
                each.set(xlabel="", ylabel=wrapped(measure.label, label_width))
            title(row[0], name, entries, characters(row[0], 0.3) * len(measures))
        for each in axes[-1, 1:2] if len(measures) == 3 else axes[-1]:
            each.set_xlabel(wrapped(x_label, characters(each)))
        on_page = [entry for index in page for entry in shown[index][1]]
        legend(figure, looks.keys(on_page))
        yield Plot(figure, caption + about_intervals(on_page), on_page)


def _finish_y(axes: Axes, measure: Measure, values: list[float]) -> None:
    known = [value for value in values if np.isfinite(value)] or [0.0]
    if measure.reference is not None:
        axes.axhline(measure.reference, color=MUTED, linewidth=0.8, zorder=1)
    if 0 < _LOGARITHMIC_FROM * min(known) < max(known):
        axes.set_yscale("log")
    elif measure.reference is None and 2 * min(known) < axes.dataLim.y1:
        axes.set_ylim(0, 1.06 * min(axes.dataLim.y1, 1.5 * max(known)))  # a very long interval runs off the top
    elif np.ptp(known) < 0.01 * max(known):  # else rounding errors would fill the axis
        axes.set_ylim(min(axes.get_ylim()[0], 0.98 * min(known)), max(axes.get_ylim()[1], 1.02 * max(known)))
