"""`moesim trace inspect`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moesim.cli._outputs import held
from moesim.errors import InputError, Taken, located
from moesim.privacy import shareable

if TYPE_CHECKING:
    from moesim.folder import Folder

_FIGURES = ("routing", "forecasts")


def command(
    trace: Annotated[Path, typer.Argument(help="A trace, an .npy or an .npz.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The folder for plots.  [default: NAME-plots]")
    ] = None,
    experts: Annotated[int | None, typer.Option(min=1, max=16_384, help="In a layer, for bare arrays.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and plot only if --out is given.")] = False,
    plots: Annotated[bool, typer.Option(help="Draw plots.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Replace earlier plots.")] = False,
) -> None:
    """Show a trace's skew, reuse, affinity, hit rates and forecasts."""
    from moesim.trace import load_trace
    from moesim.trace.trace import check_shape

    routing = load_trace(trace)
    if experts and (experts != routing.experts or not routing.experts_known):
        with located(trace):
            if routing.experts_known:
                raise InputError(f"it says that a layer has {routing.experts} experts. Leave out --experts.")
            check_shape(routing.tokens, routing.layers, routing.top_k, experts)
            routing = routing.with_experts(experts)
    folder = _hold_plots(out, force) if out and plots else None

    from moesim.report.trace_text import describe_trace
    from moesim.trace.summary import summarise

    summary = summarise(routing)
    summary["provenance"] = shareable(summary["provenance"])
    print(json.dumps(summary) if as_json else "\n".join(describe_trace(trace, summary)))
    if not plots or (as_json and not out):
        return
    try:
        folder = folder or _hold_plots(Path(f"{trace.stem}-plots"), force)
    except Taken as reason:
        print(f"\nNo plots were drawn. {reason}")
        return

    from moesim.report.trace_plots import plot_trace

    with folder.staging() as stage:
        drawn = [path.name for path in plot_trace(summary, summary["provenance"]["model"] or trace.name, stage)]
    folder.remove(name for name in folder.names if Path(name).with_suffix(".png").name not in drawn)
    folder.finish()
    if not as_json:
        print(f"\nPlots: {', '.join(str(folder.path / name) for name in drawn)}, each also as PDF")


def _hold_plots(path: Path, force: bool) -> "Folder":
    from moesim.folder import Folder
    from moesim.report.manifest import our_figures

    def recognise(path: Path) -> list[Path]:
        return [file for name in _FIGURES for file in our_figures(path / name)]

    folder = held.enter_context(Folder.open(path, "trace-plots", recognise, work="inspect"))
    folder.require(f"{name}.{kind}" for name in _FIGURES for kind in ("png", "pdf"))
    if folder.holds("routing.png") and not folder.unfinished("routing.png") and not force:
        raise Taken(f"{path} holds earlier plots. Add --force to replace them.")
    return folder
