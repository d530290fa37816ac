"""Joining recorded requests into a trace, with its signals and forecasts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from moesim.forecast import (
    Activations,
    Posterior,
    add_forecasts,
    can_forecast,
    choose_profile,
    log_variances,
    signal_pieces,
)
from moesim.trace import Provenance, Signal, Trace
from moesim.trace.loops import without_loops
from moesim.trace.signal import STEP

LOOK_AHEADS = (1, 2, 4)

# One request's arrays, in memory or on disk, so read only by slicing:
#   prompt_tokens [1]; token_ids [tokens], if known; ids and weights [tokens, layers, k];
#   inputs [layers, tokens, hidden] and logits [layers, tokens, experts], for fitting forecasts;
#   scores and next_gate.D [tokens from the prompt's last, layers, experts].
Request = Mapping[str, Any]


def assemble(
    requests: Sequence[Request],
    gates: Sequence[np.ndarray | None] | None,
    provenance: Provenance,
    pool_variance: bool = False,
    track: Callable[[range], Iterable[int]] = iter,
    cut_loops: bool = False,
    profile: int = 0,
    posteriors: Iterable[Posterior] | None = None,
) -> Trace:
    """The first `profile` requests are the profile, or else half of them.

    There are forecasts if `gates` are given and the profile is enough. The variance is that of the routers' own
    `posteriors`, or else of ones fitted on the profile.
    """
    _, layers, experts = requests[0]["scores"][:].shape
    has_token_ids = all("token_ids" in request for request in requests)
    trace = Trace.from_requests(
        [request["ids"][:] for request in requests],
        experts,
        prompt_tokens=np.concatenate([request["prompt_tokens"][:] for request in requests]),
        profile=np.arange(len(requests)) < profile if profile else choose_profile(len(requests), provenance.seed or 0),
        token_ids=np.concatenate([request["token_ids"][:] for request in requests]) if has_token_ids else None,
        weights=np.concatenate([np.rint(255 * request["weights"][:]).astype(np.uint8) for request in requests]),
        provenance=provenance,
    )
    trace, cut = without_loops(trace) if cut_loops else (trace, "")
    if cut:
        trace = replace(trace, provenance=replace(provenance, notes=provenance.notes | {"loops": cut}))

    def values(name: str, request: int, tokens: slice) -> np.ndarray:
        return requests[request][name][:][: tokens.stop - tokens.start]

    names = ["scores", *(f"next_gate.{ahead}" for ahead in LOOK_AHEADS if ahead < layers)]
    signals = {
        name: Signal.encode(signal_pieces(trace, partial(values, name)), layers, experts, STEP) for name in names
    }
    trace = replace(trace, signals=signals)
    if gates is None and posteriors is None:
        return trace
    inputs, logits = (
        [_Column(requests, trace.bounds, name, layer) for layer in range(layers)] for name in ("inputs", "logits")
    )
    activations = Activations(inputs, logits, gates)
    trace = replace(trace, log_variance=log_variances(trace, activations, posteriors, track))
    forecasts = gates is not None and can_forecast(trace)
    return add_forecasts(trace, activations, pool_variance, track) if forecasts else trace


@dataclass(frozen=True)
class _Column:
    """One layer of one array, as if the requests' tokens lay end to end."""

    requests: Sequence[Request]
    bounds: np.ndarray
    name: str
    layer: int

    def __getitem__(self, tokens: slice) -> np.ndarray:
        request = int(np.searchsorted(self.bounds, tokens.start, side="right")) - 1
        first = int(self.bounds[request])
        return self.requests[request][self.name][self.layer, tokens.start - first : tokens.stop - first]
