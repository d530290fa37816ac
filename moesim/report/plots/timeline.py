"""A few steps of the baseline and the best policy, span by span."""

import re
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch, PathPatch

from moesim.engine.metrics.timeline import Span
from moesim.report.finding import compared_pair
from moesim.report.perfetto import LANES
from moesim.report.plots.canvas import Plot, legend, panels, title
from moesim.report.plots.charts import on_hover
from moesim.report.plots.stacks import bars
from moesim.report.ranking import Entry, Ranking
from moesim.report.style import PALETTE

_STEPS = 2
_MOST_GPUS, _MOST_SPANS = 4, 2500  # of a run; a browser takes seconds over many more
_KINDS = {  # by a pattern of the spans' names
    "shared layers": ("layer", PALETTE[0]),
    "router": ("router", PALETTE[5]),
    "offload checks": ("offload", PALETTE[7]),
    "all-to-all": ("dispatch|combine", PALETTE[4]),
    "demand load": ("demand", PALETTE[1]),
    "late prefetch": ("late", PALETTE[3]),
    "prefetch": ("prefetch", PALETTE[6]),
    "experts": ("", PALETTE[2]),
}


def draw(ranking: Ranking) -> Iterator[Plot]:
    entries = [entry for entry in reversed(compared_pair(ranking)) if entry.records[0].timeline]
    if not entries:
        return
    recorded = {entry: _of_some_gpus(entry.records[0].timeline or []) for entry in entries}
    starts, length, when = _window(recorded)
    later = {entry: sorted((s for s in recorded[entry] if s.end > starts[entry]), key=_start) for entry in entries}
    length = min([length, *(each[_MOST_SPANS].start - starts[e] for e, each in later.items() if each[_MOST_SPANS:])])
    shown = {entry: [span for span in later[entry] if span.start < starts[entry] + length] for entry in entries}
    lanes = sorted({(span.gpu, LANES.index(span.lane)) for spans in shown.values() for span in spans})
    figure, axes = panels(len(entries), 1, 0.45 + 0.15 * len(lanes), wide=True)
    drawn = set()
    for each, entry in zip(axes[:, 0], entries, strict=True):
        drawn |= _fill(each, shown[entry], lanes, starts[entry])
        each.set_xlim(0, 1e3 * length)
        title(each, entry.title, [entry])
    axes[-1, 0].set_xlabel("Time (ms)")
    legend(figure, {kind: Patch(facecolor=colour) for kind, (_, colour) in _KINDS.items() if kind in drawn})
    gpus, count = len({gpu for gpu, _ in lanes}), max(entry.gpus for entry in entries)
    left_out = f" It shows {gpus} of {count} GPUs." * (gpus < count)
    caption = f"The same stretch of each run, from {when}. A gap in a row of compute is a wait.{left_out}"
    caption += " `timelines/` has more, for Perfetto."
    yield Plot(figure, caption, entries)


def _start(span: Span) -> float:
    return span.start


def _of_some_gpus(spans: list[Span]) -> list[Span]:
    gpus = sorted({span.gpu for span in spans})
    chosen = {gpus[index] for index in np.linspace(0, len(gpus) - 1, _MOST_GPUS).round().astype(int)}
    return [span for span in spans if span.gpu in chosen]


def _window(recorded: dict[Entry, list[Span]]) -> tuple[dict[Entry, float], float, str]:
    """When it starts in each run, its length, and that in words. A run's start is unlike the rest: caches are cold."""
    # Each stage's record stops at its own limit, and what follows would look like a wait.
    ends = {entry: min({s.gpu: s.end for s in sorted(spans, key=_start)}.values()) for entry, spans in recorded.items()}
    arrays = {entry: entry.records[0].arrays for entry in recorded}
    if not (tokens := min(int((arrays[entry]["token_ends"] <= end).sum()) for entry, end in ends.items())):
        return dict.fromkeys(recorded, 0.0), max(ends.values()), "the start of the run"
    token = tokens // 2
    starts = {entry: float(each["token_ends"][token] - each["token_seconds"][token]) for entry, each in arrays.items()}
    length = _STEPS * max(float(each["token_seconds"][token]) for each in arrays.values())
    return starts, length, f"the step that made decode token {token + 1:,}"


def _fill(axes: Axes, spans: list[Span], lanes: list[tuple[int, int]], start: float) -> set[str]:
    """Return the kinds that it drew."""
    by_kind: dict[str, list[Span]] = {}
    for span in spans:
        kind = next(kind for kind, (pattern, _) in _KINDS.items() if re.match(pattern, span.name))
        by_kind.setdefault(kind, []).append(span)
    for kind, own in by_kind.items():
        lefts, rights = 1e3 * (np.array([(span.start, span.end) for span in own]).T - start)
        rows = np.array([lanes.index((span.gpu, LANES.index(span.lane))) for span in own])
        fill = np.array(to_rgb(_KINDS[kind][1]))  # its edge is darker: a white one would hide a short span
        patch = PathPatch(bars(rows, lefts, rights - lefts), fc=fill, ec=0.7 * fill, linewidth=0.1, label=kind)
        on_hover(axes.add_artist(patch), (span.name for span in own))
    several = len({gpu for gpu, _ in lanes}) > 1
    axes.set_yticks(range(len(lanes)), [f"GPU {gpu} " * several + LANES[lane] for gpu, lane in lanes])
    axes.set_ylim(len(lanes) - 0.5, -0.5)
    axes.grid(False, axis="y")
    return set(by_kind)
