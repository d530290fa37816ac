"""The figures of `moesim trace inspect`, drawn from its summary."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from moesim.report.style import BOUND, MUTED, PAGE_WIDTH, PALETTE, colours, markers, paper, save, subplots
from moesim.report.text import printable


@paper()
def plot_trace(summary: dict[str, Any], name: str, folder: Path) -> list[Path]:
    name = printable(name)[:60] + " (synthetic)" * summary["synthetic"]
    title = f"{name}: {summary['layers']} layers × {summary['experts']} experts, top-{summary['top_k']}"
    figure, axes = subplots(2, 2, (PAGE_WIDTH, 4.4))
    for draw, panel in zip((_skew, _reuse, _affinity, _hit_rates), axes.flat, strict=True):
        draw(panel, summary, "synthetic" if summary["synthetic"] else "trace")
    figure.suptitle(title)
    paths = [save(figure, folder / "routing")]
    if summary["forecasts"]:
        figure, (recall, reliability) = subplots(1, 2, (PAGE_WIDTH, 2.5))
        _forecasts(recall, reliability, summary["forecasts"])
        figure.suptitle(title)
        figure.legend(*recall.get_legend_handles_labels(), loc="outside right center")
        paths.append(save(figure, folder / "forecasts"))
    return paths


def _skew(axes: Axes, summary: dict[str, Any], _: str) -> None:
    axes.set(title="Skew", xlabel="Expert, busiest first", ylabel="Load / mean load")
    if loads := summary["skew"]["by_rank"]:
        ranks = np.arange(len(loads["mean"])) + 1
        axes.plot(ranks, loads["mean"], label="mean over layers")
        axes.fill_between(ranks, loads["least"], loads["most"], alpha=0.2, linewidth=0, label="range")
        axes.axhline(1, color=MUTED, linestyle="--", label="uniform")
        axes.legend()
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _reuse(axes: Axes, summary: dict[str, Any], label: str) -> None:
    reuse = summary["reuse"]
    axes.set(title="Temporal reuse", xlabel="Tokens apart", ylabel="Experts in common")
    axes.set_xscale("log", base=2)
    axes.set_xlim(0.85, max(2, reuse["lags"][-1]) * 1.15)
    _beside_shuffle(axes, reuse["lags"], reuse["by_lag"], reuse["shuffled_by_lag"], label)


def _affinity(axes: Axes, summary: dict[str, Any], label: str) -> None:
    real, shuffled = summary["affinity"]["by_layer"], summary["affinity"]["shuffled_by_layer"]
    axes.set(title="Cross-layer affinity", xlabel="From layer", ylabel="Usual successors chosen")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _beside_shuffle(axes, list(range(len(real))), real, shuffled, label)


def _beside_shuffle(axes: Axes, places: list[int], real: list[float], shuffled: list[float], label: str) -> None:
    axes.plot(places, np.array(real, float), marker="o", markersize=3, label=label)
    axes.plot(places, np.array(shuffled, float), color=MUTED, linestyle="--", label="shuffled")
    axes.set_ylim(0, min(1.02, axes.get_ylim()[1] * 1.1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.legend()


def _hit_rates(axes: Axes, summary: dict[str, Any], _: str) -> None:
    hits = summary["hit_rate"]
    axes.plot(hits["share"], hits["belady"], color=BOUND, linestyle="--", label="belady (bound)")
    for policy, colour, line in (("layer-lru", PALETTE[1], "-."), ("lru", PALETTE[0], "-")):
        axes.plot(hits["share"], hits[policy], color=colour, linestyle=line, label=policy)
    axes.set(
        title="Hit rate", xlabel="Cache size, as a share of all experts", ylabel="Hits", xlim=(0, 1), ylim=(0, 1.02)
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    axes.legend(loc="lower right")


def _forecasts(recall: Axes, reliability: Axes, skills: dict[str, Any]) -> None:
    """Signals with one lead share a colour and a marker, and the next gate's is dotted."""
    colour, marker = (each(name.partition(".")[2] for name in skills) for each in (colours, markers))
    reliability.plot([0, 1], [0, 1], color=BOUND, linestyle="--", linewidth=1)
    for name, skill in skills.items():
        lead = name.partition(".")[2]
        look: dict[str, Any] = {"color": colour[lead], "marker": marker[lead], "markersize": 3, "label": name}
        recall.plot(np.array(skill["recall_by_layer"], float), linestyle="-" if "observed" in skill else ":", **look)
        if "observed" in skill:
            points = np.array([skill["predicted"], skill["observed"]], float)
            reliability.plot(*points[:, ~np.isnan(points[0])], **look)
    recall.set(title="Recall of the top k", xlabel="Layer at which it is forecast", ylabel="Recall")
    recall.xaxis.set_major_locator(MaxNLocator(integer=True))
    reliability.set(title="Reliability", xlabel="Forecast probability", ylabel="Share chosen", xlim=(0, 1), ylim=(0, 1))
    for axis in (recall.yaxis, reliability.xaxis, reliability.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
