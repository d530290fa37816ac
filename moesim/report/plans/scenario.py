"""What `moesim plan` prints and draws for a scenario."""

import json
from collections.abc import Iterator
from math import inf, isnan
from pathlib import Path

import pandas as pd
import yaml

from moesim.files import write_text
from moesim.plan.scenario.planning import Plan
from moesim.plan.scenario.search import Trial
from moesim.report.manifest import FRONT
from moesim.report.ranking import Ranking
from moesim.report.summary import Verdict
from moesim.report.text import listed, printable
from moesim.tables import write_table
from moesim.units import format_seconds, format_size

WINNER, SEARCH = "winner.yaml", "search.csv"
_NO_WINNER = "The best deployments on the profile requests miss the limits on the others, so there is no winner."


def describe_plan(plan: Plan) -> Iterator[str]:
    yield f"{_aim(plan)}:"
    yield f"  {_name(plan.tuned)}"
    for requests, trial in (("profile requests", plan.tuned), ("the other requests", plan.confirmed)):
        figures, *loss = _measured(trial)
        yield f"  on {requests}: {figures}"
        yield from (f"    {each}" for each in loss)
    yield from _certainty(plan)
    if plan.confirmed.runtime:
        yield f"The memory includes {format_size(plan.confirmed.runtime)} for the runtime and activations."
    quality = plan.confirmed.quality
    if quality and max(quality.loss(quality.low), quality.loss(quality.high)) > plan.goal.quality_loss:
        yield "note: The interval of the loss of quality reaches past the limit. Replay more requests to narrow it."
    yield from (f"note: {printable(note)}" for note in plan.notes)


def _aim(plan: Plan) -> str:
    aim = "least memory" if plan.goal.tpot_p99 < inf else "lowest p99 TPOT"
    return f"The {aim} of {len(plan.trials)} deployments tried{' on synthetic routing' * _synthetic(plan)}"


def _measured(trial: Trial) -> Iterator[str]:
    yield f"p99 TPOT {format_seconds(trial.tpot_p99)}, {format_size(trial.memory)} of GPU memory"
    if (quality := trial.quality) and trial.deployment.marked("lossy"):
        interval = f"95% interval {quality.low:+.2%} to {quality.high:+.2%}"
        yield f"{quality.measure} {quality.change:+.2%} ({'no interval' if isnan(quality.low) else interval})"


def _certainty(plan: Plan) -> Iterator[str]:
    """What the other requests can tell of the winner's p99 TPOT: against its limit, or else against the finalists'."""
    entries = {entry.label: entry for entry in Ranking(plan.results).ran}
    winner = entries.pop(printable(plan.tuned.deployment.label))
    p99 = winner.statistic("p99").estimate
    if not p99.has_interval:
        yield "There are too few independent requests for an interval, so another deployment may be as good."
    elif plan.goal.tpot_p99 < p99.high:
        yield f"The 95% interval of that p99 reaches {format_seconds(p99.high)}, past the limit."
    elif plan.goal.tpot_p99 == inf and (tied := [f"`{name}`" for name in entries if winner.ties(entries[name], "p99")]):
        yield f"On the other requests it ties with {listed(tied)}."


def describe_miss(plan: Plan) -> str:
    return f"{_NO_WINNER} {_nearest(plan)}"


def _nearest(plan: Plan) -> str:
    trial = plan.confirmed
    return f"The nearest is `{_name(trial)}`: {plan.goal.explain(trial) if trial.ok else trial.status.rstrip('.')}."


def plan_names(draw: bool) -> list[str]:
    return [WINNER, SEARCH, *([f"{FRONT}.png", f"{FRONT}.pdf", f"{FRONT}.json"] if draw else [])]


def save_plan(plan: Plan, draw: bool, folder: Path) -> None:
    """The winner, every trial, and with `draw` the Pareto front."""
    if plan.winner:
        write_text(folder / WINNER, yaml.safe_dump(plan.winner, sort_keys=False, allow_unicode=True))
    on_front = set(plan.front)
    rows = [
        {
            "deployment": trial.deployment.label,
            "status": trial.status,
            **({} if not trial.ok else _figures(trial)),
            "meets_limits": plan.goal.meets(trial),
            "on_front": trial in on_front,
            "lossy": trial.deployment.marked("lossy"),
            "synthetic": _synthetic(plan),
        }
        for trial in sorted(plan.trials, key=plan.goal.rank)
    ]
    write_table(pd.DataFrame(rows), folder / SEARCH)
    if draw:
        _draw_front(plan, folder)


def _figures(trial: Trial) -> dict[str, float]:
    return {
        "tpot_p99_ms": 1e3 * trial.tpot_p99,
        "ttft_p99_ms": 1e3 * trial.ttft_p99,
        "tokens_per_s": trial.tokens_per_s,
        "peak_gpu_bytes": trial.memory - trial.runtime,
        "runtime_bytes": trial.runtime,
        "quality_loss": trial.quality_loss,
    }


def _draw_front(plan: Plan, folder: Path) -> None:
    from moesim.report.plans.front import FrontFigure
    from moesim.report.style import paper

    ran = list(filter(plan.goal.may_trade, plan.trials))
    lossy = [trial for trial in ran if trial.deployment.marked("lossy")]
    chosen = ("winner" if plan.met else "nearest miss") + " (lossy)" * plan.tuned.deployment.marked("lossy")
    with paper():
        figure = FrontFigure(lambda trial: (trial.memory / 1e9, trial.tpot_p99 * 1e3), _name)
        figure.mark([each for each in ran if each not in lossy], "tried", "tried")
        figure.mark(lossy, "tried, lossy", "lossy")
        figure.mark([e for e in plan.trials if e.ok and e not in ran], "past the quality or TTFT limit", "hollow")
        figure.mark(plan.front, "Pareto front", "front", drawstyle="steps-post")
        figure.mark([plan.confirmed] * plan.confirmed.ok, f"{chosen}, on other requests", "winner", mfc="none")
        figure.mark([plan.tuned], chosen, "winner")
        figure.limit("limit on memory", x=plan.goal.memory / 1e9)
        figure.limit("limit on TPOT", y=plan.goal.tpot_p99 * 1e3)
        title = "Deployments tried on the profile requests" + "\n(synthetic routing)" * _synthetic(plan)
        caption = "No deployment tried is both smaller and faster than one on the front."
        labels = {"xlabel": "Peak memory of a GPU (GB)", "ylabel": "p99 TPOT (ms)"}
        drawn = figure.save(folder, title, "What does more memory buy?", caption, **labels)
    write_text(folder / f"{FRONT}.json", json.dumps({"verdict": _verdict(plan), "figure": drawn[1:]}))


def _verdict(plan: Plan) -> Verdict:
    label = printable(plan.tuned.deployment.label)
    if not plan.met:
        return Verdict(label, [_NO_WINNER, _nearest(plan).replace("`", "")], [])
    figures = f"On requests that it was not chosen on: {', '.join(_measured(plan.confirmed))}."
    return Verdict(label, [f"{_aim(plan)}: {_name(plan.tuned)}.", figures], list(_certainty(plan)))


def _name(trial: Trial) -> str:
    return printable(trial.deployment.label) + " (lossy)" * trial.deployment.marked("lossy")


def _synthetic(plan: Plan) -> bool:
    return any(record.row["synthetic"] for record in plan.results.records)
