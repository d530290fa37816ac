"""What a change to the machine, the file or the context would give. Each is planned afresh."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from moesim.plan.one_machine.choice import Setup, choose
from moesim.plan.one_machine.model_file import ModelFile, keeps_experts, quantised
from moesim.plan.one_machine.quants import COMMON, read_quant

_SMALLER = 0.9  # another quantisation must differ in size by this factor
_MORE = 1.5


class Upgrade(NamedTuple):
    change: str
    prompt: float  # tokens a second
    generation: float


def upgrades(setup: Setup) -> list[Upgrade]:
    """Those that gain at least 2%, by their speed of generation. If it does not fit, the changes that make it fit."""
    prompt, generation = setup.rates() if setup.fits else (0.0, 0.0)
    found = [Upgrade(change, *other.rates()) for change, other in _changed(setup) if other.fits]
    gains = [each for each in found if max(each.prompt - 1.02 * prompt, each.generation - 1.02 * generation) > 0]
    return sorted(gains, key=lambda each: -each.generation)


def _changed(setup: Setup) -> Iterator[tuple[str, Setup]]:
    file, machine, settings = setup.file, setup.machine, setup.settings
    if setup.fits:  # otherwise no speed is known to compare with, and every micro-batch is tried
        settings = replace(settings, ubatch=setup.flags.ubatch)

    def with_gpus(field: str) -> tuple:
        return tuple(gpu.model_copy(update={field: getattr(gpu, field) * _MORE}) for gpu in machine.gpus)

    machines = {"50% more bandwidth of RAM": replace(machine, ram_peak=machine.ram_peak * _MORE)}
    if machine.integrated:
        machines = {name: replace(each, gpus=with_gpus("bandwidth")) for name, each in machines.items()}
    elif machine.gpus:
        machines["50% more GPU memory"] = replace(machine, gpus=with_gpus("memory"))
        machines["50% more GPU bandwidth"] = replace(machine, gpus=with_gpus("bandwidth"))
        machines["twice the PCIe bandwidth"] = replace(machine, link=2 * machine.link)
    else:
        machines["50% more cores"] = replace(machine, cores=-(-3 * machine.cores // 2))
    yield from ((name, choose(file, each, settings)) for name, each in machines.items())
    if settings.kv_type == "f16" and machine.gpus:
        yield "a KV cache in q8_0", choose(file, machine, replace(settings, kv_type="q8_0"))
    smaller = (choose(each, machine, settings) for each in _smaller(file))
    if other := next((each for each in smaller if each.fits), None):
        yield f"{other.file.quant}, about {other.file.size / 2**30:.3g} GiB, at some loss of quality", other


def _smaller(file: ModelFile) -> Iterator[ModelFile]:
    """From the largest."""
    if file.model.expert_params and file.model.hidden and not keeps_experts(file.model):
        others = (replace(quantised(file.model, read_quant(name)), drafts=file.drafts) for name in reversed(COMMON))
        yield from (each for each in others if each.size < _SMALLER * file.size)
