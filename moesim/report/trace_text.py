"""What `moesim trace inspect` prints, from its summary."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moesim.report.text import aligned, percent, printable

_BUDGETS = (0.125, 0.25, 0.375, 0.5, 0.625, 0.75)


def describe_trace(path: Path, summary: dict[str, Any]) -> Iterator[str]:
    yield from _contents(path, summary)
    yield ""
    if (skew := summary["skew"])["by_rank"]:
        yield (
            f"Skew      A layer's busiest expert has {skew['max_over_mean']:.2f}× the mean load, and its busiest "
            f"quarter {skew['top_quarter_share']:.1%} of all. Experts never used: {skew['unused_experts']:,}."
        )
    reuse, affinity = summary["reuse"], summary["affinity"]
    yield "Reuse     " + _against_shuffle(reuse, "of a token's experts were the last token's", "temporal locality")
    yield "Affinity  " + _against_shuffle(affinity, "go on to an expert's usual successors", "cross-layer affinity")
    yield from _variance(summary)
    yield from _hit_rates(summary["hit_rate"], summary["sample"])
    if summary["forecasts"]:
        yield from _forecasts(summary["forecasts"])


def _contents(path: Path, summary: dict[str, Any]) -> Iterator[str]:
    about, at_least = summary["provenance"], "" if summary["experts_known"] else "at least "
    yield f"{path}: {'SYNTHETIC' if summary['synthetic'] else 'recorded'} routing"
    if origin := [about[name] for name in ("model", "data", "device") if about[name]]:
        yield f"  {printable('; '.join(origin))}"
    yield f"  {summary['layers']} layers × {at_least}{summary['experts']} experts, top-{summary['top_k']}"
    yield (
        f"  {summary['tokens']:,} tokens ({summary['prompt_tokens']:,} prompt, {summary['decode_tokens']:,} decode);"
        f" requests: {summary['requests']:,} ({summary['profile_requests']:,} profile)"
    )


def _against_shuffle(figures: dict[str, Any], meaning: str, finding: str) -> str:
    if figures["real"] is None or figures["shuffled"] is None:
        return "There are too few tokens or layers to tell."
    verdict = finding if figures["found"] else f"no {finding}"
    return f"{figures['real']:.1%} {meaning}, against {figures['shuffled']:.1%} in a shuffle: {verdict}."


def _variance(summary: dict[str, Any]) -> Iterator[str]:
    if summary["request_variance"] is None:
        return
    pairs = list(zip(summary["request_variance"], summary["request_in_profile"], strict=True))
    profile, replayed = ([variance for variance, marked in pairs if marked == wanted] for wanted in (True, False))
    if profile and replayed:
        higher = sum(variance > max(profile) for variance in replayed)
        yield (
            f"Variance  The routers are less sure of {higher:,} of {len(replayed):,} replayed requests than of any in "
            f"the profile. Chance would give {len(replayed) / (len(profile) + 1):.1f}."
        )


def _hit_rates(hits: dict[str, list[Any]], sample: dict[str, Any]) -> Iterator[str]:
    rows = [["  budget", "slots", "lru", "layer-lru", "belady (bound)"]]
    nearest = (min(range(1, len(hits["share"])), key=lambda at: abs(hits["share"][at] - each)) for each in _BUDGETS)
    for at in dict.fromkeys(nearest):
        rates = (percent(hits[policy][at]) for policy in ("lru", "layer-lru", "belady"))
        rows.append([percent(hits["share"][at]), f"{hits['slots'][at]:,}", *rates])
    some = f"{sample['tokens']:,} of " * (sample["tokens"] < sample["of"])
    yield f"\nHit rate from an empty cache, on {some}{sample['of']:,} {sample['phase']} tokens in turn"
    yield from aligned(rows, left=())


def _forecasts(skills: dict[str, Any]) -> Iterator[str]:
    rows = [["  signal", "recall", "in token", "covers", "set size", "calibration error"]]
    for name, skill in skills.items():
        within, sets = skill["recall_within_token"], ["", "", ""]
        if "coverage" in skill:
            sets = [
                percent(skill["coverage"]["0.1"]),
                f"{skill['set_size']['0.1']:.1f}",
                f"{skill['calibration_error']:.4f}",
            ]
        rows.append(
            [f"  {printable(name)}", percent(skill["recall"]), "–" if within is None else percent(within), *sets]
        )
    yield "\nForecasts, on replayed requests. A signal's number is how many layers ahead it looks."
    yield from aligned(rows)
    yield "Recall is the share of chosen experts that it named. `in token` leaves out forecasts for the next token."
    yield "A set for δ = 0.1 should cover 90%."
