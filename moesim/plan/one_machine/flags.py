"""llama.cpp's flags, and where they put each layer (`src/llama-model.cpp`)."""

import re
import shlex
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from moesim.errors import InputError
from moesim.plan.one_machine.model_file import ModelFile

CPU = -1  # in place of a GPU's number
ALL = 999  # layers
UBATCH, BATCH = 512, 2048  # the defaults


@dataclass(frozen=True)
class Flags:
    context: int = 8192
    ubatch: int = UBATCH
    kv_type: str = "f16"
    gpu_layers: int = ALL
    cpu_moe: int = 0
    split: tuple[float, ...] = (1,)  # each GPU's share of the layers; empty with no GPU
    overridden: tuple[float, ...] = ()  # [layers] the share of each one's experts that `-ot` keeps in RAM
    flash: bool = True
    copies: bool = True  # a prompt's weights go to the GPU, unless `--no-op-offload` says otherwise

    @property
    def uses_cpu(self) -> bool:
        return bool(self.cpu_moe or not self.split)

    def devices(self, file: ModelFile) -> np.ndarray:
        """`[layers + 1]`: the GPU of each layer, and then of the head. The last `gpu_layers` of them have one."""
        places = file.layers + file.drafts + 1
        offloaded, devices = min(self.gpu_layers, places) if self.split else 0, np.full(places, CPU)
        if offloaded:
            ends = np.cumsum(self.split) / sum(self.split)
            devices[-offloaded:] = np.searchsorted(ends, np.arange(offloaded) / offloaded, "right")
        return np.delete(devices, slice(file.layers, -1))

    def in_ram(self, file: ModelFile) -> np.ndarray:
        """`[layers]`: the share of each layer's experts. Layers without any count toward `cpu_moe`."""
        whole = (np.arange(file.layers) < self.cpu_moe) | (self.devices(file)[:-1] == CPU)
        return np.maximum(whole, self.overridden or 0.0) * (file.expert > 0)

    def is_pipeline(self, file: ModelFile) -> bool:
        """Whether llama.cpp may overlap micro-batches: only with several GPUs that have every layer whole."""
        return len(self.split) > 1 and not (self.cpu_moe or self.overridden) and CPU not in self.devices(file)

    def command(self, model: str) -> str:
        words: list[object] = ["llama-server", "--model", model, "--ctx-size", self.context, "--parallel", 1]
        words += (
            ["--n-gpu-layers", self.gpu_layers, "--n-cpu-moe", self.cpu_moe] if self.split else ["--device", "none"]
        )
        if len(self.split) > 1:
            words += ["--tensor-split", ",".join(f"{share:g}" for share in self.split)]
        if self.ubatch != UBATCH:
            words += ["--batch-size", self.ubatch] * (self.ubatch > BATCH) + ["--ubatch-size", self.ubatch]
        if self.kv_type != "f16":
            keys, _, values = self.kv_type.partition("/")
            words += ["--cache-type-k", keys, "--cache-type-v", values or keys]
        return shlex.join(map(str, [*words, "--flash-attn", "on" if self.flash else "off"]))


def overridden(file: ModelFile, rules: str) -> tuple[float, ...]:
    """What `--override-tensor` leaves in RAM. A tensor follows the first rule whose pattern occurs in its name."""
    bare = re.sub(r"""["']|(?<!\S)(-ot|--override-tensor)\b""", "", rules).replace("[:digit:]", "0-9")
    parsed = re.findall(r"(\S+?)=(\w+)(?:[;,\s]|$)", bare)
    try:
        patterns = [(re.compile(pattern), bool(re.search("(?i)^cpu|_host$", buffer))) for pattern, buffer in parsed]
    except re.error as error:
        raise InputError(f"'{rules[:60]}' has a pattern that is not a regular expression: {error}.") from error
    if not patterns:
        raise InputError(f"'{rules[:60]}' overrides no tensor. Write PATTERN=BUFFER, such as exps=CPU.")

    def in_ram(name: str) -> bool:
        return next((is_ram for pattern, is_ram in patterns if pattern.search(name)), False)

    if any(in_ram(f"blk.{n}.attn_output.weight") for n in range(file.layers)):
        raise InputError(f"'{rules[:60]}' keeps attention's weights in RAM, which moesim models only with -ngl.")
    matrices = ("up", "down", "gate")[: file.model.expert_matrices]
    return tuple(fmean(in_ram(f"blk.{n}.ffn_{each}_exps.weight") for each in matrices) for n in range(file.layers))
