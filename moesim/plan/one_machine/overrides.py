"""A machine, changed by the keys of a scenario."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from moesim.errors import InputError, located, suggest
from moesim.plan.one_machine.machine import Machine
from moesim.scenario.keys import with_key
from moesim.scenario.messages import explain
from moesim.scenario.schema import Scenario
from moesim.system.hardware import Hardware
from moesim.system.spec import Presets


def changed(machine: Machine, changes: dict[str, Any], own: Presets) -> Machine:
    """With a scenario's `hardware` keys. A host's bandwidth is the one that it achieves."""
    if unknown := [key for key in changes if key.split(".")[0] not in Scenario.model_fields]:
        raise InputError(
            f"--set {unknown[0]}: a scenario has no such key. {suggest(unknown[0], Scenario.model_fields)}"
        )
    gpus = [gpu.model_dump() for gpu in machine.gpus]
    written = {"hardware": {"gpu": gpus[0] if len(gpus) == 1 else gpus}}
    for key in (each for each in changes if each.startswith("hardware.")):
        with located(f"--set {key}"):
            written = with_key(written, tuple(key.split(".")), changes[key])
    try:
        hardware = Hardware.model_validate(written["hardware"], context=own)
    except ValidationError as error:
        place, cause = explain(error, Hardware, written["hardware"])
        raise InputError(f"--set {'.'.join(map(str, ('hardware', *place)))}: {cause}") from error
    if hardware.nodes > 1:
        raise InputError("--set hardware.nodes: this plans one machine. Write several as a scenario.")
    figures: dict[str, Any] = {}
    if hardware.host and "host" in written["hardware"]:
        figures = {"ram_peak": hardware.host.bandwidth / machine.cpu.read, "ram": hardware.host.memory or machine.ram}
    if hardware.pcie and "pcie" in written["hardware"]:
        figures["link"] = hardware.pcie.bandwidth
    return replace(machine, gpus=tuple(hardware.each_gpu), assumed=machine.assumed - set(figures), **figures)
