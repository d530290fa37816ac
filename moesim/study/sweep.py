"""Runs a comparison: each policy at each sweep point with each seed, saving every run as it ends."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any, Protocol

import yaml

from moesim.engine import Job, Outcome, check_needs, simulate
from moesim.errors import Infeasible, InputError, located
from moesim.folder import Folder
from moesim.policies.objects import PolicyObject, offer
from moesim.policies.registry import find
from moesim.privacy import shareable, without_paths
from moesim.scenario import Comparison, Run
from moesim.scenario.inputs import Inputs
from moesim.scenario.origin import portable
from moesim.study import startup
from moesim.study.plugins import Plugin, blamed_on, ensure_loaded
from moesim.study.record import Record
from moesim.study.results import Results, run_file
from moesim.study.trust import hit_rate_spread
from moesim.study.workers import Workers


@dataclass(frozen=True)
class Task:
    run: Run
    plugins: Sequence[Plugin]
    timeline: bool
    given: Sequence[PolicyObject] = ()

    def name(self, digests: dict[str, str]) -> str:
        """The same for the same work, so that a killed sweep finds what it had finished."""
        run, plugins = self.run, [plugin.digest for plugin in self.plugins]
        work = [version("moesim"), run.label, run.seed, run.point, run.spelled_out, digests, plugins, self.timeline]
        return hashlib.sha256(json.dumps(work).encode()).hexdigest()[:16]

    def do(self, inputs: Inputs, simulate: Callable[[Job], Outcome] = simulate) -> Record:
        run = self.run
        ensure_loaded(self.plugins)  # this may be another process
        offer(self.given)
        policies = [find(each.kind, each.name) for each in run.scenario.choices(run.label)]
        row = first_cells(run)
        row |= {mark: any(getattr(policy, mark) for policy in policies) for mark in ("bound", "lossy")}
        row["synthetic"], provenance = not run.scenario.trace.file, {}
        try:
            job = inputs.job(run.scenario, run.label, run.seed, self.timeline)
            row["synthetic"] = job.trace.provenance.synthetic
            provenance = shareable(asdict(job.trace.provenance))
            provenance["sha256"] = inputs.digests.get(run.scenario.trace.file or "")
            row["hit_rate_spread"] = hit_rate_spread(provenance)
            check_needs(job)
            with blamed_on(self.plugins):
                outcome = simulate(job)
        except Infeasible as reason:
            scenario, status = without_paths([run.spelled_out, str(reason)])
            return Record(row | {"status": status}, scenario, provenance)
        row |= {"status": "ok", **outcome.figures, "lossy": row["lossy"] or outcome.figures["skipped"] > 0}
        if obstacles := startup.why_not(run.scenario, run.label, outcome.arrays):
            row[startup.COLUMN] = " ".join(obstacles)
        scenario, notes = without_paths([run.spelled_out, obstacles + outcome.notes])
        return Record(row, scenario, provenance, notes, outcome.arrays, outcome.timeline)


class Executor(Protocol):
    """Does a comparison's tasks in its own way, and yields each one's name and record as it ends."""

    identity: str  # of whatever else decides its results

    def __call__(self, tasks: dict[str, Task], inputs: Inputs) -> Iterator[tuple[str, Record]]: ...


def run_comparison(
    comparison: Comparison,
    folder: Folder | None = None,
    *,
    workers: Workers = Workers(),  # noqa: B008
    plugins: Sequence[Plugin] = (),
    timeline: bool = False,
    on_run: Callable[[], None] = lambda: None,
    executor: Executor | None = None,
) -> Results:
    """Each run is saved in `folder` as it ends. The results are made for that folder, and not yet saved."""
    with located(comparison.name):
        for label, reason in _unserved(comparison).items():
            raise InputError(f"policies.{label}: {reason}")
        records = do_runs(comparison, folder, workers, plugins, on_run, timeline, executor)
        if not any(record.ok for _, record in records):
            raise Infeasible(records[0][1].row["status"])
    swept, names = list(comparison.runs[0].point), [name for name, _ in records]
    scenario = portable(comparison.resolved(), folder.path) if folder else comparison.resolved()
    return Results(comparison.title, swept, scenario, [record for _, record in records], names, comparison.files)


def do_runs(
    comparison: Comparison,
    folder: Folder | None,
    workers: Workers,
    plugins: Sequence[Plugin],
    on_run: Callable[[], None],
    timeline: bool = False,
    executor: Executor | None = None,
) -> list[tuple[str, Record]]:
    """Each run's name and record, in order. Those that an unfinished attempt left in `folder` are not done again."""
    inputs = comparison.inputs
    for run in comparison.runs:  # so that every file is read, and any fault in one is found, before anything runs
        with suppress(Infeasible):
            inputs.job(run.scenario, run.label, run.seed)
    for path, digest in comparison.runs[0].scenario.sha256.items():
        if inputs.digests.get(path, digest) != digest:
            raise InputError(f"{path} has changed since this scenario was saved. Remove `sha256` to run it as it is.")
    tasks = [Task(run, plugins, timeline, inputs.objects.policies) for run in comparison.runs]
    decisive = inputs.digests | inputs.objects.identity | ({"": executor.identity} if executor else {})
    names = [task.name(decisive) for task in tasks]
    records = {}
    if folder:
        folder.require(map(run_file, names))
        saved = (name for name in names if folder.unfinished(run_file(name)))
        records = {name: Record.load(folder.path / run_file(name)) for name in saved}
    to_do = {name: task for name, task in zip(names, tasks, strict=True) if name not in records}
    for _ in range(len(tasks) - len(to_do)):
        on_run()
    calls = {name: task.do for name, task in to_do.items()}
    for name, record in executor(to_do, inputs) if executor else workers.do(calls, inputs):
        records[name] = record
        if folder and record.ok:
            with folder.staging() as stage:
                record.save(stage / run_file(name))
        on_run()
    return [(name, records[name]) for name in names]


def first_cells(run: Run) -> dict[str, Any]:
    """Those of a run's row that say which run it is."""
    return {"policy": run.label, "seed": run.seed, **{key: _cell(value) for key, value in run.point.items()}}


def _unserved(comparison: Comparison) -> dict[str, Infeasible]:
    """The policies that need something which no sweep point has, and what that is."""
    served, unserved = set(), {}
    for run in comparison.runs:
        with suppress(Infeasible):
            job = comparison.inputs.job(run.scenario, run.label, run.seed)
            try:
                check_needs(job)
                served.add(run.label)
            except Infeasible as reason:
                unserved[run.label] = reason
    return {label: reason for label, reason in unserved.items() if label not in served}


def _cell(value: Any) -> Any:
    """A swept value as one cell of the table."""
    if isinstance(value, dict | list) or value is None:
        return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6).strip()[1:-1]
    return value
