"""`moesim plot`."""

from pathlib import Path
from typing import Annotated

import typer

from moesim.cli._shared import cores


def command(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `moesim run` wrote.")]) -> None:
    """Draw the plots and the report again from saved results."""
    from moesim.report.manifest import PAGE
    from moesim.report.publish import redraw
    from moesim.report.terminal import print_results

    print_results(redraw(folder, cores()))
    print(f"Wrote {folder / PAGE}")
