"""Every real trace that we have, each as a scenario whose profile requests are the only ones to tune on."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from moesim.engine import check_needs, simulate
from moesim.errors import Infeasible
from moesim.policies.registry import Choice
from moesim.scenario import load_scenario
from moesim.trace import Trace, load_trace
from moesim.trace.importers import Options, read_trace

SHIPPED = Path(__file__).parent.parent / "traces"
BUDGETS = ("25%", "37.5%", "50%")
HARDWARE = {"gpu": {"preset": "rtx-4090", "memory": "96 GB"}}  # so that half of any of these models fits
LEAN = {  # an engine with next to no overhead, which keeps the link busy
    "costs": {"shared": "30 us", "expert": "4 us", "cpu_expert": "60 us", "forecast": "5 us", "operation": "0.5 ns"},
    "hardware": {"pcie": {"bandwidth": "25 GB/s"}},
}
PUBLIC = {  # each model has the bits that its trace was recorded at, where those are known
    "deepseek-v2-lite.npz": {"preset": "deepseek-v2-lite", "bits": 4.5},
    "gpt-oss-120b.npz": {"preset": "gpt-oss-120b"},
    "gpt-oss-20b.npz": {"preset": "gpt-oss-20b"},
    "granite-3b-a800m.npz": {"preset": "granite-3.1-3b-a800m"},
    "mixtral-8x7b.npz": {"preset": "mixtral-8x7b"},
    "olmoe-1b-7b.npz": {"preset": "olmoe-1b-7b"},
    "olmoe-1b-7b.npy": {"preset": "olmoe-1b-7b"},
    "qwen1.5-moe-a2.7b.npz": {"preset": "qwen1.5-moe-a2.7b"},
    "qwen3-30b-a3b.route.csv": {"preset": "qwen3-30b-a3b", "top_k": 6, "bits": 4.5},
}

Policy = dict[str, dict[str, Any]]  # by kind: a name and its options


def scenarios(public: Path | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """By name. One whose name has no comma has expert ids alone."""
    shipped = {name: load_trace(SHIPPED / f"{name}.safetensors") for name in ("granite-chat", "bayes-token")}
    yield "granite-chat, forecasts, lean", {"trace": shipped["granite-chat"]} | LEAN
    for name, trace in shipped.items():
        yield f"{name}, forecasts", {"trace": trace, "hardware": HARDWARE}
    for name, trace in shipped.items():
        yield name, {"trace": replace(trace, signals={}), "hardware": HARDWARE}
    for name, source in public_traces(public):
        yield name, source | {"hardware": HARDWARE}


def public_traces(folder: Path | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """By file name, each trace and its model."""
    for name, model in PUBLIC.items() if folder else ():
        file = Path(folder or "", name)
        trace = read_trace(file, Options()) if file.suffix == ".csv" else load_trace(file)
        yield name, {"trace": _halved(trace), "model": model}


def _halved(trace: Trace) -> Trace:
    """Its decode tokens, of which the first half is the profile. That is cut in two, for tuning to replay one."""
    ids = trace.ids[trace.decode]
    starts = np.cumsum(np.diff(trace.bounds) - trace.prompt_tokens)[:-1]
    starts = np.union1d(starts, [0, len(ids) // 4, len(ids) // 2])
    profile = starts < len(ids) // 2
    return Trace.from_requests(np.split(ids, starts[1:]), trace.experts, profile=profile, experts_known=False)


def replayed_only(trace: Trace) -> Trace:
    requests = [
        ids for ids, aside in zip(np.split(trace.ids, trace.bounds[1:-1]), trace.profile, strict=True) if not aside
    ]
    kept = {"provenance": trace.provenance, "experts_known": trace.experts_known}
    return Trace.from_requests(requests, trace.experts, prompt_tokens=trace.prompt_tokens[~trace.profile], **kept)


class Setting:
    """A scenario, in which any policy can be run at any budget. It keeps its trace in memory, and its answers."""

    def __init__(self, scenario: dict[str, Any]) -> None:
        self.scenario, self.known = scenario, dict[tuple[str, str], np.ndarray]()
        comparison = load_scenario(scenario | {"budget": {"experts": BUDGETS[0]}, "policies": {"any": {}}})
        self._job = comparison.inputs.job(comparison.runs[0].scenario, "any", 0)

    @classmethod
    def for_tuning(cls, scenario: dict[str, Any]) -> Self:
        """It replays under 1,000 of the profile's tokens, and never sees the others."""
        trace = scenario["trace"]
        shorter = {"output_tokens": 150, "requests": 5} if trace.tokens > 5000 else {}
        shorter = {"requests": 8} if trace.prompt_tokens.any() else shorter
        return cls(scenario | {"tuning": True, "workload": shorter})

    def _with(self, policy: Policy, budget: str) -> Any:
        job, system = self._job, self._job.system
        options = {kind: {key: value for key, value in each.items() if key != "name"} for kind, each in policy.items()}
        choices = {kind: Choice(kind, each["name"], options[kind]) for kind, each in policy.items()}
        system = replace(system, budget=type(system.budget)(experts=budget))
        return replace(job, system=system, choices=job.choices | choices)

    def can_run(self, policy: Policy) -> bool:
        try:
            check_needs(self._with(policy, BUDGETS[0]))
        except Infeasible:
            return False
        return True

    def figures(self, policy: Policy, budget: str) -> dict[str, Any]:
        return simulate(self._with(policy, budget)).figures

    def tpot(self, policy: Policy, budget: str) -> np.ndarray:
        """The mean and p99, in ms; infinite if the policy does not fit."""
        if (key := (json.dumps(policy, sort_keys=True), budget)) not in self.known:
            try:
                row = self.figures(policy, budget)
                self.known[key] = np.array([row["tpot_mean_ms"], row["tpot_p99_ms"]])
            except Infeasible:
                self.known[key] = np.full(2, np.inf)
        return self.known[key]

    def typical(self, policy: Policy) -> np.ndarray:
        """At the middle budget."""
        return self.tpot(policy, BUDGETS[1])
