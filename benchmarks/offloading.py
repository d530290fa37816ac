"""The posterior pair against every lossless rival, each as tuning.py left it. Prints Markdown tables.

    python benchmarks/offloading.py [PART ...] [--public FOLDER]

By default it prints every part. FOLDER holds the public traces of real_traces.py; without it, only the shipped ones
run.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
from printing import Table, joined, print_tables
from real_traces import BUDGETS, Policy, Setting, replayed_only, scenarios
from tuning import MISSES, OURS, tuned

from moesim.policies.cache.posterior import Posterior
from moesim.policies.predictors.effort import Effort
from moesim.policies.registry import find
from moesim.trace import Signal, Trace
from moesim.trace.coverage import outcomes

BOUND = {"cache": {"name": "belady"}, "prefetch": {"name": "oracle", "distance": 4}}
GRANITE = "granite-chat, forecasts"
FORECASTS = ("forecast.token", "forecast.1")
Scenarios = dict[str, dict[str, Any]]


def contest(name: str, scenario: dict[str, Any], misses: str, budgets: tuple[str, ...] = BUDGETS) -> pd.DataFrame:
    """By label and budget, each rival's TPOT over ours. One that needs a profile sits out where there is none.

    All run at the middle budget. The three best there in the mean and the two at p99 run at the others, the very best
    with both layouts of its cache.
    """
    setting, policies, rows = Setting(scenario), tuned(name, misses), {}
    ours, rivals = policies.pop("ours"), {label: each for label, each in policies.items() if setting.can_run(each)}
    distinct = {tuple(setting.typical(each)): label for label, each in reversed(rivals.items())}
    labels = [*map(distinct.get, sorted(distinct)[:3] + sorted(distinct, key=lambda tpot: tpot[1])[:2])]
    finalists, best = {label: rivals[label] for label in labels}, rivals[labels[0]]
    for layout in (False, True) if hasattr(find("cache", best["cache"]["name"]), "per_layer") else ():
        finalists[f"{labels[0]}, per_layer: {layout}"] = best | {"cache": best["cache"] | {"per_layer": layout}}
    for budget in budgets:
        for label, policy in (rivals | {"clairvoyant": BOUND} if budget == BUDGETS[1] else finalists).items():
            rows[label, budget] = (
                *setting.tpot(policy, budget) / setting.tpot(ours, budget),
                setting.tpot(ours, budget)[0],
            )
    return pd.DataFrame(rows, index=["mean", "p99", "ms"]).T


def leads(table: pd.DataFrame) -> pd.DataFrame:
    """By budget, over whichever rival was best there."""
    return table.drop("clairvoyant", level=0, errors="ignore").groupby(level=1, sort=False).min()


def headline(everything: Scenarios) -> Table:
    """Our lead on each trace, and then on each rival."""
    tables = {(name, how): contest(name, each, how) for name, each in everything.items() for how in MISSES}
    of_ids = [name for name in everything if "," not in name]
    for how in MISSES:
        yield [f"Misses: {how}", "TPOT (ms)", "Lead", "At p99", "Best rival", *["Clairvoyant"] * (how == "fetch")]
        for name in everything:
            lead, means = leads(table := tables[name, how]), table["mean"].xs(BUDGETS[1], level=1)
            cells = joined(lead.ms, 1), joined(lead["mean"]), joined(lead.p99), means.drop("clairvoyant").idxmin()
            yield [name, *cells, *[f"{means['clairvoyant']:.2f}"] * (how == "fetch")]
        yield ["**From ids alone**", "", *_overall([leads(tables[name, how]) for name in of_ids])]
        yield []
    yield ["Rival", "Granite, forecasts", "From ids alone"]
    for label in list(tuned(GRANITE, "fetch"))[1:]:
        cells = []
        for names in [GRANITE], of_ids:
            entered = [[tables[name, how] for name in names if label in tables[name, how].index] for how in MISSES]
            ratios = [[table["mean"][label, BUDGETS[1]] for table in each] for each in entered]
            cells.append(joined(geometric_mean(each) for each in ratios if each))
        yield [label, *cells]


def _overall(found: list[pd.DataFrame]) -> list[str]:
    return [f"**{geometric_mean(pd.concat(found)[figure]):.3f}**" for figure in ("mean", "p99")]


def cold(everything: Scenarios) -> Table:
    yield ["No profile", "Lead", "At p99"]
    found = []
    for name, scenario in everything.items():
        if "," not in name:
            found.append(lead := leads(contest(name, scenario | {"trace": replayed_only(scenario["trace"])}, "fetch")))
            yield [name, joined(lead["mean"]), joined(lead.p99)]
    yield ["**Geometric mean**", *_overall(found)]


def elsewhere(everything: Scenarios) -> Table:
    """On 16 requests. The rivals keep their tuning."""
    budgets, granite = ("12.5%", "37.5%", "75%"), everything[GRANITE] | {"workload": {"requests": 16}}
    changes: Scenarios = {
        link: {"hardware": granite["hardware"] | {"pcie": link}} for link in ("pcie3-x16", "pcie5-x16")
    }
    changes |= {f"{batch} in flight": {"workload": {"requests": 16, "concurrency": batch}} for batch in (4, 16)}
    yield ["Granite, forecasts", f"Lead at {'/'.join(budgets)}", "At p99"]
    for name, change in ({"As above": {}} | changes).items():
        lead = leads(contest(GRANITE, granite | change, "fetch", budgets))
        yield [name, joined(lead["mean"]), joined(lead.p99)]


class Ablated(Posterior):
    name = "ablated"

    without: str = ""

    def forecasts(self) -> list[str]:
        whole = Effort.on(self.world, tuple(set(FORECASTS) - {self.without}))
        self.effort = {
            "neighbours": replace(whole, followed=0, remembered=0),
            "searches within a token": replace(whole, searches=whole.searches[-1:]),
        }.get(self.without, whole)
        return self.effort.forecasts

    def usage(self) -> Any:
        self.forecasts()
        return super().usage()

    def start(self) -> None:
        super().start()
        self._kernel.hedge *= self.without != "the long-run rate's hedge"
        self.predictor.neighbours.carried *= self.without != "the tokens before"


def ablation(everything: Scenarios) -> Table:
    """On profile requests, where these choices were made. A part that is taken out is still charged for."""
    parts = ["neighbours", "searches within a token", "the tokens before", "the long-run rate's hedge", *FORECASTS]
    changes: dict[str, Policy] = {part: {"cache": {"name": "ablated", "without": part}} for part in parts}
    changes |= {"prefetching": {"prefetch": {"name": "none"}}, "chunks": {"prefetch": OURS["prefetch"] | {"chunks": 1}}}
    settings = {name: Setting.for_tuning(scenario) for name, scenario in everything.items()}
    yield ["Without", "Mean TPOT grows by, on average", "At most", "p99, on average", "At most"]
    for part, change in changes.items():
        names = [name for name in settings if "forecasts" in name or part not in FORECASTS]
        growth = np.array([settings[name].typical(OURS | change) / settings[name].typical(OURS) for name in names])
        yield [part, *(f"{each(growth[:, column]) - 1:.1%}" for column in (0, 1) for each in (geometric_mean, max))]


def charges(everything: Scenarios) -> Table:
    """What a policy adds to the simulator's own time is about what its decisions would take in an engine."""
    setting = Setting(everything[GRANITE])

    def microseconds(policy: Policy) -> np.ndarray:
        times = []
        for _ in range(4):
            start, row = time.process_time(), setting.figures(policy, "50%")
            times.append(time.process_time() - start)
        return 1e6 * np.array([row["t_policy_s"], min(times)]) / (row["tokens"] * setting.scenario["trace"].layers)

    yield ["Policy", "Charged (µs a layer)", "Measured, over `lru`"]
    plain = microseconds({})
    pairs = {"lfu": "none", "flashmoe": "none", "lfu-forecast": "top-b", "finemoe": "finemoe", "posterior": "posterior"}
    for cache, prefetch in pairs.items():
        charged, taken = microseconds({"cache": {"name": cache}, "prefetch": {"name": prefetch}})
        yield [f"`{cache}` + `{prefetch}`", f"{charged:.1f}", f"{taken - plain[1]:.1f}"]


