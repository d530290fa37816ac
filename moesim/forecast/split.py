"""Which requests fit a forecast, which calibrate it and which are replayed, and the tokens that get signals."""

from collections.abc import Callable, Iterator

import numpy as np

from moesim.trace import Trace


def choose_profile(requests: int, seed: int = 0) -> np.ndarray:
    """`[requests]` bool: one of each pair of neighbours, at random, so that both halves get every kind of prompt."""
    pairs = requests // 2
    profile = np.zeros(requests, bool)
    profile[2 * np.arange(pairs) + np.random.default_rng(seed).integers(2, size=pairs)] = True
    return profile


def calibration_requests(profile: np.ndarray) -> np.ndarray:
    """`[requests]` bool: every third profile request. The fit never sees them."""
    held_out = np.zeros_like(profile)
    held_out[np.flatnonzero(profile)[1::3]] = True
    return held_out


def signal_requests(profile: np.ndarray) -> np.ndarray:
    """`[requests]` bool: those that get signals. A forecast for the others would be in-sample."""
    return ~profile | calibration_requests(profile)


def signal_starts(trace: Trace) -> np.ndarray:
    """`[requests]`: the last prompt token, which is the first that a decode step can learn from."""
    return trace.bounds[:-1] + np.maximum(trace.prompt_tokens - 1, 0)


def signal_tokens(trace: Trace) -> np.ndarray:
    """`[tokens]` bool: the tokens that get signals."""
    started = np.arange(trace.tokens) >= np.repeat(signal_starts(trace), np.diff(trace.bounds))
    return started & trace.tokens_of(signal_requests(trace.profile))


def signal_pieces(trace: Trace, values: Callable[[int, slice], np.ndarray]) -> Iterator[np.ndarray | int]:
    """Pieces for `Signal.encode`. `values(request, tokens)` gives `[tokens, layers, experts]` of one request."""
    done, starts = 0, signal_starts(trace)
    for request in np.flatnonzero(signal_requests(trace.profile)).tolist():
        tokens = slice(int(starts[request]), int(trace.bounds[request + 1]))
        if tokens.start > done:
            yield tokens.start - done
        yield values(request, tokens)
        done = tokens.stop
    if trace.tokens > done:
        yield trace.tokens - done
