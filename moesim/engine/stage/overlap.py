"""Two half batches take turns, each reading its own weights. One communicates while the other computes."""

import numpy as np

from moesim.compiled import Struct, compiled
from moesim.engine.stage.timing import Batch, Timing
from moesim.engine.stage.traffic import Exchange
from moesim.system.cost_table import ONCE
from moesim.system.system import System


class Halves(Struct):
    """They leave their sum in `whole`."""

    whole: Batch
    first: Batch
    second: Batch
    timing: Timing

    def __init__(self, system: System, whole: Batch, timing: Timing) -> None:
        self.whole, self.first, self.second, self.timing = whole, Batch(system), Batch(system), timing

    @compiled
    def time_parts(self) -> None:
        """Given each half's `tokens`, and the whole's load and parts. The first half pays what a step pays once."""
        whole = self.whole
        for half in (self.first, self.second):
            for group, tokens in enumerate(half.tokens):
                share = tokens / max(whole.tokens[group], 1.0)
                half.requests[group] = whole.requests[group] * share
                for reach in range(whole.entries.shape[1]):
                    half.entries[group, reach] = whole.entries[group, reach] * share
                    half.pairs[group, reach] = whole.pairs[group, reach] * share
            self.timing.time_parts(half)
        for gpu in range(whole.parts.shape[1]):
            self.first.parts[ONCE, gpu], self.second.parts[ONCE, gpu] = whole.parts[ONCE, gpu], 0.0
        self.timing.time_leads(self.first)
        self.timing.time_leads(self.second)
        _add(self.first.parts, self.second.parts, whole.parts)

    @compiled
    def join(self, first: int, last: int) -> None:
        """Sum the experts of some layers."""
        a, b, whole = self.first, self.second, self.whole
        _add(a.counts[first:last], b.counts[first:last], whole.counts[first:last])
        self.timing.time_experts(whole, first, last)
        _add(a.experts[first:last], b.experts[first:last], whole.experts[first:last])

    @compiled
    def hide(self, first: int, last: int) -> None:
        """Sum the exchanges of some layers, and find what compute leaves exposed.

        The last layer's lead stands for the next one's, since the first holds the step's own overhead. Nothing hides a
        step's last combine: the next step needs its tokens.
        """
        a, b, whole = self.first, self.second, self.whole
        for layer in range(first, last):
            leads, experts = (a.lead[layer], b.lead[layer]), (a.experts[layer], b.experts[layer])
            _hide(a.dispatch, b.dispatch, whole.dispatch, layer, leads, experts, 1.0)
            next_leads, follows = (a.lead[-1], b.lead[-1]), 1.0 * (layer + 1 < len(a.lead))
            _hide(a.combine, b.combine, whole.combine, layer, experts, next_leads, follows)


@compiled
def _add(first: np.ndarray, second: np.ndarray, total: np.ndarray) -> None:
    for row in range(len(total)):
        for column in range(total.shape[1]):
            total[row, column] = first[row, column] + second[row, column]


@compiled
def _hide(
    first: Exchange,
    second: Exchange,
    whole: Exchange,
    layer: int,
    before: tuple[np.ndarray, np.ndarray],
    after: tuple[np.ndarray, np.ndarray],
    follows: float,
) -> None:
    """Both halves' exchange, between two phases of compute: each half's seconds, `[gpus]`.

    Only compute that a GPU does in turn hides anything. Halves that run side by side on different GPUs do not.
    """
    first_ready = both_ready = held_up = unhindered = 0.0
    for gpu in range(len(before[0])):
        first_ready, both_ready = max(first_ready, before[0][gpu]), max(both_ready, before[0][gpu] + before[1][gpu])
        held_up = max(held_up, max(after[0][gpu] * follows, second.idle[layer]) + after[1][gpu] * follows)
        unhindered = max(unhindered, (after[0][gpu] + after[1][gpu]) * follows)
    whole.idle[layer] = first.idle[layer] + second.idle[layer]
    whole.exposed[layer] = max(first.idle[layer] - (both_ready - first_ready), 0.0) + held_up - unhindered
    for link in range(len(whole.link_bytes)):
        whole.link_bytes[link, layer] = first.link_bytes[link, layer] + second.link_bytes[link, layer]
