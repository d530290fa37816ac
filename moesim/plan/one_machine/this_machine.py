"""Looking at the machine that moesim runs on."""

import platform
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from moesim.plan.one_machine.gpu_names import dedicated, find_gpu, with_memory
from moesim.plan.one_machine.machine import Description, backend_name, link_rate
from moesim.system.hardware import Gpu
from moesim.system.ram import Ram
from moesim.system.spec import Presets

_SMI = "--query-gpu=name,memory.total,memory.free,pcie.link.gen.max,pcie.link.width.current"
_DEVICE = r"(?m)^\s+([A-Za-z]+)\d+: (.*) \((\d+) MiB, (\d+) MiB free\)"


def describe(own: Presets) -> Description:
    """Each GPU has the memory that is free as its `usable` share."""
    cpu, cards = _cpu_name(), _nvidia_cards()
    gpus, backend = _llama_devices(own)
    if not gpus:  # CUDA numbers them from the fastest
        gpus = sorted((_gpu(card[:3], own) for card in cards), key=lambda gpu: -gpu.flops)
    if not gpus and re.search(r"Apple M|(?i:ryzen ai max)", cpu):
        gpus = [find_gpu(cpu, own)]
    pcie = "x".join(cards[0][3:]) if len(cards) == 1 and all(map(str.isdecimal, cards[0][3:])) else ""
    build = re.search(r"(?:version:|build) b?(\d{4,5})\b", _output("llama-server", "--version"))
    ram, cores = Ram(psutil.virtual_memory().total), psutil.cpu_count(logical=False)
    return Description(gpus, ram, link_rate(pcie), cores, cpu, backend, int(build[1]) if build else 0)


def _cpu_name() -> str:
    if platform.system() == "Darwin":
        return _output("sysctl", "-n", "machdep.cpu.brand_string").strip()
    with suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return platform.processor()


def _nvidia_cards() -> list[list[str]]:
    cards = (line.split(", ") for line in _output("nvidia-smi", _SMI, "--format=csv,noheader,nounits").splitlines())
    return [card for card in cards if len(card) == 5]


def _llama_devices(own: Presets) -> tuple[list[Gpu], str]:
    """The GPUs of its first backend, and that backend. This list has the order that `--tensor-split` means."""
    listed = re.findall(_DEVICE, _output("llama-server", "--list-devices"))
    names = dedicated([name for _, name, *_ in listed if "llvmpipe" not in name])
    listed = [each for each in listed if each[1] in names]
    first = listed[0][0] if listed else ""
    return [_gpu(card, own) for backend, *card in listed if backend == first], backend_name(first)


def _gpu(listed: Sequence[str], own: Presets) -> Gpu:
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
