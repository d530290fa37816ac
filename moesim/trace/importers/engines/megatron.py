"""Megatron's router traces (`--moe-routing-trace-path`): JSONL with a line for each step, block and layer of a rank."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from moesim.errors import InputError, located
from moesim.trace.arrays import Part
from moesim.trace.documents import numbers, read_documents
from moesim.trace.importers.dump import Dump
from moesim.trace.importers.forward_passes import requests_of, stacked

_IDS = "top_indices"


def is_router_trace(document: Any) -> bool:
    return isinstance(document, dict) and document.keys() >= {_IDS, "step", "layer", "num_tokens"}


def read_router_trace(path: Path) -> Dump:
    # rank, step, layer: [tokens, k] for each micro-batch
    ranks = defaultdict[str, dict[int, dict[int, list[np.ndarray]]]](dict)
    drafts = repeats = 0
    for line, record in enumerate(read_documents(path), 1):
        with located(f"line {line}"):
            if not is_router_trace(record) or {type(record["step"]), type(record["layer"])} != {int}:
                raise InputError("this is not a record of Megatron's router, as the first line is. Remove it.")
            if record.get("block", "decoder") != "decoder":
                drafts += 1
            elif record[_IDS] != []:
                ids = numbers(record[_IDS], _IDS, (2,))
                step = ranks[str(record.get("rank"))].setdefault(record["step"], {})
                calls = step.setdefault(record["layer"], [])
                again = len(ids) > 1 and any(np.array_equal(ids, call) for call in calls)
                calls += [ids] * (not again)
                repeats += again
    layers = sorted({layer for steps in ranks.values() for step in steps.values() for layer in step})
    if any({layer for step in steps.values() for layer in step} != set(layers) for steps in ranks.values()):
        ranks = _stages_joined(ranks)
    counted = {
        "Dropped {:,} records of multi-token prediction layers.": drafts,
        "Dropped {:,} records that repeat one of their step, as recomputing activations does.": repeats,
    }
    notes, passes = [note.format(count) for note, count in counted.items() if count], list[Part]()
    for steps in ranks.values():
        batches = (
            {layer: calls[index] for layer, calls in step.items() if index < len(calls)}
            for step in steps.values()
            for index in range(max(map(len, step.values())))
        )
        passes += (Part(stacked(batch, layers), opens=not index) for index, batch in enumerate(batches))
    parts = requests_of(passes, notes)
    return Dump("Megatron's router trace", lambda: iter(parts), layers, notes=notes)


def _stages_joined(ranks: dict[str, dict[int, dict[int, list[np.ndarray]]]]) -> Any:
    """The files of a pipeline's ranks, put end to end, each have some layers of the same steps."""
    joined = defaultdict[int, dict[int, list[np.ndarray]]](dict)
    for steps in ranks.values():
        for number, step in steps.items():
            if not joined[number].keys().isdisjoint(step):
                raise InputError("its ranks have some layers in common, but not all. Import each rank's own file.")
            joined[number] |= step
    return {"": joined}
