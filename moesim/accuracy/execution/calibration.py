"""From this machine's timings to presets: its hardware, and the executor as an engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from scipy.optimize import least_squares

from moesim.accuracy.execution.device import Shape, device_name
from moesim.accuracy.execution.measure import CHUNKS, Timings, measure
from moesim.models.device import pick_device
from moesim.system.costs import Engine
from moesim.system.hardware import Hardware
from moesim.system.model import Model
from moesim.system.spec import Presets
from moesim.system.system import System

MACHINE, ENGINE = "this-machine", "executor"
SECONDS = 10.0
_MEASURED = "Measured on this machine by moesim calibrate"


@dataclass(frozen=True)
class Calibration:
    presets: Presets
    timings: Timings
    fitted: dict[int, float]  # seconds of an expert by its tokens, as the simulator will have them


def calibrate(model: Model, device: str = "auto", folder: Path = Path(), seconds: float = SECONDS) -> Calibration:
    where = pick_device(device)
    name = device_name(where)
    memory = torch.cuda.mem_get_info(where)[1] if where.type == "cuda" else psutil.virtual_memory().total
    return fit(measure(where, model, folder, seconds), model, name, memory)


def machine_of(presets: Presets) -> tuple[Hardware, Engine]:
    return Hardware.model_validate(MACHINE, context=presets), Engine.model_validate(ENGINE, context=presets)


def engine_name(shape: Shape) -> str:
    """An unfused kernel's speed depends on its shape, so the engine holds for one."""
    return f"{ENGINE} ({shape})"


def fit(timings: Timings, model: Model, name: str, memory: int) -> Calibration:
    """The simulator's own roofline is fitted to the expert's times."""
    tokens, measured = (np.array(list(each)) for each in (timings.expert.keys(), timings.expert.values()))

    def presets(log_speeds: np.ndarray) -> Presets:
        return _presets(timings, Shape.of(model), name, memory, *np.exp(log_speeds).tolist())

    def predicted(log_speeds: np.ndarray) -> np.ndarray:
        hardware, engine = machine_of(presets(log_speeds))
        return System(model, hardware, engine=engine).costs.expert(tokens[None, None], slice(1))[0, 0]

    weights = np.where(tokens == 1, 10, 1)  # most of what an offloading GPU runs is one token
    best = least_squares(
        lambda each: weights * np.log(predicted(each) / measured), [-0.5, -0.5, 0], bounds=(-12, [3, 0, 5])
    ).x
    speeds = np.log([float(f"{speed:.4g}") for speed in np.exp(best)])
    return Calibration(presets(speeds), timings, dict(zip(tokens.tolist(), predicted(speeds).tolist(), strict=True)))


def _presets(timings: Timings, shape: Shape, name: str, memory: int, read: float, math: float, move: float) -> Presets:
    rates, host = timings.rates, timings.host
    latency = float(np.clip((CHUNKS * timings.short_copy - timings.copy) / (CHUNKS - 1), 0, 0.9 * timings.copy))
    bandwidth = shape.size / (timings.copy - latency)
    way = "from pinned host memory to the GPU" if host else "from a file to RAM, past the page cache"
    link = {"bandwidth": _giga(bandwidth), "latency": _micro(latency), "source": f"{_MEASURED}: copies {way}."}
    gpu = {
        "name": name,
        "memory": f"{memory // 2**20} MiB",
        "bandwidth": _giga(rates.memory),
        "flops": _giga(rates.matrix, "FLOP"),
        "bandwidth_efficiency": 1,
        "flops_efficiency": 1,
        "activation_speed": _tidy(move),
        "launch": _micro(rates.launch),
        "source": f"{_MEASURED}: a long read, a large product, and {shape}.",
    }
    engine = {
        "name": engine_name(shape),
        "read_speed": _tidy(read),
        "math_speed": _tidy(math),
        "attention_speed": 10**6,
        "offload": _micro(timings.layer),
        "source": f"{_MEASURED}: the executor of moesim verify, which runs unfused kernels and no attention.",
    }
    presets: dict[str, Any] = {"gpus": {MACHINE: gpu}, "links": {MACHINE: link}}
    parts: dict[str, Any] = {"unified": True, "disk": MACHINE}
    if host:
        parts = {"pcie": MACHINE, "host": MACHINE}
        presets["hosts"] = {
            MACHINE: {
                "memory": f"{psutil.virtual_memory().total // 2**20} MiB",
                "bandwidth": _giga(max(host.memory, bandwidth)),  # the copies read it too
                "flops": _giga(host.matrix, "FLOP"),
                "source": f"{_MEASURED}: a long read and a large product.",
            }
        }
    machine = {"gpu": MACHINE, **parts, "source": f"{_MEASURED}."}
    return presets | {"machines": {MACHINE: machine}, "engines": {ENGINE: engine}}


def _giga(rate: float, unit: str = "B") -> str:
    return f"{float(f'{rate / 1e9:.4g}'):g} G{unit}/s"


def _micro(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us"


def _tidy(value: float) -> float:
    return float(f"{value:.12g}")
