"""A matplotlib figure as Plotly charts, one for each panel, so that a figure is drawn once for paper and page.

It knows lines, bands, error bars, horizontal bars and annotations. An artist's label is its name under the pointer.
"""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Annotation
from matplotlib.ticker import FixedLocator, FuncFormatter

from moesim.report.text import number

Json = dict[str, Any]

_DASHES = {"--": "dash", ":": "dot"}
_SHAPES = {"steps-post": "hv", "steps-pre": "vh"}
_SYMBOLS = {  # Plotly's name for each of matplotlib's markers, and its character in a legend
    **{"o": ("circle", "●"), "s": ("square", "■"), "D": ("diamond", "◆"), "P": ("cross", "✚"), "X": ("x", "✖")},
    **{"^": ("triangle-up", "▲"), "v": ("triangle-down", "▼"), "<": ("triangle-left", "◀"), "*": ("star", "★")},
    **{">": ("triangle-right", "▶"), "p": ("pentagon", "⬟"), "h": ("hexagon", "⬢"), ".": ("circle", "•")},
}
_PIXELS_A_POINT = 2
_HEIGHT, _LINE_HEIGHT, _AXIS_HEIGHT = 260, 16, 56  # pixels: of a chart of lines; of text; of what lies under bars
_ALONE = 60  # more, for a figure's only chart
_details: WeakKeyDictionary[Artist, Sequence[str]] = WeakKeyDictionary()


class Drawn(NamedTuple):
    """A saved figure, as the page needs it."""

    png: str  # within the folder of results
    question: str
    caption: str
    notice: str  # of synthetic routing
    charts: list[Json]  # none for a diagram
    keys: list[Json]  # of its legend


def on_hover(artist: Artist, details: Iterable[str]) -> None:
    """What else the page says of each of its points or bars."""
    _details[artist] = list(details)


def charts(figure: Figure) -> list[Json]:
    """Each panel's `title`, how many stand `across` a row, and its `data` and `layout` for Plotly."""
    return [_Panel(axes).chart() for axes in figure.axes]


def legend_keys(figure: Figure) -> list[Json]:
    keys = []
    for legend in figure.legends:
        for handle, text in zip(legend.legend_handles, legend.get_texts(), strict=True):
            if isinstance(handle, Line2D):
                stroke = {"--": "dashed", ":": "dotted", "-": "solid"}.get(str(handle.get_linestyle()), "none")
                sign, colour = _SYMBOLS.get(str(handle.get_marker()), ("", ""))[1], handle.get_color()
                hollow = _is_hollow(handle)
            else:
                assert isinstance(handle, Patch)
                stroke, sign, colour, hollow = "none", "█", handle.get_facecolor(), False
            look = {"colour": to_hex(colour), "stroke": stroke, "sign": sign, "hollow": hollow}
            keys.append({"name": _one_line(text.get_text()), **look})
    return keys


