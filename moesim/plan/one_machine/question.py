"""From what the owner of one machine asks, to a file, a machine and the settings that they want."""

from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from moesim import units
from moesim.errors import InputError, located, suggest
from moesim.plan.one_machine import this_machine
from moesim.plan.one_machine.choice import CONTEXT, MARGIN, Settings, Setup, choose
from moesim.plan.one_machine.gpu_names import find_gpus
from moesim.plan.one_machine.machine import Description, Machine, link_rate
from moesim.plan.one_machine.model_file import keeps_experts, load_file, quantised
from moesim.plan.one_machine.quants import kv_bits, read_quant
from moesim.plan.one_machine.speed import MAX_TOKENS
from moesim.system.llama_cpp import Backend, Rig
from moesim.system.ram import Ram, read_ram
from moesim.system.spec import Presets

_SETTINGS = ("budget.gpu", "engine.reserve", "workload.prompt_tokens")


@dataclass(frozen=True)
class Question:
    """The options of `moesim plan`. With no GPU named, what is left out is taken from a rig or from this machine."""

    model: str
    gpus: tuple[str, ...] = ()
    ram: str | None = None
    quant: str | None = None
    bits: float | None = None
    context: int | None = None
    kv_type: str | None = None
    ubatch: int | None = None
    pcie: str | None = None
    cores: int | None = None
    backend: str | None = None
    build: int | None = None
    presets: Presets = field(default_factory=dict)
    rig: str | None = None
    memory: float = inf
    changes: dict[str, Any] = field(default_factory=dict)  # keys of a scenario

    def setup(self) -> Setup:
        changes = {key.removeprefix("model."): value for key, value in self.changes.items() if key.startswith("model.")}
        changes |= {} if self.bits is None else {"bits": self.bits}
        if self.quant and changes.keys() & {"bits", "expert_bits"}:
            raise InputError("Give --quant or bits, not both.")
        file = load_file(self.model, read_quant(self.quant) if self.quant else None, **changes)
        if keeps_experts(file.model) and not (file.path or self.quant or changes):  # as ggml-org publishes it
            file = quantised(file.model, read_quant("MXFP4"))
        return choose(file, self._machine(), self._settings(file.trained_context))

    @property
    def stated_ram(self) -> Ram:
        with located("--ram"):
            return read_ram(self.ram) if self.ram else Ram()

    @property
    def ignored(self) -> list[str]:
        """The changes that have no effect. The KV cache's bits are those of `kv_type`."""
        used = [key for key in self.changes if key.startswith(("model.", "hardware.")) or key in _SETTINGS]
        return [key for key in self.changes if key not in used or key == "model.kv_bits"]

    def _settings(self, trained: int) -> Settings:
        budget, margin, prompt = (self.changes.get(key) for key in _SETTINGS)
        context = prompt or self.context or min(CONTEXT, trained or CONTEXT)
        if not (isinstance(context, int) and 0 < context <= MAX_TOKENS):
            raise InputError(f"The context must be a number of tokens, up to {MAX_TOKENS:,}.")
        kv_bits(kv_type := (self.kv_type or "f16").lower())
        with located("--set"):
            margin = MARGIN if margin is None else units.size(margin)
            limit = min(self.memory, inf if budget is None else units.size(budget) + margin)
        return Settings(context, kv_type, self.ubatch, limit, margin)

    def _machine(self) -> Machine:
        rigs = self._rigs()
        machine = self._description(rigs).machine(self.presets)
        return self._measured(machine, rigs) if rigs else machine

    def _rigs(self) -> list[Rig]:
        """The one that is named, or else all of the presets'."""
        names = self.presets.get("rigs", {})
        if self.rig and self.rig.lower() not in names:
            mend = suggest(self.rig, names) if names else "Add --presets with the file that `moesim fit` wrote."
            raise InputError(f"There is no rig '{self.rig}'. {mend}")
        return [Rig.model_validate(name, context=self.presets) for name in ([self.rig.lower()] if self.rig else names)]

    def _description(self, rigs: list[Rig]) -> Description:
        ram = self.stated_ram
        if self.gpus or self.rig:
            known = Description([gpu for each in self.gpus or rigs[0].gpus for gpu in find_gpus(each, self.presets)])
        else:
            with located("this machine"):
                known = this_machine.describe(self.presets)
        known = known._replace(ram=ram._replace(size=ram.size or known.ram.size))
        if self.changes:
            from moesim.plan.one_machine.overrides import changed  # scenarios are slow to load

            known = changed(known, self.changes, self.presets)
        stated: dict[str, Any] = {"link": link_rate(self.pcie), "cores": self.cores, "backend": self.backend}
        return known._replace(build=self.build or known.build, **{k: value for k, value in stated.items() if value})

    def _measured(self, machine: Machine, rigs: list[Rig]) -> Machine:
        names = [gpu.name for gpu in machine.gpus]
        alike = [rig for rig in rigs if self.rig or sorted(rig.gpus) == sorted(names)]
        if len(alike) != 1:
            raise InputError(
                f"--presets has {len(alike) or 'no'} rigs with {' and '.join(names) or 'no GPU'}. "
                f"Add --rig with one of these: {', '.join(rig.name for rig in alike or rigs)}."
            )
        [rig] = alike
        machine = replace(machine, build=machine.build or rig.build).measured_as(rig)
        if self.backend or not (rig.backend and rig.gpus and names):
            return machine
        return replace(machine, backend=Backend.model_validate(rig.backend, context=self.presets))
