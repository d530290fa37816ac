"""Writing a dump as a trace, less its dense layers, warm-up and loops."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from moesim.errors import InputError, located
from moesim.trace.arrays import Part
from moesim.trace.file import load_trace, save_trace
from moesim.trace.importers import checks
from moesim.trace.importers.detect import read_dump
from moesim.trace.importers.dump import Dump, Options, Refusal, Shape, logical
from moesim.trace.loops import without_loops
from moesim.trace.trace import NO_EXPERT, Provenance, Trace
from moesim.trace.writer import TraceWriter


def read_trace(path: Path, options: Options) -> Trace:
    """A dump as a trace in memory. `provenance.notes["import"]` says what was dropped or assumed."""
    dump = read_dump(path, options)
    if not isinstance(dump, Dump):
        raise InputError(f"{path} is a load table, with no tokens.")
    with TemporaryDirectory() as folder:
        import_dump(dump, path, Path(folder, "trace"), options, "")
        return deepcopy(load_trace(Path(folder, "trace")))  # it is mapped from the file


def import_dump(dump: Dump, source: Path, output: Path, options: Options, command: str) -> list[str]:
    """Write the trace. Return what was dropped or assumed, which its provenance keeps too."""
    model, expert_map = options.model, options.expert_map
    experts = model.experts if model else options.experts or dump.experts

    def parts() -> Iterator[Part]:
        for part in dump.parts():
            if len(part.ids):
                yield part if expert_map is None else replace(part, ids=logical(part.ids, expert_map))

    with located(source), TraceWriter(output, experts) as writer:
        survey = checks.Survey.of(parts())
        layers = checks.routed_layers(survey.blank, dump.layer_numbers, model)
        slots = np.flatnonzero(survey.largest[layers].max(axis=0) != NO_EXPERT)
        checks.check_experts(survey, len(slots), dump, options)
        notes = dump.notes + _shape_notes(survey, len(layers), len(slots), experts, model)
        routed = (_only(part, layers, slots) for part in parts())
        notes += _write(writer, routed, [] if options.keep_repeats else survey.repeats, options.drop_unfilled)
        name, config = model.name if model else dump.model, _config(dump, options, layers, len(slots))
        data = f"{source.name} ({dump.layout})"
        writer.save(Provenance(name, data=data, command=command, config=config, notes={"import": notes}))
    if not (options.keep_loops or options.keep_repeats):
        trace, cut = without_loops(load_trace(output))
        if cut:
            notes.append(cut)
            save_trace(replace(trace, provenance=replace(trace.provenance, notes={"import": notes})), output)
    return notes


def _shape_notes(survey: checks.Survey, layers: int, top_k: int, experts: int | None, model: Shape | None) -> list[str]:
    notes = []
    if dense := len(survey.largest) - layers:
        notes.append(f"Dropped {dense} dense layer{'s' * (dense > 1)}, which routed nothing.")
    if model and top_k < model.top_k:
        notes.append(f"It was run with top-{top_k}, where {model.name} has top-{model.top_k}.")
    if not experts:
        notes.append(f"The model has at least {survey.largest.max() + 1} experts. Give the number with --experts.")
    return notes


def _write(
    writer: TraceWriter, parts: Iterator[Part], repeats: list[tuple[int, int]], drop_unfilled: bool
) -> list[str]:
    """Write all but the spans of tokens in `repeats`. Return notes on what was dropped."""
    edges = np.ravel(repeats)
    seen = written = warm_up = empty = last_empty = start = 0
    request, opens = -1, True
    for part in parts:
        request, start, opens = request + part.opens, 0 if part.opens else start, opens or part.opens
        ids = part.ids
        keep = np.searchsorted(edges, seen + np.arange(len(ids)), side="right") % 2 == 0
        with located(f"request {request}"):
            runs = list(checks.filled_runs(part, start, keep, drop_unfilled))
        for run in runs:
            prompt_tokens = max(min(part.prompt_tokens, run.stop) - run.start, 0)
            extras = (None if array is None else array[run] for array in (part.token_ids, part.weights))
            writer.add(Part(ids[run], opens, prompt_tokens, *extras))
            written, empty, opens = written + len(ids[run]), empty + int((ids[run] == NO_EXPERT).sum()), False
            last_empty = int((ids[run][-1] == NO_EXPERT).sum())
        seen, start, warm_up = seen + len(ids), start + len(ids), warm_up + int((~keep).sum())
    if not written:
        cause = "the same as the last, as in a server's warm-up" if warm_up == seen else "unfilled or warm-up"
        mends = [{"keep_repeats": True}] * bool(warm_up)
        raise Refusal(f"every token is {cause}. Record while real requests are running.", *mends)
    if written > 1 and empty == last_empty > 0:
        raise InputError("only its last token lacks some experts, so it is cut short. Copy it again, or remove that.")
    counted = {
        "Dropped {:,} warm-up tokens, routed alike one after another. To keep them, add --keep-repeats.": warm_up,
        "Dropped {:,} tokens with rows that were never filled in.": seen - written - warm_up,
        "{:,} places ran no expert, and are kept empty.": empty,
    }
    return [note.format(count) for note, count in counted.items() if count]


def _only(part: Part, layers: np.ndarray, slots: np.ndarray) -> Part:
    def taken(array: np.ndarray) -> np.ndarray:
        array = array if len(layers) == array.shape[1] else array.take(layers, axis=1)
        return (array if len(slots) == array.shape[2] else array.take(slots, axis=2)).astype(np.int16)

    return replace(part, ids=taken(part.ids), weights=None if part.weights is None else taken(part.weights))


def _config(dump: Dump, options: Options, layers: np.ndarray, top_k: int) -> dict[str, Any]:
    """The scenario's `model` mapping, as far as the model or the dump gives it."""
    config = options.model.config | {"top_k": top_k} if options.model else {}
    sizes = [dump.expert_bytes.get(dump.layer_numbers[layer]) for layer in layers] if dump.layer_numbers else [None]
    if all(sizes) and dump.experts:
        shape = {"layers": len(layers), "experts": dump.experts, "top_k": top_k}
        config |= shape | {"expert_size": [f"{size} B" for size in sizes]}
    return config
