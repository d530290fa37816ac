"""Mean and p99 latency."""

from collections.abc import Iterator

from moesim.report.plots.canvas import Plot
from moesim.report.plots.curves import compare, latency
from moesim.report.ranking import Ranking


def draw(ranking: Ranking) -> Iterator[Plot]:
    if len(ranking.ran) > 1:
        caption = f"{ranking.meaning.capitalize()} ({ranking.measure}): the mean and the 99th percentile."
        yield from compare(ranking, [latency(ranking, "mean"), latency(ranking, "p99")], caption)
