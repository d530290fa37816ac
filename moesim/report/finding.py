"""What a comparison found, in words."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from moesim.report.ranking import Entry, Ranking, by_label, marked, marks_of, short_keys, synthetic_notice
from moesim.report.text import factor, listed, number, percent

_WORTH_SAYING = 0.02  # a smaller difference is not called a loss
_SHOWN_AS_SLOWER = 0.995  # a speed-up below this is not rounded to 1.00×


def finding(ranking: Ranking) -> list[str]:
    """The finding in one sentence, and then whatever qualifies it. It speaks of the whole sweep, not its best point."""
    if not ranking.ran:
        return ["No policy ran with every seed."]
    winners, lossy = leader(ranking), _fastest_lossy(ranking)
    trade = [f"{_trade(ranking, lossy)}."] if lossy else []
    if len(ranking.labels) == 1:
        answer, rest = _alone(ranking), [*_goodput(ranking, ranking.ran)]
    elif not winners:
        answer, rest = "Every policy that ran is lossy or a bound, so none is ranked", trade
    elif lossy and _only_baseline_competes(ranking):
        count = sum("lossy" in marks_of(own) for own in by_label(ranking.ran).values())
        answer, rest = _trade(ranking, lossy), [f"It is the fastest of {count} lossy policies."] * (count > 1)
        rest += _bound(ranking, winners)
    else:
        answer = _headline(ranking, winners)
        rest = [line for part in (_rivals, _losses, _goodput, _bound) for line in part(ranking, winners)] + trade
    if any(entry.obstacle for entry in winners or ranking.ran):
        rest.append("The engine would not start that layout: see the notes.")
    notice = synthetic_notice(ranking.ran)
    return [f"{answer}, on {notice}." if notice else f"{answer}.", *rest]


def leader(ranking: Ranking) -> list[Entry]:
    """The competing entries of the policy that comes first most often, or else has the best mean speed-up."""
    competing = by_label(entry for entry in ranking.ran if entry.competes)

    def merit(entries: list[Entry]) -> tuple[int, float]:
        return sum(entry.rank == 1 for entry in entries), round(typical_gain(entries), 9)

    return max(competing.values(), key=merit, default=[])


def subject(ranking: Ranking) -> list[Entry]:
    """The entries that the finding is about: the leader's, or the fastest lossy one if the baseline has no rival."""
    lossy = _fastest_lossy(ranking)
    return [lossy] if lossy and _only_baseline_competes(ranking) else leader(ranking) or ranking.ran


