"""What the commands that run a scenario have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

Changes = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the scenario.")]
Out = Annotated[Path | None, typer.Option(help="The folder to write.  [default: results/NAME]")]
Jobs = Annotated[int | None, typer.Option(min=1, help="Runs at a time.  [default: one a core]")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster instead.")]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", help="A Python file that defines policies.")]
Report = Annotated[bool, typer.Option(help="Draw the plots and report.html.")]
Force = Annotated[bool, typer.Option("--force", help="Replace earlier results in --out.")]


def cores() -> int:
    """Those that this process may use. In a container or a cluster's job, the machine has more."""
    from loky import cpu_count

    return cpu_count()


@contextmanager
def progress_bar(what: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it. It has no refreshing thread, so the process is safe to fork."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from moesim.engine import is_compiled

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(what if is_compiled() else f"{what} (a first run waits for the compiler)", total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
