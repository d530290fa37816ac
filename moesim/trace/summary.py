"""What `moesim trace inspect` finds in a trace, as plain data."""

from dataclasses import asdict
from typing import Any

import numpy as np

from moesim.trace import curves, statistics
from moesim.trace.coverage import layers_ahead, measure
from moesim.trace.trace import Trace

LAGS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
SAMPLE_IDS = 2**22
_CURVE_POINTS = 256
_MOST_PROBABILITIES = 2**24  # scored for each signal
_PREDICTIVE_SIGNALS = ("forecast.", "next_gate.", "access")


def summarise(trace: Trace) -> dict[str, Any]:
    """Skew counts every token. The rest is of decode tokens, one request after another. Unknown figures are None."""
    sample = statistics.sample(trace, min(SAMPLE_IDS, 2**36 // (trace.layers * trace.experts)))
    mixed = statistics.shuffled(sample.ids)
    return _plain(
        {
            "tokens": trace.tokens,
            "prompt_tokens": trace.prompt_tokens.sum(),
            "decode_tokens": trace.tokens - trace.prompt_tokens.sum(),
            "requests": trace.requests,
            "profile_requests": trace.profile.sum(),
            "layers": trace.layers,
            "experts": trace.experts,
            "experts_known": trace.experts_known,
            "top_k": trace.top_k,
            "synthetic": trace.provenance.synthetic,
            "provenance": {name: value for name, value in asdict(trace.provenance).items() if name != "config"},
            "signals": sorted(trace.signals),
            "sample": {"phase": sample.phase, "tokens": len(sample.ids), "of": sample.drawn_from},
            "skew": _skew(statistics.loads(trace.ids, trace.experts)),
            "reuse": _reuse(sample, mixed),
            "affinity": _affinity(sample, mixed, trace.experts),
            "hit_rate": _hit_rates(sample.ids, trace.experts),
            "forecasts": _forecasts(trace),
            "request_variance": trace.request_variance,
            "request_in_profile": None if trace.log_variance is None else trace.profile,
        }
    )


def _skew(loads: np.ndarray) -> dict[str, Any]:
    loads = -np.sort(-loads[loads.any(axis=1)], axis=1)
    if not len(loads):
        return dict.fromkeys(("max_over_mean", "top_quarter_share", "unused_experts", "by_rank"))
    relative = loads / loads.mean(axis=1, keepdims=True)
    shares = np.append(0, np.cumsum(relative.mean(axis=0))) / loads.shape[1]
    return {
        "max_over_mean": relative[:, 0].mean(),
        "top_quarter_share": np.interp(0.25, np.linspace(0, 1, len(shares)), shares),
        "unused_experts": np.count_nonzero(loads == 0),
        "by_rank": {"mean": relative.mean(axis=0), "least": relative.min(axis=0), "most": relative.max(axis=0)},
    }


def _reuse(sample: statistics.Sample, mixed: np.ndarray) -> dict[str, Any]:
    lags = [lag for lag in LAGS if lag == 1 or 2 * lag <= sample.lengths.max()]
    real, shuffled = ([statistics.reuse(ids, sample.positions, lag) for lag in lags] for ids in (sample.ids, mixed))
    pairs = np.count_nonzero(sample.positions) * mixed[0].size
    return _against(real[0], shuffled[0], pairs) | {"lags": lags, "by_lag": real, "shuffled_by_lag": shuffled}


def _affinity(sample: statistics.Sample, mixed: np.ndarray, experts: int) -> dict[str, Any]:
    real, shuffled = (statistics.affinity(ids, experts) for ids in (sample.ids, mixed))
    known = ~np.isnan(real + shuffled)
    mean, shuffled_mean = (each[known].mean() if known.any() else np.nan for each in (real, shuffled))
    trials = len(mixed) // 2 * np.count_nonzero(known) * mixed.shape[2]
    return _against(mean, shuffled_mean, trials) | {"by_layer": real, "shuffled_by_layer": shuffled}


def _against(real: float, shuffled: float, trials: int) -> dict[str, Any]:
    """A share beside its shuffle's. It is `found` if ahead by a point, and by four standard errors."""
    error = np.sqrt((real * (1 - real) + shuffled * (1 - shuffled)) / max(trials, 1))
    return {"real": real, "shuffled": shuffled, "found": bool(real - shuffled > max(0.01, 4 * error))}


def _hit_rates(ids: np.ndarray, experts: int) -> dict[str, Any]:
    layers = ids.shape[1]
    slots = np.unique(np.linspace(0, layers * experts, _CURVE_POINTS + 1).round().astype(int))
    return {
        "slots": slots,
        "share": slots / (layers * experts),
        "lru": curves.lru(ids, experts)[slots],
        # Slots that do not divide evenly go to some of the layers.
        "layer-lru": np.interp(slots / layers, np.arange(experts + 1), curves.layer_lru(ids, experts)),
        "belady": curves.belady(ids, experts)[slots],
    }


def _forecasts(trace: Trace) -> dict[str, Any]:
    """Each signal's skill on the first replayed requests, which no fit has seen."""
    lengths = np.diff(trace.bounds) * ~trace.profile
    requests = ~trace.profile & ((np.cumsum(lengths) - lengths) * trace.layers * trace.experts < _MOST_PROBABILITIES)
    names = [
        name
        for name in sorted(trace.signals)
        if name.startswith(_PREDICTIVE_SIGNALS) and trace.signals[name].holds_chances
    ]
    skills = {name: asdict(measure(trace, name, requests=requests)) for name in names}
    for name, skill in skills.items():
        if name.startswith("next_gate."):  # gate weights rank the experts, but are not their chances
            skills[name] = {figure: skill[figure] for figure in ("entries", "recall", "recall_by_layer")}
        within = skill["recall_by_layer"][: max(trace.layers - layers_ahead(name, trace.layers), 0)]
        skills[name]["recall_within_token"] = float(within.mean()) if len(within) else None
    return {name: skill for name, skill in skills.items() if skill["entries"]}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return (round(value, 6) if np.isfinite(value) else None) if isinstance(value, float) else value
