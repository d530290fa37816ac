"""report.html: one file that needs nothing beside it."""

import base64
import gzip
import json
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from moesim.privacy import is_absolute, shareable, without_paths
from moesim.report.columns import Column, columns, remark
from moesim.report.plots.charts import Drawn
from moesim.report.ranking import Entry, Ranking, routing_notices, synthetic_notice
from moesim.report.summary import BOTTLENECKS, Summary
from moesim.scenario.origin import is_saved_path
from moesim.study.trust import trust

_OPEN_POINTS = 6  # of the ranking; a longer one starts folded
_PROVENANCE = ("model", "revision", "data", "device", "seed", "command", "sha256")


def render(template: str, title: str, summary: Summary, figures: list[Drawn], folder: Path, **more: Any) -> str:
    """The figures are in `folder`. Their PNGs stand in for their charts wherever scripts do not run."""
    environment = Environment(
        loader=PackageLoader("moesim.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    charts = [chart for figure in figures for chart in figure.charts]
    return environment.get_template(f"{template}.html.jinja").render(
        title=title,
        summary=summary,
        figures=[(figure, base64.b64encode((folder / figure.png).read_bytes()).decode()) for figure in figures],
        charts=_packed(json.dumps(charts, separators=(",", ":")).encode()),
        plotly=_packed((files("plotly") / "package_data/plotly.min.js").read_bytes()) if charts else "",
        **more,
    )


def render_page(ranking: Ranking, summary: Summary, figures: list[Drawn], folder: Path) -> str:
    scenario = without_paths(ranking.results.scenario, lambda text: is_absolute(text) or is_saved_path(text))
    systems = {str(entry.scenario | {"policies": None}): entry.scenario for entry in ranking.ran}.values()
    return render(
        "page",
        ranking.title or "moesim report",
        summary,
        figures,
        folder,
        ranking=ranking,
        synthetic=synthetic_notice(ranking.entries),
        marks={mark for entry in ranking.entries for mark in entry.marks},
        has_intervals=any(entry.milliseconds().has_interval for entry in ranking.ran),
        open_points=_OPEN_POINTS,
        columns=columns(ranking),
        interval=_interval,
        remark=remark,
        bottlenecks={entry.bottleneck: BOTTLENECKS[entry.bottleneck] for entry in ranking.ran},
        trust=[*routing_notices(ranking.ran), *dict.fromkeys(s for each in systems for s in trust(each))],
        traces=_traces(ranking),
        scenario=yaml.safe_dump(scenario, sort_keys=False, allow_unicode=True),
        version=version("moesim"),
    )


def _packed(content: bytes) -> str:
    """The browser unpacks it. Plotly takes a third of its size so."""
    return base64.b64encode(gzip.compress(content, 4, mtime=0)).decode()


def _interval(column: Column, entry: Entry) -> str:
    estimate = column.estimate(entry) if column.estimate else None
    if not (estimate and estimate.has_interval):
        return ""
    low, high = map(column.show, estimate[1:])
    return "" if low == high else f"{low}–{high}"


def _traces(ranking: Ranking) -> list[dict[str, Any]]:
    """What is known of each distinct trace."""
    traces = {}
    for record in (entry.records[0] for entry in ranking.ran):
        file, provenance = record.scenario["trace"]["file"], shareable(record.provenance)
        known = {key: provenance[key] for key in _PROVENANCE if provenance.get(key) not in (None, "")}
        about = {"trace": Path(file).name if file else "made for this run"}
        about["routing"] = "synthetic" if record.row["synthetic"] else "recorded"
        traces[str(about | known)] = about | known
    return list(traces.values())
