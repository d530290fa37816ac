"""Trying the mends that a refusal proposes, so that a user is shown only commands that work."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from moesim.errors import InputError
from moesim.trace.importers.dump import START_AGAIN, Options, Refusal, mends_of
from moesim.trace.importers.evidence import leads, neighbours
from moesim.trace.importers.importing import read_trace
from moesim.trace.trace import Trace

_SHOWN = 3


def working_options(error: InputError, path: Path, options: Options) -> list[tuple[Options, str]]:
    """Options under which the file imports, the likeliest first, each with the outline of its trace."""
    found: dict[int, tuple[Options, Trace]] = {}
    for mended, trace in _tried(error, path, options, depth=3):
        found.setdefault(hash((trace.ids.tobytes(), trace.ids.shape)), (mended, trace))
    results = list(found.values())
    if isinstance(error, Refusal) and error.ranked:
        # Read rightly, routing has the most in common from token to token, and the least from layer to layer.
        shares = [neighbours(trace.ids[: trace.bounds[1]]) for _, trace in results]
        beaten = [any(leads(b[0], a[0]) or leads(a[1], b[1]) for b in shares) for a in shares]
        results = [result for result, lost in zip(results, beaten, strict=True) if not lost] or results
        results.sort(key=lambda each: _oddities(each[1]))
    return [(mended, trace.outline) for mended, trace in results[:_SHOWN]]


def _oddities(trace: Trace) -> tuple[bool, ...]:
    """Signs of a wrong reading, the strongest first."""
    return bool(np.any(trace.ids < 0)), trace.layers == 1, trace.layers > trace.tokens / trace.requests


def _tried(error: InputError, path: Path, options: Options, depth: int) -> Iterator[tuple[Options, Trace]]:
    """One mend may uncover the need for another, which is tried only if none works alone."""
    further, worked = [], False
    for mend in mends_of(error):
        mended = replace(options, **mend)
        try:
            yield mended, read_trace(path, mended)
            worked = True
        except InputError as again:
            further.append((again, mended))
    for each, mended in further if depth > 1 and not worked else ():
        if mends_of(each) != [START_AGAIN]:
            yield from _tried(each, path, mended, depth - 1)
