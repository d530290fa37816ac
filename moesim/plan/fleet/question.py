"""What an operator asks, and the scenario that every fleet tried for it starts from."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

from moesim.errors import InputError, suggest
from moesim.scenario import Comparison, Scenario, load_scenario
from moesim.scenario.own_presets import read_presets
from moesim.system.hardware import MAX_GPUS, Hardware
from moesim.system.spec import presets
from moesim.system.startup import ENGINES

MEMORY_SHARE = 0.88  # for weights and the KV cache; activations, CUDA graphs and the all-to-all's buffers take the rest
_MOST_SIMULATED, _MOST_SERVERS = 96, 32
_ROUTING = {"requests": 96, "prompt_tokens": 48, "decode_tokens": 48}
_MAY_CHANGE = ("model", "hardware", "trace", "profile", "presets", "engine", "budget", "costs")
_SEARCHED = ("hardware", "hardware.nodes", "budget.experts", "budget.host")
_OPTIONS = {"engine": ("engine", "engine.preset", "engine.name"), "gpu": ("hardware.gpu", "hardware.gpu.preset")}


@dataclass(frozen=True)
class Question:
    """The most tokens a second from that many GPUs, with p99 TTFT and mean TPOT within their limits."""

    model: str
    gpu: str
    gpus: int
    prompt: int
    output: int
    ttft: float = inf
    tpot: float = inf
    engine: str = "sglang"
    changes: dict[str, Any] = field(default_factory=dict)

    def limit_ratio(self, ttft: float, tpot: float) -> float:
        """The larger of their ratios to their limits. Over 1, it is a miss."""
        return max(ttft / self.ttft, tpot / self.tpot)

    def load(self) -> Comparison:
        """One server on all the GPUs, with `changes` made."""
        self._check()
        written = {"model": self.model, "engine": self.engine, "hardware": self._hardware(), "trace": _ROUTING}
        first = load_scenario(written, self.changes)
        base = first.runs[0].scenario
        written["budget"] = {"gpu": f"{MEMORY_SHARE * base.hardware.gpu[0].memory / 1e9:.1f} GB"}
        written |= {"profile": "25%"} if base.trace.file else {}
        return load_scenario(written, self.changes, first.inputs)

    def _hardware(self) -> dict[str, Any]:
        """The nodes that the GPU is sold in."""
        own = read_presets(Path(self.changes["presets"])) if "presets" in self.changes else {}
        if self.gpu.lower() not in (known := {*presets("gpus"), *own.get("gpus", ())}):
            raise InputError(f"--gpu: There is no preset '{self.gpu}'. {suggest(self.gpu.lower(), known)}")
        sold = Hardware.of(self.gpu, self.gpus, own)
        node = self.changes.get("hardware.gpus", sold.gpus)
        if type(node) is not int or node < 1:
            raise InputError("--set hardware.gpus: Give the GPUs of a node, as a whole number.")
        links = {"preset": sold.name} if sold.name else {"network": sold.network and sold.network.name}
        domain = {"nvlink_domain": None} if sold.name and self.gpus <= node else {}
        return links | {"gpu": self.gpu, "nodes": -(-self.gpus // node), "gpus": node} | domain

    def _check(self) -> None:
        if self.engine not in ENGINES:
            raise InputError(f"--engine: a fleet runs vllm or sglang. {suggest(self.engine, ENGINES)}")
        if not 0 < self.gpus <= MAX_GPUS:
            raise InputError(f"--gpus must be from 1 to {MAX_GPUS:,}.")
        if not (self.ttft > 0 and self.tpot > 0):
            raise InputError("--ttft and --tpot must be above zero.")
        for key in self.changes:
            if option := next((name for name, keys in _OPTIONS.items() if key in keys), None):
                raise InputError(f"--set {key}: the launch commands would be for another. Use --{option}.")
            if key.split(".")[0] not in _MAY_CHANGE or key in _SEARCHED:
                raise InputError(f"--set {key}: the plan chooses that. It takes keys under {', '.join(_MAY_CHANGE)}.")

    def simulated_gpus(self, base: Scenario, smallest: int) -> int:
        """The GPUs that are simulated together, if the `smallest` server has that many.

        A larger fleet is copies of them, each with its share of the load.
        """
        node, most = base.hardware.gpus, max(min(_MOST_SIMULATED, _MOST_SERVERS * smallest), base.hardware.gpus)
        if self.gpus <= most:
            return self.gpus
        sizes = range(max(most // 3 // node, 1) * node, most + 1, node)
        whole = [size for size in sizes if not (size % base.hardware.domain and base.hardware.domain % size)]
        return max(whole or sizes, key=lambda size: (self.gpus // size * size, size))
