"""All that `moesim plan` tells the owner of one machine."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from moesim.plan.one_machine.caches import Cached, cached
from moesim.plan.one_machine.choice import Setup
from moesim.plan.one_machine.memory import LEAN_FROM, Memory, memory
from moesim.plan.one_machine.prediction import Speed, predict
from moesim.plan.one_machine.question import Question
from moesim.plan.one_machine.upgrades import Upgrade, upgrades
from moesim.system.ram import CHANNEL_BYTES, read_ram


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
        for run in setup.settings.runs * setup.fits
        for full in (False, True)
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
    on_cpu, assumed = flags.cpu_moe or not flags.split, []
    if "ram_peak" in machine.assumed and on_cpu and not machine.rig:
        assumed.append(f"RAM at {machine.ram_peak / 1e9:.0f} GB/s (--ram)")
    elif on_cpu and not machine.integrated and question.ram and (ram := read_ram(question.ram)).speed:
        channels = machine.ram_peak / (ram.speed * 1e6 * CHANNEL_BYTES)
        assumed += [f"{channels:.0f} channels of RAM (--ram)"] * (not ram.channels)
    if "cores" in machine.assumed and on_cpu and not machine.rig:
        assumed.append(f"{machine.cores} cores (--cores)")
    if "link" in machine.assumed and flags.cpu_moe and not (machine.rig or machine.integrated):
        assumed.append(f"PCIe at {machine.link / 1e9:.0f} GB/s (--pcie)")
    if flags.split and not machine.build:
        assumed.append(f"the larger buffers of llama.cpp before b{LEAN_FROM} (--build)")
    if assumed:
        yield f"Assumed: {'; '.join(assumed)}."
    if not (question.gpus or question.rig or machine.gpus):
        yield "No GPU was found, by llama-server --list-devices or nvidia-smi. If there is one, name it with --gpu."
    if len({(gpu.name, gpu.memory) for gpu in machine.gpus}) > 1 or (len(machine.gpus) > 1 and question.gpus):
        yield "The split follows the order above. It must be that of llama-server --list-devices."
    if question.ignored:
        yield f"llama.cpp has nothing like {', '.join(question.ignored)}, so that changes nothing here."
