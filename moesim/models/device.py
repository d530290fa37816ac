"""Choosing a torch device and its precision, and naming it for a provenance."""

import platform
import re
from pathlib import Path

import psutil
import torch

from moesim.errors import InputError


def pick_device(name: str) -> torch.device:
    """`auto` is a GPU if there is one. A GPU that was asked for is never replaced by the CPU."""
    gpus = torch.cuda.device_count()
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in present:
        raise InputError(
            f"--device {name}: torch {torch.__version__} finds no such device. Choose from: {', '.join(present)}."
        )
    return torch.device(name)


def prefers_float32(device: torch.device, parameters: int) -> bool:
    """Without AVX-512, a CPU multiplies 16-bit weights up to eight times slower. That matters once they are large."""
    is_slow = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() != "AVX512"
    return is_slow and 1e9 < 4 * parameters < psutil.virtual_memory().total / 3


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"GPU: {torch.cuda.get_device_name(device)}"
    if device.type != "cpu":
        return device.type
    about = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", about.read_text()) if about.exists() else None
    return f"CPU: {named[1] if named else platform.processor() or platform.machine()}"
