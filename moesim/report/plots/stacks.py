"""Stacked bars: one for each row, in a panel for each sweep point."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path

from moesim.report.plots.canvas import Plot, characters, legend, panels, some_points, title, wrapped
from moesim.report.plots.charts import on_hover
from moesim.report.ranking import Entry, by_label, marked, marks_of
from moesim.report.style import BOUND, HATCHES, SMALL
from moesim.report.text import percent

_ONE_SCALE = 6  # panels whose longest bars are within this factor share a scale
Bars = dict[str, Sequence[float]]  # an entry's bars by name, each with the size of every part. A lone bar has no name


def stacks_by_point(
    entries: Sequence[Entry],
    parts: dict[str, str],
    bars_of: Callable[[Entry], Bars],
    x_label: str,
    caption: str,
    limit_of: Callable[[Entry, str], float] = lambda entry, name: np.inf,
) -> Plot:
    """`parts` gives each part's name and colour. A bar's limit is a line across it."""
    points, left_out = some_points(list(dict.fromkeys(entry.point for entry in entries)), 4)
    shown = {entry: bars_of(entry) for entry in entries if entry.point in points}
    policies = {label: marked(label, marks_of(own)) for label, own in by_label(entries).items()}
    rows = [(label, bar) for bar in dict.fromkeys(bar for own in shown.values() for bar in own) for label in policies]
    names = [wrapped(": ".join(filter(None, [bar, policies[label]])), 24) for label, bar in rows]
    height = (0.05 + 0.125 * max(name.count("\n") + 1 for name in names)) * len(names) + 0.25 + 0.1 * (len(points) > 1)
    figure, [axes] = panels(1, len(points), height, len(points) > 1, sharey=True)
    for each, point in zip(axes, points, strict=True):
        table, limits = np.zeros((len(rows), len(parts))), np.full(len(rows), np.inf)
        here = {entry.label: entry for entry in point.ran}
        for row, (label, bar) in enumerate(rows):
            if label not in here:
                each.annotate(" cannot run", (0, row), va="center", size=SMALL, style="italic")
            elif bar in shown.get(here[label], ()):
                table[row], limits[row] = shown[here[label]][bar], limit_of(here[label], bar)
        _stack(each, names, parts, table, limits)
        title(each, point.title, point.ran, characters(each, 1.3 / len(points)))
        each.set_xlabel(x_label)
    ends = [each.get_xlim()[1] for each in axes]
    for each in axes if max(ends) < _ONE_SCALE * min(ends) else ():
        each.set_xlim(0, max(ends))
    drawn = {patch.get_label() for each in axes for patch in each.patches}
    if keys := {name: Patch(**_fill(parts, name)) for name in parts if name in drawn}:
        legend(figure, keys)
    return Plot(figure, caption + left_out, list(shown))


def _stack(axes: Axes, names: Sequence[str], parts: dict[str, str], table: np.ndarray, limits: np.ndarray) -> None:
    """`table` is `[rows, parts]`."""
    totals = table.sum(axis=1)
    for name, sizes, ends in zip(parts, table.T, table.cumsum(axis=1).T, strict=True):
        if len(rows := np.flatnonzero(sizes > 1e-9 * totals.max())):
            patch = PathPatch(bars(rows, (ends - sizes)[rows], sizes[rows]), label=name, **_fill(parts, name))
            on_hover(
                axes.add_artist(patch),
                (f"{percent(sizes[row] / totals[row])} of {names[row]}" for row in rows.tolist()),
            )
    near = np.flatnonzero(limits < 3 * totals.max())  # a far higher limit would flatten the bars
    axes.vlines(limits[near], near - 0.5, near + 0.5, BOUND)
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlim=(0, 1.04 * limits[near].max(initial=totals.max()) or 1))
    axes.grid(False, axis="y")
    axes.locator_params(axis="x", nbins=4)


def bars(rows: np.ndarray, lefts: np.ndarray, widths: np.ndarray) -> Path:
    """All as one shape, since a hatch is drawn anew for every shape."""
    x = lefts[:, None] + widths[:, None] * np.array([0, 1, 1, 0])
    y = rows[:, None] + 0.36 * np.array([-1, -1, 1, 1])
    return Path.make_compound_path_from_polys(np.stack([x, y], axis=2))


def _fill(parts: dict[str, str], name: str) -> dict[str, Any]:
    hatch = HATCHES[list(parts).index(name) % len(HATCHES)]
    return {"facecolor": parts[name], "hatch": hatch, "edgecolor": "white", "linewidth": 0.3}
