"""The deployments that a plan chooses among."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from moesim.policies import Miss
from moesim.policies.registry import DEFAULTS, find, names, options_of
from moesim.privacy import without_paths
from moesim.scenario import Comparison, Scenario

MEMORY = "budget.experts"
MEMORY_LEVELS = [f"{5 * step}%" for step in range(1, 21)]
_OPTIONS: dict[tuple[str, str], list[dict[str, Any]]] = {  # tried beside each policy's defaults
    ("cache", "lfu"): [{"half_life": 4}, {"half_life": 32}],
    ("cache", "static"): [{"by": "layer"}],
    ("prefetch", "next-gate"): [{"chunks": 4}, {"distance": 2}],
    ("prefetch", "coverage"): [{"delta": 0.3}],
}
_LOSSY: list[dict[str, Any]] = [
    *({"routing": {"name": "posterior", "budget": budget}} for budget in (0.0015, 0.005, 0.015, 0.04)),
    {"miss": {"name": "low-precision", "bits": 5, "full": 0, "skip": 1}, "prefetch": "none"},
    *({"routing": {"name": "cache-prior", "strength": strength}} for strength in (0.05, 0.15)),
]
_LOSSY_BETWEEN_NODES: list[dict[str, Any]] = [
    {"routing": {"name": "posterior", "internode": share}} for share in (0.9, 0.7, 0.5)
]
_STARTS: list[dict[str, Any]] = [  # choices that pay only together
    {"cache": "posterior", "prefetch": "posterior"},
    {"cache": "static", "miss": "cpu"},
    {"placement": "time-aware", "replica": "time-aware"},
    {"placement": "cache-aware", "replica": "cache-aware"},
]


@dataclass(frozen=True)
class Deployment:
    """Choices by kind, and values by dotted key. It is kept as JSON, so that equal ones are one."""

    text: str

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Deployment":
        changed = {key: value for key, value in settings.items() if key not in DEFAULTS or value != DEFAULTS[key]}
        return cls(json.dumps(changed, sort_keys=True))

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.text)

    def changed(self, settings: dict[str, Any]) -> "Deployment":
        return Deployment.of(self.settings | settings)

    @property
    def policy(self) -> dict[str, Any]:
        """As an entry of a scenario's `policies`."""
        settings = self.settings
        choices = {kind: settings.pop(kind) for kind in DEFAULTS if kind in settings}
        return choices | ({"set": settings} if settings else {})

    @property
    def label(self) -> str:
        settings = self.settings
        parts = [f"{kind} {_brief(settings.pop(kind))}" for kind in DEFAULTS if kind in settings] or ["defaults"]
        parts += [f"{key} {_brief(value)}" for key, value in settings.items() if value is not None]
        label, _ = without_paths([whole := ", ".join(parts), self.settings])
        return label if label == whole else f"{label} #{zlib.crc32(whole.encode()):08x}"  # two files may share a name

    def marked(self, mark: str) -> bool:
        """Whether any of its policies is a `bound`, or is `lossy`."""
        choices = {kind: choice for kind, choice in self.policy.items() if kind in DEFAULTS}
        return any(getattr(find(kind, _name(choice)), mark) for kind, choice in choices.items())


@dataclass(frozen=True)
class Space:
    """Any start, with any one value from each axis."""

    starts: list[Deployment]
    axes: dict[str, list[Any]]
    lossy: list[dict[str, Any]]  # changes to try on the best lossless deployment, if quality may be lost

    @property
    def swept(self) -> list[str]:
        """The axes that are keys of the scenario, and not kinds of policy."""
        return [axis for axis in self.axes if axis not in DEFAULTS]

    @property
    def size(self) -> int:
        return len(self.starts) * prod(map(len, self.axes.values()))

    def __iter__(self) -> Iterator[Deployment]:
        for start, values in product(self.starts, product(*self.axes.values())):
            yield start.changed(dict(zip(self.axes, values, strict=True)))


