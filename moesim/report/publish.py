"""Opens a folder of results, writes everything that is made from them, and removes what was made from earlier ones."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from moesim.errors import Taken
from moesim.files import write_text
from moesim.folder import Folder
from moesim.report.launch import launch_text, launches
from moesim.report.layout import gpu_names, saved_scenario
from moesim.report.manifest import (
    FRONT,
    LAUNCHES,
    PAGE,
    PLACEMENTS,
    PLOTS,
    RANKING,
    SGLANG,
    TIMELINES,
    is_drawn,
    recognise_results,
    require_names,
)
from moesim.report.perfetto import trace_events
from moesim.report.run_names import file_stem, run_name
from moesim.scenario import Comparison
from moesim.study.results import INDEX, SCENARIO, TABLE, Results, run_file
from moesim.system.support import placement_refusal
from moesim.tables import write_table

_KIND = "results"


@contextmanager
def results_folder(
    path: Path,
    comparison: Comparison,
    *,
    force: bool,
    report: bool,
    timeline: bool = False,
    options: object = None,
    names: Iterable[str] = (),
    searches: bool = False,
) -> Iterator[Folder]:
    """Hold `path` for a comparison, which with its `options` may resume what it began. It also needs `names`."""
    with Folder.open(path, _KIND, recognise_results, (comparison.written, options)) as folder:
        if folder.holds(INDEX) and folder.unfinished(INDEX) != folder.work and not force:
            draw = " `moesim plot` draws their report." * (report and not folder.holds(PAGE))
            raise Taken(f"{path} already holds results. Choose another folder, or add --force to replace them.{draw}")
        require_names(folder, comparison, report, timeline, searches)
        folder.require(names)
        yield folder


def publish(
    results: Results, folder: Folder, report: bool, more: Callable[[Path], None] = lambda _: None, jobs: int = 1
) -> Path:
    """Save and draw, and return the main file to open. `more` writes other files into the folder that it is given.

    Of our earlier files, only those that these results were made from stay.
    """
    kept = {path.resolve() for path in results.inputs}
    spare = [name for name in folder.names if (folder.path / name).resolve() not in kept]
    # What was drawn from earlier results goes first, so that a kill cannot leave it beside these.
    folder.remove(name for name in spare if is_drawn(name) and folder.unchanged(name))
    results.save(folder)
    written = {INDEX, TABLE, SCENARIO, *map(run_file, results.names), *_draw(results, folder, report, more, jobs)}
    folder.remove(name for name in spare if name not in written)
    folder.finish()
    return folder.path / (PAGE if report else TABLE)


def redraw(path: Path, jobs: int = 1) -> Results:
    """Make the report again from the results in `path`."""
    with Folder.open(path, _KIND, recognise_results) as folder:
        results = Results.load(path)
        written = _draw(results, folder, True, partial(_keep_front, folder), jobs)
        folder.remove(name for name in folder.names if name.startswith(f"{PLOTS}/") and name not in written)
    return results


def _keep_front(folder: Folder, stage: Path) -> None:
    """A plan's search is not among its results, so its front cannot be drawn again."""
    names = [f"{FRONT}.json", f"{FRONT}.png"]
    for name in names if all(map(folder.unchanged, names)) else ():
        shutil.copy(folder.path / name, stage)


def _draw(results: Results, folder: Folder, report: bool, more: Callable[[Path], None], jobs: int) -> set[str]:
    with folder.staging(last=PAGE) as stage:
        more(stage)
        _write_runs(results, stage)
        if report:
            _write_report(results, stage, jobs)
        return {path.relative_to(stage).as_posix() for path in stage.rglob("*")}


def _write_runs(results: Results, folder: Path) -> None:
    texts = defaultdict[str, list[str]](list)
    for row, record in enumerate(results.records, 1):
        stem = file_stem(row, record.row, results.swept)
        if record.timeline is not None:
            events = trace_events(record.timeline, run_name(record, results.swept), gpu_names(record.scenario))
            write_compact(folder / TIMELINES / f"{stem}.json", events)
        if not record.ok or len(record.arrays["memory_bytes"]) == 1:
            continue
        scenario = saved_scenario(record.scenario)
        pools = launches(scenario, record.arrays, stem)
        for part in [PLACEMENTS] if placement_refusal("sglang", scenario.model) else [PLACEMENTS, SGLANG]:
            for pool in pools:
                write_compact(folder / part / pool.file, pool.location)
        for engine in ("sglang", "vllm") if scenario.engine.name == "vllm" else ("sglang",):
            text = launch_text(engine, pools)
            is_plain = len(pools) == 1 and (stem in text or all(line[0] == "#" for line in text.splitlines()))
            texts[engine].append(text if is_plain else f"# {stem}\n{text}\n")
    for engine, own in texts.items():
        write_text(folder / LAUNCHES[engine], "".join(dict.fromkeys(own)))


def write_compact(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, separators=(",", ":")))


def _write_report(results: Results, folder: Path, jobs: int) -> None:
    from moesim.report.columns import ranking_table
    from moesim.report.page import render_page
    from moesim.report.plots.charts import Drawn
    from moesim.report.plots.drawing import draw_all
    from moesim.report.ranking import Ranking
    from moesim.report.summary import Verdict, summarise, summarise_plan

    ranking = Ranking(results)
    write_table(ranking_table(ranking), folder / RANKING)
    figures, summary = draw_all(ranking, folder / PLOTS, jobs), summarise(ranking)
    if (front := folder / f"{FRONT}.json").exists():
        saved = json.loads(front.read_bytes())
        figures.insert(0, Drawn(f"{FRONT}.png", *saved["figure"]))
        summary = summarise_plan(ranking, Verdict(*saved["verdict"]))
    write_text(folder / PAGE, render_page(ranking, summary, figures, folder))
