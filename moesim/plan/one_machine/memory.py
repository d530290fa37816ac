"""What llama.cpp allocates on each device, under the names of its own memory breakdown."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from moesim.plan.one_machine.flags import CPU, Flags
from moesim.plan.one_machine.model_file import ModelFile
from moesim.plan.one_machine.quants import kv_bits

LEAN_FROM = 9600  # builds from this one on keep logits for one token of a micro-batch, and a 16-bit mask
_PADDING = 256  # cells of the KV cache
_FLOAT, _HALF = 4, 2  # bytes


class Memory(NamedTuple):
    """Bytes on each GPU, and last in RAM."""

    shared: np.ndarray
    experts: np.ndarray
    context: np.ndarray
    compute: np.ndarray

    @property
    def total(self) -> np.ndarray:
        return self.shared + self.experts + self.context + self.compute


def memory(file: ModelFile, flags: Flags, build: int = 0) -> Memory:
    """A build that is not known counts as an early one, which takes more."""
    devices, in_ram, count = flags.devices(file), flags.in_ram(file), len(flags.split) + 1
    shared = np.bincount(devices % count, np.append(file.shared, file.head), count)
    # The embedding stays in RAM. One that is also the head is in both places.
    shared[CPU] += file.embedding or file.head * (devices[-1] != CPU)
    experts = np.bincount(devices[:-1] % count, file.experts * (1 - in_ram), count)
    experts[CPU] += file.experts @ in_ram
    context = np.bincount(devices[:-1] % count, context_bytes(file, flags), count)
    return Memory(shared, experts, context, _compute(file, flags, devices, in_ram, build >= LEAN_FROM))


def context_bytes(file: ModelFile, flags: Flags) -> np.ndarray:
    """`[layers]`: the KV cache and the state. A window's cache also holds a micro-batch."""
    held, bits = np.zeros(file.layers), kv_bits(flags.kv_type)
    for layer, where in file.kinds:
        held[where] = layer.mixer.state.bytes
        for term in (each for each in layer.mixer.attention if each.keeps):
            cells = padded(min(flags.context / term.stride, term.keeps + flags.ubatch))
            held[where] += cells * term.values * bits / 8
    return held


def _compute(file: ModelFile, flags: Flags, devices: np.ndarray, in_ram: np.ndarray, lean: bool) -> np.ndarray:
    """A buffer serves the hungriest moment of a micro-batch: a feed-forward block, the mask, or the logits."""
    model, tokens, count = file.model, min(flags.ubatch, flags.context), len(flags.split) + 1
    hidden, cells = tokens * model.hidden * _FLOAT, tokens * padded(flags.context)
    routed, inner = model.top_k * hidden, tokens * model.top_k * file.expert_width * _FLOAT
    block = max(2 * routed + hidden, 3 * inner, 3 * tokens * file.dense_width * _FLOAT) + 4 * hidden
    used = np.bincount(devices % count, minlength=count) > 0
    compute = used * float(block)
    if flags.split and in_ram.any():  # the first GPU takes one matrix of a layer's experts at a time
        compute[0], used[0] = max(block, max(routed, inner) + inner + 4 * hidden + file.largest_tensor), True
    layer_cache = context_bytes(file, replace(flags, kv_type="f16")).max()
    compute[0] += layer_cache * (used[0] and used[CPU] and count > 1)  # and the cache of a layer that is in RAM
    compute[:-1] += used[:-1] * layer_cache * (kv_bits(flags.kv_type) < 16)  # CUDA unpacks it to attend
    compute = np.maximum(compute + used * cells * _HALF, used * (cells * (_FLOAT + _HALF) + hidden) * (not lean))
    if not lean:
        compute[devices[-1]] = max(compute[devices[-1]], tokens * file.vocabulary * _FLOAT + 2 * hidden)
    mask = cells * (_HALF if lean else _FLOAT)
    inputs = mask + (4 if lean else 2) * hidden
    if flags.is_pipeline(file):  # it keeps four copies of the inputs
        compute[:-1] += used[:-1] * 3 * (mask + 3 * hidden)
        inputs = 4 * mask + 10 * hidden
    compute[CPU] = max(compute[CPU], inputs)
    return compute


def padded(cells: Any) -> Any:
    return -(-cells // _PADDING) * _PADDING
