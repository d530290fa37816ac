"""Runs of llama.cpp on one machine: a prompt or a generation, and its tokens a second."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field, PositiveFloat, field_validator

from moesim.accuracy.validation.base import Predictor, Row
from moesim.errors import InputError
from moesim.plan.one_machine.choice import Settings, choose
from moesim.plan.one_machine.flags import ALL, UBATCH, Flags, overridden
from moesim.plan.one_machine.gpu_names import find_gpus
from moesim.plan.one_machine.machine import MAX_GPUS, SLOT, Description, Machine, link_rate
from moesim.plan.one_machine.model_file import ModelFile, load_file, quantised
from moesim.plan.one_machine.prediction import predict
from moesim.plan.one_machine.quants import COMMON, KV_TYPES, USUAL, Quant, find_quant, read_quant
from moesim.plan.one_machine.speed import MAX_TOKENS, Run
from moesim.system.llama_cpp import Rig
from moesim.system.ram import Ram, read_ram
from moesim.system.readers.sources import is_gguf
from moesim.system.spec import Count, Presets, Whole

_BY_BITS = ("IQ1_M", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q6_K", "Q8_0")


class LlamaRun(Row):
    """An empty cell stands for what `llama-bench` does by default, or for as many experts in RAM as must be."""

    rig: str = Field("", description="The machine's name; by default its GPUs'")
    gpu: str = Field(description="`none`, a preset, or several with + between")
    gpus: Whole = Field(1, le=MAX_GPUS)
    backend: str = ""
    pcie: str = ""
    cpu: str = ""
    cores: Count | None = None
    ram: str = ""
    ram_channels: Count | None = None
    ram_peak_gb_s: PositiveFloat | None = None
    model: str
    quant: str = ""
    file_gib: PositiveFloat | None = None
    n_gpu_layers: int = ALL
    n_cpu_moe: str = ""
    override_tensor: str = Field("", max_length=20_000)
    tensor_split: str = Field("", pattern=r"^(\d{1,6}(\.\d+)?[/,;]?)*$")
    no_op_offload: int = 0
    ubatch: Count = UBATCH
    flash_attention: str = "1"
    kv_type: str = "f16"
    test: Literal["pp", "tg"]
    tokens: Count | None = Field(None, le=MAX_TOKENS)
    depth: Whole = Field(0, le=MAX_TOKENS)
    build: str = ""
    unmodelled: str = Field("", description="Why it cannot be predicted")

    @field_validator("n_cpu_moe", "flash_attention", "build", mode="before")
    @classmethod
    def _whole(cls, cell: Any) -> str:
        """pandas saves a column of numbers that has gaps with points."""
        return str(cell).removesuffix(".0")

    @classmethod
    def columns(cls) -> dict[str, type]:
        """Reports put words in these, such as `8P+16E`, which must cost only their own row."""
        return super().columns() | dict.fromkeys(("gpus", "cores", "ram_channels", "n_gpu_layers"), str)


class Case(NamedTuple):
    file: ModelFile
    machine: Machine
    flags: Flags
    run: Run


class LlamaRuns(Predictor):
    title = "llama.cpp's tokens a second"
    row = LlamaRun
    figure = "tokens_per_s"
    unit = "run of a test"
    shown_by = ("test", "backend")
    band = ("low_tokens_per_s", "high_tokens_per_s")

    def predictions(self, row: LlamaRun, also: Sequence[str]) -> dict[str, float]:
        file, machine, flags, run = self.case(row)
        if (name := rig_name(row, machine)) in self.presets.get("rigs", {}):
            machine = machine.measured_as(self.once(name, lambda: Rig.model_validate(name, context=self.presets)))
        speed = predict(file, machine, flags, run)
        return {"predicted_tokens_per_s": speed.rate, "low_tokens_per_s": speed.low, "high_tokens_per_s": speed.high}

    def case(self, row: LlamaRun) -> Case:
        """On a usual machine of the row's kind."""
        if row.unmodelled:
            raise InputError(row.unmodelled)
        file = self.once((row.folder, row.model, row.quant, row.file_gib), lambda: _file(row))
        machine = _description(row, self.presets).machine(self.presets)
        run = Run(row.test == "pp", row.tokens or {"pp": 512, "tg": 128}[row.test], row.depth)
        return Case(file, machine, _flags(row, file, machine, run), run)


