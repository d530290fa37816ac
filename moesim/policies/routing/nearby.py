from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat

from moesim.compiled import compiled
from moesim.policies.routing._nodes import nodes_holding
from moesim.policies.routing.base import Routed, Routing


class Nearby(Routing):
    """Prefers the experts that are at hand: resident, and on the token's own node. Gate weights ignore the preference.

    It adds `bonus` to their share of the gate weight, and takes the top k of that. So an expert is fetched, or a token
    sent to another node, only for that much more weight than the best expert at hand would get. With `to: logit` the
    bonus goes to their logits. By default it is 1 / k² of the weight, or 1 / k of a logit, since the more experts a
    token has, the closer they lie. `moesim train` can train a router beside this policy. Prompts keep their experts.
    """

    name = "nearby"
    lossy = True

    bonus: NonNegativeFloat | None = None
    to: Literal["weight", "logit"] = "weight"

    def signals(self) -> list[str]:
        return ["scores"]

    def start(self) -> None:
        self.choices = 0

    def reroute(self, routed: Routed) -> np.ndarray:
        system, scores, ids = self.cluster.system, routed.scores, routed.ids.copy()
        at_hand = nodes_holding(routed.placement, routed.layer, system)[system.topology.node[routed.homes]]
        at_hand, values = at_hand & ~routed.missing[:-1], self.values(scores)
        self.choices += not at_hand.all()
        for token in np.flatnonzero(scores[: routed.decoding].any(axis=1) & (ids[: routed.decoding] >= 0).all(axis=1)):
            prefer(values[token], at_hand[token], self.boost(ids.shape[1]), ids[token])
        return ids

    def boost(self, top_k: int) -> float:
        return self.default_bonus(top_k) if self.bonus is None else self.bonus

    def default_bonus(self, top_k: int) -> float:
        return 1 / top_k**2 if self.to == "weight" else 1 / top_k

    def values(self, scores: np.ndarray) -> np.ndarray:
        """What the bonus is added to, from scores whose top k sum to 1."""
        return np.log(scores.clip(1e-30)) if self.to == "logit" else scores.copy()

    def hints(self) -> list[str]:
        return [] if self.choices else ["routing `nearby` changed nothing, since every expert is at hand."]


@compiled
def prefer(values: np.ndarray, at_hand: np.ndarray, bonus: float, ids: np.ndarray) -> None:
    """Put one token's experts in `ids`, the best first. Its `values` are used up."""
    for expert in range(len(values)):
        values[expert] += bonus * at_hand[expert]
    for place in range(len(ids)):
        best = 0
        for expert in range(len(values)):
            best = expert if values[expert] > values[best] else best
        ids[place], values[best] = best, -np.inf
