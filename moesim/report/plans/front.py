"""The figure of a plan's Pareto front. Use it inside `paper()`."""

from collections.abc import Callable, Sequence
from math import inf
from pathlib import Path
from typing import Any

from moesim.report.manifest import FRONT
from moesim.report.plots.canvas import legend
from moesim.report.plots.charts import Drawn, charts, describe, legend_keys
from moesim.report.style import BOUND, COLUMN, MUTED, PALETTE, SMALL, save, subplots

_LOOKS: dict[str, dict[str, Any]] = {
    "tried": {"marker": "o", "color": MUTED, "markersize": 2.5, "alpha": 0.4, "markeredgewidth": 0},
    "lossy": {"marker": "X", "color": PALETTE[3], "markersize": 4.5},
    "hollow": {"marker": "o", "color": BOUND, "markersize": 3.7, "mfc": "none", "markeredgewidth": 0.6},
    "front": {"marker": "o", "color": PALETTE[0], "markersize": 3, "linestyle": "-"},
    "second front": {"marker": "s", "color": PALETTE[2], "markersize": 3, "linestyle": "-"},
    "winner": {"marker": "*", "color": PALETTE[1], "markersize": 9},
}


class FrontFigure:
    def __init__(self, place: Callable[[Any], tuple[float, float]], details: Callable[[Any], str]) -> None:
        """A trial stands at its `place`, and the page gives its `details` under the pointer."""
        self._place, self._details = place, details
        self._figure, self._axes = subplots(size=(COLUMN, 2.6))

    def mark(self, trials: Sequence[Any], label: str, look: str, **more: Any) -> None:
        if trials:
            places = zip(*map(self._place, trials), strict=True)
            [line] = self._axes.plot(*places, label=label, **({"linestyle": ""} | _LOOKS[look] | more))
            describe(line, map(self._details, trials))

    def limit(self, label: str, x: float = inf, y: float = inf) -> None:
        """A line at whichever is finite."""
        for rule, at, style in ((self._axes.axvline, x, "--"), (self._axes.axhline, y, ":")):
            if at < inf:
                rule(at, color=BOUND, linestyle=style, linewidth=1, label=label)

    def save(self, folder: Path, title: str, question: str, caption: str, **axes: Any) -> Drawn:
        self._axes.set(ylim=(0, None), **axes)
        self._axes.set_title(title, size=SMALL)
        handles, names = self._axes.get_legend_handles_labels()
        legend(self._figure, dict(zip(names, handles, strict=True)))
        panels, keys = charts(self._figure), legend_keys(self._figure)
        png = save(self._figure, folder / FRONT).name
        return Drawn(png, question, f"{caption} `search.csv` has them all.", "", panels, keys)
