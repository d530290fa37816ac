"""What the figures share: how each policy looks, panels, legends and captions."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from moesim.report.finding import leader, typical_gain
from moesim.report.intervals import FEWEST
from moesim.report.ranking import Entry, Point, Ranking, by_label, marked, marks_of
from moesim.report.style import BOUND, COLUMN, PAGE_WIDTH, SMALL, colours, markers, subplots
from moesim.report.text import compact_counts

_MOST_COLOURED = 8  # policies; the rest are grey
_LINE_HEIGHT = 0.15  # inches
ON_TOP = 3  # the coloured ones' place in the stacking order
_GREY = "#C4C4C4"
CHARACTERS_AN_INCH = 19  # of small text


class Plot(NamedTuple):
    figure: Figure
    caption: str
    entries: list[Entry]  # those that it shows
    is_diagram: bool = False  # the page shows it as it is, and not as charts


class Looks:
    """A policy looks the same in every figure. Bounds are dashed and dark; lossy policies are dotted and hollow."""

    def __init__(self, ranking: Ranking) -> None:
        own = by_label(ranking.ran)
        self.marks = {label: marks_of(entries) for label, entries in own.items()}
        fastest = sorted(own, key=lambda label: ("bound" in self.marks[label], -typical_gain(own[label])))
        of_each_kind = {tuple(self.marks[label]): label for label in reversed(fastest)}
        first = [ranking.labels[0], *(entry.label for entry in leader(ranking)[:1]), *of_each_kind.values(), *fastest]
        chosen = list(dict.fromkeys(label for label in first if label in own))
        if len(chosen) > _MOST_COLOURED + 1:  # a single grey one would be "others"
            chosen = chosen[:_MOST_COLOURED]
        self.coloured = [label for label in own if label in chosen]
        self.colours = colours(label for label in self.coloured if "bound" not in self.marks[label])
        self.markers = markers(self.coloured)

    def name(self, label: str) -> str:
        """In a legend."""
        return marked(label if label in self.coloured else "others", self.marks[label])

    def line(self, label: str) -> dict[str, Any]:
        marks = self.marks[label]
        colour = self.colours.get(label, BOUND) if label in self.coloured else _GREY
        return {
            "label": marked(label, marks),
            "color": colour,
            "linestyle": "--" if "bound" in marks else ":" if "lossy" in marks else "-",
            "linewidth": 1.0 if label in self.coloured else 0.6,
            "marker": self.markers.get(label, "."),
            "markersize": 3.2,
            "markerfacecolor": "white" if "lossy" in marks else colour,
            "markeredgecolor": colour,
            "markeredgewidth": 0.6,
            "zorder": ON_TOP if label in self.coloured else ON_TOP - 1,
        }

    def curve(self, label: str) -> dict[str, Any]:
        """For a line of many points. A few markers, at places of its own, tell it from the others in grey."""
        place = list(self.marks).index(label) / len(self.marks)
        return self.line(label) | {"markevery": (0.05 + 0.25 * place, 0.25)}

    def keys(self, entries: Iterable[Entry]) -> dict[str, Artist]:
        """For `legend`."""
        shown = {entry.label for entry in entries}
        labels = [label for label in dict.fromkeys([*self.coloured, *self.marks]) if label in shown]
        return {self.name(label): Line2D([], [], **self.line(label)) for label in labels}


def wrapped(text: str, width: int, most: int = 3) -> str:
    """In at most that many lines, broken at commas if that will do. Marks come last, so the middle is what is cut."""
    words = [". ".join(word.rsplit(".", 1)) if len(word) > width else word for word in text.split(" ")]  # a dotted key
    lines = textwrap.wrap(" ".join(words), width, break_on_hyphens=False)
    at_commas = text.replace(", ", ",\n").split("\n")
    if 1 < len(lines) <= len(at_commas) <= most and max(map(len, at_commas)) <= width:
        lines = at_commas
    if len(lines) > most:
        lines = [*lines[: most - 1], f"…{text[1 - width :]}"]
    return "\n".join(lines)


def panels(rows: int, columns: int, height: float, wide: bool = False, **options: Any) -> tuple[Figure, np.ndarray]:
    """A figure with `[rows, columns]` axes, each row `height` inches high. Past two across, it is `wide`."""
    width = PAGE_WIDTH if wide or columns > 2 else COLUMN
    return subplots(rows, columns, (width, rows * height + 0.3), squeeze=False, **options)


def characters(axes: Axes, margin: float = 0.45) -> int:
    """How many of small text fit across one of a figure's panels, beside `margin` inches of labels."""
    figure, place = axes.figure, axes.get_subplotspec()
    assert isinstance(figure, Figure) and place
    return int((figure.get_figwidth() / place.get_gridspec().ncols - margin) * CHARACTERS_AN_INCH)


