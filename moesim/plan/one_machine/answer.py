"""All that `moesim plan` tells the owner of one machine."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from moesim.plan.one_machine.caches import Cached, cached
from moesim.plan.one_machine.choice import Setup
from moesim.plan.one_machine.flags import Flags
from moesim.plan.one_machine.machine import Machine
from moesim.plan.one_machine.memory import LEAN_FROM, Memory, memory
from moesim.plan.one_machine.prediction import Speed, predict
from moesim.plan.one_machine.question import Question
from moesim.plan.one_machine.upgrades import Upgrade, upgrades
from moesim.system.ram import CHANNEL_BYTES


@dataclass(frozen=True)
class Answer:
    setup: Setup
    command: str
    memory: Memory
    speeds: dict[tuple[str, bool], Speed]  # by test, and whether the context is full. Empty if it pages from disk
    upgrades: list[Upgrade]
    caches: list[Cached]
    notes: list[str]


def answer(question: Question) -> Answer:
    setup = question.setup()
    file, machine, flags = setup.file, setup.machine, setup.flags
    speeds: dict[tuple[str, bool], Speed] = {
        (run.test, full): predict(file, machine, flags, run._replace(depth=full * (flags.context - run.tokens)))
        for run, full in product(setup.settings.runs, (False, True))
        if setup.fits
    }
    name = Path(file.model.name.removesuffix("config.json")).name.removesuffix(".json").removesuffix(".gguf")
    command = flags.command(str(file.path or f"{name}{f'-{file.quant}' * bool(question.quant)}.gguf"))
    held = memory(file, flags, machine.build)
    return Answer(setup, command, held, speeds, upgrades(setup), cached(setup), list(_notes(question, setup)))


def _notes(question: Question, setup: Setup) -> Iterator[str]:
    file, machine, flags = setup.file, setup.machine, setup.flags
    if not file.path:
        yield "The sizes are an estimate: bits differ by tensor and by publisher. The GGUF file gives exact ones."
    if file.trained_context and flags.context > file.trained_context:
        yield f"The model was trained on {file.trained_context:,} tokens of context, and llama-server allows no more."
    if assumed := list(_assumptions(question, machine, flags)):
        yield f"Assumed: {'; '.join(assumed)}."
    if not (question.gpus or question.rig or machine.gpus):
        yield "No GPU was found, by llama-server --list-devices or nvidia-smi. If there is one, name it with --gpu."
    if len({(gpu.name, gpu.memory) for gpu in machine.gpus}) > 1 or (len(machine.gpus) > 1 and question.gpus):
        yield "The split follows the order above. It must be that of llama-server --list-devices."
    if question.ignored:
        yield f"A plan for llama.cpp does not use {', '.join(question.ignored)}, so that changes nothing here."


def _assumptions(question: Question, machine: Machine, flags: Flags) -> Iterator[str]:
    """Those that bear on these flags. A rig's runs make up for what was assumed of it."""
    assumed, ram = () if machine.rig else machine.assumed, question.stated_ram
    if flags.uses_cpu and "ram_peak" in assumed:
        yield f"RAM at {machine.ram_peak / 1e9:.0f} GB/s (--ram)"
    elif flags.uses_cpu and ram.speed and not (ram.channels or machine.integrated):
        yield f"{machine.ram_peak / (ram.speed * 1e6 * CHANNEL_BYTES):.0f} channels of RAM (--ram)"
    if flags.uses_cpu and "cores" in assumed:
        yield f"{machine.cores} cores (--cores)"
    if flags.cpu_moe and "link" in assumed and not machine.integrated:
        yield f"PCIe at {machine.link / 1e9:.0f} GB/s (--pcie)"
    if flags.split and not machine.build:
        yield f"the larger buffers of llama.cpp before b{LEAN_FROM} (--build)"
