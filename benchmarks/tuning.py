"""Tunes the offloading policies on each real trace's profile requests only, and keeps the result in tuning.json.

    python benchmarks/tuning.py [--public FOLDER] [--force]

Each option is varied in turn, from the defaults, for the lowest mean TPOT at a budget of 37.5%. That is done once with
every miss fetched, and once with the CPU to help. Each cache is tuned alone, each prefetcher on its own paper's cache
or else the best, and then the best cache again. Every cache is entered with the best prefetcher, if that helps it. Ours
has only its handling of misses chosen.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from real_traces import Policy, Setting, scenarios

from moesim.files import write_text

TUNED = Path(__file__).with_suffix(".json")
OURS = {"cache": {"name": "posterior"}, "prefetch": {"name": "posterior"}}

Grid = dict[str, list[Any]]
LAYOUT, CHUNKS = {"per_layer": [False, True]}, {"chunks": [2, 3, 8, 32]}
RATES = LAYOUT | {"half_life": [2, 4, 8, 32, 64], "prior": [0, 16, 64]}
REACH = CHUNKS | {"distance": [1, 2]}
CACHES: dict[str, Grid] = {
    "lru": {},
    "layer-lru": {"weights": ["profile"]},
    "static": {"spare": [1, 2], "by": ["layer"]},
    "lfu": RATES,
    "lfu-forecast": {"weight": [0.3, 3], "discount": [0.25, 1]} | RATES,
    "least-stale": {"passes": [1, 2, 8, 32]},
    "score": LAYOUT | {"alpha": [0.05, 0.2, 0.5], "top": [12, 16]},
    "activation-matrix": LAYOUT | {"layer_decay": [0.25, 1], "own": [0.3, 0.8], "matches": [1]},
    "fate": {"shallow": [0, 1]},
    "finemoe": LAYOUT | {"floor": [1, 16], "half_life": [4, 64], "capacity": [4000], "scores": [True]},
    "flashmoe": LAYOUT | {"horizon": [6], "steps": [300]},
    "dali": LAYOUT | {"window": [1, 2, 8, 32], "swaps": [1, 16]},
}
PREFETCHERS: dict[str, Grid] = {
    "next-gate": {"count": [1, 4, 6]} | REACH,
    "top-b": {"b": [1, 6, 12]} | REACH,
    "coverage": {"delta": [0.3, 0.6, 0.9]} | REACH,
    "markov": {"floor": [0, 0.3, 0.5, 0.85], "count": [1]} | REACH,
    "activation-matrix": {"floor": [0, 0.3, 0.7, 0.85], "count": [1]} | CHUNKS,
    "finemoe": {"count": [1, 4], "capacity": [4000], "scores": [True]} | REACH,
    "fate": {"count": [4, 8]} | CHUNKS,
    "dali": {"count": [0, 4, 8]} | CHUNKS,
    "prescope": {"b": [1, 6]} | CHUNKS,
}
SYSTEMS = {
    "FineMoE": ("finemoe",) * 2,
    "Fate": ("fate",) * 2,
    "DALI": ("dali",) * 2,
    "PreScope": ("static", "prescope"),
}
MISSES = {
    "fetch": [{"name": "fetch"}],
    "cpu": [{"name": "hybrid"}, *({"name": "hybrid", "credit": each} for each in (0, 0.25, 1)), {"name": "cpu"}],
}


def tuned(trace: str, misses: str) -> dict[str, Policy]:
    """By label, ours first."""
    return json.loads(TUNED.read_text(encoding="utf-8"))[f"{trace}: {misses}"]


class Tuner:
    def __init__(self, setting: Setting, misses: str) -> None:
        self.setting, self.misses, self.tried = setting, MISSES[misses], list[Policy]()

    def best(self, *policies: Policy) -> Policy:
        able = list(filter(self.setting.can_run, policies))
        self.tried += able
        return min(able, key=lambda policy: self.setting.typical(policy)[0])

    def vary(self, policy: Policy, kind: str, grid: Grid) -> Policy:
        for option, values in grid.items():
            policy = self.best(policy, *(policy | {kind: policy[kind] | {option: value}} for value in values))
        return policy

    def with_best_miss(self, *policies: Policy) -> Policy:
        return self.best(*(policy | {"miss": miss} for policy in policies for miss in self.misses))

    def each(self, kind: str, grids: dict[str, Grid], beside: Policy) -> dict[str, Policy]:
        starts = {name: beside | {kind: {"name": name}} for name in grids}
        return {name: self.vary(each, kind, grids[name]) for name, each in starts.items() if self.setting.can_run(each)}

    def rivals(self) -> dict[str, Policy]:
        caches = self.each("cache", CACHES, {"miss": self.misses[0]})
        prefetchers = self.each("prefetch", PREFETCHERS, self.best(*caches.values()))
        prefetch = {"prefetch": self.best(*prefetchers.values())["prefetch"]}
        found = {f"`{name}`": self.with_best_miss(each, each | prefetch) for name, each in caches.items()}
        found |= {f"prefetch `{name}`": self.with_best_miss(each) for name, each in prefetchers.items()}
        for label, (cache, name) in SYSTEMS.items():
            for policy in self.each("prefetch", {name: PREFETCHERS[name]}, caches[cache]).values():
                found[label] = self.with_best_miss(policy)
        label = min(found, key=lambda label: self.setting.typical(found[label])[0])
        found[label] = self.vary(found[label], "cache", CACHES[found[label]["cache"]["name"]])
        found["best at p99"] = min(self.tried, key=lambda policy: self.setting.typical(policy)[1])
        return found | {"second pass": self.second_pass(found)}

    def second_pass(self, found: dict[str, Policy]) -> Policy:
        """Options interact. So try every prefetcher afresh on the two best caches, and tune the winner once more."""
        ranked = sorted(found.values(), key=lambda policy: self.setting.typical(policy)[0])
        caches = list({policy["cache"]["name"]: policy["cache"] for policy in ranked[::-1]}.values())
        caches.sort(key=[policy["cache"] for policy in ranked].index)
        fresh = [{"cache": cache, "prefetch": {"name": name}} for cache in caches[:2] for name in PREFETCHERS]
        finalists = []
        for policy in ranked[0], self.with_best_miss(*fresh):
            policy = self.vary(policy, "prefetch", PREFETCHERS.get(policy.get("prefetch", {}).get("name"), {}))
            finalists.append(self.vary(policy, "cache", CACHES[policy["cache"]["name"]]))
        return self.with_best_miss(*finalists)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--public", type=Path, metavar="FOLDER", help="holds the public traces of real_traces.py")
    parser.add_argument("--force", action="store_true", help="replace the settings that tuning.json has")
    arguments = parser.parse_args()
    if TUNED.exists() and not arguments.force:
        parser.error(f"{TUNED} exists. Add --force to tune again.")
    kept = json.loads(TUNED.read_text(encoding="utf-8")) if TUNED.exists() else {}
    for name, scenario in scenarios(arguments.public):
        setting = Setting.for_tuning(scenario)
        for misses in MISSES:
            ours = Tuner(setting, misses).with_best_miss(OURS)
            kept[f"{name}: {misses}"] = {"ours": ours} | Tuner(setting, misses).rivals()
        print(f"{name}: {len(setting.known)} runs", flush=True)
        write_text(TUNED, _as_lines(kept))


def _as_lines(settings: dict[str, dict[str, Policy]]) -> str:
    """JSON, with a line for each policy."""
    blocks = (
        f'"{name}": {{\n' + ",\n".join(f' "{label}": {json.dumps(policy)}' for label, policy in policies.items()) + "}"
        for name, policies in settings.items()
    )
    return "{" + ",\n".join(blocks) + "}\n"


if __name__ == "__main__":
    main()
