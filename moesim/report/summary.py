"""What the terminal ends with and the page begins with: the answer, why it is so, and how far to trust it."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from moesim.engine.metrics.counters import CAUSES
from moesim.report.finding import compared_pair, finding, name_of, subject
from moesim.report.intervals import Estimate
from moesim.report.ranking import Entry, Ranking, synthetic_notice
from moesim.report.text import CAUSE_NAMES, listed, number, percent, printable
from moesim.study.trust import known_error
from moesim.units import format_seconds

_WAITS = ("offload", "policy", "comm", "transfer", "sync")
_WORTH_SAYING = 0.02  # a difference in hit rate or in load
_LOADING = "More room for experts, fewer bits a weight, a better cache or a faster link"
BOTTLENECKS = {  # what each value of the column `bottleneck` means, and what would help
    "gpu": ("the GPU's own work", "A faster GPU or fewer bits a weight"),
    "cpu": ("the experts that run on the CPU", "More room on the GPU or faster host memory"),
    "offload": ("the host's check of each layer for missing experts", "Keeping whole layers on the GPU"),
    "policy": ("the time that the policies take to decide", "Simpler policies"),
    "imbalance": ("the wait for the busiest GPU", "Replicas or another placement"),
    "nvlink": ("the all-to-all over NVLink", "FP8 dispatch, overlap or a placement that keeps tokens local"),
    "network": ("the all-to-all between nodes", "Hierarchical or FP8 dispatch, overlap or replicas in each node"),
    "pcie": ("traffic over PCIe", _LOADING),
    "pcie switch": ("the PCIe uplink that GPUs share", _LOADING),
    "host memory": ("the speed of host memory", "More room on the GPU or faster memory"),
    "disk": ("reading experts from disk", "More host memory, fewer bits a weight or a faster disk"),
    "links": ("the links", "Faster links"),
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
    why: list[str]  # it won
    noise: list[str]  # what the intervals say of it, if they put it in doubt


def summarise(ranking: Ranking) -> Summary:
    answer, *qualifiers = finding(ranking)
    if not ranking.ran:
        return Summary(answer, qualifiers, list(dict.fromkeys(entry.reason for entry in ranking.entries))[:2], [])
    best, pair = subject(ranking), compared_pair(ranking)
    why = _saving(*pair) if pair[1:] else []
    why.append(" ".join(_bottleneck(pair[0], "It" if why else name_of(pair[0]), best)))
    if len(ranking.points) > 1:
        why[0] = f"At {pair[0].point.title}, {why[0]}"
    compared = all(entry.gain() and entry is not entry.point.baseline for entry in best)
    measure = ("the speed-up", Entry.speedup) if compared else (f"the mean {ranking.meaning}", Entry.milliseconds)
    return Summary(answer, qualifiers, why, [_noise(best, *measure), *_routing(ranking), known_error(pair[0].scenario)])


def summarise_plan(ranking: Ranking, verdict: Verdict) -> Summary:
    winner = next(entry for entry in ranking.entries if entry.label == verdict.label)
    bottleneck = (
        " ".join(_bottleneck(winner, "The winner" if verdict.why else "It", [])) if winner.ok else winner.reason
    )
    noise = verdict.noise or [_noise([winner], "p99 TPOT", lambda entry: entry.milliseconds("p99"))]
    trust = [*noise, *_routing(ranking), known_error(winner.scenario)]
    return Summary(verdict.sentences[0], verdict.sentences[1:], [*verdict.why, bottleneck], trust)


def _busy_seconds(entry: Entry) -> dict[str, float]:
    return {cause: entry.figure(f"t_{cause}_s") for cause in CAUSES if cause != "idle"}


def _saving(best: Entry, other: Entry) -> list[str]:
    """Where `best` saved time over `other`; nothing if the time split does not account for half its lead."""
    own, theirs, each_token = _busy_seconds(best), _busy_seconds(other), ""
    if best.scenario["workload"]["arrivals"] and best.point.latency == "tpot" and not best.figure("kv_moved_bytes") > 0:
        # Quicker steps are then more steps, and the totals hardly differ. A token's time is split as the run's is.
        own, theirs, each_token = _scaled(own, best.seconds), _scaled(theirs, other.seconds), " a token"
    saved, lead = {cause: theirs[cause] - own[cause] for cause in own}, 1 - best.seconds / (other.seconds or 1)
    if best.ties(other) or not 0 < lead / 2 * sum(theirs.values()) <= sum(saved.values()):
        return []
    first, second = sorted(saved, key=lambda cause: -saved[cause])[:2]
    causes = [first, *([second] if 2 * saved[second] > saved[first] else [])]
    parts = (
        f"{CAUSE_NAMES[cause]} ({_seconds(own[cause])}{each_token} against {_seconds(theirs[cause])})"
        for cause in causes
    )
    sentence = f"{name_of(best)} spends less time than {name_of(other)} on {' and '.join(parts)}."
    hits, loads = ([entry.figure(column) for entry in (best, other)] for column in ("hit_rate", "load_imbalance"))
    if "transfer" in causes and hits[0] > hits[1] + _WORTH_SAYING:
        sentence += f" Its hit rate is {percent(hits[0])}, against {percent(hits[1])}."
    if "sync" in causes and loads[0] < loads[1] - _WORTH_SAYING:
        sentence += f" Its busiest GPU has {number(loads[0])} times the mean load, against {number(loads[1])}."
    return [sentence]


def _scaled(seconds: dict[str, float], total: float) -> dict[str, float]:
    return {cause: total * each / (sum(seconds.values()) or 1) for cause, each in seconds.items()}


def _seconds(time: float) -> str:
    return format_seconds(float(f"{time:.3g}"))


def _bottleneck(entry: Entry, name: str, whole_sweep: list[Entry]) -> Iterator[str]:
    busy = _busy_seconds(entry)
    if waiting := sum(busy[cause] for cause in _WAITS) / (sum(busy.values()) or 1):
        yield f"{name} computes for {1 - waiting:.0%} of the time that it has work, and waits for the rest."
    else:
        yield f"{name} never waits while it has work."
    meaning, relief = BOTTLENECKS[entry.bottleneck]
    differs = any(each.bottleneck != entry.bottleneck for each in whole_sweep)
    yield f"The bottleneck {'at this sweep point ' * differs}is {meaning}. {relief} would help."


def _noise(entries: list[Entry], what: str, figure: Callable[[Entry], Estimate]) -> str:
    """How far other requests would move the figure that the answer gives."""
    estimates = [figure(entry) if entry.ok else Estimate(math.nan) for entry in entries]
    if not all(estimate.has_interval for estimate in estimates):
        there = "At some sweep points there" if any(estimate.has_interval for estimate in estimates) else "There"
        mend = "replay more distinct requests" if entries[0].scenario["trace"]["file"] else "run 3 `seeds`"
        doubt = f"{there} are too few independent requests for an interval, so others may change the answer."
        return f"{doubt} To get one, {mend}."
    reach = max(max(high / value - 1, 1 - low / value) for value, low, high in estimates)
    amount = f"up to ±{number(100 * reach, 1)}%" if reach >= 0.001 else "under 0.1%"
    return f"Other requests of the same kind would move {what} by {amount} (95% interval)."


def _routing(ranking: Ranking) -> list[str]:
    if notice := synthetic_notice(ranking.ran):
        spreads = [entry.figure("hit_rate_spread") for entry in ranking.ran if entry.figure("misses")]
        spread = max(filter(math.isfinite, spreads), default=0)
        risk = f"hit rates may be {100 * spread:.0f} points higher or lower" if spread else "experts' loads may differ"
        return [f"This is {notice}, so real {risk}."]
    files = dict.fromkeys(Path(file).name for entry in ranking.ran if (file := entry.scenario["trace"]["file"]))
    return [f"The routing is recorded, in {printable(listed(list(files)))}."] if files else []