class _Panel:
    """On paper, neighbours share a title or a label. The page may part them, so each takes its own copy."""

    def __init__(self, axes: Axes) -> None:
        self.axes, everyone = axes, axes.figure.axes
        row = [axes, *(each for each in everyone if _cell(each)[0] == _cell(axes)[0])]
        column = [axes, *(each for each in everyone if _cell(each)[1] == _cell(axes)[1]), *everyone]
        self.title = _first(each.get_title("left") for each in row)
        self.x_label = _first(each.get_xlabel() for each in column)
        self.y_label = _first(each.get_ylabel() for each in row)

    def chart(self) -> Json:
        axes = self.axes
        curves = [line for line in axes.lines if line.get_transform() == axes.transData]
        rows, alone = abs(np.diff(axes.get_ylim())[0]), len(axes.figure.axes) == 1
        y_axis = _axis(axes.yaxis, self.y_label)
        y_axis.update(fixedrange=bool(axes.patches), showgrid=not axes.patches)
        row_height = _LINE_HEIGHT * (1.6 + max(name.count("<br>") for name in y_axis.get("ticktext") or [""]))
        layout = {
            "xaxis": _axis(axes.xaxis, self.x_label),
            "yaxis": y_axis,
            "shapes": [self._rule(line) for line in axes.lines if line not in curves],
            "annotations": [self._annotation(text) for text in axes.texts if isinstance(text, Annotation)],
            "height": _AXIS_HEIGHT + row_height * max(rows, 2) if axes.patches else _HEIGHT + _ALONE * alone,
            "margin": {"l": 4, "r": 12, "t": 8, "b": 4},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1c1f23"},
            "hoverlabel": {"bgcolor": "white", "align": "left", "font": {"color": "#1c1f23"}},
            "hovermode": "closest",
            "barmode": "overlay",
            "showlegend": False,
        }
        data = [*map(self._bars, axes.patches), *self._intervals(), *map(self._curve, curves)]
        across = len({_cell(each)[1] for each in axes.figure.axes})
        return {"title": self.title, "across": across, "data": data, "layout": layout}

    def _curve(self, line: Line2D) -> Json:
        xs, ys = np.asarray(line.get_xydata()).T
        tips = [
            _tip(_name(line), self._reading(self.axes.xaxis, x), self._reading(self.axes.yaxis, y), detail)
            for x, y, detail in zip(xs, ys, _details.get(line, [""] * len(xs)), strict=True)
        ]
        marked = line.get_marker() in _SYMBOLS and line.get_markevery() is None
        marker = {
            "symbol": _SYMBOLS.get(str(line.get_marker()), ("circle",))[0],
            "size": _PIXELS_A_POINT * line.get_markersize(),
            "color": "white" if _is_hollow(line) else to_hex(line.get_color()),
            "line": {"color": to_hex(line.get_color()), "width": line.get_markeredgewidth() and 1},
            "opacity": line.get_alpha() or 1,
        }
        mode = "+".join(["lines"] * (line.get_linestyle() != "None") + ["markers"] * marked)
        stroke = _stroke(line) | {"shape": _SHAPES.get(line.get_drawstyle(), "linear")}
        return {"x": _short(xs), "y": _short(ys), "mode": mode, "line": stroke, "marker": marker, **_hover(tips)}

    def _bars(self, patch: Patch) -> Json:
        """A patch is one bar, or several of five vertices each."""
        corners = patch.get_patch_transform().transform(patch.get_path().vertices).reshape(-1, 5, 2)[:, :4]
        lefts, (widths, heights) = corners[:, :, 0].min(axis=1), np.ptp(corners, axis=1).T
        tips = [
            _tip(_name(patch), self._reading(self.axes.xaxis, width), detail)
            for width, detail in zip(widths, _details.get(patch, [""] * len(widths)), strict=True)
        ]
        edge = {"color": to_hex(patch.get_edgecolor()), "width": patch.get_linewidth()}
        places = {"base": _short(lefts), "x": _short(widths), "y": _short(corners[:, :, 1].mean(axis=1))}
        marker: Json = {"color": to_hex(patch.get_facecolor()), "line": edge}
        if marker["color"] == "#ffffff":  # only its hatch shows it
            marker["pattern"] = {"shape": "/", "fgcolor": edge["color"], "size": 6}
        return {"type": "bar", "orientation": "h", **places, "width": _short(heights), "marker": marker, **_hover(tips)}

    def _intervals(self) -> Iterator[Json]:
        for each in self.axes.collections:
            if paths := each.get_paths():
                xs, ys = np.vstack([np.vstack([path.vertices, [np.nan] * 2]) for path in paths]).T
                trace = {"x": _short(xs), "y": _short(ys), "mode": "lines", "hoverinfo": "skip"}
                if isinstance(each, LineCollection):
                    yield trace | {"line": {"color": to_hex(np.asarray(each.get_color())[0]), "width": 1.5}}
                else:
                    fill = to_hex(np.asarray(each.get_facecolor())[0], keep_alpha=True)
                    yield trace | {"fill": "toself", "fillcolor": fill, "line": {"width": 0}}

    def _rule(self, line: Line2D) -> Json:
        """An `axhline` or an `axvline`."""
        (x0, y0), (x1, y1) = np.asarray(line.get_xydata()).tolist()
        across = {"xref": "paper"} if y0 == y1 else {"yref": "paper"}
        return {"type": "line", "x0": x0, "x1": x1, "y0": y0, "y1": y1, "line": _stroke(line), **across}

    def _annotation(self, text: Annotation) -> Json:
        """One that starts at a place on a linear x axis."""
        note = {"text": _escaped(text.get_text()), "x": float(text.xy[0]), "y": float(text.xy[1]), "xanchor": "left"}
        if text.xycoords != "data":  # its height is a share of the panel's
            note |= {"yref": "paper", "yanchor": "bottom", "xshift": 4, "yshift": 1.6 * text.xyann[1]}
        return note | {"showarrow": False}

    def _reading(self, axis: Axis, value: float) -> str:
        """As the axis would write it. Between named places there is nothing to read."""
        label, formatter = self.x_label if axis is self.axes.xaxis else self.y_label, axis.get_major_formatter()
        if isinstance(axis.get_major_locator(), FixedLocator):
            return ""
        shown = formatter(float(f"{value:.3g}")) if isinstance(formatter, FuncFormatter) else number(value, 4)
        return f"{label}: {shown}"


