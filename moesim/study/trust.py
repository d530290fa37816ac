"""Why a run's figures may be believed: where its constants come from, and the known error of runs like it."""

from collections.abc import Iterator
from typing import Any

from moesim.study.known_errors import nearest_errors
from moesim.system.costs import Engine
from moesim.system.deployment import Pool
from moesim.system.hardware import Hardware
from moesim.system.ledger import if_resident
from moesim.system.model import Model
from moesim.system.servers import sites_of
from moesim.system.spec import Preset, presets
from moesim.system.system import System
from moesim.trace.trace import SPREAD

# Each figure is on rows left out of the fit, and is one of docs/findings/accuracy.md.
_KERNELS = "Expert kernels on measured GPUs: median error 4% on unseen shapes, and 15% for 16-bit weights on B200."
_OFFLOAD = (
    "Against 13 published measurements of decoding over PCIe, with one point of each sweep fitted, the simulator's "
    "median error is 13%. It is 8% with experts on the CPU, and 40% for prompts."
)
_OVERHEAD = "Real engines add 0.1 to 11 ms a layer besides the copies: set `engine.offload` to match yours."
_CLUSTER = "Across nodes: DeepEP's dispatch and combine have a median error of 4%."
_PCIE = "PCIe traffic between GPUs depends on the board: 8 L40S reached under a tenth of the link's rate."
_QUEUE = "TTFT under load is mostly queueing, which magnifies errors: on the one log checked, its mean is 19% low."


def trust(scenario: dict[str, Any]) -> list[str]:
    """Sentences for the report of one run, from its spelled-out scenario."""
    hardware = Hardware.model_validate(scenario.get("hardware") or {})
    costs = [key for key, time in (scenario.get("costs") or {}).items() if time is not None]
    given = not hardware.gpu or {"shared", "expert"} <= set(costs)
    parts = list(dict.fromkeys(_parts(hardware, None if given else scenario.get("engine"))))
    origins = [f"{role}{f' {part.name}' if part.name else ''}. {_origin(part)}" for role, part in parts]
    if given:
        return ["Compute times are the scenario's own `costs`, so the figures are as good as those.", *origins]
    if costs:
        origins.insert(0, f"The scenario's own `costs` give {' and '.join(costs)}; the other times are the GPU's.")
    return [*origins, *(f"Known error. {sentence}" for sentence in _errors(scenario, hardware))]


def known_error(scenario: dict[str, Any]) -> str:
    """What matters most in `trust`."""
    sentences = trust(scenario)
    errors = [each.removeprefix("Known error. ") for each in sentences if each.startswith("Known error. ")]
    return (errors or sentences)[0]


def routing_trust(provenance: dict[str, Any]) -> str:
    """Where synthetic routing has its statistics from, and how far off its hit rates may be. Empty for a recording."""
    if not provenance.get("synthetic"):
        return ""
    origin = f"The routing is {provenance['data'] if provenance['data'].startswith('synthetic') else 'synthetic'}."
    if not (spread := hit_rate_spread(provenance)):
        return origin
    return f"{origin} Real hit rates may be {100 * spread:.0f} points higher or lower."


def hit_rate_spread(provenance: dict[str, Any]) -> float | None:
    spread = provenance.get("notes", {}).get(SPREAD)
    return spread if isinstance(spread, float) else None


def _parts(hardware: Hardware, engine: Any) -> Iterator[tuple[str, Preset]]:
    if engine is not None:
        yield from (("GPU", gpu) for gpu in hardware.gpu)
        yield "Engine", (software := Engine.model_validate(engine))
        yield from (("Engines on", gpu.stack) for gpu in hardware.gpu if software.tuned)
    used = {
        "PCIe link": not hardware.unified and hardware.pcie,
        "PCIe switch": hardware.pcie_switch,
        "NVLink": hardware.gpus > 1 and hardware.nvlink,
        "Network": hardware.count > hardware.domain and hardware.network,
        "Host": not hardware.unified and hardware.host,
        "Disk": hardware.disk,
    }
    yield from ((role, part) for role, part in used.items() if isinstance(part, Preset))


def _origin(part: Preset) -> str:
    built_in = presets(part.presets_file).get(part.name, {})
    if not part.source or part.source != built_in.get("source"):
        return part.source or "Its figures are the scenario's own."
    fields = {name: getattr(part, name) for name in ("gpus",) if hasattr(part, name)}  # a switch's preset has none
    usual = type(part).model_validate({"preset": part.name, **fields})
    changed = [name for name, value in part if value != getattr(usual, name) and not isinstance(value, Preset)]
    return f"Set by the scenario: {', '.join(changed)}. For the rest: {part.source}" if changed else part.source


def _errors(scenario: dict[str, Any], hardware: Hardware) -> Iterator[str]:
    system = _system(scenario, hardware)
    # Whether experts must be off the GPUs is judged without the KV cache or replicas.
    if any(if_resident(stage.system) is None for site in sites_of(system) for stage in site.stages):
        yield f"{_OFFLOAD} {_OVERHEAD}"
    else:
        yield " ".join(nearest_errors(system))
    yield _KERNELS
    if hardware.count > hardware.domain:
        yield _CLUSTER
    if hardware.gpus > 1 and not hardware.nvlink:
        yield _PCIE
    if (scenario.get("workload") or {}).get("arrivals"):
        yield _QUEUE


def _system(scenario: dict[str, Any], hardware: Hardware) -> System:
    model, engine = Model.model_validate(scenario["model"]), Engine.model_validate(scenario["engine"])
    written = scenario.get("servers") or [{key: scenario.get(key) or {} for key in ("parallel", "budget")}]
    pools = (Pool.model_validate({key: each[key] for key in each.keys() - {"policy"}}) for each in written)
    return System(model, hardware, engine=engine, pools=tuple(pools))
