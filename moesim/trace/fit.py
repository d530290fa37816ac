"""Fitting the synthetic process to a real trace, by simulated moments.

Each round draws routing, and takes a Gauss–Newton step for every layer towards the real trace's affinity, and its
distances between uses: in tokens, and in other experts. Last, one number for all layers settles the mean hit rate.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import lsq_linear

from moesim.compiled import allocating
from moesim.errors import InputError
from moesim.trace import curves, statistics
from moesim.trace.process import PERSISTENCE, Process, Statistics, probits, rates_of
from moesim.trace.trace import NO_EXPERT, Trace

MIN_TOKENS = 32
_STEPS = (0.5, 0.6, 0.7, 0.7, 0.7, 0.7, 0.5, 0.4, 0.3, 0.2)  # the last rounds average out the noise
_SLOPE_ROUNDS = (0, 2, 4)  # those that measure the slopes again, at the cost of a draw for each parameter
_MOST_IDS = 2**20
_LEAST_TOKENS = 2048  # drawn each time, so that the noise is small
_LEAST_REQUESTS = 2  # to tell a request's own taste from the skew
_WINDOWS = np.array([1, 2, 3, 5, 8, 16, 32, 64])
_WEIGHTS = np.where(_WINDOWS <= 2, 2.5, 1)  # most uses follow the last closely, so errors there cost most
_DEPTHS = np.array([1, 2, 3, 4, 6]) / 8  # shares of a layer's experts
_DEPTH_WEIGHT = 3
_LONG_LAG = 40
_NUDGE = 0.08
_RIDGE = 0.015  # keeps a parameter still where the moments say little about it
_MOST_CONTENT, _MOST_LASTING = 0.9, 0.99
_MOST_SETTLING = 0.5


def fit(trace: Trace, loads: np.ndarray | None = None) -> Statistics:
    """`loads` `[layers, experts]`, of far more traffic, fix the skew: the trace's own is then its requests' taste."""
    real = statistics.sample(trace, _MOST_IDS)
    tokens, layers, top_k = real.ids.shape
    counts = statistics.loads(real.ids, trace.experts)
    if tokens < MIN_TOKENS or not counts.any(axis=1).all():
        raise InputError(f"{tokens} {real.phase} tokens are too few to fit to. Give at least {MIN_TOKENS}.")
    source = f"fitted to {tokens:,} {'synthetic ' * trace.provenance.synthetic}tokens of "
    source += trace.provenance.model or "a trace"
    counts = counts if loads is None else loads
    seen = (counts + 0.5) / (counts.sum(axis=1, keepdims=True) / top_k + 1)  # an expert never seen is only rare
    rates = rates_of(probits(seen), top_k)
    knobs = np.zeros((layers, len(PERSISTENCE) + 1))  # the lasting shares, then the content's
    has_taste = loads is not None or len(real.lengths) >= _LEAST_REQUESTS
    most = np.array([0.9, 0.8, 0.8, 0.8 if has_taste else 1e-9, _MOST_CONTENT])

    def trial(process: Process, knobs: np.ndarray, seed: int) -> np.ndarray:
        process.statistics = replace(process.statistics, lasting=knobs[:, :-1], content=knobs[:, -1])
        process.rng = np.random.default_rng(seed)  # the same for each nudge, so that only the nudge shows
        draws = (process.draw(real.lengths) for _ in range(_draws(tokens)))
        return np.mean([_moments(ids, trace.experts) for ids in draws], axis=0)

    wanted = _moments(real.ids, trace.experts)
    knobs[:, -1] = 0.3  # affinity grows as its square, and so has no slope at zero
    for done, step in enumerate(_STEPS):
        process = Process(Statistics(source, rates, knobs[:, :-1], knobs[:, -1]), top_k, np.random.default_rng(done))
        got = trial(process, knobs, done)
        if done in _SLOPE_ROUNDS:
            nudged = [trial(process, knobs + nudge, done) for nudge in _NUDGE * np.eye(len(most))]
            slopes = (np.mean(nudged, axis=1) - got.mean(axis=0)).T[1:] / _NUDGE  # [moments, knobs], over all layers
        system = np.vstack([slopes, _RIDGE * np.eye(len(most))])
        for layer, gap in enumerate((wanted - got)[:, 1:]):
            move = _move(system, np.append(gap, 0 * most), knobs[layer], most)
            knobs[layer] = (knobs[layer] + step * move).clip(0, most)
        # Part of a short trace's skew is passing taste, which the lasting terms add again, so the biases may shrink.
        if loads is None:
            sharpen = ((wanted[:, :1] + 1e-4) / (got[:, :1] + 1e-4)).clip(0.7, 1.3) ** (step / 2)
            rates = rates_of(probits(rates) * sharpen, top_k)
    return _settled(Statistics(source, rates, knobs[:, :-1], knobs[:, -1]), real)


def _settled(found: Statistics, real: statistics.Sample) -> Statistics:
    """Where the process cannot meet every moment, the compromise falls short in hit rate, which matters most."""
    (tokens, _, top_k), experts = real.ids.shape, found.rates.shape[1]

    def hits(locality: float) -> float:
        processes = (Process(found.scaled(locality), top_k, np.random.default_rng(seed)) for seed in range(2))
        draws = (each.draw(real.lengths) for each in processes for _ in range(_draws(tokens)))
        return float(np.mean([_hits(ids, experts) for ids in draws]))

    low, high = hits(-_MOST_SETTLING), hits(_MOST_SETTLING)
    if high - low < 0.01:  # the hit rate says nothing, as when every expert is always chosen
        return found
    middle = np.clip(hits(0), low, high)
    wanted = _hits(real.ids, experts).mean()
    return found.scaled(float(np.interp(wanted, (low, middle, high), (-_MOST_SETTLING, 0, _MOST_SETTLING))))


def _draws(tokens: int) -> int:
    return min(-(-_LEAST_TOKENS // tokens), 16)


def _hits(ids: np.ndarray, experts: int) -> np.ndarray:
    """`[depths]`: the hit rates of an LRU cache in each layer."""
    return curves.layer_lru(ids, experts)[np.ceil(_DEPTHS * experts).astype(int).clip(ids.shape[2])]


def _move(system: np.ndarray, gap: np.ndarray, knobs: np.ndarray, most: np.ndarray) -> np.ndarray:
    """The least-squares step that keeps each knob in its range, and the lasting shares within the whole variance."""
    bounds, room = (-knobs, most - knobs), _MOST_LASTING - knobs[:-1].sum()
    move = lsq_linear(system, gap, bounds, "bvls").x
    if move[:-1].sum() <= room:
        return move
    total = 100 * np.append(np.ones(len(PERSISTENCE)), 0)  # so heavy a row is an equality
    return lsq_linear(np.vstack([system, total]), np.append(gap, 100 * room), bounds, "bvls").x


def _moments(ids: np.ndarray, experts: int) -> np.ndarray:
    """`[layers, moments]`: skew, affinity, lasting taste, and the share of uses within each distance of the last."""
    skew = statistics.loads(ids, experts).std(axis=1) / len(ids)
    pairs = np.nan_to_num(statistics.affinity(ids, experts))
    affinity = np.interp(np.arange(len(skew)), np.arange(len(pairs)) + 0.5, pairs) if len(pairs) else 0 * skew
    recent = np.cumsum(_gaps(ids, experts, _WINDOWS[-1] + 1), axis=1)
    lag = min(_LONG_LAG, len(ids) // 2)
    taste = statistics.shared(ids[lag:], ids[:-lag]).mean(axis=0) / ids.shape[2] / 2  # halved, as it matters less
    near = [_hits(ids[:, [layer]], experts) * _DEPTH_WEIGHT for layer in range(ids.shape[1])]
    return np.column_stack([skew, affinity, taste, recent[:, _WINDOWS] / recent[:, -1:] * _WEIGHTS, near])


@allocating
def _gaps(ids: np.ndarray, experts: int, longest: int) -> np.ndarray:
    """`[layers, longest + 1]`: uses by the tokens since that expert's last. The last bin takes first uses too."""
    counts, last = np.zeros((ids.shape[1], longest + 1)), np.full((ids.shape[1], experts), -longest)
    for token in range(len(ids)):
        for layer in range(ids.shape[1]):
            for expert in ids[token, layer]:
                if expert != NO_EXPERT:
                    counts[layer, min(token - last[layer, expert], longest)] += 1
                    last[layer, expert] = token
    return counts
