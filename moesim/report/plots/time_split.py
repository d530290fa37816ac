"""Where the time went."""

from collections.abc import Iterator

from moesim.engine.metrics.counters import CAUSES
from moesim.report.plots.canvas import Plot
from moesim.report.plots.stacks import stacks_by_point
from moesim.report.ranking import Ranking
from moesim.report.style import PALETTE
from moesim.report.text import CAUSE_NAMES

# Work is blue and green, and waiting is warm.
_HUES = iter(PALETTE[index] for index in (0, 5, 7, 6, 2, 4, 1, 3))
_COLOURS = {cause: {"policy": "#8C613C", "idle": "#D9D9D9"}.get(cause) or next(_HUES) for cause in CAUSES}


def draw(ranking: Ranking) -> Iterator[Plot]:
    yield stacks_by_point(
        ranking.ran,
        {CAUSE_NAMES[cause]: _COLOURS[cause] for cause in CAUSES},
        lambda entry: {"": [entry.figure(f"t_{cause}_s") for cause in CAUSES]},
        "Simulated time (s)",
        "The whole run's time by cause, as the mean over GPUs. A copy counts only while a GPU waits for it.",
    )
