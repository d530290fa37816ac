"""The page's first screen: the answer, why it is so, and how far to trust it."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from moesim.engine.metrics.counters import CAUSES
from moesim.report.finding import bottleneck, contrast, doubt, finding, leader
from moesim.report.intervals import Estimate
from moesim.report.ranking import Entry, Ranking, synthetic_notice
from moesim.report.text import CAUSE_NAMES, listed, number, percent, printable
from moesim.study.trust import known_error
from moesim.units import format_seconds

_WAITS = ("offload", "policy", "comm", "transfer", "sync")
_WORTH_SAYING = 0.02  # a difference in hit rate or in load
_LOADING = "More room for experts, fewer bits a weight, a better cache or a faster link would help."
RELIEF = {
    "gpu": "Compute sets the pace. A faster GPU or fewer bits a weight would help.",
    "cpu": "Experts on the CPU set the pace. More room on the GPU or faster host memory would help.",
    "offload": "The GPU waits for the host to check each layer that can miss. Pinning whole layers would help.",
    "policy": "The GPU waits for the policies to decide. Simpler ones would help.",
    "imbalance": "GPUs wait for the slowest of them. Replicas or another placement would help.",
    "nvlink": "Tokens wait for the all-to-all. FP8 dispatch, overlap or a placement that keeps them local would help.",
    "network": "Tokens wait to cross nodes. Hierarchical or FP8 dispatch, overlap or replicas in each node would help.",
    "pcie": f"The GPU waits for what crosses PCIe. {_LOADING}",
    "pcie switch": f"GPUs wait for the uplink that they share. {_LOADING}",
    "host memory": "Copies and CPU experts wait for host memory. More room on the GPU or faster memory would help.",
    "disk": "Experts wait for the disk. More host memory, fewer bits a weight or a faster disk would help.",
}


class Summary(NamedTuple):
    answer: str
    qualifiers: list[str]
    why: list[str]
    trust: list[str]


class Verdict(NamedTuple):
    """A plan's answer. Its winner need not be first in the ranking."""

    label: str
    sentences: list[str]
    doubts: list[str]


def summarise(ranking: Ranking, verdict: Verdict | None = None) -> Summary:
    if verdict:
        winner = next(entry for entry in ranking.entries if entry.label == verdict.label)
        why = [_limit(winner, "It") if winner.ok else winner.reason]
        trust = [
            *(verdict.doubts or _noise([winner], "p99 TPOT", lambda entry: entry.milliseconds("p99"))),
            *_routing(ranking),
            known_error(winner.scenario),
        ]
        return Summary(verdict.sentences[0], verdict.sentences[1:], why, trust)
    answer, *rest = finding(ranking)
    if not ranking.ran:
        return Summary(answer, rest, list(dict.fromkeys(entry.reason for entry in ranking.entries))[:2], [])
    best, pair = leader(ranking) or ranking.ran, contrast(ranking)
    limit, doubts = bottleneck(best), doubt(best)
    why = _saving(*pair) if pair[1:] else []
    why.append(_limit(pair[0], "It" if why else pair[0].name))
    if len(ranking.points) > 1:
        why[0] = f"At {pair[0].point.title}, {why[0]}"
    compared = all(entry.gain() and entry is not entry.point.baseline for entry in best)
    measure = ("the speed-up", Entry.speedup) if compared else (f"mean {ranking.measure}", Entry.milliseconds)
    trust = [*(doubts or _noise(best, *measure)), *_routing(ranking), known_error(pair[0].scenario)]
    return Summary(answer, [sentence for sentence in rest if sentence not in (limit, *doubts)], why, trust)


def time_shares(entry: Entry) -> tuple[str, str]:
    """Of the time that it was not idle: the share spent computing, and its longest wait, if it has one."""
    busy = _busy_seconds(entry)
    shares = {cause: busy[cause] / (sum(busy.values()) or 1) for cause in _WAITS}
    longest = max(shares, key=lambda cause: shares[cause])
    wait = f"{CAUSE_NAMES[longest]}, {percent(shares[longest])}" if shares[longest] else ""
    return percent(1 - sum(shares.values())), wait


def _busy_seconds(entry: Entry) -> dict[str, float]:
    return {cause: entry.figure(f"t_{cause}_s") for cause in CAUSES if cause != "idle"}


def _saving(best: Entry, other: Entry) -> list[str]:
    """Where time was saved, if that accounts for half the lead. Under arrivals it may not: quicker steps are more."""
    own, theirs = _busy_seconds(best), _busy_seconds(other)
    saved, lead = {cause: theirs[cause] - own[cause] for cause in own}, 1 - best.seconds / (other.seconds or 1)
    if best.ties(other) or not 0 < lead / 2 * sum(theirs.values()) <= sum(saved.values()):
        return []
    first, second = sorted(saved, key=lambda cause: -saved[cause])[:2]
    causes = [first, *([second] if 2 * saved[second] > saved[first] else [])]
    parts = (f"{CAUSE_NAMES[each]} ({_seconds(own[each])} against {_seconds(theirs[each])})" for each in causes)
    sentence = f"{best.name} spends less of the run than {other.name} on {' and '.join(parts)}."
    hits, loads = ([entry.figure(column) for entry in (best, other)] for column in ("hit_rate", "load_imbalance"))
    if "transfer" in causes and hits[0] > hits[1] + _WORTH_SAYING:
        sentence += f" Its hit rate is {percent(hits[0])}, against {percent(hits[1])}."
    if "sync" in causes and loads[0] < loads[1] - _WORTH_SAYING:
        sentence += f" Its busiest GPU has {number(loads[0])} times the mean load, against {number(loads[1])}."
    return [sentence]


def _seconds(time: float) -> str:
    return format_seconds(float(f"{time:.3g}"))


def _limit(entry: Entry, subject: str) -> str:
    computing, wait = time_shares(entry)
    shares = f"{subject} computes for {computing} of its busy time" + f"; the longest wait is {wait}" * bool(wait)
    return f"{shares}. Its bottleneck is {entry.bottleneck}. {RELIEF.get(entry.bottleneck, '')}".strip()


def _noise(entries: list[Entry], what: str, figure: Callable[[Entry], Estimate]) -> list[str]:
    """How far other requests would move the figure that the answer gives."""
    estimates = [figure(entry) for entry in entries if entry.ok] or [Estimate(math.nan)]
    if not all(estimate.has_interval for estimate in estimates):
        return ["There are too few independent requests for an interval."]
    reach = max(max(high / value - 1, 1 - low / value) for value, low, high in estimates)
    most = "up to " * (len(entries) > 1)
    amount = f"{most}±{number(100 * reach, 1)}%" if reach >= 0.001 else "under 0.1%"
    return [f"Other requests of the same kind would move {what} by {amount} (95% interval)."]


def _routing(ranking: Ranking) -> list[str]:
    if notice := synthetic_notice(ranking.ran):
        spreads = [entry.figure("hit_rate_spread") for entry in ranking.ran if entry.figure("misses")]
        spread = max(filter(math.isfinite, spreads), default=0)
        risk = f"hit rates may be {100 * spread:.0f} points higher or lower" if spread else "experts' loads may differ"
        return [f"This is {notice}: real {risk}."]
    files = dict.fromkeys(Path(file).name for entry in ranking.ran if (file := entry.scenario["trace"]["file"]))
    return [f"The routing is recorded: {printable(listed(list(files)))}."] if files else []
