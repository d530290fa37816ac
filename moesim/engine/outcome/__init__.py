"""What a finished run has to say: a row of results, its arrays and its notes."""

from moesim.engine.outcome.figures import COLUMNS, Outcome, conclude, placements
from moesim.engine.outcome.latency import latency_figures, meets

__all__ = ["COLUMNS", "Outcome", "conclude", "latency_figures", "meets", "placements"]
