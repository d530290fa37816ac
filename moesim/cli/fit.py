"""`moesim fit`."""

from pathlib import Path
from typing import Annotated

import typer

from moesim.cli._outputs import reserve


def command(
    measured: Annotated[list[Path], typer.Argument(help="Tables, or what llama-bench or vllm bench serve gave.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The file of presets to write.")] = Path("fitted.yaml"),
    presets: Annotated[Path | None, typer.Option(help="Your own presets to start from, such as a new GPU's.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start from round guesses, not from the presets.")] = False,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="COLUMN=VALUE", help="For every row, such as ram or gpu.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier --out.")] = False,
) -> None:
    """Fit the constants of GPUs, links, engines and llama.cpp machines to your own measurements."""
    import yaml

    from moesim.accuracy.validation import fit_files
    from moesim.files import write_text
    from moesim.report.validation import fit_lines
    from moesim.scenario.keys import parse_overrides

    reserve(out, force, *measured)
    for fit in fit_files(measured, presets, fresh, parse_overrides(changes or [])):
        print(*fit_lines(fit), "", sep="\n")
    write_text(
        out, yaml.safe_dump(fit.presets, default_flow_style=None, sort_keys=False, allow_unicode=True, width=118)
    )
    use = f"`--presets {out}` to `moesim plan`" if "rigs" in fit.presets else f"`presets: {out}` to a scenario"
    print(f"Wrote {out}. To use it, add {use}.")
