from collections import OrderedDict
from typing import Annotated

import numpy as np
from pydantic import Field

from moesim.errors import Infeasible
from moesim.policies.miss.base import Miss
from moesim.policies.routing.base import Routed
from moesim.trace import NO_EXPERT

_SCALE_BITS = 0.5  # for each weight, as in llama.cpp's Q4_K and Q5_K
Share = Annotated[float, Field(ge=0, le=1)]


class LowPrecision(Miss):
    """Fetches a quantised copy of a missing expert that matters little to its token, and skips one that matters less.

    From Tang et al., "HOBBIT" (2024, section 3.2). An expert's score is the gate weight of its token's heavier experts.
    Up to `full` it is fetched whole, up to `skip` at `bits` a weight, and past that not at all; the defaults are the
    paper's. Quantised copies have their own cache, here a `share` of the GPU's room for experts.

    Unlike HOBBIT's, that cache evicts by LRU and nothing is prefetched into it. In a batch, an expert comes as
    precisely as any of its tokens needs it, and one with replicas always comes whole. A copy's scales and offsets add
    half a bit a weight, and it runs as fast as a whole expert.
    """

    name = "low-precision"
    lossy = True

    bits: Annotated[int, Field(ge=1, le=8)] = 4
    full: Share = 0.6
    skip: Share = 0.9
    share: Annotated[float, Field(gt=0, lt=1)] = 0.1

    def reserve(self, room: int, size: int, bits: float) -> int:
        self.shrunk = (self.bits + _SCALE_BITS) / bits
        if self.shrunk >= 1:
            raise Infeasible(
                f"miss `low-precision` has {self.bits} bits and {_SCALE_BITS} for scales, and the experts have "
                f"{bits:g}. Lower `bits`."
            )
        self.slots = max(int(self.share * room / (size * self.shrunk)), 1)
        self.held: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        return round(self.slots * size * self.shrunk)

    def degrade(self, routed: Routed, ids: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, dict[int, int]]:
        least = _least_scores(routed, ids)
        first, size = routed.layer * self.world.experts, round(self.world.sizes[routed.layer] * self.shrunk)
        skipped = missing & (least > self.skip)
        keys = (first + np.flatnonzero(missing & ~skipped & (least > self.full))).tolist()
        keys = sorted(keys, key=lambda key: key not in self.held)[: self.slots]  # any more are fetched whole
        copies = {key: 0 if key in self.held else size for key in keys}
        for key in keys:
            self.held[key] = None
            self.held.move_to_end(key)
        while len(self.held) > self.slots:
            self.held.popitem(last=False)
        return (np.where(skipped[ids], NO_EXPERT, ids) if skipped[ids].any() else ids), copies


def _least_scores(routed: Routed, ids: np.ndarray) -> np.ndarray:
    """`[experts + 1]`: each expert's lowest score among its tokens, or infinity if it has none."""
    heavier = routed.ranks[:, None, :] < routed.ranks[:, :, None]
    scores = (heavier * routed.weights[:, None, :]).sum(axis=2) - 1e-9
    scores *= (ids[..., None] == routed.ids[:, None]).any(axis=2)  # an expert that routing put in is fetched whole
    least = np.full(routed.placement.experts + 1, np.inf)
    np.minimum.at(least, ids, scores)
    return least
