"""The columns of the ranked table, which the terminal and the page both show."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from moesim.report import rates
from moesim.report.finding import quality_cost
from moesim.report.intervals import Estimate
from moesim.report.ranking import Entry, Ranking
from moesim.report.text import factor, listed, number, percent
from moesim.study import startup
from moesim.study.results import MARKS

_RATES = {"hit_rate": rates.hit_rate, "goodput_per_s": rates.goodput}


@dataclass(frozen=True)
class Column:
    heading: tuple[str, str]  # two lines
    cell: Callable[[Entry], str]
    estimate: Callable[[Entry], Estimate] | None = None
    show: Callable[[float], str] = number  # an end of its interval


def columns(ranking: Ranking) -> list[Column]:
    """Those that say something about these results, the most needed first."""

    def latency(which: str, name: str) -> Column:
        return Column(
            (name.upper(), f"{which} ms"),
            lambda entry: number(1e3 * entry.statistic(which, name).value),
            lambda entry: entry.milliseconds(which, name),
        )

    def plain(heading: tuple[str, str], column: str, show: Callable[[float], str]) -> Column:
        return Column(heading, lambda entry: show(entry.figure(column)), _RATES.get(column), show)

    def speedup(entry: Entry) -> str:
        gain = entry.gain()
        return "baseline" if entry is entry.point.baseline else factor(gain.value) if gain else "–"

    ran, decodes = ranking.ran, ranking.latency == "tpot"
    is_split = any(entry.figure("kv_moved_bytes") > 0 for entry in ran)
    wanted = [
        (True, latency("mean", ranking.latency)),
        (True, latency("p99", ranking.latency)),
        (len(ranking.labels) > 1, Column(("", "speed-up"), speedup, Entry.speedup, "{:.2f}".format)),
        (decodes and (ranking.has_arrivals or is_split or ranking.varies_batching), latency("p99", "ttft")),
        (ranking.has("goodput_per_s"), plain(("goodput", "req/s"), "goodput_per_s", number)),
        (decodes, plain(("", "tokens/s"), "tokens_per_s", number)),
        (any(entry.figure("misses") for entry in ran), plain(("hit", "rate"), "hit_rate", percent)),
        (
            any(entry.figure("load_imbalance") > 1 for entry in ran),
            plain(("load", "max/mean"), "load_imbalance", number),
        ),
        (True, Column(("limited", "by"), lambda entry: entry.bottleneck)),
        (ranking.has("perplexity"), plain(("", "perplexity"), "perplexity", lambda value: number(value, 4))),
        (ranking.has("accuracy"), plain(("", "accuracy"), "accuracy", percent)),
    ]
    return [column for applies, column in wanted if applies]


def remark(entry: Entry) -> str:
    """What goes under an entry's row."""
    if not entry.ok:
        return f"cannot run: {entry.reason}"
    above = [other.label for other in entry.point.ranked[: entry.point.ranked.index(entry)] if other in entry.tied_with]
    usual = quality_cost(entry) if "lossy" in entry.marks else f"ties with {listed(above)}" if above else ""
    return "; ".join(filter(None, ["the engine would not start this layout" * bool(entry.obstacle), usual]))


def ranking_table(ranking: Ranking) -> pd.DataFrame:
    """One row for each policy and sweep point, with the intervals that the plots show."""
    rows = []
    for entry in (entry for point in ranking.points for entry in point.ranked):
        first = entry.records[0].row
        row = {key: first[key] for key in ("policy", *ranking.results.swept)}
        row |= {"rank": entry.rank, "status": entry.reason or "ok"} | {mark: mark in entry.marks for mark in MARKS}
        for column, (value, low, high) in _estimates(entry).items() if entry.ok else ():
            row |= {column: value, f"{column}_low": low, f"{column}_high": high}
        row |= {startup.COLUMN: entry.obstacle} if entry.obstacle else {}
        rows.append(row | {"tied_with": "; ".join(other.label for other in entry.tied_with)})
    return pd.DataFrame(rows).astype({"rank": "Int64"})


def _estimates(entry: Entry) -> dict[str, Estimate]:
    estimates: dict[str, Estimate] = {}
    for which in ("mean", "p99"):
        estimates |= {f"{name}_{which}_ms": entry.milliseconds(which, name) for name in ("tpot", "ttft")}
        estimates[f"speedup_{which}"] = entry.speedup(which)
    return estimates | {column: rate(entry) for column, rate in _RATES.items() if column in entry.records[0].row}