def _axis(axis: Axis, label: str) -> Json:
    logarithmic, formatter = axis.get_scale() == "log", axis.get_major_formatter()
    ends = axis.axes.get_xlim() if axis is axis.axes.xaxis else axis.axes.get_ylim()
    settings = {
        "title": {"text": _escaped(label), "standoff": 6, "font": {"size": 12}},
        "type": "log" if logarithmic else "linear",
        "range": (np.log10(ends) if logarithmic else np.array(ends)).tolist(),
        "automargin": True,
        "zeroline": False,
        "exponentformat": "none",
        "minorloglabels": "complete",
        "nticks": 5 if logarithmic else 0,  # 0 leaves it to Plotly
        "gridcolor": "#eceff2",
        "linecolor": "#9aa3ad",
    }
    if isinstance(formatter, FuncFormatter):
        places = [float(place) for place in axis.get_majorticklocs()]
        names = [_escaped(formatter(place)).replace("\n", "<br>") for place in places]
        settings |= {"tickvals": places, "ticktext": names}
    return settings


def _cell(axes: Axes) -> tuple[int, int]:
    place = axes.get_subplotspec()
    return (place.rowspan.start, place.colspan.start) if place else (0, 0)


def _first(texts: Iterable[str]) -> str:
    return _one_line(next(filter(None, texts), ""))


def _one_line(text: str) -> str:
    return text.replace("\n", " ")


def _name(artist: Artist) -> str:
    label = str(artist.get_label() or "")
    return "" if label.startswith(("_child", "_nolegend_")) else label  # matplotlib's own, for one that has none


def _escaped(text: str) -> str:
    """Plotly reads some HTML tags in any text."""
    return escape(text, quote=False)


def _tip(*parts: str) -> str:
    return "<br>".join(_escaped(line) for part in parts for line in part.splitlines() if line)


def _hover(tips: list[str]) -> Json:
    return {"hovertext": tips, "hoverinfo": "text"}


def _stroke(line: Line2D) -> Json:
    dash = _DASHES.get(str(line.get_linestyle()), "solid")
    return {"color": to_hex(line.get_color()), "width": _PIXELS_A_POINT * 0.8 * line.get_linewidth(), "dash": dash}


def _is_hollow(line: Line2D) -> bool:
    return line.get_markerfacecolor() in ("white", "none")


def _short(values: np.ndarray) -> list[float | None]:
    """JSON has no NaN, and a gap is a null."""
    return [float(f"{value:.7g}") if abs(value) < np.inf else None for value in values.tolist()]
