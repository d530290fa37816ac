"""The binary trace of llama.cpp's expert cache, which `LLAMA_MOE_CACHE_TRACE=FILE` turns on.

All is little-endian. A header describes groups of layers whose experts have one size. Then each lookup in the cache
is a layer, k, a count and that many ids, as int32. Batches too large for the cache make no lookup.
"""

import struct
from pathlib import Path
from typing import IO, Any

import numpy as np

from moesim.errors import InputError
from moesim.trace.arrays import Part
from moesim.trace.importers.dump import Dump
from moesim.trace.importers.forward_passes import requests_of, stacked
from moesim.trace.trace import MAX_LAYERS

MAGIC = b"MCT1"
_DAMAGED = "this trace of llama.cpp's expert cache is damaged at byte {:,}. Record it again."


def read_cache_trace(path: Path) -> Dump:
    with path.open("rb") as file:
        top_k, experts, sizes = _header(file)
        start, data = file.tell(), file.read()
    words = np.frombuffer(data, "<i4", len(data) // 4)
    passes: list[dict[int, np.ndarray]] = []
    at, last = 0, MAX_LAYERS
    while at + 3 <= len(words):
        layer, used, count = words[at : at + 3].tolist()
        if layer not in sizes or min(used, count) < 1 or count % used:
            raise InputError(_DAMAGED.format(start + 4 * at))
        at += 3 + count
        if at <= len(words) and used <= top_k:  # the warm-up runs every expert
            if layer <= last:
                passes.append({})
            passes[-1][last := layer] = words[at - count : at].reshape(-1, used)
    layers = sorted({layer for each in passes for layer in each})
    whole = [len(each) == len(layers) for each in passes]
    notes = [f"It has the {len(layers)} layers that the cache held, and no prompt that was too long for the cache."]
    if not all(whole):
        notes.append(f"Dropped {whole.count(False):,} passes that lack layers. What follows each begins a request.")
    parts = [
        Part(stacked(each, layers), opens=not (index and whole[index - 1]))
        for index, each in enumerate(passes)
        if whole[index]
    ]
    parts = requests_of(parts, notes)
    return Dump("llama.cpp's expert cache", lambda: iter(parts), layers, "", experts, sizes, notes)


def _header(file: IO[bytes]) -> tuple[int, int, dict[int, int]]:
    """k, the experts in a layer, and an expert's bytes in each layer."""

    def read(kind: str, count: int = 1) -> tuple[Any, ...]:
        if count > MAX_LAYERS or len(data := file.read(size := count * struct.calcsize(f"<{kind}"))) < size:
            raise InputError(_DAMAGED.format(file.tell()))
        return struct.unpack(f"<{kind * count}", data)

    _magic, _all_layers, top_k, groups = read("4s3I")
    experts, sizes = 0, dict[int, int]()
    for _ in range(groups):
        _device, own_experts, count = read("3I")
        layers = read("I", count)
        *_budget, tensors = read("2d3QI")
        experts, sizes = max(experts, own_experts), sizes | dict.fromkeys(layers, sum(read("Q", tensors)))
    return top_k, experts, sizes
