"""Dumps that have a record for each forward pass, and say neither whose tokens it ran nor in which phase."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from moesim.trace.arrays import Part
from moesim.trace.importers.evidence import leads
from moesim.trace.loops import overlap
from moesim.trace.trace import NO_EXPERT, check_shape


def stacked(blocks: Mapping[int, np.ndarray], layers: Sequence[int]) -> np.ndarray:
    """`[tokens, layers, k]` from each layer's `[tokens, k]`. A layer with fewer tokens ran the last ones."""
    tokens, top_k = np.max([block.shape for block in blocks.values()], axis=0).tolist()
    check_shape(tokens, len(layers), top_k, 1)
    ids = np.full((tokens, len(layers), top_k), NO_EXPERT, np.int32)
    for place, layer in enumerate(layers):
        if layer in blocks:
            ids[tokens - len(blocks[layer]) :, place, : blocks[layer].shape[1]] = blocks[layer]
    return ids


def requests_of(passes: Sequence[Part], notes: list[str]) -> list[Part]:
    """Passes of one token are decode, and longer ones a prompt or a batch. One that `opens` follows a known break."""
    sizes = [len(each.ids) for each in passes]
    if max(sizes, default=1) == 1:
        return list(passes)
    batched = _is_batched(passes)
    if not batched and min(sizes) > 1:
        notes.append("Each pass has several tokens, and was taken as one sequence of decode tokens.")
        return [replace(each, opens=True) for each in passes]
    notes.append(
        "Passes of one size were taken as a batch, with a request in each row until the size changes."
        if batched
        else "Passes of several tokens were taken as prompts, and each prompt begins a request."
    )
    requests: list[list[Part]] = []
    rows: list[list[Part]] = []  # the requests that the last pass ran
    for index, (each, size) in enumerate(zip(passes, sizes, strict=True)):
        steady = size in (sizes[index - 1] if index else 0, *sizes[index + 1 : index + 2])
        decodes = size == 1 or (batched and steady)
        pieces = [_row(each, row) for row in range(size)] if decodes else [replace(each, prompt_tokens=size)]
        if each.opens or len(rows) != len(pieces) or not (decodes or rows[0][-1].prompt_tokens):
            requests += (rows := [[] for _ in pieces])
        for request, piece in zip(rows, pieces, strict=True):
            request.append(replace(piece, opens=not request))
    return [part for request in requests for part in request]


def _row(part: Part, row: int) -> Part:
    return Part(part.ids[row : row + 1], weights=None if part.weights is None else part.weights[row : row + 1])


def _is_batched(passes: Sequence[Part]) -> bool:
    """Whether a row routes more like the same row of the next pass than like the next row of its own."""
    pairs = [(a.ids[:16], b.ids[:16]) for a, b in pairwise(passes) if len(a.ids) == len(b.ids) > 1][:256]
    return bool(pairs) and leads(
        np.concatenate([overlap(a, b) for a, b in pairs]), np.concatenate([overlap(a[1:], a[:-1]) for a, _ in pairs])
    )
