"""Synthetic routing for models too large to capture, with the skew, reuse and affinity of real routing."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from moesim.errors import InputError, located
from moesim.trace.families import default_statistics
from moesim.trace.file import is_trace_file, load_trace
from moesim.trace.fit import fit
from moesim.trace.loads import counts_of, first_document, routed
from moesim.trace.process import Process, Statistics
from moesim.trace.trace import SPREAD, Provenance, Trace, check_shape

PROFILE_EVERY = 4
MAX_SYNTHETIC_TOKENS, MAX_SYNTHETIC_IDS = 2**22, 2**29


def synthesise(
    layers: int,
    experts: int,
    top_k: int,
    requests: int,
    prompt_tokens: int | np.ndarray,
    decode_tokens: int | np.ndarray,
    seed: int = 0,
    like: Trace | np.ndarray | Statistics | None = None,
    groups: int = 1,
    top_groups: int = 1,
    family: str = "",
    shared: float = 0,
    locality: float = 0,
) -> Trace:
    """Make `requests` requests in all, of which every fourth is marked profile. Lengths may be `[requests]`.

    `like` is a real trace, a load table `[layers, experts]`, which gives only the skew, or statistics from `fit`.
    Its shape may be another model's. With `groups`, a token's experts come from at most `top_groups` of them.
    What `like` does not give follows `family` and `shared`, which are as in `Model.router`. A `locality` above zero
    adds skew and reuse, and one below takes them away.
    """
    shortest = np.min(np.add(prompt_tokens, decode_tokens))
    if min(requests, shortest) < 1 or min(np.min(prompt_tokens), np.min(decode_tokens), seed) < 0:
        raise InputError("Synthetic routing needs a token in each request, and no negative length or seed.")
    tokens = round(requests * (np.mean(prompt_tokens) + np.mean(decode_tokens)))
    check_shape(tokens, layers, top_k, experts)
    if tokens > (most := most_tokens(layers, top_k)):
        raise InputError(f"{tokens:,} synthetic tokens are past this model's limit of {most:,}. Ask for fewer.")
    if not 1 <= top_groups <= groups or top_k > top_groups * (experts // groups):
        raise InputError(f"A token cannot take {top_k} of {experts} experts from {top_groups} of {groups} groups.")
    prompts = np.broadcast_to(prompt_tokens, requests).astype(np.int64)
    lengths = prompts + decode_tokens
    rng = np.random.default_rng(seed)
    statistics = statistics_of(like, layers, experts, top_k, family, shared).resized(layers, experts, top_k, rng)
    process = Process(statistics.scaled(locality) if locality else statistics, top_k, rng, groups, top_groups)
    notes = {name: value for name, value in ((SPREAD, statistics.spread), ("locality", locality)) if value}
    return Trace(
        process.draw(lengths),
        experts,
        np.append(0, np.cumsum(lengths)),
        prompts,
        np.arange(requests) % PROFILE_EVERY == np.clip(requests - 1, 1, PROFILE_EVERY - 1),
        provenance=Provenance(data=f"synthetic, {statistics.source}", seed=seed, synthetic=True, notes=notes),
    )


def most_tokens(layers: int, top_k: int) -> int:
    return min(MAX_SYNTHETIC_TOKENS, MAX_SYNTHETIC_IDS // (layers * top_k))


def load_like(path: Path) -> Trace | np.ndarray | Statistics:
    """A `like` from a file: a trace, bare arrays, a load table, or saved statistics."""
    with located(path):
        document = None if is_trace_file(path) else first_document(path)
        if document is None:
            return load_trace(path)
        if isinstance(document, dict) and "rates" in document:
            return Statistics.from_json(document)
        return routed(counts_of(document))


def statistics_of(
    like: Trace | np.ndarray | Statistics | None,
    layers: int,
    experts: int,
    top_k: int,
    family: str = "",
    shared: float = 0,
) -> Statistics:
    """For a model of this shape and family, though perhaps not yet in its shape."""
    if isinstance(like, Statistics):
        return like
    if isinstance(like, Trace):
        return fit(like)
    default = default_statistics(layers, experts, top_k, family, shared)
    if like is None:
        return default
    loads = routed(counts_of(np.asarray(like).tolist()))
    if top_k >= loads.shape[1]:  # a smaller model's table, whose skew would be lost if every expert were chosen
        top_k = max(1, loads.shape[1] // 4)
    return replace(
        default.resized(len(loads), loads.shape[1], top_k, np.random.default_rng(0)),
        source=f"with the skew of a load table, and reuse and affinity {default.source}",
        rates=(loads * top_k / loads.sum(axis=1, keepdims=True)).clip(max=1),
    )
