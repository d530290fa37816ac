from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from moesim.policies.routing._quantile import RunningQuantile
from moesim.policies.routing.base import Routed, Routing
from moesim.trace import NO_EXPERT


class DynamicK(Routing):
    """Gives fewer experts to the tokens that need fewer, so that decode tokens run `mean_k`: by default 3/4 of k.

    A token always keeps its heaviest expert. `by` says which of its others are kept:

    - `posterior`: those whose gate weight times p_e passes a threshold, so an expert goes if it is light or if the
      router could as well have picked another. This needs a Bayesian router's signal `access`, and is the default
      where the trace has it.
    - `margin`: the same, with the expert's lead over the best unchosen score in place of p_e. Any router has that.
    - `weight`: those whose gate weight passes a threshold. This is the default elsewhere.
    - `fixed`: as many for every token. For a fractional `mean_k`, one more is drawn at random.

    The threshold is one for all layers, and is learned as the run goes. Prompts keep their experts.
    """

    name = "dynamic-k"
    lossy = True
    rescales = False

    mean_k: Annotated[float, Field(ge=1)] | None = None
    by: Literal["posterior", "margin", "weight", "fixed"] | None = None

    def signals(self) -> list[str]:
        return {"posterior": ["access"], "margin": ["scores"]}.get(str(self.by), [])

    def start(self) -> None:
        self.extra = (self.mean_k or max(0.75 * self.cluster.system.model.top_k, 1)) - 1
        self.quantile = RunningQuantile()

    def reroute(self, routed: Routed) -> np.ndarray:
        ids, tokens = routed.ids.copy(), routed.decoding
        ranks, weights = routed.ranks[:tokens], routed.weights[:tokens]
        optional = (ranks > 0) & (ids[:tokens] != NO_EXPERT)
        by = self.by or ("posterior" if "access" in routed.signals else "weight")
        if by == "fixed":
            kept = (ranks <= self.extra + self.cluster.rng.random((tokens, 1)))[optional]
        else:
            if by == "posterior":
                weights = weights * np.take_along_axis(routed.signal("access")[:tokens], ids[:tokens], axis=1)
            if by == "margin":
                scores = routed.scores[:tokens]
                runner_up = np.sort(scores, axis=1)[:, [max(scores.shape[1] - ids.shape[1] - 1, 0)]]
                weights = weights / (1 + (runner_up / np.take_along_axis(scores, ids[:tokens], axis=1)) ** 2)
            kept = self.quantile.keep(weights[optional], self.extra * tokens)
        optional[optional] = ~kept
        ids[:tokens][optional] = NO_EXPERT
        return ids