def small_multiples(
    groups: dict[str, list[Entry]],
    fill: Callable[[Axes, list[Entry]], None],
    x_label: str,
    y_label: str,
    across: int = 2,
    sharey: bool = False,
) -> Figure:
    """A panel for each group, under its name."""
    across = min(across, len(groups))
    rows = -(-len(groups) // across)
    figure, cells = panels(rows, across, 1.6 if rows == 1 else 1.3, sharey=sharey)
    for spare in cells.flat[len(groups) :]:
        spare.remove()
    for axes, (name, entries) in zip(figure.axes, groups.items(), strict=True):
        fill(axes, entries)
        title(axes, name, entries)
    for axes in figure.axes[::across]:
        axes.set_ylabel(wrapped(y_label, 17) if rows > 1 else y_label)
    for axes in figure.axes[-across:]:
        axes.set_xlabel(x_label)
    return figure


def legend(figure: Figure, keys: Mapping[str, Artist]) -> None:
    """Below the axes, in a figure that grows to hold it."""
    room = int(0.96 * figure.get_figwidth() * CHARACTERS_AN_INCH)
    names = [wrapped(name, room - 8, 2) for name in keys]
    lengths = [max(map(len, name.split("\n"))) + 5 if name else 5 for name in names]

    def fits(columns: int) -> bool:
        return sum(max(part) for part in np.array_split(lengths, columns)) <= room

    rows = -(-len(names) // max(filter(fits, range(1, len(names) + 1)), default=1))
    columns = next((count for count in range(-(-len(names) // rows), len(names) + 1) if fits(count)), 1)
    spacing = {"columnspacing": 1.0, "handletextpad": 0.4, "handlelength": 2.0, "labelspacing": 0.3, "borderpad": 0}
    box = figure.legend(keys.values(), ["-"] * len(keys), loc="outside lower center", ncols=columns, **spacing)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set_text(name)  # given at the start, one that begins with an underscore would be left out
    grow(figure, rows + "".join(names).count("\n"))


def title(axes: Axes, text: str, entries: Sequence[Entry], width: int = 0) -> None:
    """A panel's title. It says that the panel's routing is synthetic if another panel's may be real."""
    marks = entries[0].point.marks if entries and all(entry.point.marks for entry in entries) else []
    text = wrapped(marked(compact_counts(text), marks) if text else "", width or characters(axes, 0.3))
    axes.set_title(text, size=SMALL)
    grow_row(axes, text.count("\n"))


def grow_row(axes: Axes, lines: int) -> None:
    """Called for each of a row's axes, it grows their figure once."""
    if (place := axes.get_subplotspec()) and place.is_first_col() and isinstance(axes.figure, Figure):
        grow(axes.figure, lines)


def grow(figure: Figure, lines: int) -> None:
    """Make room for more text, which would otherwise squeeze the axes."""
    figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT * lines)


def some_points(points: Sequence[Point], most: int) -> tuple[list[Point], str]:
    """At most that many of the points where something ran, evenly spread; and a sentence if any is left out."""
    ran = [point for point in points if point.ran]
    if len(ran) <= most:
        return ran, ""
    chosen = [ran[index] for index in np.linspace(0, len(ran) - 1, most).round().astype(int)]
    return chosen, f" It shows {most} of the {len(ran)} sweep points."


def about_intervals(entries: Iterable[Entry], shown_as: str = "Bands and bars") -> str:
    """A sentence for a caption."""
    entries = list(entries)
    enough = [entry.statistic().independent >= FEWEST for entry in entries]
    if not any(enough):
        return " There are too few independent requests for times to have intervals."
    has_requests = any(entry.point.blocks[entry.point.latency].drawn > 1 for entry in entries)
    over = ["requests"] * has_requests + ["seeds"] * (len(entries[0].records) > 1)
    where = "" if all(enough) else ", where there are enough"
    return f" {shown_as} are 95% bootstrap intervals over {' and '.join(over)}{where}."
