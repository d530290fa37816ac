"""Choosing llama.cpp's flags: as much on the GPUs as they have room for, and the micro-batch that serves best."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from moesim.plan.one_machine.flags import CPU, UBATCH, Flags
from moesim.plan.one_machine.machine import Machine
from moesim.plan.one_machine.memory import context_bytes, memory
from moesim.plan.one_machine.model_file import ModelFile
from moesim.plan.one_machine.prediction import predict
from moesim.plan.one_machine.speed import Run

CONTEXT = 8192
MARGIN = 2**30  # what llama.cpp's own `--fit` leaves on each GPU, for the driver and for pools that grow
_UBATCHES = (UBATCH, 1024, 2048, 4096)
_PROMPT, _GENERATED = 4096, 512  # the request that is made fastest
_LEAST_GAIN = 1.03  # a larger micro-batch must gain this much
_SYSTEM = 2**32  # of RAM, or an eighth if that is less


@dataclass(frozen=True)
class Settings:
    """What the owner wants, within which the flags are chosen."""

    context: int = CONTEXT
    kv_type: str = "f16"
    ubatch: int | None = None
    limit: float = inf  # bytes on each GPU, with the margin
    margin: float = MARGIN

    @property
    def runs(self) -> tuple[Run, Run]:
        """A prompt and a generation, in an empty context."""
        half = max(self.context // 2, 1)
        return Run(True, min(_PROMPT, half)), Run(False, min(128, half))

    def room(self, machine: Machine) -> np.ndarray:
        """`[gpus]`: bytes."""
        return np.array([max(min(gpu.memory * gpu.usable, self.limit) - self.margin, 0) for gpu in machine.gpus])


@dataclass(frozen=True)
class Setup:
    """What runs where."""

    file: ModelFile
    machine: Machine
    settings: Settings
    flags: Flags

    @property
    def used(self) -> np.ndarray:
        """Bytes on each GPU that is used, and last in RAM."""
        return memory(self.file, self.flags, self.machine.build).total

    @property
    def ram_needed(self) -> float:
        return self.used.sum() if self.machine.integrated else self.used[-1]

    @property
    def ram_room(self) -> float:
        return self.machine.ram - min(_SYSTEM, self.machine.ram / 8) if self.machine.ram else inf

    @property
    def fits(self) -> bool:
        return bool(self.ram_needed <= self.ram_room)

    @property
    def whole_layers_in_ram(self) -> int:
        return int(np.count_nonzero(self.flags.devices(self.file)[:-1] == CPU))

    def rates(self) -> tuple[float, float]:
        """Tokens a second, of the prompt and of generation."""
        prompt, generation = (predict(self.file, self.machine, self.flags, run).rate for run in self.settings.runs)
        return prompt, generation

    def request_seconds(self) -> float:
        prompt, generation = self.rates()
        return _PROMPT / prompt + _GENERATED / generation


def choose(file: ModelFile, machine: Machine, settings: Settings) -> Setup:
    sizes = [each for each in _UBATCHES if each == UBATCH or (machine.gpus and each <= settings.runs[0].tokens)]
    best, *others = (
        _placed(file, machine, settings, Flags(settings.context, ubatch, settings.kv_type))
        for ubatch in ([settings.ubatch] if settings.ubatch else sizes)
    )
    for other in others:
        if other.fits >= best.fits and other.request_seconds() * _LEAST_GAIN < best.request_seconds():
            best = other
    return best


def _placed(file: ModelFile, machine: Machine, settings: Settings, plain: Flags) -> Setup:
    """Experts leave the GPUs first, a layer at a time, and then whole layers do."""
    steps = [replace(plain, cpu_moe=count) for count in (0, *(layer + 1 for layer in file.model.moe_layer_ids))]
    steps += [replace(steps[-1], gpu_layers=count) for count in range(file.layers + file.drafts, -1, -1)]

    def fitting(flags: Flags) -> list[Setup]:
        setups = (
            Setup(file, machine, settings, replace(flags, split=each))
            for each in _splits(file, machine, settings, flags)
        )
        return [each for each in setups if (each.used[:-1] <= settings.room(machine)).all()]

    if machine.gpus:
        # With every expert on the GPUs no buffer takes copies, so that step may fit where the next does not.
        first = 0 if fitting(plain) else bisect_left(steps, True, 1, key=lambda flags: bool(fitting(flags)))
        if first < len(steps):
            return min(fitting(steps[first]), key=Setup.request_seconds)
    return Setup(file, machine, settings, replace(plain, split=()))


def _splits(file: ModelFile, machine: Machine, settings: Settings, flags: Flags) -> Iterator[tuple[float, ...]]:
    """Counts of layers: all on one GPU, shared by room, and filling the GPUs from the first or from the last."""
    count = len(machine.gpus)
    if count == 1 or not flags.gpu_layers:
        yield (1,) * count
        return
    layers = file.shared + file.experts * (1 - flags.in_ram(file)) + context_bytes(file, flags)
    sizes = np.concatenate([layers, np.zeros(file.drafts), [file.head]])[-flags.gpu_layers :]
    room = settings.room(machine) - memory(file, replace(flags, split=(1,) * count), machine.build).compute[:-1]
    evenly = room.clip(min=1) * sizes.sum() / room.clip(min=1).sum() + sizes.max() / 2
    yield _filled(sizes, evenly)
    yield _filled(sizes, room)
    yield _filled(sizes[::-1], room[::-1])[::-1]
    yield from (tuple(len(sizes) * (each == only) for each in range(count)) for only in range(count))


def _filled(sizes: np.ndarray, room: np.ndarray) -> tuple[int, ...]:
    """The last GPU takes what is left, whether or not it has the room."""
    counts: list[int] = []
    for space in room[:-1]:
        counts.append(int(np.searchsorted(sizes[sum(counts) :].cumsum(), space, "right")))
    return (*counts, len(sizes) - sum(counts))
