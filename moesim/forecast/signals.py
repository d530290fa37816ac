"""Fitting a trace's forecasts one layer at a time, storing them as signals, and calibrating their sets."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from tempfile import TemporaryFile

import numpy as np

from moesim.errors import InputError
from moesim.forecast.layer import LayerForecast
from moesim.forecast.spans import MAX_FIT_TOKENS, WINDOW, Activations, Span, context_start
from moesim.forecast.split import (
    calibration_requests,
    signal_pieces,
    signal_requests,
    signal_starts,
    signal_tokens,
)
from moesim.trace import Signal, Trace
from moesim.trace.coverage import calibrate, layers_ahead, missing_tails, outcomes

# With the step of the stored log-odds. Forecasts are most of a trace's bytes, and the far ones need the least detail.
FORECASTS = {"forecast.1": 0.5, "forecast.2": 0.8, "forecast.4": 0.8, "forecast.token": 0.5}
MIN_FIT_TOKENS = 8


def can_forecast(trace: Trace) -> bool:
    """Whether the profile has enough decode tokens to fit forecasts, and others to calibrate them."""
    pairs = trace.bounds[1:] - 1 - signal_starts(trace)  # [requests] tokens that have a next one
    held_out = calibration_requests(trace.profile)
    return bool(pairs[trace.profile & ~held_out].sum() >= MIN_FIT_TOKENS and pairs[held_out].any())


def add_forecasts(
    trace: Trace,
    activations: Activations,
    pool_variance: bool = False,
    track: Callable[[range], Iterable[int]] = iter,
) -> Trace:
    """The trace with each of `FORECASTS` that reaches no further than the next token.

    `pool_variance` gives all tokens and experts of a layer one variance, to show what the variance adds to the mean.
    `track` wraps the loop over layers, for a progress bar.
    """
    if not can_forecast(trace):
        raise InputError(
            f"Forecasts need two profile requests, one with at least {MIN_FIT_TOKENS} decode tokens. "
            "Capture four or more requests, or longer ones."
        )
    names = [name for name in FORECASTS if layers_ahead(name, trace.layers) <= trace.layers]
    leads = [layers_ahead(name, trace.layers) for name in names]
    covered, ranges = signal_tokens(trace), _fit_ranges(trace)
    scored = np.concatenate([np.arange(start, stop) >= first for start, stop, _, first in ranges])
    with TemporaryFile() as scratch:  # forecasts are made by layer and stored by token
        for layer in track(range(trace.layers)):
            spans = [Span(trace, activations, layer, start, stop, end) for start, stop, end, _ in ranges]
            forecast = LayerForecast(spans, scored, leads, pool_variance)
            for span, wanted in _windows(trace, activations, layer):
                scratch.write(forecast(span)[wanted - span.start :].astype(np.float16).data)
        scratch.flush()
        stored = np.memmap(scratch, np.float16, "r", shape=(trace.layers, covered.sum(), len(names), trace.experts))
        signals = {name: _encode(trace, stored[:, :, at], covered, FORECASTS[name]) for at, name in enumerate(names)}
    trace = replace(trace, signals=trace.signals | signals)
    held_out = calibration_requests(trace.profile)
    for name, signal in signals.items():
        tails = [missing_tails(p, ids) for p, ids, _ in outcomes(trace, name, held_out)]
        signal.notes.update(calibrate(np.concatenate(tails)), variance="pooled" if pool_variance else "by input")
    return trace


def _fit_ranges(trace: Trace) -> list[tuple[int, int, int, int]]:
    """The start and stop of each span to fit on, its request's end, and its request's first token with signals."""
    ranges, firsts = [], signal_starts(trace)
    for request in np.flatnonzero(~signal_requests(trace.profile)).tolist():
        end, first = int(trace.bounds[request + 1]), int(firsts[request])
        starts = range(context_start(trace, request), end - 1, WINDOW) if first < end - 1 else ()
        ranges += [(start, min(start + WINDOW, end - 1), end, first) for start in starts]
    order = np.random.default_rng(0).permutation(len(ranges))
    tokens = np.cumsum([ranges[index][1] - ranges[index][0] for index in order])
    return [ranges[index] for index in np.sort(order[tokens <= MAX_FIT_TOKENS])]


def _windows(trace: Trace, activations: Activations, layer: int) -> Iterator[tuple[Span, int]]:
    """Overlapping spans over the tokens that get signals, each with its first token that no earlier span held."""
    firsts = signal_starts(trace)
    for request in np.flatnonzero(signal_requests(trace.profile)).tolist():
        start, wanted, end = context_start(trace, request), int(firsts[request]), int(trace.bounds[request + 1])
        while wanted < end:
            stop = min(start + WINDOW, end)
            yield Span(trace, activations, layer, start, stop, end), wanted
            start, wanted = stop - WINDOW // 2, stop


def _encode(trace: Trace, stored: np.ndarray, covered: np.ndarray, step: float) -> Signal:
    """From p_e `[layers, covered tokens, experts]`."""
    rows = np.cumsum(covered) - 1

    def values(_request: int, tokens: slice) -> np.ndarray:
        return stored[:, rows[tokens.start] : rows[tokens.stop - 1] + 1].swapaxes(0, 1)

    return Signal.encode(signal_pieces(trace, values), trace.layers, trace.experts, step)
