"""What a forecast at one layer knows and what it aims at, read a few hundred tokens at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from moesim.trace import Trace
from moesim.trace.coverage import chosen

WINDOW = 256  # the most tokens of a request that a forecast looks back over
MAX_FIT_TOKENS = 12_288  # with WINDOW and one layer at a time, this bounds the memory
PROMPT_CONTEXT = 32  # earlier prompt tokens are mostly a chat template's boilerplate


@dataclass(frozen=True)
class Activations:
    """What the routers saw and computed, for every token of a trace.

    Each field is indexed by layer: a list, or an array with layers first. Tokens are read as `[layer][start:stop]`,
    never across two requests, so they may be on disk.
    """

    inputs: Any  # [layers][tokens, hidden] what each router was given
    logits: Any  # [layers][tokens, experts] the scores whose top k it took
    gates: Any  # [layers][experts, hidden] each router's (mean) weight matrix, or None for a router that has none


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one request, seen from one layer."""

    trace: Trace
    activations: Activations
    layer: int
    start: int
    stop: int
    end: int  # of the request

    def target(self, lead: int) -> tuple[int, np.ndarray]:
        """The layer that fires `lead` routers later, and its tokens `[n]`.

        A request's last token has no next one, and stands in for it: no forecast uses its own token's outcome.
        """
        later, layer = divmod(self.layer + lead, self.trace.layers)
        return layer, np.minimum(np.arange(self.start, self.stop) + later, self.end - 1)

    def inputs(self, lead: int = 0) -> np.ndarray:
        """`[n, hidden]`."""
        return self._read(self.activations.inputs, lead)

    def logits(self, lead: int = 0) -> np.ndarray:
        """`[n, experts]`, less each token's mean, which decides nothing."""
        logits = self._read(self.activations.logits, lead)
        return logits - logits.mean(axis=1, keepdims=True)

    def chosen(self, lead: int = 0) -> np.ndarray:
        """`[n, experts]`: one for each expert that ran."""
        layer, tokens = self.target(lead)
        return chosen(self.trace.ids[tokens, layer], self.trace.experts).astype(np.float32)

    def weights(self) -> np.ndarray:
        """`[n, experts]`: each expert's share of this layer's output, where the trace has it."""
        if self.trace.weights is None:
            return self.chosen()
        here = slice(self.start, self.stop), self.layer
        weights = np.zeros((self.stop - self.start, self.trace.experts + 1), np.float32)  # the spare takes NO_EXPERT
        np.put_along_axis(weights, self.trace.ids[here], self.trace.weights[here], 1)
        return weights[:, :-1]

    def _read(self, by_layer: Any, lead: int) -> np.ndarray:
        layer, tokens = self.target(lead)
        return np.asarray(by_layer[layer][int(tokens[0]) : int(tokens[-1]) + 1], np.float32)[tokens - tokens[0]]


def context_start(trace: Trace, request: int) -> int:
    """The first token of a request that forecasts look at."""
    return int(trace.bounds[request] + max(trace.prompt_tokens[request] - PROMPT_CONTEXT, 0))
