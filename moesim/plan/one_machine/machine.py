"""One machine, from what its owner says of it. What they leave out is assumed, and the machine remembers which."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from moesim.errors import InputError, suggest
from moesim.plan.one_machine.gpu_names import with_memory
from moesim.system.hardware import Gpu, Link
from moesim.system.llama_cpp import USUAL_CORES, Backend, Rig
from moesim.system.ram import Ram
from moesim.system.spec import Presets, presets

MAX_GPUS = 16
FIGURES = ("ram_peak", "link", "cores")  # those that may be assumed
SLOT = re.compile(r"(?i)(?:pci-?e)?\s*(?:gen)?\s*([1-6])(?:\.0)?[-\s]*[x×]\s*(16|[1248])")
_BACKEND_NAMES = {"hip": "rocm", "mtl": "metal", "blas": "cpu", "zendnn": "cpu"}
_CPU_GENERATIONS = {  # of RAM
    4: r"(ryzen|threadripper).* [1-5]\d{3}|i[3579]-([4-9]\d{3}(?!\d)|1[01]\d{2})|epyc 7|xeon.*(e5|gold|silver)",
    5: r"(ryzen|threadripper).* [6-9]\d{3}|ryzen ai|core.{0,5} ultra|i[3579]-1[34]\d{3}|epyc [89]",
}
_CPU_CHANNELS = {"threadripper": 4, "xeon": 4, "epyc": 8}


class Rates(NamedTuple):
    """Peak rates, each `[gpus + 1]`. The last is the RAM's bandwidth, or else the number of cores."""

    bandwidth: np.ndarray
    int8: np.ndarray
    fp16: np.ndarray
    fp32: np.ndarray


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]  # in llama.cpp's order
    backend: Backend
    cpu: Backend
    ram: int | None  # bytes
    ram_peak: float  # bytes a second
    link: float  # the first GPU's, which takes all copied weights
    cores: int
    assumed: frozenset[str] = frozenset()
    build: int = 0  # llama.cpp's, if it is known
    rig: Rig | None = None

    @property
    def integrated(self) -> bool:
        return any(gpu.integrated for gpu in self.gpus)

    @cached_property
    def rates(self) -> Rates:
        gpus = [(e.bandwidth, e.int8_ops or e.flops, e.flops, e.fp32_flops or e.flops / 4) for e in self.gpus]
        return Rates(*np.array([*gpus, (self.ram_peak, *[self.cores] * 3)]).T)

    def measured_as(self, rig: Rig) -> Self:
        """A figure that either one assumed is the rig's, since the rig's times were fitted with it."""
        kept = {name: getattr(rig, name) for name in self.assumed | set(rig.assumed) if name in FIGURES}
        figures = {name: value for name, value in kept.items() if value}
        return replace(self, rig=rig, **figures)


class Description(NamedTuple):
    """What is known of a machine. The rest is empty."""

    gpus: Sequence[Gpu]
    ram: Ram = Ram()
    link: float | None = None  # bytes a second
    cores: int | None = None
    cpu: str = ""  # its name
    backend: str = ""
    build: int = 0

    def machine(self, own: Presets | None = None) -> Machine:
        gpus, ram, backend = tuple(self.gpus), self.ram, self._backend(own)
        if len(gpus) > MAX_GPUS:
            raise InputError(f"{len(gpus)} GPUs is past llama.cpp's limit of {MAX_GPUS}.")
        peak, size = self._usual_ram_peak() if ram.speed else ram.peak, ram.size
        if any(gpu.integrated for gpu in gpus):
            if len(gpus) > 1:
                raise InputError("An integrated GPU cannot be planned together with another GPU. Name one of them.")
            chip = with_memory(gpus[0], size or gpus[0].memory)
            peak, size = peak if peak and chip.host else chip.bandwidth, chip.memory
            gpus = (chip.model_copy(update={"bandwidth": peak}),)
        stated = {"ram_peak": peak, "link": self.link, "cores": self.cores}
        usual_link = gpus[0].pcie if gpus and gpus[0].pcie else Link.model_validate("pcie4-x16")
        return Machine(
            gpus=gpus if backend != "cpu" else (),
            backend=Backend.model_validate(backend, context=own),
            cpu=Backend.model_validate("cpu", context=own),
            ram=size,
            ram_peak=peak or self._usual_ram_peak(),
            link=self.link or usual_link.bandwidth,
            cores=self.cores or USUAL_CORES,
            assumed=frozenset(name for name, value in stated.items() if not value),
            build=self.build,
        )

    def _backend(self, own: Presets | None) -> str:
        if not self.gpus:
            return "cpu"
        usual = {gpu.backend for gpu in self.gpus}  # only Vulkan runs several makers' cards
        name = (backend_name(self.backend) or "cpu") if self.backend else "vulkan" if len(usual) > 1 else usual.pop()
        if name not in (known := {*presets("backends"), *(own or {}).get("backends", {})}):
            raise InputError(f"There is no backend '{name}'. {suggest(name, known)}")
        return name

    def _usual_ram_peak(self) -> float:
        """With the generation and the channels that go with the CPU, or else with a desktop of the GPU's time."""
        ram, cpu, host = self.ram, self.cpu.lower(), self.gpus[0].host if self.gpus else None
        by_cpu = next((generation for generation, names in _CPU_GENERATIONS.items() if re.search(names, cpu)), 0)
        generation = ram.generation or by_cpu or (4 if host and "ddr4" in host.name else 5)
        channels = ram.channels or next((count for name, count in _CPU_CHANNELS.items() if name in cpu), 0)
        return ram._replace(generation=generation, channels=channels).usual_peak


def link_rate(text: str | None) -> float | None:
    """Of a slot such as `4.0x16` or `pcie3-x4`, if one is named."""
    if not text:
        return None
    if not (match := SLOT.fullmatch(text.strip())):
        raise InputError(f"'{text}' is not a PCIe slot. Write its generation and lanes, such as 4.0x16.")
    measured = min(max(int(match[1]), 3), 5)
    return Link.model_validate(f"pcie{measured}-x16").bandwidth * 2.0 ** (int(match[1]) - measured) * int(match[2]) / 16


def backend_name(text: str) -> str:
    """The GPU's, out of a list such as `Metal,BLAS`; empty if there is none."""
    names = (_BACKEND_NAMES.get(name, name) for name in re.findall(r"[a-z]+", text.lower()))
    return next((name for name in names if name not in ("cpu", "rpc")), "")
