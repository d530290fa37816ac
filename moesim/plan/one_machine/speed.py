"""How long llama.cpp takes. `work` counts what a run does, and `seconds` prices that with a backend's constants.

Devices take turns: a layer's experts in RAM run on the CPU while the GPU waits. In a micro-batch of 32 tokens or more,
those that it uses are copied to the first GPU and run there instead (`ggml/src/ggml-backend.cpp`).
"""

from collections import defaultdict
from typing import Any, Literal, NamedTuple

import numpy as np

from moesim.plan.one_machine.flags import CPU, Flags
from moesim.plan.one_machine.machine import Machine
from moesim.plan.one_machine.memory import padded
from moesim.plan.one_machine.model_file import ModelFile
from moesim.plan.one_machine.quants import kv_bits
from moesim.system.formulas import reached

COPY_FROM = 32  # tokens
MAX_TOKENS = 2**24
_EARLIEST, _SETTLED = 6200, 9500  # builds. Between them, the backends fused operations and gained kernels for experts
_EXPERT_OPERATIONS = 6  # the top k, its weights, two or three products, the activation and the sum
_BLOCKED_GAIN = 4  # of a CPU on the matrices that such a micro-batch shares, over the dot products that experts get
_TILE = 64  # queries, in the CPU's flash attention
_EVENNESS = 0.3  # the shape of the gamma distribution of experts' popularity in one prompt


class Run(NamedTuple):
    """One test of `llama-bench`: a prompt or a generation of `tokens`, after `depth` earlier ones."""

    prompt: bool
    tokens: int
    depth: int = 0

    @property
    def test(self) -> Literal["pp", "tg"]:
        return "pp" if self.prompt else "tg"


class Work(NamedTuple):
    """Over a whole run. Reading, arithmetic and copies are seconds at peak rates; the CPU's FLOPs are for each core."""

    batched: Any = False
    flash: Any = True
    tiled: Any = False  # whether a CPU has a whole tile of queries for it
    age: Any = 0.0  # 1 for the earliest builds
    codebook: Any = 0.0
    overlap: Any = 1.0  # the share of the GPUs' time that a pipeline leaves
    read: Any = 0.0
    math: Any = 0.0  # in the matrix units
    fp32_math: Any = 0.0  # the same arithmetic outside them
    padding: Any = 0.0  # for each token of a tile
    fp32_padding: Any = 0.0
    operations: Any = 0.0
    token_operations: Any = 0.0
    cache_read: Any = 0.0
    attention: Any = 0.0
    ram_read: Any = 0.0
    cpu_flops: Any = 0.0
    cpu_operations: Any = 0.0
    cpu_cache_read: Any = 0.0
    cpu_attention: Any = 0.0
    handoffs: Any = 0.0
    copy: Any = 0.0
    copied_bytes: Any = 0.0


class Times(NamedTuple):
    """Seconds."""

    gpu: Any
    attention: Any
    cpu: Any
    cpu_attention: Any
    link: Any


def seconds(work: Work, gpu: Any, cpu: Any) -> Times:
    """`gpu` and `cpu` have a Backend's fields. Any of those, and of the work's, may be an array."""
    batch = (work.math + work.padding * gpu.tile) / gpu.math + work.token_operations * gpu.token
    batch = (batch + (work.fp32_math + work.fp32_padding * gpu.tile) / gpu.scaling) * gpu.early_math**work.age
    weights = np.hypot(work.read / gpu.read, np.where(work.batched, batch, work.fp32_math / gpu.unpack))
    launches = work.operations * gpu.launch * gpu.early_launch**work.age
    core = np.where(work.batched, cpu.core_batch, cpu.core_token) / cpu.codebook**work.codebook
    attending = np.where(work.flash, np.where(work.tiled, cpu.core_attention, cpu.core_cache), cpu.core_plain)
    return Times(
        (weights + launches) * work.overlap,
        (work.cache_read / gpu.cache_read + work.attention / gpu.attention) * work.overlap,
        work.ram_read / cpu.read
        + work.cpu_flops / core
        + work.cpu_operations * cpu.launch
        + work.handoffs * gpu.handoff,
        work.cpu_cache_read / cpu.read + work.cpu_attention / attending,
        np.hypot(work.copy, work.copied_bytes / gpu.staging),
    )


def used_experts(experts: int, top_k: int, tokens: np.ndarray) -> np.ndarray:
    """The distinct ones that a layer routes that many tokens to."""
    chance = top_k / experts
    return experts * (1 - (1 - chance) * (1 + (tokens - 1) * chance / (1 - chance + 1e-9) / _EVENNESS) ** -_EVENNESS)


