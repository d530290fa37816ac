"""The figure of a plan's Pareto front: of fleets, or of a scenario's deployments."""

import textwrap
from collections.abc import Callable, Sequence
from math import inf
from pathlib import Path
from typing import Any

from moesim.plan.fleet import matching, search
from moesim.plan.scenario import planning
from moesim.report.manifest import FRONT
from moesim.report.plots.canvas import legend
from moesim.report.plots.charts import Drawn, charts, legend_keys, on_hover
from moesim.report.style import BOUND, COLUMN, MUTED, PALETTE, SMALL, paper, save, subplots
from moesim.report.text import printable
from moesim.units import format_seconds

_LOOKS: dict[str, dict[str, Any]] = {
    "tried": {"marker": "o", "color": MUTED, "markersize": 2.5, "alpha": 0.6, "markeredgewidth": 0},
    "lossy": {"marker": "X", "color": PALETTE[3], "markersize": 4.5},
    "hollow": {"marker": "o", "color": BOUND, "markersize": 3.7, "mfc": "none", "markeredgewidth": 0.6},
    "front": {"marker": "o", "color": PALETTE[0], "markersize": 3, "linestyle": "-"},
    "second front": {"marker": "s", "color": PALETTE[2], "markersize": 3, "linestyle": "-"},
    "winner": {"marker": "*", "color": PALETTE[1], "markersize": 9},
}


@paper()
def draw_fleets(plan: search.Plan, trials: list[matching.Trial], folder: Path) -> Drawn:
    """Tokens a second for each GPU against those for each user."""

    def details(trial: matching.Trial) -> str:
        load = f"{trial.design.concurrency * plan.copies:,} requests in flight"
        return "\n".join(
            [*textwrap.wrap(str(trial.design), 45), load, f"p99 TTFT {format_seconds(trial.figures.ttft_p99)}"]
        )

    asked, estimated = plan.question, [each for each in trials if not each.confirmed]
    figure = _FrontFigure(lambda trial: (1 / trial.figures.tpot, plan.per_gpu(trial)), details)
    figure.mark(estimated, "estimated", "tried")
    figure.mark(matching.front([each for each in estimated if each.split]), "best with prefill apart", "front")
    figure.mark(matching.front([e for e in estimated if not e.split]), "best with one pool", "second front")
    figure.mark([each for each in trials if each.confirmed], "simulated whole", "hollow")
    figure.mark([plan.best], "winner" if plan.met else "nearest miss", "winner")
    figure.limit("limit on TPOT", x=1 / asked.tpot or inf)
    within = all(each.figures.ttft_p99 <= asked.ttft < inf for each in trials)
    title = (
        f"{asked.gpus} × {printable(asked.gpu)}, {asked.prompt:,} tokens in and {asked.output:,} out;\n"
        + f"p99 TTFT within {format_seconds(asked.ttft)}; " * within
        + ("recorded routing" if plan.bench.base.trace.file else "synthetic routing")
    )
    caption = (
        "Each point is a fleet at some load, and upper right is better. Estimates are put together from runs of single "
        "servers, and the most promising were then simulated whole."
    )
    labels = {"xlabel": "Tokens/s for each user", "ylabel": "Output tokens/s for each GPU"}
    return figure.save(folder, title, "What does speed for each user cost?", caption, xlim=0, **labels)


@paper()
def draw_deployments(plan: planning.Plan, name: Callable[[Any], str], synthetic: bool, folder: Path) -> Drawn:
    """p99 TPOT against memory. `name` gives a trial's name."""
    ran = list(filter(plan.goal.may_trade, plan.trials))
    lossy = [trial for trial in ran if trial.deployment.marked("lossy")]
    chosen = ("winner" if plan.met else "nearest miss") + " (lossy)" * plan.tuned.deployment.marked("lossy")
    figure = _FrontFigure(lambda trial: (trial.memory / 1e9, trial.tpot_p99 * 1e3), name)
    figure.mark([each for each in ran if each not in lossy], "tried", "tried")
    figure.mark(lossy, "tried, lossy", "lossy")
    figure.mark(
        [each for each in plan.trials if each.ok and each not in ran], "past the quality or TTFT limit", "hollow"
    )
    figure.mark(plan.front, "Pareto front", "front", drawstyle="steps-post")
    figure.mark([plan.confirmed] * plan.confirmed.ok, f"{chosen}, on other requests", "winner", mfc="none")
    figure.mark([plan.tuned], chosen, "winner")
    figure.limit("limit on memory", x=plan.goal.memory / 1e9)
    figure.limit("limit on TPOT", y=plan.goal.tpot_p99 * 1e3)
    title = "Deployments tried on the profile requests" + "\n(synthetic routing)" * synthetic
    caption = "No deployment tried is both smaller and faster than one on the front."
    labels = {"xlabel": "Peak memory of a GPU (GB)", "ylabel": "p99 TPOT (ms)"}
    return figure.save(folder, title, "What does more memory buy?", caption, **labels)


class _FrontFigure:
    def __init__(self, place: Callable[[Any], tuple[float, float]], details: Callable[[Any], str]) -> None:
        """A trial stands at its `place`, and the page gives its `details` under the pointer."""
        self._place, self._details = place, details
        self._figure, self._axes = subplots(size=(COLUMN, 2.6))

    def mark(self, trials: Sequence[Any], label: str, look: str, **more: Any) -> None:
        if trials:
            places = zip(*map(self._place, trials), strict=True)
            [line] = self._axes.plot(*places, label=label, **({"linestyle": ""} | _LOOKS[look] | more))
            on_hover(line, map(self._details, trials))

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
