"""Latency against what lossy policies give up."""

from collections.abc import Iterator

from moesim.report.intervals import Estimate
from moesim.report.plots.canvas import Plot
from moesim.report.plots.curves import Measure, against_measure, column, latency
from moesim.report.ranking import Entry, Ranking


def draw(ranking: Ranking) -> Iterator[Plot]:
    if ranking.has("perplexity"):
        x = Measure("Perplexity", _perplexity)
        caption = (
            "Latency against measured perplexity, with its 95% interval as a horizontal bar. Lower left is better."
        )
    elif ranking.has("accuracy"):
        x = column("Accuracy (%)", "accuracy", 100)
        caption = "Latency against measured accuracy. Lower right is better."
    elif any(entry.figure("weight_changed") > 0 for entry in ranking.ran):
        x = Measure("Gate weight changed (%)", _weight_changed)
        caption = (
            "Latency against the gate weight changed. That is not a loss of quality: `moesim quality` measures one."
        )
    else:
        return
    if len(ranking.ran) > 1:
        joined = [key for key in ranking.points[0].values if key.startswith("policies.")]
        yield from against_measure(ranking, joined, x, [latency(ranking, "mean"), latency(ranking, "p99")], caption)


def _perplexity(entry: Entry) -> Estimate:
    return Estimate(*(entry.figure(f"perplexity{end}") for end in ("", "_low", "_high")))


def _weight_changed(entry: Entry) -> Estimate:
    return Estimate(100 * entry.figure("weight_changed") if "lossy" in entry.marks else 0.0)