def _description(row: LlamaRun, own: Presets) -> Description:
    gpus, build, slot = find_gpus(row.gpu, own), re.fullmatch(r"b?(\d{4,5})", row.build), SLOT.search(row.pcie)
    gpus = gpus * row.gpus if len(gpus) == 1 and row.gpus else gpus
    link, backend = link_rate(slot[0] if slot else ""), row.backend if row.gpus else "cpu"
    return Description(gpus, _ram(row), link, row.cores, row.cpu, backend, int(build[1]) if build else 0)


def _flags(row: LlamaRun, file: ModelFile, machine: Machine, run: Run) -> Flags:
    if not re.fullmatch(r"|all|auto|fit|\d{1,6}", row.n_cpu_moe):
        raise InputError(f"n_cpu_moe: '{row.n_cpu_moe[:40]}' will not do. Write a number of layers, or all.")
    shares = [*map(float, re.findall(r"[\d.]+", row.tensor_split)), *[0.0] * MAX_GPUS][: len(machine.gpus)]
    flags = Flags(
        ubatch=row.ubatch,
        kv_type=row.kv_type if set(row.kv_type.split("/")) <= set(KV_TYPES) else "q8_0",  # a fork's own
        gpu_layers=ALL if row.n_gpu_layers < 0 else row.n_gpu_layers,
        cpu_moe=int(row.n_cpu_moe) if row.n_cpu_moe.isdecimal() else ALL * (row.n_cpu_moe == "all"),
        split=tuple(shares if any(shares) else (each.memory for each in machine.gpus)),
        overridden=overridden(file, row.override_tensor) if row.override_tensor else (),
        flash=row.flash_attention not in ("0", "off", "false", "no"),
        copies=not row.no_op_offload,
    )
    placed = row.n_cpu_moe.isdecimal() or flags.in_ram(file).any() or flags.overridden
    if placed or file.size - file.embedding < sum(gpu.memory for gpu in machine.gpus):
        return flags
    fitted = choose(file, machine, Settings(run.depth + run.tokens, flags.kv_type, flags.ubatch)).flags
    return replace(flags, cpu_moe=fitted.cpu_moe, gpu_layers=fitted.gpu_layers, split=fitted.split)


def rig_name(row: LlamaRun, machine: Machine) -> str:
    return row.rig or "+".join(gpu.name for gpu in machine.gpus) or "cpu"


def _file(row: LlamaRun) -> ModelFile:
    """A size tells more than a quantisation's name, and replaces one that is missing, unknown or far from it."""
    path = row.folder / Path(row.model).expanduser()
    name, quant = str(path) if path.exists() else row.model, find_quant(row.quant)
    file = load_file(name) if is_gguf(Path(name)) else None
    if file and not (row.file_gib and abs(row.file_gib * 2**30 / file.size - 1) > 0.05):
        return file
    file = load_file(name, quant or (read_quant(USUAL) if row.file_gib else _nearest_quant(row.quant)))
    if not row.file_gib:
        return file
    size = row.file_gib * 2**30
    files = (
        [file]
        if quant and 2 / 3 < size / file.size < 3 / 2
        else [quantised(file.model, read_quant(each)) for each in COMMON]
    )
    return min(files, key=lambda each: abs(each.size - size)).resized(size)


def _nearest_quant(label: str) -> Quant:
    """For a name such as a fork's `IQ4_KSS`, one with as many bits."""
    if not (bits := re.search(r"(?i)(?:q|fp|int)([1-8])(?!\d)|(?<![\d.])([1-8])-?bit", label or USUAL)):
        raise InputError(f"The quantisation '{label[:40]}' is unknown. Give the file's size in file_gib.")
    return read_quant(_BY_BITS[int(bits[1] or bits[2]) - 1])


def _ram(row: LlamaRun) -> Ram:
    if row.ram_peak_gb_s:
        return Ram(peak=1e9 * row.ram_peak_gb_s)
    with suppress(InputError):  # people's reports add brands, timings and remarks
        return read_ram(row.ram, row.ram_channels or 0)
    kind = re.search(r"ddr[345]x?([- ]\d{4})?", row.ram)
    return read_ram(kind[0], row.ram_channels or 0) if kind else Ram(channels=row.ram_channels or 0)
