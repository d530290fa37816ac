"""What running only the chosen experts gains over running them all, beside the most that it could."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from moesim.report.intervals import Estimate
from moesim.report.plots.canvas import Looks, Plot, about_intervals, legend, small_multiples
from moesim.report.plots.curves import rows_by_other_keys, series
from moesim.report.ranking import Entry, Ranking, by_label
from moesim.report.style import BOUND
from moesim.system.model import Model
from moesim.units import format_size

_SIZE_KEYS = ("model.expert_params", "model.expert_size", "model.expert_bits")
_MOST_PANELS = 6
_MARGIN = 1.2  # the bound runs this far past the measured sizes
_BOUND_LOOK: dict[str, Any] = {"color": BOUND, "linestyle": "--", "linewidth": 1.0, "zorder": 2}


def draw(ranking: Ranking) -> Iterator[Plot]:
    dense = {entry.point: entry for entry in reversed(ranking.ran) if _is_dense(entry)}
    rows = {
        name: sparse
        for name, entries in rows_by_other_keys(ranking, _SIZE_KEYS).items()
        if (sparse := [entry for entry in entries if entry.point in dense and not _is_dense(entry)])
    }
    if not rows:
        return
    looks, shown = Looks(ranking), dict(list(rows.items())[:_MOST_PANELS])

    def fill(axes: Axes, entries: list[Entry]) -> None:
        models = {entry: Model.model_validate(entry.scenario["model"]) for entry in entries}
        sizes = {entry: float(model.expert_bytes.mean()) for entry, model in models.items()}
        entries = sorted(entries, key=lambda entry: sizes[entry])
        span = np.geomspace(sizes[entries[0]] / _MARGIN, sizes[entries[-1]] * _MARGIN)
        axes.plot(span, sparsity_bound(models[entries[0]], span), label="bound", **_BOUND_LOOK)
        for label, own in by_label(entries).items():
            gains = [gain.estimate for entry in own if (gain := entry.gain(dense[entry.point]))]
            series(axes, [Estimate(sizes[entry]) for entry in own], gains, looks.line(label), own)
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter=lambda size, _: format_size(size), minor_locator=NullLocator())
        axes.locator_params(axis="x", numticks=3)
        if span[-1] < 10 * span[0]:  # it may hold no power of ten
            axes.set_xticks(sorted({sizes[entries[0]], sizes[entries[-1]]}))

    figure = small_multiples(shown, fill, "Size of an expert", "Speed-up over dense", sharey=True)
    entries = [entry for own in shown.values() for entry in own]
    legend(figure, looks.keys(entries) | {"bound: 1 / ((1 − ρ) + ρk/E)": Line2D([], [], **_BOUND_LOOK)})
    caption = (
        f"The speed-up in mean {ranking.measure} from running a token's k experts instead of all E. In the bound, "
        "ρ is the experts' share of the bytes of weights that the dense model reads for a token. Launches, attention "
        "and batching all lower the gain. It bounds only the reading of resident weights, so offloading can pass it."
    )
    left_out = f" It shows {len(shown)} of {len(rows)} combinations of the other keys." * (len(shown) < len(rows))
    yield Plot(figure, caption + about_intervals(entries) + left_out, entries)


def sparsity_bound(model: Model, expert_bytes: np.ndarray) -> np.ndarray:
    """Amdahl's law, if time were only the reading of weights. An embedding is looked up, not read whole."""
    shared = max(model.shared_bytes - model.embedding.bytes, 0)
    routed = model.layers * model.experts * expert_bytes
    share = routed / (routed + shared)
    return 1 / (1 - share + share * model.top_k / model.experts)


def _is_dense(entry: Entry) -> bool:
    """Whether every expert ran for every token."""
    record = entry.records[0]
    tokens = record.arrays["expert_tokens"]
    return bool(tokens.min() == tokens.max() >= record.row["tokens"])
