"""The functions of `import moesim`: run, compare, build, and open earlier results."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd

from moesim.engine import Fleet, check_needs
from moesim.errors import InputError, located, suggest
from moesim.report.columns import ranking_table
from moesim.report.publish import publish, redraw, results_folder
from moesim.report.ranking import Ranking
from moesim.scenario import load_scenario
from moesim.study.plugins import load_plugins
from moesim.study.results import Results
from moesim.study.sweep import run_comparison
from moesim.study.workers import Workers


def run(
    scenario: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    plugins: Sequence[str | Path] = (),
    timeline: bool = False,
    report: bool = True,
    force: bool = False,
) -> pd.DataFrame:
    """Run a scenario, from its file or as a mapping, and return one row for each policy, sweep point and seed.

    `overrides` has dotted keys, as `--set` does. With `out`, it also writes what `moesim run` writes. A `Trace` may
    stand for a path, and a policy's class or instance for its name. Bad input raises InputError.
    """
    loaded = load_plugins(plugins)
    comparison = load_scenario(scenario, overrides)
    do = partial(run_comparison, comparison, workers=Workers(jobs, scheduler), plugins=loaded, timeline=timeline)
    if out is None:
        return _table(do())
    with results_folder(Path(out), comparison, force=force, report=report, timeline=timeline) as folder:
        results = do(folder)
        publish(results, folder, report, jobs=jobs)
    return _table(results)


def compare(results: pd.DataFrame | str | Path, baseline: str | None = None) -> pd.DataFrame:
    """Rank the policies of a folder of results, or of some or all rows of a table that `run` returned.

    It has a row for each policy and sweep point, as `ranking.csv` has: latencies and speed-ups over `baseline`, by
    default the first policy, with 95% intervals and ties. A table that was saved or joined to another is refused.
    """
    found = _results_of(results) if isinstance(results, pd.DataFrame) else Results.load(Path(results))
    labels = list(dict.fromkeys(found.table["policy"]))
    baseline = labels[0] if baseline is None else baseline
    if baseline not in labels:
        raise InputError(f"No policy of these results is labelled '{baseline}'. {suggest(baseline, labels)}")
    ranking = Ranking(replace(found, records=sorted(found.records, key=lambda each: each.row["policy"] != baseline)))
    for point in ranking.points:
        seeds = {frozenset(record.row["seed"] for record in entry.records) for entry in point.entries}
        if point.baseline.records[0].row["policy"] != baseline or len(seeds) > 1:
            raise InputError(f"A speed-up needs rows of '{baseline}' with the same sweep point and seeds. Keep them.")
    return ranking_table(ranking)


def build(
    scenario: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    policy: str | None = None,
    seed: int = 0,
) -> Fleet:
    """The unstarted Fleet of one run: that of the label `policy`, by default the first.

    Start SimPy processes of your own on `fleet.env`. `fleet.run().figures` is then the run's row of results.
    """
    comparison = load_scenario(scenario, {**(overrides or {}), "seed": seed})
    labels = list(dict.fromkeys(each.label for each in comparison.runs))
    with located(comparison.name):
        if policy is not None and policy not in labels:
            raise InputError(f"There is no policy labelled '{policy}'. {suggest(policy, labels)}")
        first, *others = (each for each in comparison.runs if each.label == (policy or labels[0]))
        if varied := [key for key, value in first.point.items() if any(each.point[key] != value for each in others)]:
            raise InputError(f"A fleet is one run, and `{varied[0]}` is swept. Give one value for it in `overrides`.")
        job = comparison.inputs.job(first.scenario, first.label, first.seed)
        check_needs(job)
        return Fleet(job).settle()


def load_results(folder: str | Path) -> pd.DataFrame:
    """The table of an earlier run."""
    return _table(Results.load(Path(folder)))


def plot(folder: str | Path) -> None:
    """Draw the plots and the report again from saved results."""
    redraw(Path(folder))


class _Runs(str):
    """A table's link to its tokens' latencies, kept in `attrs`. It is a string so that pandas can save the table."""

    results: Results

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _table(results: Results) -> pd.DataFrame:
    table, runs = results.table.copy(), _Runs(uuid.uuid4().hex)
    table.attrs["moesim"], runs.results = runs, results
    return table


def _results_of(table: pd.DataFrame) -> Results:
    """The results of the rows that a table still has."""
    if not isinstance(runs := table.attrs.get("moesim"), _Runs):
        raise InputError(
            "Intervals need each token's latency, which a table loses when it is saved or joined to another. "
            "Give what `moesim.run` returned, or the folder of its `out`."
        )
    results, keys = runs.results, ["policy", "seed", *runs.results.swept]
    rows = {tuple(map(str, cells)): row for row, cells in enumerate(results.table[keys].itertuples(index=False))}
    kept = [tuple(map(str, cells)) for cells in table.reindex(columns=keys).itertuples(index=False)]
    if not kept or not rows.keys() >= set(kept):
        raise InputError(f"The table needs some rows, with the {', '.join(keys)} that `moesim.run` gave them.")
    return replace(results, records=[results.records[row] for row in sorted({rows[cells] for cells in kept})])
