"""A machine's description, changed by the keys of a scenario."""

from typing import Any

from pydantic import ValidationError

from moesim.errors import InputError, located, suggest
from moesim.plan.one_machine.machine import Description
from moesim.scenario.keys import with_key
from moesim.scenario.messages import explain
from moesim.scenario.schema import Scenario
from moesim.system.hardware import Hardware
from moesim.system.llama_cpp import Backend
from moesim.system.ram import Ram
from moesim.system.spec import Presets


def changed(known: Description, changes: dict[str, Any], own: Presets) -> Description:
    """With a scenario's `hardware` keys. A host's bandwidth is the one that it achieves."""
    if unknown := [key for key in changes if key.split(".")[0] not in Scenario.model_fields]:
        raise InputError(
            f"--set {unknown[0]}: a scenario has no such key. {suggest(unknown[0], Scenario.model_fields)}"
        )
    gpus = [gpu.model_dump() for gpu in known.gpus]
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
    if {gpu.name for gpu in hardware.gpu} != {gpu.name for gpu in known.gpus}:  # what was found was the other card's
        known = known._replace(link=None, backend="")
    if hardware.host and "host" in written["hardware"]:
        peak = hardware.host.bandwidth / Backend.model_validate("cpu", context=own).read
        known = known._replace(ram=Ram(hardware.host.memory or known.ram.size, peak))
    if hardware.pcie and "pcie" in written["hardware"]:
        known = known._replace(link=hardware.pcie.bandwidth)
    return known._replace(gpus=hardware.each_gpu)