def work(file: ModelFile, machine: Machine, flags: Flags, run: Run) -> Work:
    ubatch, total = min(flags.ubatch, run.tokens) if run.prompt else 1, defaultdict[str, float](float)
    starts = np.arange(0, run.tokens, ubatch)
    sizes = np.minimum(run.tokens - starts, ubatch)
    copying = (sizes >= COPY_FROM) & bool(flags.split) & flags.copies
    for copies in set(copying):
        _Steps(
            total, file, machine, flags, run.depth + starts[copying == copies], sizes[copying == copies], copies
        ).add()
    stages = np.bincount(flags.devices(file) + 1)[1:] / (file.layers + 1)
    pipelined = run.prompt and machine.backend.pipelines and flags.is_pipeline(file)
    overlap = (1 + (len(sizes) - 1) * stages.max()) / len(sizes) if pipelined else 1.0
    age = np.interp(machine.build or _SETTLED, [_EARLIEST, _SETTLED], [1, 0])
    return Work(ubatch > 1, flags.flash, ubatch >= _TILE, age, file.codebook, overlap, **total)


class _Steps(NamedTuple):
    """Micro-batches of `sizes` tokens after `done`, which add their work to `total`."""

    total: dict[str, float]
    file: ModelFile
    machine: Machine
    flags: Flags
    done: np.ndarray
    sizes: np.ndarray
    copies: bool

    def add(self) -> None:
        file, model, steps, tokens = self.file, self.file.model, len(self.sizes), float(self.sizes.sum())
        devices, in_ram = self.flags.devices(file), self.flags.in_ram(file)
        home, routes = devices[:-1], file.expert > 0
        flops, operations = np.zeros((2, file.layers))
        for layer, where in file.kinds:
            flops[where], operations[where] = layer.flops, layer.operations + _EXPERT_OPERATIONS * layer.routes
        blocked = np.where(self._running(home) == CPU, self.sizes[self.sizes >= COPY_FROM].sum(), 0)
        self._multiply(home, file.shared * steps, flops * (tokens - blocked * (1 - 1 / _BLOCKED_GAIN)))
        logits = 1 if self.sizes.max() > 1 else steps
        self._multiply(devices[-1:], np.array([file.head * logits]), np.array([2.0 * model.head_params * logits]))
        used = used_experts(model.experts, model.top_k, self.sizes).sum()
        expert = 2 * (model.expert_params or file.expert.max() * 8 / model.bits_of_experts) * routes
        for where, share in ((home, 1 - in_ram), (np.full(file.layers, CPU), in_ram)):
            self._multiply(
                where, share * file.expert * used, share * expert * model.top_k * tokens, share * expert * used
            )
        threads = np.where(self._running(home) == CPU, self.machine.cores, 1)  # all meet after each operation
        self._count("operations", "cpu_operations", self._running(home), operations * steps * threads)
        self._count("token_operations", "", self._running(home), operations * tokens)
        self._attend(home)
        self.total["handoffs"] += steps * (np.count_nonzero(in_ram[home != CPU]) + np.count_nonzero(np.diff(devices)))

    def _running(self, where: np.ndarray) -> np.ndarray:
        return np.maximum(where, 0) if self.copies else where

    def _multiply(self, where: np.ndarray, size: np.ndarray, flops: np.ndarray, padding: Any = 0.0) -> None:
        if self.copies and not self.machine.integrated:
            self.total["copied_bytes"] += size[where == CPU].sum()
            self.total["copy"] += size[where == CPU].sum() / self.machine.link
        where, rates = self._running(where), self.machine.rates
        self._count("read", "ram_read", where, size / rates.bandwidth[where])
        self._count("math", "cpu_flops", where, flops / rates.int8[where])
        self._count("fp32_math", "", where, flops / rates.fp32[where])
        self._count("padding", "", where, padding / rates.int8[where])
        self._count("fp32_padding", "", where, padding / rates.fp32[where])

    def _attend(self, home: np.ndarray) -> None:
        # Unpacking a quantised cache takes about the time that reading less of it saves.
        (cache, pairs), bits = np.zeros((2, self.file.layers)), max(kv_bits(self.flags.kv_type), 16)
        for layer, where in self.file.kinds:
            cache[where] = 2 * layer.mixer.state.bytes * len(self.sizes)
            for term in layer.mixer.attention:
                reach = np.array([term.stride, term.reads, term.keeps or term.reads])
                entries, paired = reached(reach, self.done, self.sizes)
                if not self.flags.flash:  # every token meets every cell in use, whatever the mask says
                    paired = self.sizes * padded(entries)
                cache[where] += entries.sum() * term.values * bits / 8
                pairs[where] += paired.sum() * term.decode_flops
        where, rates = self._running(home), self.machine.rates
        self._count("cache_read", "cpu_cache_read", home, cache / rates.bandwidth[home])
        self._count("attention", "cpu_attention", where, pairs / rates.fp16[where])

    def _count(self, on_gpu: str, on_cpu: str, where: np.ndarray, amounts: np.ndarray) -> None:
        self.total[on_gpu] += amounts[where != CPU].sum()
        if on_cpu:
            self.total[on_cpu] += amounts[where == CPU].sum()
