"""`moesim quality`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from moesim.cli import _shared as shared
from moesim.cli._outputs import hold_results


def command(
    scenario: Annotated[Path, typer.Argument(help="A YAML file.")],
    changes: shared.Changes = None,
    out: shared.Out = None,
    model: Annotated[
        str | None, typer.Option(help="A Hugging Face id or folder, or a checkpoint.  [default: the trace's]")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option("--data", "--text", help="Score a text file, or a checkpoint's data folder, not the trace."),
    ] = None,
    passages: Annotated[int, typer.Option(min=2, help="How many to take from --data; half are the profile.")] = 64,
    shards: Annotated[
        int | None,
        typer.Option(
            "--shards", "--lanes", min=1, help="Servers that share a run's requests.  [default: one for four batches]"
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], typer.Option(help="Of the weights.")] = "auto",
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    plugins: shared.Plugins = None,
    report: shared.Report = True,
    force: shared.Force = False,
) -> None:
    """Run the real model under each policy, and measure its quality beside its latency."""
    from moesim.quality.scoring import DATA_TRACE, QualityOptions, measure_quality
    from moesim.report.publish import publish
    from moesim.report.terminal import print_results
    from moesim.scenario import load_scenario
    from moesim.scenario.keys import parse_overrides
    from moesim.study.plugins import load_plugins

    loaded, overrides = load_plugins(plugins or []), parse_overrides(changes or [])
    options = QualityOptions(model, data, passages, shards, device, dtype, trust_remote_code)
    needs = {"report": report, "options": options, "names": [DATA_TRACE] if data else []}
    folder = hold_results(out, scenario.stem, load_scenario(scenario, overrides), force, **needs)
    with shared.progress_bar("Running the model (%)", 100) as advance:
        results = measure_quality(scenario, folder, options, overrides, plugins=loaded, on_percent=advance)
    print_results(results)
    print(f"Wrote {publish(results, folder, report)}")