def space_of(comparison: Comparison, listed_only: bool, splits_memory: bool) -> Space:
    """The scenario's own policies and sweep; and unless `listed_only`, every lossless policy that applies."""
    scenario, written = comparison.runs[0].scenario, comparison.written
    axes = {key: values for key, values in written["sweep"].items() if not key.startswith("policies.")}
    listed = list(dict.fromkeys(_listed(comparison)))
    starts = [each for each in listed if not each.marked("bound")] or [Deployment.of({})]
    if listed_only:
        return Space(starts, axes, [])
    kinds = ["cache", "prefetch", "miss"] + ["placement", "replica"] * (scenario.hardware.count > 1)
    axes |= {kind: list(_choices(kind, scenario)) for kind in kinds}
    if splits_memory and MEMORY not in axes:
        gpus = scenario.hardware.count
        axes[MEMORY] = [None, *(f"{float(level[:-1]) / gpus:g}%" for level in MEMORY_LEVELS)]
    starts += [Deployment.of(each) for each in _STARTS if all(each[kind] in axes.get(kind, ()) for kind in each)]
    lossy = _LOSSY
    if scenario.hardware.nodes > 1:  # a budget does not limit the drops between nodes, so those are tried apart
        lossy = [{"routing": each["routing"] | {"internode": 1}} if only_drops(each) else each for each in lossy]
        lossy += _LOSSY_BETWEEN_NODES
    return Space(list(dict.fromkeys(starts)), axes, lossy)


def only_drops(change: dict[str, Any]) -> bool:
    """Whether one of a Space's `lossy` changes puts nothing in an expert's place."""
    return change.get("routing", {}).get("name") == "posterior"


def _listed(comparison: Comparison) -> Iterator[Deployment]:
    """Each policy as it is at each sweep point, since a sweep may reach into its options."""
    for run in comparison.runs:
        policy, settings = run.scenario.policies[run.label], {}
        for kind, choice in policy.choices.items():
            defaults = options_of(find(kind, choice.name))().model_dump()
            options = {key: value for key, value in choice.options.items() if value != defaults[key]}
            settings[kind] = {"name": choice.name, **options} if options else choice.name
        yield Deployment.of(settings | policy.set)


def _choices(kind: str, scenario: Scenario) -> Iterator[Any]:
    hardware = scenario.hardware
    given = scenario.costs and scenario.costs.cpu_expert
    has_cpu = bool(hardware.gpu and hardware.host and hardware.host.flops if given is None else given)
    for name in names(kind):
        policy = find(kind, name)
        needs_cpu = issubclass(policy, Miss) and policy().uses_cpu
        if policy.bound or policy.lossy or policy.reads_file or (needs_cpu and not has_cpu):
            continue
        yield name
        yield from ({"name": name, **options} for options in _OPTIONS.get((kind, name), ()))
        if hasattr(policy, "redundant"):
            yield from ({"name": name, "redundant": extra} for extra in _extra_slots(scenario))


def _extra_slots(scenario: Scenario) -> list[int]:
    """A few for each GPU; and if they fit, enough that no token need leave its node, or in one node its GPU."""
    hardware, model, units = scenario.hardware, scenario.model, scenario.hardware.count // scenario.parallel.experts
    copies = hardware.nodes if hardware.nodes > 1 else units
    fits = all(copies * model.routed_bytes / hardware.count < gpu.memory for gpu in hardware.gpu)
    extras = {0, units, 2 * units, 4 * units, (copies - 1) * model.experts * fits}
    return sorted({extra + -(model.experts + extra) % units for extra in extras} - {0})  # engines want even slots


def _name(choice: Any) -> str:
    return choice["name"] if isinstance(choice, dict) else choice


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        options = " ".join(f"{key}={each}" for key, each in value.items() if key != "name")
        value = f"{value.get('name', '')} ({options})".strip()
    return str(value)