def calibration(everything: Scenarios) -> Table:
    trace = everything[GRANITE]["trace"]
    yield ["The forecast holds", "Mean TPOT (ms)", "p99"]
    for name, variant in {
        "Nothing": replace(trace, signals={}),
        "Its top k, taken as certain": _flattened(trace, by_rank=False),
        "Its ranking, with one calibrated chance for each rank": _flattened(trace, by_rank=True),
        "A chance for each token and expert": trace,
    }.items():
        setting = Setting(everything[GRANITE] | {"trace": variant})
        yield [name, *map(joined, np.transpose([setting.tpot(OURS, budget) for budget in BUDGETS]))]


def _flattened(trace: Trace, by_rank: bool) -> Trace:
    """Keep only the order of each forecast's experts. The chance for a rank is measured on profile requests."""
    signals = {}
    for name in FORECASTS:
        chances = (np.arange(trace.experts) < trace.top_k).astype(float)
        if by_rank:
            used = [
                ((-p).argsort(axis=1, kind="stable")[..., None] == ids[:, None]).any(axis=2)
                for p, ids, _ in outcomes(trace, name, trace.profile)
            ]
            chances = np.concatenate(used).mean(axis=0)
        signal = trace.signals[name]
        blocks = (range(start, stop) for start, stop in zip(signal.starts, signal.starts[1:], strict=False))
        pieces = (
            chances[(-signal.rows(block)).argsort(axis=2, kind="stable").argsort(axis=2)]
            if signal.covered[block].any()
            else len(block)
            for block in blocks
        )
        signals[name] = Signal.encode(pieces, trace.layers, trace.experts, step=0.25)
    return replace(trace, signals=signals)


PARTS = {part.__name__: part for part in (headline, cold, elsewhere, ablation, charges, calibration)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--public", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}. Choose from {', '.join(PARTS)}.")
    everything = dict(scenarios(arguments.public))
    for part in arguments.parts or PARTS:
        print_tables(PARTS[part](everything))


if __name__ == "__main__":
    main()
