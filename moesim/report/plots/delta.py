"""What a prefetcher's δ costs in memory, and buys in misses and latency."""

from collections.abc import Iterator

from moesim.report.plots.canvas import Plot
from moesim.report.plots.curves import Measure, against_key, column, latency
from moesim.report.plots.scales import Scale
from moesim.report.ranking import Ranking
from moesim.report.rates import miss_rate


def draw(ranking: Ranking) -> Iterator[Plot]:
    scales = [Scale(key, ranking.points) for key in ranking.points[0].values if key.endswith("delta")]
    misses = Measure("Miss rate (%)", lambda entry: miss_rate(entry).times(100))
    measures = [misses, latency(ranking, "mean")]
    caption = "δ is the chance that a prefetched set lacks a needed expert."
    if ranking.has("prefetch_set_bytes"):
        measures.insert(0, column("Prefetch set (MB)", "prefetch_set_bytes", 1e-6))
        caption += " The set's size is the mean over layers and steps. An expert that is still in flight is a miss."
    for scale in scales:
        if len(scale.places) > 1:
            yield from against_key(ranking, scale, measures, caption)
