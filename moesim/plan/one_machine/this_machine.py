"""Looking at the machine that moesim runs on."""

import platform
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from moesim.plan.one_machine.gpu_names import dedicated, find_gpu, with_memory
from moesim.plan.one_machine.machine import backend_name
from moesim.system.hardware import Gpu
from moesim.system.spec import Presets

_SMI = "--query-gpu=name,memory.total,memory.free,pcie.link.gen.max,pcie.link.width.current"


class Found(NamedTuple):
    """Empty where it could not be told."""

    gpus: list[Gpu]  # with the memory that is free as their `usable` share
    backend: str = ""
    pcie: str = ""


def processor() -> tuple[str, int | None, int]:
    """The CPU's name, its cores, and the bytes of RAM."""
    name = (
        _output("sysctl", "-n", "machdep.cpu.brand_string") if platform.system() == "Darwin" else platform.processor()
    )
    with suppress(OSError):
        name = next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), name)
    return name.strip(), psutil.cpu_count(logical=False), psutil.virtual_memory().total


def build() -> int:
    """That of the `llama-server` on the path, or zero."""
    found = re.search(r"(?:version:|build) b?(\d{4,5})\b", _output("llama-server", "--version"))
    return int(found[1]) if found else 0


def graphics(cpu: str, own: Presets | None = None) -> Found:
    """llama.cpp's own list is best, since it has the order that `--tensor-split` means."""
    cards = [line.split(", ") for line in _output("nvidia-smi", _SMI, "--format=csv,noheader,nounits").splitlines()]
    cards = [card for card in cards if len(card) == 5]
    pcie = f"{cards[0][3]}x{cards[0][4]}" if len(cards) == 1 and all(map(str.isdecimal, cards[0][3:])) else ""
    listed = re.findall(
        r"(?m)^\s+([A-Za-z]+)\d+: (.*) \((\d+) MiB, (\d+) MiB free\)", _output("llama-server", "--list-devices")
    )
    if names := dedicated([name for _, name, *_ in listed if "llvmpipe" not in name]):
        listed = [each for each in listed if each[1] in names]
        return Found(
            [_gpu(each[1:], own) for each in listed if each[0] == listed[0][0]], backend_name(listed[0][0]), pcie
        )
    if cards:  # CUDA numbers them from the fastest
        return Found(sorted((_gpu(card[:3], own) for card in cards), key=lambda gpu: -gpu.flops), "", pcie)
    return Found([find_gpu(cpu, own)] if re.search(r"Apple M|(?i:ryzen ai max)", cpu) else [])


def _gpu(listed: Sequence[str], own: Presets | None) -> Gpu:
    name, total, free = listed  # MiB
    gpu = find_gpu(name, own)
    if not (total.isdecimal() and free.isdecimal() and int(total)):
        return gpu
    memory = psutil.virtual_memory().total if gpu.integrated else int(total) * 2**20
    return with_memory(gpu, memory).model_copy(update={"usable": min(int(free) * 2**20 / memory, 1)})


def _output(*command: str) -> str:
    """Empty if the program is missing or hangs."""
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10, check=False)
        return done.stdout + done.stderr
    return ""
