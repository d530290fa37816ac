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
from moesim.report.manifest import FRONT, SEARCH, WINNER
from moesim.report.ranking import Ranking
from moesim.report.summary import Verdict
from moesim.report.text import listed, printable
from moesim.study.trust import known_error
from moesim.tables import write_table
from moesim.units import format_seconds, format_size

_CLEARLY_LESS = 0.99  # of the winner's memory
_NO_WINNER = "The best deployments on the profile requests miss the limits on the others, so there is no winner."


def describe_plan(plan: Plan) -> Iterator[str]:
    yield f"{_aim(plan)}:"
    yield f"  {_name(plan.tuned)}"
    for requests, trial in (("the profile requests, which chose it", plan.tuned), ("other requests", plan.confirmed)):
        figures, *loss = _measured(trial)
        yield f"  on {requests}: {figures}"
        yield from (f"    {each}" for each in loss)
    yield from _smaller(plan)
    yield from _certainty(plan)
    if plan.confirmed.runtime:
        yield f"The memory includes {format_size(plan.confirmed.runtime)} for the runtime and activations."
    quality = plan.confirmed.quality
    if quality and max(quality.loss(quality.low), quality.loss(quality.high)) > plan.goal.quality_loss:
        yield "note: The interval of the loss of quality reaches past the limit. Replay more requests to narrow it."
    winner = next(each for each in plan.results.records if each.row["policy"] == plan.tuned.deployment.label)
    yield f"trust: {known_error(winner.scenario)}"
    yield from (f"note: {printable(note)}" for note in plan.notes)


def _aim(plan: Plan) -> str:
    goal, p99 = plan.goal, "p99 time per output token (TPOT)"
    if goal.tpot_p99 < inf:
        aim = f"needs the least memory for a {p99} within {format_seconds(goal.tpot_p99)}"
    else:
        aim = f"has the lowest {p99}" + (f" within {format_size(goal.memory)}" if goal.memory < inf else "")
    return f"Of {len(plan.trials)} deployments tried{' on synthetic routing' * _synthetic(plan)}, this {aim}"


def _measured(trial: Trial) -> Iterator[str]:
    yield f"p99 TPOT of {format_seconds(trial.tpot_p99)} in {format_size(trial.memory)} of GPU memory"
    if (quality := trial.quality) and trial.deployment.marked("lossy"):
        interval = f"95% interval {quality.low:+.2%} to {quality.high:+.2%}"
        yield f"{quality.measure} {quality.change:+.2%} ({'no interval' if isnan(quality.low) else interval})"


def _smaller(plan: Plan) -> Iterator[str]:
    """What less memory than the winner's would give."""
    if smaller := [trial for trial in plan.front if trial.memory < _CLEARLY_LESS * plan.tuned.memory]:
        best = min(smaller, key=lambda trial: trial.tpot_p99)
        past = ", and misses the limit" * (best.tpot_p99 > plan.goal.tpot_p99)
        yield f"The fastest with less memory has a {next(_measured(best))}{past}."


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
        from moesim.report.plans.front import draw_deployments

        figure = draw_deployments(plan, _name, _synthetic(plan), folder)
        write_text(folder / f"{FRONT}.json", json.dumps({"verdict": _verdict(plan), "figure": figure[1:]}))


def _figures(trial: Trial) -> dict[str, float]:
    return {
        "tpot_p99_ms": 1e3 * trial.tpot_p99,
        "ttft_p99_ms": 1e3 * trial.ttft_p99,
        "tokens_per_s": trial.tokens_per_s,
        "peak_gpu_bytes": trial.memory - trial.runtime,
        "runtime_bytes": trial.runtime,
        "quality_loss": trial.quality_loss,
    }


def _verdict(plan: Plan) -> Verdict:
    label = printable(plan.tuned.deployment.label)
    if not plan.met:
        return Verdict(label, [_NO_WINNER, _nearest(plan).replace("`", "")], [], [])
    figures = f"On other requests than those that chose it, it has a {'; '.join(_measured(plan.confirmed))}."
    return Verdict(
        label, [f"{_aim(plan)}: {_name(plan.tuned)}.", figures], list(_smaller(plan)), list(_certainty(plan))
    )


def _name(trial: Trial) -> str:
    return printable(trial.deployment.label) + " (lossy)" * trial.deployment.marked("lossy")


def _synthetic(plan: Plan) -> bool:
    return any(record.row["synthetic"] for record in plan.results.records)
