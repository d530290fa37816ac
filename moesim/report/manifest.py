"""The names that a folder of results needs, and which files are ours in one that has no manifest."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from moesim.files import file_contains
from moesim.folder import Folder
from moesim.report.plots import FIGURES
from moesim.report.run_names import file_stem
from moesim.scenario import Comparison
from moesim.study.results import INDEX, MARKS, RUNS, SCENARIO, TABLE, run_file
from moesim.study.sweep import first_cells

PAGE, RANKING, PLOTS, TIMELINES, PLACEMENTS = "report.html", "ranking.csv", "plots", "timelines", "placements"
FRONT = "pareto"  # of a plan: a PNG, a PDF, and in JSON what the page says of it
WINNER, SEARCH = "winner.yaml", "search.csv"
SGLANG, VLLM = "sglang", "vllm"
LAUNCHES = {engine: f"{engine}/launch.txt" for engine in (SGLANG, VLLM)}
_FIGURE = rf"({'|'.join(FIGURES)})(-[2-9]|-[1-9]\d+)?\.(png|pdf)"
_LISTED = ".run-files"  # where moesim 0.1.0 listed its timelines and placements
_OF_OTHER_COMMANDS = {
    WINNER: b"\n  winner:",
    f"{FRONT}.json": b'{"verdict":',
    SEARCH: b"deployment,status,",
    "scored-data.safetensors": b"moesim.trace",
}


def is_drawn(name: str) -> bool:
    """Whether a file of ours is made from the saved results."""
    parts = (PLOTS, TIMELINES, PLACEMENTS, SGLANG, VLLM)
    return name in (PAGE, RANKING, _LISTED) or name.startswith(tuple(f"{part}/" for part in parts))


def require_names(folder: Folder, comparison: Comparison, report: bool, timeline: bool, searches: bool) -> None:
    """Refuse, before anything runs, every name that the results may need. What `searches` makes its own labels."""
    folder.require([TABLE, SCENARIO, INDEX, run_file("any"), *([PAGE, RANKING] if report else [])])
    if report:
        folder.require_like(PLOTS, _FIGURE)
    marks = "".join(f"(-{mark})?" for mark in MARKS) + r"(-pool\d+)?"
    rows = list(enumerate(comparison.runs, 1))
    several_gpus = [(row, run) for row, run in rows if run.scenario.hardware.count > 1]
    folder.require(LAUNCHES.values() if several_gpus else [])
    for part, runs in ((TIMELINES, rows * timeline), (PLACEMENTS, several_gpus), (SGLANG, several_gpus)):
        if runs:
            stems = (re.escape(file_stem(row, first_cells(run), list(run.point))) for row, run in runs)
            folder.require_like(part, r"run-\d{3}-.*\.json" if searches else rf"({'|'.join(stems)}){marks}\.json")


def recognise_results(folder: Path) -> Iterator[Path]:
    """Without saved results, only an unfinished sweep's runs are ours: a report alone is a copy that someone made."""
    try:
        runs = [folder / run_file(name) for name in json.loads((folder / INDEX).read_bytes())["names"]]
    except (OSError, ValueError, KeyError, TypeError):
        for part in (RUNS, f"unfinished-search/{RUNS}"):
            yield from (
                path for path in (folder / part).glob(f"run-{'[0-9a-f]' * 16}.*") if file_contains(path, b"moesim.run")
            )
        return
    yield from (folder / INDEX, *runs, folder / _LISTED, *our_figures(folder / FRONT))
    marks = {TABLE: b"policy,seed,", SCENARIO: b"\nsha256:", PAGE: b"drawn by moesim"} | _OF_OTHER_COMMANDS
    marks[RANKING] = b",status,bound,lossy,synthetic"
    yield from (folder / name for name, mark in marks.items() if file_contains(folder / name, mark))
    with suppress(OSError):
        listed = (folder / _LISTED).read_text("utf-8", "replace").split()
        yield from (folder / name for name in listed if is_drawn(name))
    page = (folder / PAGE).read_bytes() if file_contains(folder / PAGE, marks[PAGE]) else None
    for pdf in (path for path in (folder / PLOTS).glob("*.pdf") if re.fullmatch(_FIGURE, path.name)):
        if page is None or f"{PLOTS}/{pdf.name}".encode() in page:
            yield from (path for path in our_figures(pdf.with_suffix("")) if path == pdf or page is None)
    for png in (path for path in (folder / PLOTS).glob("*.png") if re.fullmatch(_FIGURE, path.name)):
        if page and b'base64,%b"' % base64.b64encode(png.read_bytes()) in page:
            yield png


def our_figures(stem: Path) -> list[Path]:
    """A figure's PDF and PNG, if we drew them. Ours are the undated ones, which matplotlib's otherwise never are."""
    pdf, png = (stem.with_name(f"{stem.name}.{kind}") for kind in ("pdf", "png"))
    if not file_contains(pdf, b"Matplotlib pdf backend") or file_contains(pdf, b"/CreationDate"):
        return []
    return [pdf, png] if file_contains(png, b"Software\0Matplotlib") else [pdf]
