"""What became of each prefetch."""

from collections.abc import Iterator

from moesim.report.plots.canvas import Plot
from moesim.report.plots.stacks import Bars, stacks_by_point
from moesim.report.ranking import Entry, Ranking
from moesim.report.style import PALETTE

_FATES = {"useful": PALETTE[2], "late": PALETTE[4], "wasted": PALETTE[1]}


def draw(ranking: Ranking) -> Iterator[Plot]:
    def copies(entry: Entry) -> Bars:
        count = entry.figure("tokens" if ranking.latency == "tpot" else "requests")
        return {"": [entry.figure(f"prefetch_{fate}") / max(count, 1) for fate in _FATES]}

    if entries := [entry for entry in ranking.ran if entry.figure("prefetch_issued") > 0]:
        yield stacks_by_point(
            entries,
            _FATES,
            copies,
            f"Prefetches a {'token' if ranking.latency == 'tpot' else 'request'}",
            "A useful prefetch had landed when its expert was asked for, a late one was still in flight, "
            "and a wasted one was never used.",
        )
