"""`moesim validate`."""

from pathlib import Path
from typing import Annotated

import typer

from moesim.cli._outputs import reserve, reserve_numbered


def command(
    measured: Annotated[
        Path | None,
        typer.Argument(help="A table, or what llama-bench or vllm bench serve gave.  [default: published figures]"),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The CSV to write; the plot goes beside it.  [default: results/validation.csv]")
    ] = None,
    presets: Annotated[Path | None, typer.Option(help="Your own presets, such as `moesim fit` writes.")] = None,
    scenario: Annotated[Path | None, typer.Option(help="The server that a log of requests came from.")] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key of it; or a column of every row, such as ram."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier --out and its plot.")] = False,
) -> None:
    """Predict measurements of real hardware, and compare. It never fits."""
    from moesim.accuracy.validation import validate
    from moesim.errors import InputError
    from moesim.report.manifest import our_figures
    from moesim.report.validation import draw_accuracy, validation_lines
    from moesim.scenario.keys import parse_overrides
    from moesim.tables import write_table

    if out is None:
        out = reserve_numbered("validation", [".csv", ".png", ".pdf"])
    elif out.suffix.lower() in (".png", ".pdf"):
        raise InputError(f"--out {out} cannot hold the table. Name a CSV file, such as predicted.csv.")
    else:
        reserve(out, force, measured, presets, scenario)
    earlier = our_figures(out.with_suffix(""))
    for path in (out.with_suffix(".png"), out.with_suffix(".pdf")):
        if path.exists() and path not in earlier:
            raise InputError(f"{path} was not written by moesim, which needs that name. Move it, or change --out.")
        reserve(path, force)
    validation = validate(measured, presets, scenario, parse_overrides(changes or []))
    write_table(validation.table.assign(error_percent=validation.errors()), out)
    for path in reversed(earlier):  # with nothing to draw, it would pass for this table's plot
        path.unlink()
    plot = draw_accuracy(validation, out.with_suffix(""))
    print(*validation_lines(validation), sep="\n")
    print(f"Wrote {out}" + (f" and {plot}" if plot else ""))
