"""`moesim run`."""

from pathlib import Path
from typing import Annotated

import typer

from moesim.cli import _shared as shared
from moesim.cli._outputs import hold_results


def command(
    scenario: Annotated[Path, typer.Argument(help="A YAML file.")],
    changes: shared.Changes = None,
    out: shared.Out = None,
    jobs: shared.Jobs = None,
    scheduler: shared.Scheduler = None,
    plugins: shared.Plugins = None,
    timeline: Annotated[bool, typer.Option("--timeline", help="Write a Perfetto timeline of each run.")] = False,
    report: shared.Report = True,
    force: shared.Force = False,
) -> None:
    """Run each policy at each sweep point and seed, and compare them."""
    from moesim.policies.registry import find
    from moesim.report.publish import publish
    from moesim.report.terminal import print_results
    from moesim.scenario import load_scenario
    from moesim.scenario.keys import parse_overrides
    from moesim.study.plugins import load_plugins
    from moesim.study.sweep import run_comparison
    from moesim.study.workers import Workers
    from moesim.system.support import placement_refusal

    loaded = load_plugins(plugins or [])
    comparison = load_scenario(scenario, parse_overrides(changes or []))
    folder = hold_results(out, scenario.stem, comparison, force, report=report, timeline=timeline)
    workers = Workers(jobs or shared.cores(), scheduler)
    with shared.progress_bar("Simulating", len(comparison.runs)) as advance:
        results = run_comparison(comparison, folder, workers=workers, plugins=loaded, timeline=timeline, on_run=advance)
    print_results(results)
    used = [find(each.kind, each.name) for run in comparison.runs for each in run.scenario.choices(run.label)]
    if loaded and all(policy.__module__.startswith("moesim.") for policy in used):
        print("note: No label of the scenario names a plugin's policy. Add one under `policies`, or with --set.")
    models = (run.scenario.model for run in comparison.runs if run.scenario.hardware.count > 1)
    for cause in dict.fromkeys(filter(None, (placement_refusal("sglang", model) for model in models if model.family))):
        print(f"note: {cause}")
    print(f"Wrote {publish(results, folder, report, jobs=workers.jobs)}")
