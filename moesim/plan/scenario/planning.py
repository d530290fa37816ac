"""A plan: tune on profile requests, confirm on the others, and keep the winner as a scenario."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any

from moesim.errors import InputError, OnlyDrops
from moesim.folder import Folder
from moesim.plan.scenario.search import Goal, Quality, Search, Trial, front
from moesim.plan.scenario.space import MEMORY, Deployment, Space, only_drops, space_of
from moesim.scenario import Comparison, load_scenario
from moesim.scenario.origin import portable
from moesim.study import startup
from moesim.study.plugins import Plugin
from moesim.study.record import Record
from moesim.study.results import Results
from moesim.study.sweep import do_runs, run_comparison
from moesim.study.workers import Workers


@dataclass(frozen=True)
class Plan:
    goal: Goal
    trials: list[Trial]  # on profile requests
    tuned: Trial  # the winner there; or the nearest miss, if none meets the goal on the other requests
    confirmed: Trial  # the same deployment on the other requests
    results: Results  # of the finalists and the scenario's own baseline, on the other requests
    notes: list[str]
    winner: dict[str, Any] | None  # as a scenario to save in the plan's folder

    @property
    def front(self) -> list[Trial]:
        return front(filter(self.goal.may_trade, self.trials))

    @property
    def met(self) -> bool:
        return self.goal.meets(self.confirmed)


@dataclass
class Planner:
    scenario: str | Path | Mapping[str, Any]
    overrides: dict[str, Any]
    folder: Folder
    workers: Workers
    plugins: Sequence[Plugin] = ()
    model: str | None = None  # that measures quality, if not the trace's
    on_run: Callable[[], None] = lambda: None

    def plan(self, goal: Goal, listed_only: bool) -> Plan:
        comparison, notes = self._with_profile()
        self.inputs, first = comparison.inputs, comparison.runs[0].scenario
        if goal.quality_loss:  # say that there is no model before the search, not after it
            from moesim.quality import scoring

            trace = self.inputs.job(first, comparison.runs[0].label, first.seeds[0]).trace
            scoring.QualityOptions(self.model).model_for(trace)
        slo = first.workload.slo
        goal = replace(goal, ttft_p99=slo.ttft) if slo and slo.ttft else goal
        space = space_of(comparison, listed_only, splits_memory=min(goal.memory, goal.tpot_p99) < inf)
        self.runtime = max(run.scenario.engine.reserve * bool(run.scenario.hardware.gpu) for run in comparison.runs)
        lossy = [each for each in space.starts if each.marked("lossy")]
        space = replace(space, starts=[each for each in space.starts if each not in lossy] or [Deployment.of({})])
        search = self._search(space, goal, min((gpu.memory for gpu in first.hardware.gpu), default=inf))
        if goal.quality_loss:
            listed = [each.settings for each in lossy]
            try:
                self._try_lossy(search, [*listed, *space.lossy])
            except OnlyDrops:
                self._try_lossy(search, [*listed, *filter(only_drops, space.lossy)])
        elif lossy:
            notes.append("Lossy policies were left out. Allow them with --quality-loss.")
        if not goal.meets(best := search.best):
            raise InputError(
                f"No deployment meets the limits. The nearest is `{best.deployment.label}`: {goal.explain(best)}."
            )
        point = {key: value for key, value in best.deployment.settings.items() if key in space.axes and "." in key}
        return self._confirm(search, Deployment.of(point | space.starts[0].settings), notes)

    def _search(self, space: Space, goal: Goal, gpu_memory: float) -> Search:
        """Within the limit on memory, as a budget. If nothing runs in that, without it, to find how much would do."""
        given = self.overrides
        if self.runtime < goal.memory < gpu_memory:
            self.overrides = given | {"budget.gpu": f"{goal.memory - self.runtime} B"}
            with suppress(InputError):
                (search := Search(space, goal, self._measure)).run()
                return search
        self.overrides = given
        (search := Search(space, goal, self._measure)).run()
        return search

    def _with_profile(self) -> tuple[Comparison, list[str]]:
        comparison = load_scenario(self.scenario, self.overrides)
        first = comparison.runs[0]
        if comparison.inputs.job(first.scenario, first.label, first.seed).profile.requests:
            return comparison, []
        self.overrides["profile"] = "50%"
        return load_scenario(self.scenario, self.overrides), ["Half of the trace's requests were set aside to tune on."]

    def _changes(self, deployments: Sequence[Deployment], tuning: bool) -> dict[str, Any]:
        policies = {each.label: each.policy for each in deployments}
        return self.overrides | {"policies": policies, "sweep": {}, "tuning": tuning}

    def _measure(self, deployments: list[Deployment]) -> list[Trial]:
        comparison = load_scenario(self.scenario, self._changes(deployments, tuning=True), self.inputs)
        records = do_runs(comparison, self.folder, self.workers, self.plugins, self.on_run)
        return self._trials(deployments, [record for _, record in records])

    def _with_quality(self, deployments: list[Deployment], tuning: bool) -> Results:
        from moesim.quality import scoring  # it loads torch

        changes, options = self._changes(deployments, tuning), scoring.QualityOptions(self.model)
        return scoring.measure_quality(self.scenario, self.folder, options, changes, plugins=self.plugins)

    def _try_lossy(self, search: Search, changes: list[dict[str, Any]]) -> None:
        """A plain run is cheap, so the real model is spent only on what that shows to be better."""
        goal, best, candidates = search.goal, search.best, []
        for change in changes:
            deployment = best.deployment.changed(change)
            levels = search.space.axes.get(MEMORY, []) if goal.tpot_p99 < inf else []
            trials = self._measure([deployment.changed({MEMORY: level}) for level in levels] or [deployment])
            candidates.append(min(trials, key=goal.rank))
        if better := list(dict.fromkeys(each.deployment for each in candidates if goal.rank(each) < goal.rank(best))):
            records = self._with_quality(better, True).records
            search.trials |= zip(better, self._trials(better, records), strict=True)

    def _confirm(self, search: Search, baseline: Deployment, notes: list[str]) -> Plan:
        goal = search.goal
        ranked = sorted(filter(goal.meets, search.trials.values()), key=goal.rank)
        # A near tie would break a limit as the best does, so the others are the best with more room to spare.
        spare = [each for each in front(ranked) if each.memory > ranked[0].memory]
        lossless = [each for each in ranked if not each.deployment.marked("lossy")][:1]
        usable = [each for each in search.tried([baseline]) if each.ok]
        entrants = list(dict.fromkeys([*usable, ranked[0], *spare[:2], *spare[-1:], *lossless]))
        finalists = sorted(filter(goal.meets, entrants), key=lambda each: (goal.rank(each), each != ranked[0]))
        deployments = [each.deployment for each in entrants]
        if any(each.marked("lossy") for each in deployments):
            results = self._with_quality(deployments, False)
        else:
            comparison = load_scenario(self.scenario, self._changes(deployments, tuning=False), self.inputs)
            results = run_comparison(comparison, self.folder, workers=self.workers, plugins=self.plugins)
        held_out = dict(zip(deployments, self._trials(deployments, results.records), strict=True))
        tuned = min(finalists, key=lambda each: goal.rank(held_out[each.deployment])[:2])  # the first with no miss
        if (first := held_out[finalists[0].deployment]).deployment != tuned.deployment:
            notes.append(
                f"`{first.deployment.label}` was best on the profile requests, but on the others "
                f"{goal.explain(first) if first.ok else 'it cannot run'}."
            )
        winner = self._as_scenario(tuned.deployment) if goal.meets(held_out[tuned.deployment]) else None
        return Plan(goal, list(search.trials.values()), tuned, held_out[tuned.deployment], results, notes, winner)

    def _as_scenario(self, winner: Deployment) -> dict[str, Any]:
        choices = {kind: choice for kind, choice in winner.policy.items() if kind != "set"}
        comparison = load_scenario(self.scenario, self._changes([winner], tuning=False), self.inputs)
        return portable(comparison.resolved() | {"policies": {"winner": choices}}, self.folder.path)

    def _trials(self, deployments: list[Deployment], records: list[Record]) -> list[Trial]:
        by_label = {label: list(seeds) for label, seeds in groupby(records, lambda record: record.row["policy"])}
        return [_trial(each, by_label[each.label], self.runtime) for each in deployments]


def _trial(deployment: Deployment, seeds: list[Record], runtime: int) -> Trial:
    if failed := [record for record in seeds if not record.ok]:
        return Trial(deployment, failed[0].row["status"])
    if obstacle := seeds[0].row.get(startup.COLUMN):
        return Trial(deployment, obstacle)

    def mean(column: str) -> float:
        return fmean(record.row[column] for record in seeds)

    if not mean("tokens"):
        return Trial(deployment, "The workload has no decode tokens, so it has no TPOT.")
    if mean("skipped"):
        return Trial(deployment, "It skips lost experts, at a loss of quality that is not measured. Use `reload`.")
    memory = max(record.row["peak_gpu_bytes"] for record in seeds) + runtime
    times = (mean("tpot_p99_ms") / 1e3, mean("ttft_p99_ms") / 1e3)
    offloads, quality = mean("misses") + mean("prefetch_issued") > 0, None
    if name := next((each for each in ("perplexity", "accuracy") if each in seeds[0].row), None):
        change = mean(f"{name}_change")
        low, high = ((1 + change) * mean(f"{name}_{end}") / (mean(name) or inf) - 1 for end in ("low", "high"))
        quality = Quality(name, change, low, high)
    return Trial(deployment, "ok", *times, memory, mean("tokens_per_s"), offloads, runtime, quality)