def compared_pair(ranking: Ranking) -> list[Entry]:
    """The finding's subject at the sweep point of its median gain; then the baseline there, or else the next best."""
    best = sorted(subject(ranking), key=lambda entry: typical_gain([entry]))
    chosen = best[len(best) // 2]
    others = [entry for entry in (chosen.point.baseline, *chosen.point.ranked) if entry.ok and entry is not chosen]
    return [chosen, *others[:1]]


def typical_gain(entries: list[Entry]) -> float:
    """The geometric mean of their speed against the other policies at their points."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = [
            np.log([other.seconds for other in entry.point.ran]).mean() - np.log(entry.seconds) for entry in entries
        ]
        return float(np.exp(np.nan_to_num(logs, posinf=0, neginf=0).mean()))


def name_of(entry: Entry) -> str:
    """Its name in a sentence. A label of several words is quoted, or it would read as part of the sentence."""
    return marked(f'"{entry.label}"' if " " in entry.label else entry.label, entry.own_marks)


def quality_cost(entry: Entry) -> str:
    """All that is known of what a lossy entry gave up."""
    parts = []
    if (changed := entry.figure("weight_changed")) > 0:
        parts.append(f"{percent(changed)} of gate weight changed")
    if entry.figure("skipped") > 0:
        parts.append(f"{entry.figure('skipped'):,.0f} expert calls skipped")
    parts.append(_measured_quality(entry) or "quality not measured")
    if math.isfinite(divergence := entry.figure("kl")):
        parts.append(f"KL {number(divergence, 2)}")
    return "; ".join(parts)


def _measured_quality(entry: Entry) -> str:
    """Its perplexity or accuracy, against that of an exact policy. Empty if neither was measured."""
    exact = next((other for other in entry.point.ran if "lossy" not in other.marks), None)
    if math.isfinite(perplexity := entry.figure("perplexity")):
        return f"perplexity {number(perplexity, 4)}" + (_perplexity_rise(entry, exact) if exact else "")
    if math.isfinite(accuracy := entry.figure("accuracy")):
        rise = f" ({100 * (accuracy - exact.figure('accuracy')):+z.1f} points)" if exact else ""
        return f"accuracy {percent(accuracy)}{rise}"
    return ""


def _perplexity_rise(entry: Entry, exact: Entry) -> str:
    rise, low, high = (
        entry.figure(f"perplexity{end}") / exact.figure("perplexity") - 1 for end in ("", "_low", "_high")
    )
    interval = f", 95% interval {low:+z.1%} to {high:+z.1%}" if math.isfinite(low) else ""
    return f" ({rise:+z.1%}{interval})" if math.isfinite(rise) else ""


def _only_baseline_competes(ranking: Ranking) -> bool:
    return {entry.label for entry in ranking.ran if entry.competes} == {ranking.labels[0]}


def _alone(ranking: Ranking) -> str:
    fastest, slowest = (pick(ranking.ran, key=lambda entry: entry.seconds) for pick in (min, max))
    start = f"{name_of(fastest)} has a mean {ranking.meaning} of {number(1e3 * fastest.seconds)} ms"
    if number(1e3 * fastest.seconds) == number(1e3 * slowest.seconds):
        return start
    return f"{start} at {fastest.point.title}, and {number(1e3 * slowest.seconds)} ms at {slowest.point.title}"


def _headline(ranking: Ranking, winners: list[Entry]) -> str:
    name, baseline = name_of(winners[0]), winners[0].point.baseline
    times = f"a mean {ranking.meaning} of {_span((1e3 * entry.seconds for entry in winners), number)} ms"
    if winners[0] is baseline:
        if _only_baseline_competes(ranking):
            return f"{name} has {times}, and no other policy can be ranked against it"
        return f"The baseline, {name}, {_standing(ranking, winners)}, with {times}"
    gains = [gain for entry in winners if (gain := entry.gain())]
    if not gains:
        return (
            f"{name} {_standing(ranking, winners)}, with {times}; the baseline, {name_of(baseline)}, cannot run there"
        )
    speedup = (
        f"{_span((gain.value for gain in gains), factor)} the speed of {name_of(baseline)} in mean {ranking.meaning}"
    )
    if len(winners) == 1 and (estimate := gains[0].estimate).has_interval:
        speedup += f" (95% interval {estimate.low:.2f} to {estimate.high:.2f})"
    if baseline.competes and not any(_beats_baseline(entry) for entry in ranking.ran if entry.competes):
        return f"No policy is clearly faster than {name_of(baseline)}: {name} ties with it, at {speedup}"
    whole = "" if all(entry.rank == 1 for entry in winners) else " over the whole sweep"
    return f"{name} {_standing(ranking, winners)}, with {speedup}{whole}"


def _standing(ranking: Ranking, winners: list[Entry]) -> str:
    """Where the leader wins, and where it only ties."""
    leads = [entry for entry in winners if entry.rank == 1]
    outright = [entry for entry in leads if not entry.tied_with]
    rivals = _names(other for entry in leads for other in entry.tied_with)
    if not outright:
        return f"ties with {rivals}{_where(ranking, leads)}"
    if not all(entry.statistic().estimate.has_interval for entry in outright):
        verdict = "is ahead in this run"
    else:
        verdict = "is fastest" if outright[0].point.baseline.competes else "is the fastest ranked policy"
    tied = [entry for entry in leads if entry.tied_with]
    ties = f", and ties with {rivals}{_where(ranking, tied)}" if tied else ""
    return f"{verdict}{_where(ranking, outright)}{ties}"


def _where(ranking: Ranking, entries: list[Entry]) -> str:
    """At which sweep points they are."""
    if len(ranking.points) == 1:
        return ""
    if len(entries) == 1:
        return f" at {entries[0].point.title}"
    count = sum(bool(point.ran) for point in ranking.points)
    share = f"{len(entries)} of {count}" if len(entries) < count else "both" if count == 2 else f"all {count}"
    keys = list(ranking.points[0].values)
    points = "sweep points" if keys[1:] else f"values of {short_keys(keys)[0]}"
    return f" at {share} {'feasible ' * (count < len(ranking.points))}{points}"


def _beats_baseline(entry: Entry) -> bool:
    baseline = entry.point.baseline
    return not baseline.ok or (entry.seconds < baseline.seconds and not entry.ties(baseline))


def _rivals(ranking: Ranking, winners: list[Entry]) -> Iterator[str]:
    """Who is first where the leader is not. If it always is, its lead over the next best, which may be slim."""
    led = {entry.point for entry in winners if entry.rank == 1}
    if firsts := [point.ranked[0] for point in ranking.points if point not in led and point.ranked[0].competes]:
        yield f"But {_names(firsts, 'or')} is ahead{_where(ranking, firsts)}."
        return
    runners_up = {entry: other for entry in winners for other in entry.point.ranked[1:2] if other.competes}
    is_named = any(entry.tied_with or other is entry.point.baseline for entry, other in runners_up.items())
    if runners_up and not is_named:
        gains = _span((gain.value for entry, other in runners_up.items() if (gain := entry.gain(other))), factor)
        yield f"It has {gains} the speed of the next best, {_names(runners_up.values(), 'or')}."


def _losses(ranking: Ranking, winners: list[Entry]) -> Iterator[str]:
    """Where the leader comes first, and yet is worse than the baseline in something that the ranking does not see."""
    pairs = [(entry, entry.point.baseline) for entry in winners if entry.rank == 1 and entry.point.baseline.competes]
    columns = {f"p99 {ranking.measure}": f"{ranking.latency}_p99_ms"}
    if ranking.latency == "tpot":
        columns |= {"mean time to first token": "ttft_mean_ms", "total time": "total_s"}
    worst = {what: max((_ratio(*pair, column) for pair in pairs), default=1) - 1 for what, column in columns.items()}
    if losses := [f"{loss:.0%} worse in {what}" for what, loss in worst.items() if loss > _WORTH_SAYING]:
        yield f"Against the baseline it is {'up to ' * (len(pairs) > 1)}{listed(losses)}."
    shares = ([entry.figure("slo_share") for entry in pair] for pair in pairs)
    own, theirs = min(shares, key=lambda each: each[0] - each[1], default=(0, 0))
    if own < theirs - _WORTH_SAYING:
        yield f"As few as {percent(own)} of its requests meet the SLO, where {percent(theirs)} of the baseline's do."
    if ranking.latency == "tpot" and any(entry.choice("batching") != base.choice("batching") for entry, base in pairs):
        rates = _span((_ratio(*pair, "tokens_per_s") for pair in pairs), factor)
        yield f"Batching moves time between TPOT and TTFT, and in tokens a second the gain is {rates}."


def _goodput(ranking: Ranking, winners: list[Entry]) -> Iterator[str]:
    """The most requests a second within the SLO: the leader's, and the best other policy's."""
    if not ranking.has("goodput_per_s"):
        return

    def rate(entry: Entry) -> float:
        return float(np.nan_to_num(entry.figure("goodput_per_s")))

    own = max(winners, key=rate)
    if rate(own):
        served = f"{'up to ' * (len(winners) > 1)}{number(rate(own))} requests a second"
        yield f"Within the SLO, {name_of(own)} serves {served}{_where(ranking, [own])}."
    else:
        yield f"With {name_of(own)}, no request meets the SLO."
    others = [entry for entry in ranking.ran if entry.competes and entry.label != own.label]
    if others and rate(rival := max(others, key=rate)):
        yield f"The most for another policy is {number(rate(rival))}, for {name_of(rival)}."


def _bound(ranking: Ranking, winners: list[Entry]) -> Iterator[str]:
    """How far the leader is from the fastest bound."""
    at = {entry.point: entry for entry in winners}
    bounds = by_label(entry for entry in ranking.ran if "bound" in entry.marks and entry.point in at)
    if not bounds:
        return
    entries = max(bounds.values(), key=typical_gain)
    gains = [gain.value for entry in entries if (gain := entry.gain(at[entry.point]))]
    speed = f"{_span(gains, factor)} the speed of {name_of(winners[0])}"
    yield f"An ideal that cannot be built, {name_of(entries[0])}, has {speed}."
    if min(gains) < _SHOWN_AS_SLOWER:
        yield "It can be slower, since its hits or balance are ideal and its time is not."


def _fastest_lossy(ranking: Ranking) -> Entry | None:
    """By its speed-up over the baseline."""
    lossy = [entry for entry in ranking.ran if "lossy" in entry.marks and "bound" not in entry.marks]
    gains = {entry: gain.value for entry in lossy if (gain := entry.gain()) and entry is not entry.point.baseline}
    return max(gains, key=lambda entry: gains[entry], default=None)


def _trade(ranking: Ranking, lossy: Entry) -> str:
    """What a lossy entry gains, and what it costs."""
    baseline, gain = lossy.point.baseline, factor(lossy.speedup().value)
    if lossy.ties(baseline):
        speed = f"ties with {name_of(baseline)}, at {gain} its speed"
    else:
        speed = f"has {gain} the speed of {name_of(baseline)}"
    cost = _measured_quality(lossy) or quality_cost(lossy)
    return f"{name_of(lossy)} {speed}{_where(ranking, [lossy])}, at a price: {cost}"


def _names(entries: Iterable[Entry], joined_by: str = "and") -> str:
    return listed([name_of(own[0]) for own in by_label(entries).values()], joined_by)


def _ratio(entry: Entry, other: Entry, column: str) -> float:
    return entry.figure(column) / other.figure(column) if other.figure(column) > 0 else 1.0


def _span(values: Iterable[float], show: Callable[[float], str]) -> str:
    known = sorted(filter(math.isfinite, values)) or [math.nan]
    low, high = show(known[0]), show(known[-1])
    return low if low == high else f"{low} to {high}"
